"""A CPU's counterpart of a CUDA graph.

A small step spends most of its time in Python and autograd. Recording it leaves a flat list of C++ launches,
elementwise loops and other torch operators. Views and allocations drop out.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dcn_kernels.backends import fused
from dcn_kernels.backends.call import Call
from dcn_kernels.graphs.loops import as_loops
from dcn_kernels.graphs.program import Program
from dcn_kernels.graphs.steps import Buffer, Launch, Operator, Step, View
from dcn_kernels.graphs.watch import Watch
from dcn_kernels.internals import tensors_in
from dcn_kernels.tasks import trees

MAX_BYTES = 1 << 30
"""A replay keeps the memory of its temporaries between calls. A step that needs more at once runs as it is."""

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_ADDRESS_MEMORY = {aten.resize_, aten.resize_as_, aten.set_, aten.as_strided_copy, aten.as_strided_scatter}
_WITH_OUT = {aten.cat, aten.stack, aten.mm, aten.bmm, aten.addmm, aten.sum}
_WITH_OUT |= {aten._log_softmax, aten._log_softmax_backward_data}
_PURE = {*_WITH_OUT, aten.mean, aten.mse_loss}


class Recording(Watch):
    """Watches a step on the CPU. With `keep`, it can then give a `replayer` of it."""

    def __init__(self, keep: bool) -> None:
        super().__init__(torch.device("cpu"), MAX_BYTES)
        self._keep = keep
        self._buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()
        self._steps: list[Step] = []

    def run[Result](self, step: Callable[[], Result]) -> Result:
        listener = fused("cpu").listener
        previous, listener.hear = listener.hear, self._launched
        try:
            return super().run(step)
        finally:
            listener.hear = previous

    def replayer[Result](self, result: Result) -> Callable[[], Result]:
        """A function that repeats the step and gives a copy of its `result`, which is then a temporary as any other."""
        views, copies = [self._view(x) for x in trees.tensors(result)], list[Tensor]()
        kinds = [type(x) for x in trees.tensors(result)]
        layout = trees.map_tensors(lambda x: x.new_empty(0), result)

        def copy_out(*sources: Tensor) -> Callable[[], object]:
            return lambda: copies.extend(map(Tensor.clone, sources))

        def replay() -> Result:
            try:
                self._program.run()
                return trees.with_tensors(layout, map(_as_kind, copies, kinds))
            finally:
                copies.clear()

        self._steps.append(Operator(copy_out, tuple(views), [], views, is_pure=False))
        return replay

    @functools.cached_property
    def _program(self) -> Program:
        """Made at the first replay: only then has the step let go of all its temporaries."""
        for storage, buffer in self._buffers.items():
            buffer.storage = storage
        steps, self._steps = self._steps, []
        return Program(steps)

    def _view(self, x: Tensor, is_own: bool = False) -> View:
        storage = x.untyped_storage()
        return View.of(x, self._buffers.setdefault(storage, Buffer(storage.nbytes(), None if is_own else storage)))

    def _add(self, steps: Sequence[Step]) -> None:
        self._steps += steps
        for x in (x for step in steps for x in step.writes):
            x.buffer.writes += 1

    def _launched(self, call: Call) -> None:
        if not self.repeatable:
            return
        self.use(list(tensors_in(call)))
        if self._keep:
            self._add([Launch.of(call, self._view)])

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, fresh: list[Tensor]) -> None:
        if func.namespace != "aten" or func.overloadpacket in _ADDRESS_MEMORY:
            self.obstacle = f"it calls {func}"
        if not self._keep:
            return
        new = [self._view(y, is_own=True) for y in fresh]
        if func.overloadpacket in _ALLOCATIONS or torch.Tag.inplace_view in func.tags:
            return
        if not (fresh or func._schema.is_mutable or result is None):  # the last are assertions
            return
        arguments = tree_map_only(Tensor, self._view, (args, kwargs, result))
        if func is aten.lift_fresh.default:  # a constant, which the step may go on to change
            func, arguments = aten.clone.default, ((View.constant(result.clone()),), {}, arguments[2])
        loops = [] if fused("cpu").unavailable() else as_loops(func, *arguments)
        self._add(loops or [_operator(func, arguments, new)])


def _as_kind(x: Tensor, kind: type[Tensor]) -> Tensor:
    return x if kind is Tensor else x.as_subclass(kind)


def _operator(func: Any, arguments: tuple[Any, ...], new: list[View]) -> Operator:
    """One that is not known to be pure may write to any of its arguments, as batch norm does."""
    reads = [x for x in tree_leaves(arguments[:2]) if isinstance(x, View)]
    is_known = torch.Tag.pointwise in func.tags or func.overloadpacket in _PURE
    is_pure = bool(new) and is_known and torch.Tag.nondeterministic_seeded not in func.tags
    bind = functools.partial(_repeat if new else _in_place, func)
    return Operator(bind, arguments, new if is_pure else new + reads, reads, is_pure)


def _in_place(func: Any, args: Any, kwargs: dict[str, Any], _: Any) -> Callable[[], object]:
    return functools.partial(func._op, *args, **kwargs)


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
