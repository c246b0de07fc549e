"""Any `Op` as three chained autograd Functions: forward, backward and double backward.

What no kernel serves, a third derivative or forward mode, comes from differentiating the op's reference.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from dcn_kernels import internals
from dcn_kernels.backends.call import Options
from dcn_kernels.ops import unfused
from dcn_kernels.ops.op import Op, laid_out

_WORTH_ASKING = 1 << 17
"""Asking about a wanted leaf costs a C++ exception. That outweighs a small op, so one called on a leaf does not ask."""


class Plan:
    """What a Function needs besides tensors. It carries the backend to derivatives taken later or on other threads."""

    __slots__ = ("backend", "needs", "op", "options")

    def __init__(self, op: Op, backend: str, options: Options, needs: Sequence[bool] = ()) -> None:
        self.op, self.backend, self.options, self.needs = op, backend, options, needs

    def wanting(self, needs: Sequence[bool]) -> Plan:
        return Plan(self.op, self.backend, self.options, needs)


def _kinds(tensors: Sequence[Tensor | None]) -> list[object]:
    return [None if x is None else (x.shape, x.dtype, x.device) for x in tensors]


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.kinds = _kinds(tensors)
    ctx.save_for_backward(*tensors)


def _saved(ctx: Any) -> Sequence[Any]:
    """The saved tensors. A hook or an assignment to `.data` can change them, and a kernel would read past their end."""
    tensors = ctx.saved_tensors
    if _kinds(tensors) != ctx.kinds:
        raise RuntimeError(
            f"a tensor that {ctx.plan.op.name} saved for its gradient has another shape, dtype or device"
        )
    return tensors


def _wanted(ctx: Any, tensors: Sequence[Tensor | None]) -> list[bool]:
    """Which of a Function's tensor arguments lead to a gradient that the running backward pass was asked for.

    `needs_input_grad` alone ignores the `inputs` of `autograd.grad`, so it would have every inner step compute the
    gradients of all shared parameters.
    """
    needs = list(ctx.needs_input_grad[1:])
    if internals.transforms_active() or not internals.in_backward():
        return needs
    first: Any = tensors[0]
    if needs[0] and first.is_leaf and first.numel() < _WORTH_ASKING:
        return needs
    edges = iter(ctx.next_functions)
    for index, tensor in enumerate(tensors):
        if tensor is not None and (node := next(edges)[0]) is not None:
            needs[index] = internals.will_run(node)
    return needs


class _Batch(NamedTuple):
    """The rule for `torch.vmap`: more tasks where that is the same computation, a loop where it is not."""

    size: int
    dims: Sequence[int | None]
    tensors: Sequence[Tensor | None]

    def map(self, function: type[Function], plan: Plan, per_task: Sequence[bool], can_fold: bool) -> tuple[Any, Any]:
        if can_fold and all(own or dim is None for own, dim in zip(per_task, self.dims, strict=True)):
            folded = [self._fold(*each) for each in zip(self.tensors, self.dims, per_task, strict=True)]
            results = [y if y is None else y.unflatten(0, (self.size, -1)) for y in function.apply(plan, *folded)]
        else:
            runs = [function.apply(plan, *self._member(index)) for index in range(self.size)]
            results = [None if column[0] is None else torch.stack(column) for column in zip(*runs, strict=True)]
        return tuple(results), tuple(None if y is None else 0 for y in results)

    def _fold(self, x: Tensor | None, dim: int | None, per_task: bool) -> Tensor | None:
        if x is None or not per_task:
            return x
        return laid_out((x.expand(self.size, *x.shape) if dim is None else x.movedim(dim, 0)).flatten(0, 1), True)

    def _member(self, index: int) -> list[Tensor | None]:
        return [
            x if x is None or d is None else x.select(d, index) for x, d in zip(self.tensors, self.dims, strict=True)
        ]


def _only_per_task(plan: Plan) -> bool:
    """Whether no wanted gradient is a sum over tasks."""
    return all(own or not need for own, need in zip(plan.op.per_task, plan.needs, strict=False))


def _beyond_kernels(*grads: Tensor | None) -> bool:
    """Whether these incoming gradients may carry tangents, or are a batch that has no memory to launch on."""
    return internals.forward_mode() or any(x is not None and internals.is_legacy_batched(x) for x in grads)


class Forward(Function):
    """(plan, *inputs) -> (output, saved)"""

    @staticmethod
    def forward(plan: Plan, *inputs: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return plan.op.forward(plan.backend, plan.options, inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.plan, saved = inputs[0], output[1]
        ctx.set_materialize_grads(False)
        _save(ctx, *inputs[1:], saved)
        if saved is not None:
            ctx.mark_non_differentiable(saved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        *inputs, saved = _saved(ctx)
        needs = _wanted(ctx, inputs)
        if grad is None or not any(needs):
            return (None,) * (1 + len(inputs))
        if _beyond_kernels(grad):
            return None, *unfused.backward(ctx.plan.op, ctx.plan.options, needs, inputs, grad)
        return None, *apply(Backward, ctx.plan.wanting(needs), *inputs, grad, saved)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], plan: Plan, *inputs: Tensor | None) -> tuple[Any, Any]:
        return _Batch(info.batch_size, in_dims[1:], inputs).map(Forward, plan, plan.op.per_task, True)


class Backward(Function):
    """(plan, *inputs, grad, saved) -> the gradients of the inputs"""

    @staticmethod
    def forward(plan: Plan, *tensors: Any) -> tuple[Tensor | None, ...]:
        *inputs, grad, saved = tensors
        return tuple(plan.op.backward(plan.backend, plan.options, plan.needs, inputs, saved, grad))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.plan = inputs[0]
        ctx.set_materialize_grads(False)
        _save(ctx, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = _saved(ctx)
        if all(tangent is None for tangent in tangents):
            return (None,) * (1 + len(tensors))
        plan = ctx.plan.wanting(_wanted(ctx, tensors)[:-1])
        if _beyond_kernels(*tangents):
            return None, *DoubleBackward.reference(plan, *tensors, *tangents), None
        return None, *apply(DoubleBackward, plan, *tensors, *tangents), None

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], plan: Plan, *tensors: Tensor | None) -> tuple[Any, Any]:
        per_task = (*plan.op.per_task, True, True)
        return _Batch(info.batch_size, in_dims[1:], tensors).map(Backward, plan, per_task, _only_per_task(plan))


class DoubleBackward(Function):
    """(plan, *inputs, grad, saved, *tangents) -> the gradients of the inputs and of grad"""

    @staticmethod
    def forward(plan: Plan, *tensors: Any) -> tuple[Tensor | None, ...]:
        count = len(plan.op.per_task)
        inputs, (grad, saved), tangents = tensors[:count], tensors[count : count + 2], tensors[count + 2 :]
        return tuple(plan.op.double_backward(plan.backend, plan.options, plan.needs, inputs, saved, grad, tangents))

    @staticmethod
    def reference(plan: Plan, *tensors: Any) -> list[Tensor | None]:
        count = len(plan.op.per_task)
        inputs, grad, tangents = tensors[:count], tensors[count], tensors[count + 2 :]
        return unfused.double_backward(plan.op, plan.options, plan.needs, inputs, grad, tangents)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.plan = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reference = partial(DoubleBackward.reference, ctx.plan)
        return None, *unfused.vjp(reference, ctx.saved_tensors, ctx.needs_input_grad[1:], grads)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], plan: Plan, *tensors: Tensor | None) -> tuple[Any, Any]:
        per_task = (*plan.op.per_task, True, True, *plan.op.per_task)
        return _Batch(info.batch_size, in_dims[1:], tensors).map(DoubleBackward, plan, per_task, _only_per_task(plan))


def _without_transforms(function: Any) -> Any:
    """`function` with `setup_context` folded into `forward`, which spares a signature binding on every call."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = function.forward(*arguments)
        function.setup_context(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    return type(f"Fused{function.__name__}", (Function,), methods)


_PLAIN = {function: _without_transforms(function) for function in (Forward, Backward, DoubleBackward)}


def recording(tensors: Sequence[Tensor | None]) -> bool:
    """Whether autograd or a transform has to see an op on these."""
    return (
        torch.is_grad_enabled() and bool([x for x in tensors if x is not None and x.requires_grad])
    ) or internals.transformed()


def apply(function: Any, plan: Plan, *tensors: Tensor | None) -> Any:
    """`function.apply`, by the cheapest route that records what is being recorded."""
    if not recording(tensors):
        return function.forward(plan, *tensors)
    return (function if internals.transforms_active() else _PLAIN[function]).apply(plan, *tensors)
