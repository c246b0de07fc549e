"""An op's derivatives from its reference. They are plain PyTorch, so they have every further derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dcn_kernels import internals
from dcn_kernels.backends.call import Options
from dcn_kernels.ops.op import Op, Tensors


def vjp(
    function: Callable[..., Tensors], inputs: Tensors, needs: Sequence[bool], grads: Tensors
) -> list[Tensor | None]:
    """The gradients of the `inputs` that `needs` marks, from those of `function`'s outputs. None stands for zero."""
    wanted = {index: x for index, x in enumerate(inputs) if x is not None and needs[index]}

    def weighted(chosen: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = function(*(chosen.get(index, x) for index, x in enumerate(inputs)))
        pairs = [
            (y, grad.to(y.dtype)) for y, grad in zip(outputs, grads, strict=True) if y is not None and grad is not None
        ]
        return [y for y, _ in pairs], [grad for _, grad in pairs]

    if not wanted or all(grad is None for grad in grads):
        return [None] * len(inputs)
    if internals.transformed():
        _, pull_back, weights = torch.func.vjp(weighted, wanted, has_aux=True)  # type: ignore[misc]
        found = pull_back(weights)[0]
    else:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # An input may derive from another. Fresh views give partial derivatives all the same.
            wanted = {i: x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for i, x in wanted.items()}
            live = [pair for pair in zip(*weighted(wanted), strict=True) if pair[0].requires_grad]
        outputs, weights = [y for y, _ in live], [grad for _, grad in live]
        results = torch.autograd.grad(outputs, [*wanted.values()], weights, None, create_graph, allow_unused=True)
        found = dict(zip(wanted, results, strict=True))
    return [found.get(index) for index in range(len(inputs))]


def backward(op: Op, options: Options, needs: Sequence[bool], inputs: Tensors, grad: Tensor) -> list[Tensor | None]:
    def output(*tensors: Any) -> Tensors:
        dtype = torch.promote_types(tensors[0].dtype, torch.float32)  # as the kernels compute
        result = op.reference(*(None if x is None else x.to(dtype) for x in tensors), *options)
        return result[:1] if isinstance(result, tuple) else (result,)

    return vjp(output, inputs, needs, (grad,))


def double_backward(
    op: Op, options: Options, needs: Sequence[bool], inputs: Tensors, grad: Tensor, tangents: Tensors
) -> list[Tensor | None]:
    """The gradients of the inputs, then of `grad`; `needs` is in that order too."""

    def gradients(*tensors: Any) -> Tensors:
        return backward(op, options, [tangent is not None for tangent in tangents], tensors[:-1], tensors[-1])

    return vjp(gradients, (*inputs, grad), needs, tangents)
