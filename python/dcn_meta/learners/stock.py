"""Learners that run no code but torch's and ours, so that their attributes alone say what they do."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from torch import nn

from dcn_kernels import internals
from dcn_kernels.tasks.snapshots import Attributes, own_generators

_HOMES = ("torch.nn.modules.", "torch.nn.functional", "dcn_kernels.", "dcn_meta.")


class Stock:
    """Such a learner, as it is now."""

    def __init__(self, learner: nn.Module) -> None:
        self._learner, self._parameters = learner, list(learner.parameters())
        self._attributes, self._outline = Attributes(learner.modules()), self._current_outline()

    @staticmethod
    def of(learner: nn.Module) -> Stock | None:
        """None if it has other code, or random generators of its own."""
        modules = list(learner.modules())
        code = (x for m in modules for x in (type(m), type(m).forward, *vars(m).values()) if callable(x))
        return Stock(learner) if all(map(_is_stock, code)) and not own_generators(modules) else None

    def unchanged(self) -> bool:
        return (
            self._attributes.unchanged()
            and self._current_outline() == self._outline
            and not internals.has_global_hooks()
        )

    def _current_outline(self) -> list[Any]:
        """What can change while every attribute stays bound to the same object."""
        modules = [(m, type(m).forward, internals.has_hooks(m)) for m in self._learner.modules()]
        return [modules, [each.requires_grad for each in self._parameters]]


def _is_stock(code: Any) -> bool:
    # `functools.wraps` gives a function another's `__module__`.
    home = code.__globals__.get("__name__") if isinstance(code, FunctionType) else getattr(code, "__module__", None)
    return str(home).startswith(_HOMES)
