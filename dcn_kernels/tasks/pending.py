"""Results that wait to see whether the next op can be fused into them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dcn_kernels import internals
from dcn_kernels.tasks.axis import Unfusable
from dcn_kernels.tasks.blocks import Conv, Fresh, Normed, Rectified
from dcn_kernels.tasks.elementwise_blocks import Activated, RmsNormed, Scaled, Squares

Block = Conv | Normed | Rectified | Fresh | Scaled | Activated | Squares | RmsNormed

METADATA = frozenset(
    {
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda", "is_cpu")),
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
    }
)
"""What a network can ask of a pending tensor without its being computed."""


class Pending(Tensor):
    """Stands for the result of `block`, which is computed when anything needs its values."""

    block: Block
    value: Tensor | None
    compute: Callable[[Block], Tensor]
    modes: tuple[Any, ...]

    @staticmethod
    def of(block: Block, like: Tensor, dtype: torch.dtype, compute: Callable[[Block], Tensor]) -> Pending:
        pending = internals.placeholder(Pending, block.shape, like, dtype)
        pending.block, pending.value, pending.compute, pending.modes = block, None, compute, modes(like)
        return pending

    def resolve(self) -> Tensor:
        if self.value is None:
            (grad_enabled, *autocast), first = self.modes, self.block.x
            if autocast != list(modes(first.x if isinstance(first, Conv) else first)[1:]):
                raise Unfusable("autocast changed")
            with torch.set_grad_enabled(grad_enabled):
                self.value = self.compute(self.block)
            del self.block, self.compute
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA or func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]  # `capture` asks
            with internals.without_subclasses():
                return func(*args, **(kwargs or {}))
        return func(*resolved(args), **resolved(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unfusable(f"{func} was called from outside Python")


def modes(x: Tensor) -> tuple[Any, ...]:
    """Whether gradients are recorded, and autocast's dtype if it is on."""
    device = x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.is_grad_enabled(), torch.get_autocast_dtype(device) if autocast else None


def resolved(arguments: Any) -> Any:
    """A torch function's arguments, with values in place of pending tensors."""
    kind = type(arguments)
    if kind is Pending:
        return arguments.resolve()
    if kind is tuple or kind is list:
        return kind(map(resolved, arguments))
    if kind is dict:
        return {name: resolved(value) for name, value in arguments.items()}
    if isinstance(arguments, tuple | list) and Pending in map(type, arguments):  # a named tuple, given as a sequence
        return tuple(map(resolved, arguments))
    return arguments
