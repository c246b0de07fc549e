"""The task axis, which `vmap` hides from a network and the kernels need."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from dcn_kernels import internals


class Unbatchable(Exception):
    """The tasks must run one after another."""


class Unfusable(Exception):
    """The network could tell that ops were fused, or that images are channels last. It must run without either."""


class SharedTarget(Exception):
    """The network may run if each task gets its own of the tensors that it makes and then fills."""


class TaskAxis:
    """Converts between a tensor as the network sees it and the same tensor in all the tasks, `[T, ...]`.

    Make it inside the `vmap` over `size` tasks. Without `size` there is no `vmap`, and one task.
    """

    def __init__(self, size: int | None = None) -> None:
        self.is_batched, self.size = size is not None, size or 1
        self._level: Any = internals.transform_level()

    def is_innermost(self) -> bool:
        """False inside a `torch.func` transform that the network has entered."""
        return internals.transform_level() == self._level

    def outside(self) -> AbstractContextManager[None]:
        """The context in which to work on the results of `take`."""
        return internals.OutsideTransform() if self.is_batched else nullcontext()

    def varies(self, *tensors: Tensor | None) -> bool:
        """Whether any of these differs among the tasks."""
        return self.is_batched and any(x is not None and self.held(x)[1] is not None for x in tensors)

    def held(self, x: Tensor) -> tuple[Tensor, int | None]:
        """The very tensor behind `x`, and its task axis if it has one."""
        return internals.unbatch(x, self._level) if self.is_batched else (x, None)

    def take(self, x: Any) -> Any:
        """`x` in every task, or None for None."""
        if x is None:
            return None
        x, axis = self.held(x)
        if axis is None:
            return x.expand(self.size, *x.shape) if self.size > 1 else x[None]
        return x.movedim(axis, 0) if axis else x

    def give(self, x: Tensor) -> Tensor:
        return internals.batch(x, self._level) if self.is_batched else x.squeeze(0)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """`[T, ...]` with `rank` axes after the tasks'."""
    return x if x.dim() > rank else with_rank(x.unsqueeze(1), rank)
