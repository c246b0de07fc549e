"""Learners that run no code but torch's and ours, so that their attributes alone say what they do."""

from __future__ import annotations

import functools
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels import internals
from dcn_kernels.tasks.snapshots import Attributes, own_generators

_LAYERS = ("torch.nn.modules.", "torch.nn.functional", "dcn_kernels.", "dcn_meta.")
_UNPATCHED = {"torch", "dcn_kernels", "dcn_meta", "builtins", "abc", "collections", "contextlib", "typing"}
_UNPATCHED |= {"warnings", "_py_warnings"}
_DECORATORS = staticmethod, type(functools.cache(print))


class Stock:
    """Such a learner, and the code that it calls, as they are now."""

    def __init__(self, learner: nn.Module) -> None:
        self._learner, modules = learner, list(learner.modules())
        tables = (table for module in modules for table in (vars(module), *internals.tensor_tables(module)))
        values = (x for table in tables for x in table.values())
        self._tensors = [x for x in values if isinstance(x, Tensor) and x.layout == torch.strided]
        self._namespaces = _namespaces(modules)
        self._attributes, self._outline = Attributes(modules), self._current_outline()

    @staticmethod
    def of(learner: nn.Module) -> Stock | None:
        """None if it runs other code, or has random generators of its own."""
        modules = list(learner.modules())
        own = (x for module in modules for x in (type(module), *vars(module).values()) if callable(x))
        if (
            not all(_home(x).startswith(_LAYERS) for x in own)
            or own_generators(modules)
            or internals.has_global_hooks()
        ):
            return None
        called = (x for names in _namespaces(modules) for x in names.values() if callable(x))
        return Stock(learner) if all(_is_unpatched(_home(x)) for x in called) else None

    def unchanged(self) -> bool:
        return self._attributes.unchanged() and self._current_outline() == self._outline

    def _current_outline(self) -> list[Any]:
        """What can change while every attribute stays bound to the same object."""
        return [
            internals.has_global_hooks(),
            [(module, type(module), internals.has_hooks(module)) for module in self._learner.modules()],
            [(x.data_ptr(), x.shape, x.stride(), x.dtype, x.requires_grad) for x in self._tensors],
            [list(names.values()) for names in self._namespaces],
        ]


def _namespaces(modules: list[nn.Module]) -> list[Any]:
    """Where a patch could change what the modules do."""
    return list(map(vars, (torch, fn, Tensor, *{kind for module in modules for kind in type(module).__mro__})))


def _home(code: Any) -> str:
    """The module that defines it or, under a decorator of torch's or Python's, what it wraps.

    `functools.wraps` can give it the `__module__` of another.
    """
    if isinstance(code, MethodType):
        return _home(code.__func__)
    if isinstance(code, FunctionType):
        home = str(code.__globals__.get("__name__"))
    else:
        home = (code if isinstance(code, type) else type(code)).__module__
    is_decorator = isinstance(code, _DECORATORS) or (isinstance(code, FunctionType) and _is_unpatched(home))
    return _home(code.__wrapped__) if is_decorator and hasattr(code, "__wrapped__") else home


def _is_unpatched(home: str) -> bool:
    return home.partition(".")[0] in _UNPATCHED
