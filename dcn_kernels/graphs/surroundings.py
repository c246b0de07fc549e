"""The Python state that a recorded step depends on. When any of it changes, the step is recorded again."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels import backends
from dcn_kernels.graphs.watch import Watch


class Surroundings:
    """Make it between the two watched calls of `step`, and call `step_ended` after the second."""

    def __init__(self, watch: Watch, step: Callable[..., Any]) -> None:
        self._leaves, self._modules, self._optimizers = watch.leaves, list(watch.modules), list(watch.optimizers)
        self._device, self._step = watch.device.type, step
        self._before = self._settings()
        self._grads: list[tuple[Tensor, Tensor | None]] = []
        self._views: list[Any] = []
        self._bound: list[Any] = []

    def step_ended(self) -> None:
        """Note the gradients that the step left on its leaves, and what every attribute and variable is bound to."""
        self._grads = [(leaf, leaf.grad) for leaf in self._leaves]
        functions = [self._step, *(x for module in self._modules for x in vars(module).values() if callable(x))]
        variables = [variable for function in functions for variable in _variables(function)]
        holders = [*self._modules, *(value for variable in variables for value in variable)]
        self._views = [*variables, *(view for each in holders for view in _contents(each, 2))]
        self._bound = list(chain(*self._views))

    def unchanged(self) -> bool:
        now = list(chain(*self._views))
        if len(now) != len(self._bound) or self._settings() != self._before:
            return False
        return all(map(operator.is_, now, self._bound)) or all(map(_same, now, self._bound))

    def restore_grads(self) -> None:
        for leaf, grad in self._grads:
            if leaf.grad is not grad:
                leaf.grad = grad

    def _settings(self) -> list[object]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(self._device) and torch.get_autocast_dtype(self._device),
            backends.selected(),
            torch.get_num_threads(),
            [module.training for module in self._modules],
            [(leaf.data_ptr(), leaf.requires_grad, leaf.grad is None) for leaf in self._leaves],
            [id(each) if isinstance(each, Tensor | list) else each for group in groups for each in group.values()],
        ]


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _contents(holder: Any, depth: int) -> Iterator[Any]:
    """Live views of what a module, a dict, a list or a plain settings object holds, `depth` levels down."""
    if isinstance(holder, nn.Module) or _is_plain(holder):
        holder = vars(holder)
    if isinstance(holder, dict | list):
        yield (view := holder.values() if isinstance(holder, dict) else holder)
        for member in view if depth > 1 else ():
            if isinstance(member, dict | list):
                yield from _contents(member, depth - 1)


def _is_plain(holder: Any) -> bool:
    """Whether an object holds only numbers and text, as parsed arguments and configurations do."""
    if callable(holder) or isinstance(holder, dict | list) or not hasattr(holder, "__dict__"):
        return False
    return all(isinstance(each, int | float | str | None) for each in vars(holder).values())


class _Variable:
    """A live view of one variable."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        try:
            yield self._read()
        except ValueError:  # it has been deleted
            return


def _variables(function: Any) -> Iterator[_Variable]:
    """The variables from outside that a function names."""
    function = getattr(function, "func" if isinstance(function, partial) else "__func__", function)
    if isinstance(function, FunctionType):
        for cell in function.__closure__ or ():
            yield _Variable(partial(getattr, cell, "cell_contents"))
        for name in function.__globals__.keys() & function.__code__.co_names:
            yield _Variable(partial(function.__globals__.get, name))
