"""A CPU's counterpart of a CUDA graph.

A small step spends most of its time in Python and autograd. Recording it leaves a flat list of torch operators and C++
launches, each writing to the memory that it wrote to before. Views and allocations drop out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dcn_kernels.backends import fused
from dcn_kernels.backends.call import Call

Result = TypeVar("Result")

MAX_BYTES = 64 << 20
"""A replay keeps every intermediate tensor. A step with more than this is bound by arithmetic, and runs as it is."""

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_MOVE_MEMORY = {aten.resize_, aten.resize_as_, aten.set_}
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}  # those that bypass the dispatcher


class Replay(Generic[Result]):
    """Runs `step` once to size it and to create lazy state, once to record it, and from then on replays it."""

    def __init__(self, step: Callable[[], Result]) -> None:
        self._step = step
        self._sized = self._refused = False
        self._recorded: tuple[_Recorder, Result] | None = None

    @property
    def active(self) -> bool:
        return self._recorded is not None

    def __call__(self) -> Result:
        if self._recorded is not None:
            recorder, result = self._recorded
            with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
                for call in recorder.calls:
                    call()
            return result
        if self._refused:
            return self._step()
        recorder = _Recorder(keep=self._sized)
        result = recorder.run(self._step)
        self._refused = not recorder.repeatable
        if self._sized and recorder.repeatable:
            self._recorded = recorder, tree_map_only(Tensor, Tensor.detach, result)
        self._sized = True
        return result


class _HostReads(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func in _HOST_READS
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """Sees each operator below autograd, and with `keep` notes how to repeat it."""

    def __init__(self, keep: bool) -> None:
        super().__init__()
        self.keep, self.repeatable, self.bytes = keep, True, 0
        self.calls: list[Callable[[], object]] = []
        self.memory: list[object] = []  # what the launches point to

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def run(self, step: Callable[[], Result]) -> Result:
        listener = fused("cpu").listener
        previous, listener.hear = listener.hear, self._launched
        try:
            with _HostReads() as reads, self:
                result = step()
        finally:
            listener.hear = previous
        self.repeatable &= not reads.seen
        return result

    def _launched(self, repeat: Callable[[], None], call: Call) -> None:
        if self.keep and self.repeatable:
            self.calls.append(repeat)
            self.memory += [x.untyped_storage() for x in _tensors(call)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.repeatable and func.namespace != "profiler":
            self._note(func, args, kwargs or {}, result)
        return result

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs, outputs = list(_tensors((args, *kwargs.values()))), list(_tensors(result))
        if not _is_static(func, args, inputs + outputs, result):
            self.repeatable = False
            return
        known = {x.untyped_storage().data_ptr() for x in inputs}
        fresh = [y for y in outputs if y.untyped_storage().data_ptr() not in known]
        self.bytes += sum(y.untyped_storage().nbytes() for y in fresh)
        self.repeatable = self.bytes <= MAX_BYTES
        if not self.keep or func.overloadpacket in _ALLOCATIONS or torch.Tag.inplace_view in func.tags:
            return
        if func is aten.lift_fresh.default:  # a constant, which the step may go on to change
            self.calls.append(functools.partial(result.detach().copy_, result.clone()))
        elif fresh or func._schema.is_mutable or not outputs:  # the last are assertions
            # Detached, they keep their present shapes and hold no graph.
            args, kwargs, result = tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
            self.calls.append(
                _repeat(func, args, kwargs, result) if fresh else functools.partial(func._op, *args, **kwargs)
            )


def _tensors(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple | list):
        for branch in tree:
            yield from _tensors(branch)


def _is_static(func: Any, args: Any, tensors: list[Tensor], result: Any) -> bool:
    """Whether an operator only fills plain CPU memory, in a way that tensors' values cannot redirect."""
    if func is aten.index.Tensor:
        by_values = any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    else:
        by_values = torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags
    return (
        not by_values
        and func.namespace == "aten"
        and func.overloadpacket not in _MOVE_MEMORY
        and (result is None or isinstance(result, Tensor | tuple | list))
        and all(x.device.type == "cpu" and x.layout == torch.strided for x in tensors)
    )


def _repeat(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Callable[[], object]:
    """A call that computes `result` again, into the same memory."""
    if func is aten.clone.default or func is aten._to_copy.default:
        return functools.partial(result.copy_, args[0])
    if isinstance(result, Tensor) and (out := _out_variant(func)):
        overload, name = out
        return functools.partial(overload._op, *args, **kwargs, **{name: result})
    targets = list(_tensors(result))

    def compute_and_copy() -> None:
        for target, value in zip(targets, _tensors(func._op(*args, **kwargs)), strict=True):
            target.copy_(value)

    return compute_and_copy


@functools.cache
def _out_variant(func: Any) -> tuple[Any, str] | None:
    """The overload of an elementwise operator, a product, a sum or a concatenation that takes its output, and that
    argument's name. Other operators' `out` forms may use the output's size as working space."""
    if torch.Tag.pointwise not in func.tags and func.overloadpacket not in (
        aten.cat,
        aten.mm,
        aten.bmm,
        aten.addmm,
        aten.sum,
    ):
        return None
    wanted = [(argument.name, str(argument.type)) for argument in func._schema.arguments]
    for name in func.overloadpacket.overloads():
        overload = getattr(func.overloadpacket, name)
        *others, last = overload._schema.arguments
        if last.is_out and [(argument.name, str(argument.type)) for argument in others] == wanted:
            return overload, last.name
    return None
