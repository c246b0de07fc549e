"""The inputs and outputs of T tasks.

They are a tree of tensors that all start with the task axis or, where the tasks differ in shape, a `TaskList` of T
trees. A tree is a tensor, or any nest of dicts, tuples, lists and dataclasses; its other leaves are constants.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dcn_kernels import internals

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


class TaskList(list):
    """One tree for each task."""


def _children(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The members of a container and a function that makes another like it, or None for a leaf."""
    kind = type(tree)
    if kind is dict:
        return list(tree.values()), lambda values: dict(zip(tree, values, strict=True))
    if kind in (tuple, list, TaskList):
        return list(tree), kind
    if isinstance(tree, (Tensor, *CONSTANTS)):
        return None
    if (found := internals.tree_children(tree)) or not dataclasses.is_dataclass(tree) or isinstance(tree, type):
        return found
    names = [field.name for field in dataclasses.fields(tree)]

    def rebuild(values: list[Any]) -> Any:
        other = copy.copy(tree)
        for name, value in zip(names, values, strict=True):
            object.__setattr__(other, name, value)
        return other

    return [getattr(tree, name) for name in names], rebuild


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    node = _children(tree)
    return tree if node is None else node[1]([map_tensors(function, child) for child in node[0]])


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Tensor) or (node := _children(tree)) is None:
        yield tree
    else:
        for child in node[0]:
            yield from leaves(child)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: Any, others: Iterable[Tensor]) -> Any:
    """`tree` with `others` in place of its tensors, in their order."""
    remaining = iter(others)
    return map_tensors(lambda _: next(remaining), tree)


def is_opaque(leaf: Any) -> bool:
    """Whether a leaf is an object that could hide tensors."""
    return not isinstance(leaf, (Tensor, *CONSTANTS))


def layout(tree: Any) -> Any:
    """All of a tree but its tensors' values. Trees with equal layouts can be stacked."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype, tree.device
    if (node := _children(tree)) is None:
        return id(tree) if is_opaque(tree) else tree
    return type(tree), tuple(tree) if isinstance(tree, Mapping) else None, *map(layout, node[0])


def as_tasks(x: Any) -> Any:
    """What a user passed, in one of the two forms. A list, or a dict of lists of tensors, has an item for each task."""
    if isinstance(x, list):
        return TaskList(dict(task) if isinstance(task, Mapping) else task for task in x)
    if not isinstance(x, Mapping):
        return x
    listed = {key for key, value in x.items() if isinstance(value, list) and value and isinstance(value[0], Tensor)}
    if not listed:
        return dict(x)
    count, rest = len(x[min(listed)]), {key: value for key, value in x.items() if key not in listed}
    if any(len(x[key]) != count for key in listed):
        raise ValueError(f"the lists {sorted(listed)} must each have an item for every task")
    return TaskList(own | {key: x[key][task] for key in listed} for task, own in enumerate(unstack(rest, count)))


def count_tasks(name: str, tree: Any) -> int | None:
    """How many tasks `tree` is of, or None if it has no tensor."""
    if isinstance(tree, TaskList):
        return len(tree)
    shapes = [x.shape for x in tensors(tree)]
    if any(not shape or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(f"every tensor in {name} must start with the task axis, got {[list(s) for s in shapes]}")
    return shapes[0][0] if shapes else None


def select(tree: Any, tasks: int | slice) -> Any:
    """One task, or some."""
    if isinstance(tree, TaskList):
        return tree[tasks] if isinstance(tasks, int) else TaskList(tree[tasks])
    if isinstance(tree, Tensor):
        return tree[tasks]
    node = _children(tree)
    return tree if node is None else node[1]([select(child, tasks) for child in node[0]])


def unstack(tree: Any, count: int) -> list[Any]:
    """Each task's tree."""
    if isinstance(tree, TaskList):
        return list(tree)
    if isinstance(tree, Tensor):
        return list(tree.unbind())
    if (node := _children(tree)) is None:
        return [tree] * count
    columns = [unstack(child, count) for child in node[0]]
    return [node[1]([column[task] for column in columns]) for task in range(count)]


def stack(trees: Sequence[Any], join: Callable[[list[Tensor]], Tensor] = torch.stack) -> Any:
    """The reverse of `unstack`. Whatever differs among the tasks, other than in value, becomes a `TaskList`."""
    first = trees[0]
    if isinstance(first, Tensor):
        alike = all(isinstance(x, Tensor) and x.dtype == first.dtype and x.dim() == first.dim() for x in trees)
        start = 0 if join is torch.stack else 1
        return join(list(trees)) if alike and len({x.shape[start:] for x in trees}) == 1 else TaskList(trees)
    nodes: list[Any] = [_children(tree) for tree in trees]
    if nodes[0] is None:
        return first if len({layout(tree) for tree in trees}) == 1 else TaskList(trees)
    kinds = {
        (type(tree), node and len(node[0]), tuple(tree) if isinstance(tree, Mapping) else None)
        for tree, node in zip(trees, nodes, strict=True)
    }
    if len(kinds) > 1:
        return TaskList(trees)
    return nodes[0][1]([stack(column, join) for column in zip(*(node[0] for node in nodes), strict=True)])


def is_stacked(tree: Any) -> bool:
    """Whether no part of `tree` is a `TaskList`."""
    if isinstance(tree, TaskList):
        return False
    return isinstance(tree, Tensor) or (node := _children(tree)) is None or all(map(is_stacked, node[0]))
