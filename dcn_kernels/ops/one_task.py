"""Calling the ops, which take a batch of tasks, from code that is written for one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

Function = Callable[..., Tensor]


def for_one_task(count: int) -> Callable[[Function], Function]:
    """Removes the task axis from a function's result and from its first `count` arguments.

    `dcn_kernels.tasks` calls the original, once for all its tasks.
    """

    def decorate(batched: Function) -> Function:
        @functools.wraps(batched)
        def function(*arguments: Any) -> Tensor:
            if has_torch_function(arguments):
                return handle_torch_function(function, arguments, *arguments)
            return batched(*(x[None] for x in arguments[:count]), *arguments[count:]).squeeze(0)

        function.for_tasks = batched, count  # type: ignore[attr-defined]
        return function

    return decorate
