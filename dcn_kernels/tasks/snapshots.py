"""Noting what a computation can read or change besides its arguments, to undo it or to repeat it."""

from __future__ import annotations

import operator
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dcn_kernels import backends, internals
from dcn_kernels.tasks.weights import Place

exclusive = threading.RLock()
"""Held while a module has tensors that are not its own, so that other threads do not see them."""


class Attributes:
    """What some modules' attributes, parameters and buffers are bound to."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        tables = [table for module in modules for table in (vars(module), *internals.tensor_tables(module))]
        self._tables = [(table, table.copy()) for table in tables if isinstance(table, dict)]

    def _changed_tables(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        return [
            (table, before)
            for table, before in self._tables
            if len(table) != len(before) or not all(map(operator.is_, table.values(), before.values()))
        ]

    def unchanged(self) -> bool:
        return not self._changed_tables()

    def changes(self) -> list[Place]:
        """The places that have been bound to something else since."""
        return [place for table, before in self._changed_tables() for place in _rebound(table, before)]

    def restore(self) -> list[Place]:
        """Undoes the `changes`, and returns them."""
        undone = []
        for table, before in self._changed_tables():
            undone += _rebound(table, before)
            table.clear()
            table.update(before)
        return undone


def _rebound(table: dict[str, Any], before: dict[str, Any]) -> list[Place]:
    return [(table, key) for key, value in table.items() if not _same(value, before.get(key))]


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float) and a == b)


def is_state(place: Place) -> bool:
    """Whether a changed place may feed the next call, as a buffer or a counter does."""
    table, key = place
    is_attribute = "training" in table
    return not is_attribute or isinstance(table[key], int | float)


_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda own: own.bit_generator.state,
        lambda own, state: setattr(own.bit_generator, "state", state),
    ),
}
"""How to get and to set the state of each kind of random generator."""


def own_generators(modules: Iterable[nn.Module]) -> list[Any]:
    """The random generators among some modules' attributes."""
    tables = (vars(module) for module in modules if not _GENERATORS.keys().isdisjoint(map(type, vars(module).values())))
    return [x for table in tables for x in table.values() if type(x) in _GENERATORS]


def host_draws(generators: list[Any]) -> tuple[Any, ...]:
    """A value that changes whenever one of `generators` that is not torch's is used, or Python's or NumPy's own."""
    kind, keys, *rest = np.random.get_state()
    own = [pickle.dumps(each) for each in generators if type(each) is not torch.Generator]
    return random.getstate(), (kind, keys.tobytes(), *rest), own  # type: ignore[attr-defined]


class Circumstances:
    """A module's attributes, the random generators, autocast and the backend, as they are now."""

    def __init__(self, module: nn.Module, device: torch.device, may_draw: bool = True) -> None:
        """Without `may_draw`, the module is known to use no random generator but torch's global one."""
        self._module, self._device = module, device
        self.modules = list(module.modules())
        tables = (internals.tensor_tables(each)[0] for each in self.modules)
        self.parameters = list({id(x): x for table in tables for _, x in table.items() if x is not None}.values())
        self._attributes, self._backend = Attributes(self.modules), backends.selected()
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._versions = [(each, internals.version(each)) for each in self.parameters]
        self._generators = own_generators(self.modules) if may_draw else []
        self._states = [(own, _GENERATORS[type(own)][0](own)) for own in self._generators]
        self._draws, self._random = host_draws(self._generators) if may_draw else (), torch.get_rng_state()
        self._device_random = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    @contextmanager
    def again(self) -> Iterator[None]:
        """Returns to them for a while. Nothing that is drawn, or written to an attribute or a buffer, then lasts."""
        if any(internals.version(parameter) != version for parameter, version in self._versions):
            raise RuntimeError("a parameter was modified in place between the forward pass and its backward pass")
        with exclusive, ExitStack() as stack:
            stack.callback(Circumstances(self._module, self._device)._restore)
            self._restore()
            for module in self.modules:
                if isinstance(buffers := internals.tensor_tables(module)[1], dict):
                    buffers.update({name: x.clone() for name, x in buffers.items() if isinstance(x, Tensor)})
            stack.enter_context(backends.use_backend(self._backend))
            stack.enter_context(torch.autocast(self._device.type, *self._autocast))
            yield

    def _restore(self) -> None:
        self._attributes.restore()
        self.reseed()

    def reseed(self) -> bool:
        """Puts back the random generators alone. Returns whether any that is not torch's had been used."""
        if has_drawn := bool(self._draws) and host_draws(self._generators) != self._draws:
            python, (kind, keys, position, has_gauss, gauss), _ = self._draws
            random.setstate(python)
            np.random.set_state((kind, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
        for generator, state in self._states:
            _GENERATORS[type(generator)][1](generator, state)
        torch.set_rng_state(self._random)
        if self._device_random is not None:
            torch.get_device_module(self._device).set_rng_state(self._device_random, self._device)
        return has_drawn
