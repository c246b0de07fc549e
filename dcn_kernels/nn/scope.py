"""How layers learn that their batch is T tasks, each with its own weights.

Tasks are folded into the batch axis, `[T*N, ...]`, so layers without parameters work as they are.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn


class _Active(threading.local):
    def __init__(self) -> None:
        self.scope: TaskScope | None = None


_active = _Active()


class Weights(NamedTuple):
    """A generated layer's weights in T tasks."""

    weight: Tensor
    """`[T, P, out, in]`, for P kernel positions."""
    bias: Tensor | None


@dataclass
class TaskScope:
    """One pass of a network over a batch of tasks: `with TaskScope(...): net(x.flatten(0, 1))`."""

    tasks: int
    samples: int
    """The samples of each task in the batch."""
    values: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """For each adapted parameter, its value in every task, `[T, ...]`."""
    support: int | None = None
    """How many of each task's samples, from the first, give the moments of per-task norms. None means all."""
    hidden: Mapping[nn.Module, Tensor] = field(default_factory=dict)
    """Each DCN layer's codes after `Decoder.hidden`."""
    choices: dict[nn.Module, Tensor] = field(default_factory=dict)
    """Each DCN layer's choice `[T, P, S]`. A layer that finds none here routes its input and adds it."""
    generated: Mapping[nn.Module, Weights] = field(default_factory=dict)
    """Each generated layer's weights."""
    contiguous: bool = False
    """Whether layers return contiguous tensors, as code that calls `view` needs, or leave them channels last."""
    _outer: TaskScope | None = field(default=None, init=False, repr=False)

    def __enter__(self) -> TaskScope:
        self._outer, _active.scope = _active.scope, self
        return self

    def __exit__(self, *_: object) -> None:
        _active.scope, self._outer = self._outer, None

    def adapts(self, *parameters: Tensor | None) -> bool:
        return bool(self.values) and any(parameter in self.values for parameter in parameters)

    def value(self, parameter: Tensor) -> Tensor:
        """The parameter in every task, `[T, ...]`, whether adapted or shared."""
        if self.adapts(parameter):
            return self.values[parameter]
        return parameter.expand(self.tasks, *parameter.shape)

    def optional(self, parameter: Tensor | None) -> Tensor | None:
        return None if parameter is None else self.value(parameter)

    def returned(self, y: Tensor) -> Tensor:
        """A layer's result in the memory layout that the network needs."""
        return y.contiguous() if self.contiguous else y

    def split(self, x: Tensor) -> Tensor:
        """`[T*N, ...] -> [T, N, ...]`"""
        if x.shape[0] % self.tasks:
            raise ValueError(
                f"a layer got a first axis of {x.shape[0]} in a batch of {self.tasks} tasks; keep the samples first"
            )
        return x.view(self.tasks, x.shape[0] // self.tasks, *x.shape[1:])


def current_scope() -> TaskScope:
    """The innermost open scope. Outside any, the batch is one task and nothing is adapted."""
    return _active.scope or TaskScope(1, 1, contiguous=True)
