"""The Python state that a recorded step depends on. When any of it changes, the step is recorded again."""

from __future__ import annotations

import dis
import inspect
import operator
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels import backends, internals
from dcn_kernels.graphs.watch import Watch
from dcn_kernels.internals import address

Place = tuple[dict[Any, Any], Any]


class Surroundings:
    """Make it between the two watched calls of `step`, and call `step_ended` after the second.

    Without `uses_grads`, the step is known neither to read nor to set any tensor's `grad`.
    """

    def __init__(self, watch: Watch, step: Callable[..., Any], uses_grads: bool) -> None:
        self._watch, self._step, self._optimizers = watch, step, list(watch.optimizers)
        tables = [table for module, _ in watch.reads.values() for table in internals.tensor_tables(module)]
        own = [x for table in tables for _, x in table.items() if x is not None]
        self._tensors = list({*watch.leaves, *own})
        self._grads = {leaf: leaf.grad for leaf in watch.leaves} if uses_grads else {}
        self._new_grads: list[tuple[Tensor, Tensor | None]] = []
        self._holders: list[Any] = []
        self._names: list[Any] = []
        self._views: list[Any] = []
        self._before, self._bound = self._settings(), self._values()

    def step_ended(self) -> None:
        """Note the gradients that the step set, and what every attribute and variable that it reads is bound to."""
        self._new_grads = [(leaf, leaf.grad) for leaf, grad in self._grads.items() if leaf.grad is not grad]
        places = [(vars(module), name) for module, names in self._watch.reads.values() for name in names]
        functions = [self._step, *(table.get(name) for table, name in places)]
        places += [place for function in functions for place in self._variables(function)]
        self._holders, self._names = [table for table, _ in places], [name for _, name in places]
        attributes = (vars(module).get(name) for module, names in self._watch.reads.values() for name in names)
        containers = [*(x for x in attributes if isinstance(x, dict | list)), *(o.state for o in self._optimizers)]
        self._views += [x.values() if isinstance(x, dict) else x for x in containers]
        self._bound = self._values()

    def unchanged(self) -> bool:
        now = self._values()
        if len(now) != len(self._bound) or self._settings() != self._before:
            return False
        return all(map(operator.is_, now, self._bound)) or all(map(_same, now, self._bound))

    def restore_grads(self) -> None:
        for leaf, grad in self._new_grads:
            if leaf.grad is not grad:
                leaf.grad = grad

    def _values(self) -> list[Any]:
        return [*map(dict.get, self._holders, self._names), *chain(*self._views)]

    def _settings(self) -> list[object]:
        groups, device = [group for each in self._optimizers for group in each.param_groups], self._watch.device.type
        return [
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            backends.selected(),
            torch.get_num_threads() if device == "cpu" else _gpu_switches(),
            [
                (x.data_ptr(), x.shape, x.stride(), x.requires_grad, internals.has_gradient_hooks(x))
                for x in self._tensors
            ],
            [self._grad_read(leaf.grad) for leaf in self._grads],
            [id(each) if isinstance(each, Tensor | list) else each for group in groups for each in group.values()],
        ]

    def _grad_read(self, grad: Tensor | None) -> int | None:
        """All that matters of a gradient that the step finds: whether there is one, and where, if it uses it."""
        if grad is None:
            return None
        return address(grad) if grad.layout == torch.strided and address(grad) in self._watch.outside else 0

    def _variables(self, function: Any) -> Iterator[Place]:
        """The variables from outside that a function names, and those of their attributes and keys that it names."""
        function = function.func if isinstance(function, partial) else function
        owner, function = getattr(function, "__self__", None), getattr(function, "__func__", function)
        if not isinstance(function, FunctionType):
            return
        function = inspect.unwrap(function)
        operations = list(_operations(getattr(function, "__code__", None)))
        names = {each.argval for each in operations if each.opname == "LOAD_GLOBAL"}
        members = {each.argval for each in operations if each.opname.startswith("LOAD_") and type(each.argval) is str}
        cells = [_Cell(cell) for cell in getattr(function, "__closure__", None) or ()]
        self._views += cells
        yield from ((function.__globals__, name) for name in names)
        for value in (owner, *chain(*cells), *(function.__globals__.get(name) for name in names)):
            yield from _members(value, members, 3)


def _gpu_switches() -> tuple[object, ...]:
    """Those by which torch and the kernels choose what to launch."""
    cudnn: Any = torch.backends.cudnn
    precisions = torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision
    return *precisions, cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)


def _operations(code: CodeType | None) -> Iterator[dis.Instruction]:
    """Those of some code, and of the functions and comprehensions inside it."""
    if code is not None:
        yield from dis.get_instructions(code)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from _operations(inner)


def _members(value: Any, names: set[str], depth: int) -> Iterator[Place]:
    table = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    if depth and isinstance(table, dict) and not isinstance(value, Tensor | nn.Module | ModuleType):
        for name in names & table.keys():
            yield table, name
            yield from _members(table[name], names, depth - 1)


class _Cell:
    """A live view of a closure's variable."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def __iter__(self) -> Iterator[Any]:
        try:
            yield self._cell.cell_contents
        except ValueError:  # it has been deleted
            return
