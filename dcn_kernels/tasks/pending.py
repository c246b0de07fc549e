"""Results that wait to see whether the next op can be fused into them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dcn_kernels import internals
from dcn_kernels.tasks.axis import Unfusable
from dcn_kernels.tasks.blocks import Conv, Fresh, Normed, Rectified
from dcn_kernels.tasks.conv3d import Conv3d
from dcn_kernels.tasks.elementwise_blocks import Activated, RmsNormed, Scaled, Squares
from dcn_kernels.tasks.group_norms import GroupNormed
from dcn_kernels.tasks.scores import Scores
from dcn_kernels.tasks.transposed_conv import TransposedConv

_Layer = Conv | Conv3d | TransposedConv | Normed | GroupNormed
Block = _Layer | Rectified | Fresh | Scaled | Activated | Squares | RmsNormed | Scores

METADATA = frozenset(
    {
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda", "is_cpu")),
        *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
    }
)
"""What a network can ask of a pending tensor without its being computed."""


class Modes(NamedTuple):
    """What decides how an op runs, besides its arguments."""

    grad_enabled: bool
    autocast: torch.dtype | None
    inference: bool


class Pending(Tensor):
    """Stands for the result of `block`, which is computed when anything needs its values."""

    block: Block
    value: Tensor | None
    compute: Callable[[Block], Tensor]
    modes: Modes
    device_type: str

    @staticmethod
    def of(block: Block, like: Tensor, dtype: torch.dtype, compute: Callable[[Block], Tensor]) -> Pending:
        pending = internals.placeholder(Pending, block.shape, like, dtype)
        pending.block, pending.value, pending.compute, pending.modes = block, None, compute, modes(like)
        pending.device_type = like.device.type
        return pending

    def resolve(self) -> Tensor:
        if self.value is None:
            with _under(self.modes, self.device_type):
                self.value = self.compute(self.block)
            del self.block, self.compute
        return self.value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA or func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]  # `capture` asks
            return ask(func, args, kwargs or {})
        return func(*resolved(args), **resolved(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unfusable(f"{func} was called from outside Python")


def ask(question: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One of `METADATA`. A value that has been computed may since have been reshaped in place."""
    x, *rest = args
    with internals.without_subclasses():
        return question(x.value if type(x) is Pending and x.value is not None else x, *rest, **kwargs)


def modes(x: Tensor) -> Modes:
    return _modes_on(x.device.type)


def _modes_on(device: str) -> Modes:
    autocast = torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else None
    return Modes(torch.is_grad_enabled(), autocast, torch.is_inference_mode_enabled())


@contextmanager
def _under(wanted: Modes, device: str) -> Iterator[None]:
    now = _modes_on(device)
    with ExitStack() as stack:
        if wanted.inference != now.inference:
            stack.enter_context(torch.inference_mode(wanted.inference))
        if wanted.autocast != now.autocast:
            stack.enter_context(torch.autocast(device, wanted.autocast, wanted.autocast is not None))
        stack.enter_context(torch.set_grad_enabled(wanted.grad_enabled))
        yield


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
