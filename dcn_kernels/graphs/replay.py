"""A CPU's counterpart of a CUDA graph.

A small step spends most of its time in Python and autograd. Recording it leaves a flat list of torch operators and C++
launches, each writing to the memory that it wrote to before. Views and allocations drop out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dcn_kernels.backends import fused
from dcn_kernels.backends.call import Call
from dcn_kernels.graphs.watch import Result, Watch, tensors_in

MAX_BYTES = 64 << 20
"""A replay keeps every intermediate tensor. A step with more than this is bound by arithmetic, and runs as it is."""
TOO_LARGE = "it is too large to gain"

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_MOVE_MEMORY = {aten.resize_, aten.resize_as_, aten.set_}
_WITH_OUT = {aten.cat, aten.mm, aten.bmm, aten.addmm, aten.sum}


class Recording(Watch):
    """Watches a step on the CPU. With `keep`, it can then `replay` it."""

    def __init__(self, keep: bool) -> None:
        super().__init__(torch.device("cpu"))
        self._keep, self._bytes = keep, 0
        self._calls: list[Callable[[], object]] = []
        self._memory: list[object] = []  # what the launches point to

    def run(self, step: Callable[[], Result]) -> Result:
        listener = fused("cpu").listener
        previous, listener.hear = listener.hear, self._launched
        try:
            return super().run(step)
        finally:
            listener.hear = previous

    def replay(self) -> None:
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            for call in self._calls:
                call()

    def _launched(self, repeat: Callable[[], None], call: Call) -> None:
        if not self.repeatable:
            return
        self.use(tensors := list(tensors_in(call)))
        if self._keep:
            self._calls.append(repeat)
            self._memory += [x.untyped_storage() for x in tensors]

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, fresh: list[Tensor]) -> None:
        self._bytes += sum(y.untyped_storage().nbytes() for y in fresh)
        if self._bytes > MAX_BYTES:
            self.obstacle = TOO_LARGE
        elif func.namespace != "aten" or func.overloadpacket in _MOVE_MEMORY:
            self.obstacle = f"it calls {func}"
        if not self._keep or func.overloadpacket in _ALLOCATIONS or torch.Tag.inplace_view in func.tags:
            return
        if func is aten.lift_fresh.default:  # a constant, which the step may go on to change
            self._calls.append(functools.partial(result.detach().copy_, result.clone()))
        elif fresh or func._schema.is_mutable or result is None:  # the last are assertions
            # Detached, they keep their present shapes and hold no graph.
            args, kwargs, result = tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
            call = _repeat(func, args, kwargs, result) if fresh else functools.partial(func._op, *args, **kwargs)
            self._calls.append(call)


def _repeat(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Callable[[], object]:
    """A call that computes `result` again, into the same memory."""
    if func is aten.clone.default or func is aten._to_copy.default:
        return functools.partial(result.copy_, args[0])
    if isinstance(result, Tensor) and (out := _out_variant(func)):
        overload, name = out
        return functools.partial(overload._op, *args, **kwargs, **{name: result})
    targets = list(tensors_in(result))

    def compute_and_copy() -> None:
        for target, value in zip(targets, tensors_in(func._op(*args, **kwargs)), strict=True):
            target.copy_(value)

    return compute_and_copy


@functools.cache
def _out_variant(func: Any) -> tuple[Any, str] | None:
    """The overload that takes its output, and that argument's name.

    Only for elementwise operators and a few others: the rest may resize their output to use as working space.
    """
    if torch.Tag.pointwise not in func.tags and func.overloadpacket not in _WITH_OUT:
        return None
    wanted = [(argument.name, str(argument.type)) for argument in func._schema.arguments]
    for name in func.overloadpacket.overloads():
        overload = getattr(func.overloadpacket, name)
        *others, last = overload._schema.arguments
        if last.is_out and [(argument.name, str(argument.type)) for argument in others] == wanted:
            return overload, last.name
    return None
