"""The private parts of torch that this package uses, each behind a name of ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_functorch: Any = torch._C._functorch
_TRACERS = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)

transforms_active = torch._C._are_functorch_transforms_active
"""Whether the code runs inside a `torch.func` transform."""
is_batched = _functorch.is_batchedtensor
is_legacy_batched = _functorch.is_legacy_batchedtensor
"""Whether a gradient is one of a batch, as with `is_grads_batched=True`."""


def forward_mode() -> bool:
    """Whether forward-mode AD is at work, through dual tensors or `torch.func.jvp`."""
    return torch.autograd.forward_ad._current_level >= 0


def transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def traced() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or fake tensors are following torch's ops. They cannot see a launch."""
    return (
        torch._C._is_tracing()
        or (torch._C._len_torch_dispatch_stack() > 0 and any(map(torch._C._get_dispatch_mode, _TRACERS)))
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def will_run(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to `node`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it raises for a leaf whose gradient `autograd.grad` returns
        return True


def transform_level() -> int | None:
    """The depth of the innermost `torch.func` transform, if there is one."""
    return _functorch.maybe_current_level()


def unbatch(x: Tensor, level: int) -> tuple[Tensor, int | None]:
    """What the `vmap` at `level` holds for `x`, and its batch axis if it has one."""
    return _functorch._unwrap_batched(x, level)


def batch(x: Tensor, level: int) -> Tensor:
    """`x` as the `vmap` at `level` sees it, with its first axis as the batch."""
    return _functorch._add_batch_dim(x, 0, level)


class OutsideTransform:
    """Suspends the innermost transform."""

    def __enter__(self) -> None:
        self._layer = _functorch.pop_dynamic_layer_stack()

    def __exit__(self, *_: object) -> None:
        _functorch.push_dynamic_layer_stack(self._layer)


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The innermost `saved_tensors_hooks`, as (pack, unpack)."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]


def version(x: Tensor) -> int:
    """A count of the writes to `x` and its views."""
    return 0 if x.is_inference() else x._version


def placeholder(kind: Any, shape: Any, like: Tensor, dtype: torch.dtype) -> Any:
    """An instance of the tensor subclass `kind` that has no memory."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=like.device)
