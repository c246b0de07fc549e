"""What a recording on a CPU consists of. A step names its tensors by where they lie, so that they can be moved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dcn_kernels import internals
from dcn_kernels.backends.call import FORWARD, Call
from dcn_kernels.ops.op import OPS


@dataclass(eq=False, slots=True)
class Buffer:
    """The memory of some tensors: `size` bytes of `storage`, from `start`."""

    size: int
    storage: Any = None
    """None for what the recorded step allocated, until a program finds it a place."""
    start: int = 0
    writes: int = 0
    """How many of the recorded steps wrote to it."""
    is_constant: bool = False


@dataclass(frozen=True, slots=True)
class View:
    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conj: bool = False
    is_neg: bool = False

    @staticmethod
    def of(x: Tensor, buffer: Buffer) -> View:
        return View(buffer, x.dtype, int(x.storage_offset()), tuple(x.shape), x.stride(), x.is_conj(), x.is_neg())

    @staticmethod
    def constant(x: Tensor) -> View:
        """Of a tensor that nothing will change."""
        storage = x.untyped_storage()
        return View.of(x, Buffer(storage.nbytes(), storage, is_constant=True))

    @property
    def address(self) -> int:
        return self.buffer.storage.data_ptr() + self.buffer.start + self.offset * self.dtype.itemsize

    def tensor(self) -> Tensor:
        x = torch.empty(0, dtype=self.dtype, device="cpu")
        x.set_(self.buffer.storage, self.buffer.start // self.dtype.itemsize + self.offset, self.shape, self.strides)
        x = x.conj() if self.is_conj else x
        return internals.negated_view(x) if self.is_neg else x


def as_tensors(tree: Any) -> Any:
    return tree_map_only(View, View.tensor, tree)


class Operator(NamedTuple):
    """A call of torch. `bind` makes it from the tensors of `arguments`."""

    bind: Callable[..., Callable[[], object]]
    arguments: tuple[Any, ...]
    writes: list[View]
    reads: list[View]
    is_pure: bool
    """Whether writing to `writes` is all that it does: it draws no random numbers, and checks no values."""


class Loop(NamedTuple):
    """An elementwise formula in C++. Its views have one shape, and the output is contiguous along the last."""

    formula: int
    writes: list[View]
    reads: list[View]
    is_pure: bool = True


class Launch(NamedTuple):
    """A kernel's `Call`, with views for its tensors."""

    call: Any
    writes: list[View]
    reads: list[View]
    is_pure: bool = True

    @staticmethod
    def of(call: Call, view: Callable[[Tensor], View]) -> Launch:
        held = tree_map_only(Tensor, view, call)
        writes = [held.output, *held.input_grads, *([held.saved] if call.order == FORWARD else [])]
        reads = [*held.inputs, *held.tangents, held.grad, *([] if call.order == FORWARD else [held.saved])]
        return Launch(held, list(filter(None, writes)), list(filter(None, reads)))

    @property
    def per_task(self) -> tuple[bool, ...]:
        return OPS[self.call.op].per_task

    def shared(self) -> list[View]:
        """The tensors whose first axis is not the tasks."""
        rows = self.call.inputs, self.call.tangents, self.call.input_grads
        return [x for row in rows for x, own in zip(row, self.per_task, strict=False) if x and not own]


Step = Operator | Loop | Launch
