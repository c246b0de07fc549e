"""A module's tensors by name, and lending it others."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from dcn_kernels import internals

Place = tuple[Any, str]
"""A dict that belongs to a module, and a key."""

_ABSENT = object()


def expand(net: nn.Module, tasks: int, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """Views `[tasks, ...]` of the named parameters or buffers of `net`. By default, of every trainable parameter."""
    if names is None:
        return {name: _for_tasks(each, tasks) for name, each in net.named_parameters() if each.requires_grad}
    owners = {name: name.rpartition(".") for name in names}
    return {name: _for_tasks(getattr(net.get_submodule(path), key), tasks) for name, (path, _, key) in owners.items()}


def _for_tasks(x: Tensor, tasks: int) -> Tensor:
    if x.dim() == 4:  # filters take the layout that `task_conv2d` reads, which updates then keep
        return _repeated(x.permute(2, 3, 0, 1).contiguous(), tasks).permute(0, 3, 4, 1, 2)
    return _repeated(x, tasks)


def _repeated(x: Tensor, tasks: int) -> Tensor:
    return x[None] if tasks == 1 else x.expand(tasks, *x.shape)  # the gradient of `expand` is a copy even then


def find_places(net: nn.Module, modules: Mapping[str, nn.Module], names: Collection[str]) -> list[tuple[Place, str]]:
    """Where `net` keeps each named parameter, buffer or attribute. A tied tensor has several places."""
    places: list[tuple[Place, str]] = []
    named: dict[int, str] = {}
    for name in names:
        path, _, key = name.rpartition(".")
        module = modules[path] if path in modules else net.get_submodule(path)
        table = next((table for table in internals.tensor_tables(module) if key in table), None)
        if table is None and not hasattr(module, key):
            raise ValueError(f"the network has no parameter, buffer or attribute {name!r}")
        if table is None or table[key] is None:
            places.append(((vars(module) if table is None else table, key), name))
        elif named.setdefault(id(table[key]), name) != name:
            raise ValueError(f"{name!r} and {named[id(table[key])]!r} are one tensor; give it under one name")
    for module in modules.values() if named else ():
        for table in internals.tensor_tables(module):
            places += [((table, key), named[id(x)]) for key, x in table.items() if id(x) in named]
    return places


class Assigned:
    """Puts values in places, and on exit puts back what was there."""

    def __init__(self, values: Iterable[tuple[Place, Any]]) -> None:
        self._values = list(values)

    def __enter__(self) -> None:
        self._before = [(table, key, table.get(key, _ABSENT)) for (table, key), _ in self._values]
        for (table, key), value in self._values:
            table[key] = value

    def __exit__(self, *_: object) -> None:
        for table, key, value in self._before:
            if value is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = value
