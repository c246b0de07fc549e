"""The description of an op, and its three orders on a fused backend, without autograd."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dcn_kernels.backends import fused
from dcn_kernels.backends.call import BACKWARD, DOUBLE_BACKWARD, FORWARD, Call, Options, Window

Tensors = Sequence[Tensor | None]
Shape = tuple[int, ...]
Couples = tuple[tuple[int, ...], ...]
"""For each input, the inputs with which its mixed second derivative can be non-zero. Empty means all with all."""

OPS: dict[str, Op] = {}


def _dense_per_task(tensor: Tensor) -> bool:
    """Whether `tensor` is contiguous after its first axis."""
    expected = 1
    for size, stride in zip(tensor.shape[:0:-1], tensor.stride()[:0:-1], strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def laid_out(x: Tensor | None, per_task: bool) -> Tensor | None:
    """Copy once, under autograd, what every order would otherwise copy again."""
    if x is None or x.is_contiguous() or (per_task and (x.stride(0) == 0 or _dense_per_task(x))):
        return x
    return x.contiguous()


def _dense(tensor: Tensor | None, per_task: bool) -> Tensor | None:
    """`tensor` in the layout that `Call` promises. What all tasks share is copied once."""
    if tensor is None:
        return None
    if tensor._is_zerotensor():  # autograd's zeros without memory, such as the derivative of a sign
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.is_contiguous() or (per_task and _dense_per_task(tensor)):
        return tensor
    if per_task and tensor.stride(0) == 0:
        return tensor[:1].contiguous().expand_as(tensor)
    return tensor.contiguous()


def _allocate(inputs: Tensors, needs: Sequence[bool]) -> list[Tensor | None]:
    return [x.new_empty(x.shape) if need and x is not None else None for x, need in zip(inputs, needs, strict=True)]


@dataclass(frozen=True, eq=False)
class Op:
    """An op with one differentiable output. Its first input and its output have the tasks as their first axis."""

    reference: Callable[..., Any]
    """The op in plain PyTorch, which also names it."""
    per_task: tuple[bool, ...]
    """For each input, whether its first axis is the tasks. The others are shared by all tasks."""
    shape: Callable[..., Shape]
    """The output's shape, from the arguments of `reference`."""
    _: KW_ONLY
    examples: Sequence[tuple[Sequence[Shape | None], Options]]
    """Small cases on which Triton's kernels are checked: the shapes of `reference`'s tensors, and its options."""
    saved_shape: Callable[..., Shape] | None = None
    """The shape of what the forward pass keeps for the derivatives, if anything."""
    couples: Couples | Callable[..., Couples] = ()
    """Where its second derivatives can be non-zero, or a function of the options that says so."""
    constant_inputs: tuple[int, ...] = ()
    """The inputs to which its kernels give no gradient. The reference runs if any of them needs one."""
    low_precision: bool = False
    """Whether autocast runs it in half precision, as it does matrix products."""

    def __post_init__(self) -> None:
        OPS[self.name] = self

    @cached_property
    def name(self) -> str:
        return self.reference.__name__

    @cached_property
    def _option_names(self) -> list[str]:
        parameters = list(inspect.signature(self.reference).parameters)[len(self.per_task) :]
        return [name for each in parameters for name in (Window._fields if each == "window" else (each,))]

    def _named(self, options: Options) -> dict[str, int | float]:
        return dict(zip(self._option_names, options, strict=False))  # the reference may have more, with defaults

    def allocate(self, inputs: Sequence[Any], options: Options) -> tuple[Tensor, Tensor | None]:
        """The output, which has the first input's dtype, and the saved tensor, which is at least float32."""
        first = inputs[0]
        output = first.new_empty(self.shape(*inputs, *options))
        if self.saved_shape is None:
            return output, None
        dtype = torch.float64 if first.dtype == torch.float64 else torch.float32
        return output, first.new_empty(self.saved_shape(*inputs, *options), dtype=dtype)

    def forward(self, backend: str, options: Options, inputs: Tensors) -> tuple[Tensor, Tensor | None]:
        output, saved = self.allocate(inputs, options)
        fused(backend).launch(Call(self.name, FORWARD, self._named(options), self._dense(inputs), saved, output))
        return output, saved

    def backward(
        self, backend: str, options: Options, needs: Sequence[bool], inputs: Tensors, saved: Tensor | None, grad: Tensor
    ) -> list[Tensor | None]:
        grads = _allocate(inputs, needs)
        read = self._dense(inputs), _dense(saved, False), None, _dense(grad, True), grads
        fused(backend).launch(Call(self.name, BACKWARD, self._named(options), *read))
        return grads

    def double_backward(
        self,
        backend: str,
        options: Options,
        needs: Sequence[bool],
        inputs: Tensors,
        saved: Tensor | None,
        grad: Tensor,
        tangents: Tensors,
    ) -> list[Tensor | None]:
        """The gradients of the inputs, then of `grad`; `needs` is in that order too."""
        needs = list(needs)
        for index, others in enumerate(self.couples(*options) if callable(self.couples) else self.couples):
            needs[index] = needs[index] and any(tangents[other] is not None for other in others)
        *grads, output = results = _allocate([*inputs, grad], needs)
        if any(needs):
            read = self._dense(inputs), _dense(saved, False), output, _dense(grad, True), grads, self._dense(tangents)
            fused(backend).launch(Call(self.name, DOUBLE_BACKWARD, self._named(options), *read))
        return results

    def _dense(self, inputs: Tensors) -> list[Tensor | None]:
        return list(map(_dense, inputs, self.per_task))
