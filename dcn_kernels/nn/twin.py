"""A second tree of modules over the same tensors, whose layers can be swapped without touching the first."""

from __future__ import annotations

import copy
from types import MethodType
from typing import Any, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def alias(module: M) -> M:
    """Another object with the very attributes of `module`. Unlike `copy.copy`, it takes parametrised layers too."""
    other = object.__new__(type(module))
    vars(other).update(vars(module))
    return other


def twin(net: M) -> M:
    """A copy of `net` with its own modules, modes and hooks, and the same parameters and buffers.

    Each pair of modules shares the tables that hold those tensors, so moving or reloading one does so to both.
    """
    twins = {id(module): alias(module) for module in net.modules()}

    def redirect(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in twins:
            return MethodType(value.__func__, twins[id(value.__self__)])
        if type(value) in (list, tuple):
            items = [redirect(item) for item in value]
            return value if all(new is old for new, old in zip(items, value, strict=True)) else type(value)(items)
        if isinstance(value, dict):
            changed = {key: new for key, old in value.items() if (new := redirect(old)) is not old}
            if changed:
                value = copy.copy(value)
                value.update(changed)
        return twins.get(id(value), value)

    for module in twins.values():
        attributes = vars(module)
        attributes.pop("_compiled_call_impl", None)
        for name, value in attributes.items():
            own = isinstance(value, dict) and (name == "_modules" or (name.startswith("_") and "_hooks" in name))
            attributes[name] = redirect(copy.copy(value) if own else value)
    return redirect(net)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def behaves_as(module: nn.Module, stock: type[nn.Module]) -> bool:
    """Whether `module` is a `stock` layer, or of a subclass that computes the same thing from the same tensors."""
    kind = type(module)
    return (
        isinstance(module, stock)
        and "forward" not in vars(module)
        and all(getattr(kind, name, None) is getattr(stock, name, None) for name in _COMPUTATION)
    )


def label(name: str, module: nn.Module) -> str:
    """How errors refer to a module."""
    return f"{f'layer {name!r}' if name else 'the network'} ({type(module).__name__})"


_COMPUTATION = ("__call__", "forward", "_conv_forward", "_apply_instance_norm", "weight", "bias")
