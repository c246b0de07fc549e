"""A pass is one kernel over a grid of programs. An op lists its passes, and `schedule` decides which share a launch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dcn_kernels.internals import address

MAX_PROGRAMS = 2**31 - 1  # of a grid's first axis, the only one used

OPTIONS: dict[str, Any] = {"num_warps": max, "num_stages": min, "maxnreg": max, "enable_fp_fusion": all}
"""Those of Triton's that a pass may set, and how a launch settles what several ask for."""


class Kernel:
    """A Triton function whose first parameter is its program's number. Calling it makes a `Pass`.

    Args:
        writes: The parameters whose tensors it writes, with `blocks.store`.
        varying: The integer parameters for whose values it is not to be compiled anew.
    """

    def __init__(self, function: Callable[..., None], writes: Collection[str], varying: Collection[str]) -> None:
        _, *parameters = inspect.signature(function).parameters.values()
        self.function, self.name, self.module = triton.jit(function), function.__name__, function.__module__
        self.parameters = [each.name for each in parameters]
        self.constants = {each.name for each in parameters if each.annotation is tl.constexpr}
        self.writes, self.varying = writes, varying

    def __call__(self, programs: int, local: Collection[str] = (), /, **arguments: Any) -> Pass:
        """The kernel takes the `arguments` that it names, and Triton's options, so an op's passes can share them.

        A tensor is `local` if its memory is `programs` equal pieces, and each program keeps to the piece of its number.
        """
        if programs > MAX_PROGRAMS:
            raise ValueError(
                f"the triton backend needs {programs} programs for this, over CUDA's limit; use fewer tasks"
            )
        options = {name: arguments[name] for name in OPTIONS if name in arguments}
        return Pass(self, programs, {name: arguments[name] for name in self.parameters}, local, options)


def kernel(writes: Collection[str], varying: Collection[str] = ()) -> Callable[[Callable[..., None]], Kernel]:
    return functools.partial(Kernel, writes=writes, varying=varying)


class Use(NamedTuple):
    """What a pass does with one allocation."""

    writes: bool
    is_local: bool


ADD, RELU, RELU_BACKWARD = range(3)


class Epilogue(NamedTuple):
    """An elementwise operator that `blocks.store` applies to each value after writing it."""

    operator: int
    other: Tensor | None
    result: Tensor


class Pass:
    def __init__(
        self, kernel: Kernel, programs: int, arguments: dict[str, Any], local: Collection[str], options: dict[str, Any]
    ) -> None:
        self.kernel, self.programs, self.arguments, self.options = kernel, programs, arguments, options
        self.first = next(x for x in arguments.values() if isinstance(x, Tensor))
        self.uses: dict[int, Use] = {}
        """By the address of each allocation."""
        self._epilogues: dict[str, list[Epilogue]] = {}
        self._last_written: dict[int, str] = {}
        for name, x in arguments.items():
            if isinstance(x, Tensor):
                is_whole = x.is_contiguous() and fills_memory(x)
                self._note(x, name in kernel.writes, is_whole and name in local)
                if is_whole and name in kernel.writes:
                    self._last_written[address(x)] = name

    def _note(self, x: Tensor, writes: bool, is_local: bool) -> None:
        before = self.uses.get(key := address(x), Use(False, True))
        self.uses[key] = Use(before.writes or writes, before.is_local and is_local)

    def can_extend(self, x: Tensor) -> bool:
        """Whether `x` is one of its results, or the result of that one's last epilogue."""
        return address(x) in self._last_written

    def extend(self, x: Tensor, epilogue: Epilogue) -> None:
        """Applies `epilogue` to `x`. Its tensors have the layout of `x`."""
        name, is_local = self._last_written.pop(address(x)), self.uses[address(x)].is_local
        self._epilogues.setdefault(name, []).append(epilogue)
        self._last_written[address(epilogue.result)] = name
        self._note(epilogue.result, True, is_local)
        if epilogue.other is not None:
            self._note(epilogue.other, False, is_local and fills_memory(epilogue.other))

    def values(self) -> Iterator[Any]:
        """The arguments, with each tensor in the form that `blocks` describes."""
        for name, x in self.arguments.items():
            value = (x, x.stride(0)) if isinstance(x, Tensor) else x
            for operator, other, result in self._epilogues.get(name, ()):  # Triton 3.6 takes no None in a tuple
                value += tl.constexpr(operator), result if other is None else other, result
            yield value


def fills_memory(x: Tensor) -> bool:
    return x.nbytes == x.untyped_storage().nbytes()
