"""The private parts of torch that this package uses, each behind a name of ours."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import vmap as _vmap
from torch.utils import _python_dispatch, _pytree

_functorch: Any = torch._C._functorch
BatchNormBase = nn.modules.batchnorm._BatchNorm
weight_norm = torch._weight_norm
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
set_grad_mode = torch._C._set_grad_enabled
"""What a function mode sees of `no_grad` and its kin."""
without_subclasses = torch._C.DisableTorchFunctionSubclass

_returned_leaves: set[tuple[int, int]] = set()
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


def in_function_forward() -> bool:
    """Whether the code runs in an autograd Function's `forward`, which unlike `no_grad` turns off forward mode too."""
    return not torch._C._is_fwd_grad_enabled()  # type: ignore[attr-defined]


def overrides_functions(kind: Any) -> bool:
    """Whether torch would now call the `__torch_function__` of a tensor-like class."""
    is_disabled = kind.__torch_function__ is torch._C._disabled_torch_function_impl
    return torch._C._is_torch_function_enabled() and not is_disabled


def as_plain_mask(mask: Any, device: torch.device) -> Tensor:
    """The attention mask that `mask` means. The values of torch's `CausalBias` mean nothing."""
    return mask._materialize(device) if hasattr(mask, "_materialize") else mask


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def will_run(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to `node`."""
    key = torch._C._current_graph_task_id(), id(getattr(node, "variable", None))
    try:
        return key in _returned_leaves or torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it raises, slowly, for a leaf whose gradient `autograd.grad` returns
        if len(_returned_leaves) > 4096:
            _returned_leaves.clear()
        if hasattr(node, "variable"):
            _returned_leaves.add(key)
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


def replace_saved_tensor_hooks(hooks: tuple[Callable[..., Any], Callable[..., Any]]) -> None:
    """Puts these in place of the innermost `saved_tensors_hooks`, until that context ends."""
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def checkpoint_frame(hooks: tuple[Callable[..., Any], Callable[..., Any]]) -> Any:
    """The call of torch's `checkpoint` whose forward pass has these hooks, or None. It has a `recompute_fn`."""
    if not getattr(pack := hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    return dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))["frame"].cell_contents


def version(x: Tensor) -> int:
    """A count of the writes to `x` and its views."""
    return 0 if x.is_inference() else x._version


def placeholder(kind: Any, shape: Any, like: Tensor, dtype: torch.dtype) -> Any:
    """An instance of the tensor subclass `kind` that has no memory."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=like.device)


def vmap_scope(size: int) -> AbstractContextManager[int]:
    """Enters a `vmap` whose members draw different random numbers, and gives its level."""
    _vmap.lazy_load_decompositions()
    return _vmap.vmap_increment_nesting(size, "different")


def storage(x: Tensor) -> torch.UntypedStorage | None:
    """The memory behind `x`, whatever transforms wrap it."""
    while _functorch.is_functorch_wrapped_tensor(x):
        x = _functorch.get_unwrapped(x)
    return x.untyped_storage() if x.layout == torch.strided else None


def tensors_in(tree: Any) -> Iterator[Tensor]:
    """Those among an operator's arguments or results."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, tuple | list):
        for branch in tree:
            yield from tensors_in(branch)


def same_generator(a: torch.Generator, b: torch.Generator) -> bool:
    """The dispatcher may wrap one generator in several Python objects."""
    return a._cdata == b._cdata  # type: ignore[attr-defined]


def address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def tree_children(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The members of a container that torch knows, and a function that makes another like it."""
    children, spec = _pytree.tree_flatten(tree, is_leaf=lambda node: node is not tree)
    return None if spec.is_leaf() else (children, spec.unflatten)


def tensor_tables(module: nn.Module) -> tuple[Any, Any]:
    """A module's own parameters and buffers, as dicts that can be written to."""
    return module._parameters, module._buffers


PACKED_PROJECTION = "_in_projection_packed"
"""The function by which `multi_head_attention_forward` makes its queries, keys and values."""

RNN_CACHES = "_flat_weights", "_flat_weight_refs"
"""The attributes in which a recurrent layer lists its weights."""


def has_hooks(module: nn.Module, pre_hooks: bool = True) -> bool:
    """Whether `module` has hooks. Those that run before its forward count only with `pre_hooks`."""
    after = module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(after or (pre_hooks and module._forward_pre_hooks))


def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules."""
    return bool(nn.modules.module._has_any_global_hook())


def has_gradient_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks)


def conv_border(conv: nn.Conv2d) -> tuple[int, ...]:
    """A convolution's padding, as `torch.nn.functional.pad` takes it."""
    return tuple(conv._reversed_padding_repeated_twice)


def take_saved(ctx: Any) -> list[Any]:
    """A Function's saved tensors, in its backward pass. Unless the graph is retained, `ctx` lets go of them."""
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return saved


def node_number(node: Any) -> int:
    """A thread numbers the autograd nodes that it makes, in order. A leaf's node has the largest number."""
    return node._sequence_nr()


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def become(x: Tensor, other: Tensor) -> None:
    """Makes the Python object `x` stand for the tensor `other`, which is left unusable."""
    torch._C._swap_tensor_impl(x, other)


def is_observed() -> bool:
    """Whether a mode, a transform, a compiler or a hook on saved tensors follows what torch does."""
    modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    return bool(modes or transformed() or torch._C._is_tracing() or saved_tensor_hooks() or torch.is_anomaly_enabled())


def release_pool(device: torch.device, pool: Any) -> None:
    """After a broken capture, torch 2.11 leaves the allocator serving its pool, and so frees no cached memory."""
    with suppress(RuntimeError):  # there is no such pool left
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)


def negated_view(x: Tensor) -> Tensor:
    return torch._neg_view(x)


@contextmanager
def below_autograd() -> Iterator[None]:
    """Operators run as a dispatch mode sees them: with no graph, no version counters and no autocast."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        yield
