"""Episodes whose samples are read from a dataset each time, so that its random transform varies."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .augment import as_inputs
from .draws import Draws
from .episodes import send
from .pool import ClassSource
from .source import Protocol


def random_state() -> object:
    """A value that changes whenever torch's, NumPy's or Python's global generator is used."""
    numpy: Any = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), numpy[1].tobytes(), numpy[2:], random.getstate()


class RereadSource(ClassSource):
    """`read(row)` runs under a seed from the episode, so an episode is still the same whenever it is drawn."""

    def __init__(
        self,
        protocol: Protocol,
        input_shape: tuple[int, ...],
        rows: Tensor,
        classes: Mapping[str, Sequence[int]],
        read: Callable[[int], Tensor],
    ) -> None:
        super().__init__(protocol, input_shape, rows, classes, partial(_read_rows, read))
        self.resident = False

    def _move(self, device: torch.device) -> bool:
        return False


def _read_rows(read: Callable[[int], Tensor], rows: Tensor, draws: Draws, name: str) -> Tensor:
    samples: list[Tensor] = []
    with _generators_restored():
        for task, seed in zip(rows.tolist(), draws.bits(f"{name} transform").tolist(), strict=True):
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            samples += map(read, task)
    return as_inputs(send(torch.stack(samples), rows.device)).unflatten(0, rows.shape)


@contextlib.contextmanager
def _generators_restored() -> Iterator[None]:
    numpy, python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(numpy)
        random.setstate(python)
