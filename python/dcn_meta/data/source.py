"""The two interfaces of all data: a `TaskSet` has splits, and a `Source` is the endless episodes of one split."""

from __future__ import annotations

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .checks import check_choice, check_count
from .draws import Draws
from .episodes import Device, Episodes, send
from .preprocess import Preprocess

SPLITS = ("train", "val", "test")
_BLOCK_VALUES = 2**18  # what a CPU keeps in cache
_DEVICE_BLOCK_VALUES = 2**24  # on a GPU, a draw costs its launches whatever its size
_BLOCK_BATCHES = 128


@dataclass(frozen=True)
class Protocol:
    """Which episodes to draw. Shots and queries are per class; a regression task has one way."""

    split: str
    ways: int
    shots: int
    queries: int
    seed: int

    @property
    def training(self) -> bool:
        return self.split in ("train", "trainval")


class Source(ABC):
    """Episodes numbered from 0. Episode i depends on the seed, the split and i, and on nothing drawn before it."""

    def __init__(self, protocol: Protocol, input_shape: tuple[int, ...], regression_outputs: int | None = None) -> None:
        self.protocol = protocol
        self.ways, self.shots, self.queries = protocol.ways, protocol.shots, protocol.queries
        self.input_shape = input_shape
        self.classification = regression_outputs is None
        self.outputs = regression_outputs or protocol.ways
        self.device = torch.device("cpu")
        self.resident = True
        """Whether episodes are drawn on `device`, rather than on the host and then copied."""

    @abstractmethod
    def _draw(self, draws: Draws) -> Episodes:
        """The episodes of these random numbers, on `device`."""

    def _move(self, device: torch.device) -> bool:
        """Rebind this source's tensors to copies on `device`; False if the data stays on the host."""
        return True

    def to(self, device: Device) -> Source:
        """The same episodes, arriving on `device`. The data moves there too if it fits."""
        moved = copy.copy(self)
        moved.device = torch.device(device)
        moved.resident = moved._move(moved.device)
        return moved

    @property
    def _home(self) -> torch.device:
        return self.device if self.resident else torch.device("cpu")

    def _draws(self, index: Tensor) -> Draws:
        return Draws.of(self.protocol.seed, self.protocol.split, send(index, self._home))

    def at(self, index: Tensor) -> Episodes:
        """The episodes with these numbers. A CUDA graph can capture this if the source is resident."""
        if index.dim() != 1 or index.dtype != torch.int64 or not len(index):
            raise ValueError(f"index must be a non-empty int64 vector, not {index.dtype} {tuple(index.shape)}")
        return self._draw(self._draws(index))

    def _span(self, start: int, count: int) -> Tensor:
        check_count("start", start, 0)
        check_count("count", count, 1)
        return torch.arange(start, start + count, device=self._home)

    def batch(self, start: int, count: int) -> Episodes:
        """Episodes `start` to `start + count - 1`."""
        return self.at(self._span(start, count))

    def stream(self, count: int, start: int = 0, stride: int | None = None) -> Iterator[Episodes]:
        """`batch(start + n * stride, count)` for n = 0, 1, ...; small batches are drawn many at a time."""
        first = self._span(start, count)
        stride = count if stride is None else stride
        check_count("stride", stride, 1)
        values = count * self.ways * (self.shots + self.queries) * math.prod(self.input_shape)
        block_values = _BLOCK_VALUES if self._home.type == "cpu" else _DEVICE_BLOCK_VALUES
        batches = max(1, min(_BLOCK_BATCHES, block_values // values))
        index = (first + stride * torch.arange(batches, device=first.device)[:, None]).flatten()
        blocks = (self.at(index + offset) for offset in itertools.count(0, batches * stride))
        return itertools.chain.from_iterable(_batches(block, count) for block in blocks)


def _batches(block: Episodes, count: int) -> Iterator[Episodes]:
    return map(Episodes, *(tensor.split(count) for tensor in block.tensors()))


def lay_out(draws: Draws, items: Tensor, shots: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Deal `[T, ways, shots + queries, ...]` into a support set, class by class, and queries in random order.

    Returns support items, support labels, query items and query labels.
    """
    tasks, ways, each = items.shape[:3]
    queries = each - shots
    order = draws.permutation("query order", ways * queries)
    query = items[:, :, shots:].flatten(1, 2)
    query = query.gather(1, order.view(*order.shape, *[1] * (query.dim() - 2)).expand_as(query))
    labels = torch.arange(ways * shots, device=items.device) // shots
    return items[:, :, :shots].flatten(1, 2).contiguous(), labels.repeat(tasks, 1), query, order // queries


class TaskSet(ABC):
    """A data set, loaded once, that gives a `Source` for each split."""

    input_shape: tuple[int, ...]
    classification = True
    test_episodes = 1000
    """How many episodes the data set's protocol scores."""
    preprocess: Preprocess | None = None
    """How an image file becomes an input, if the data set was read from image files."""

    def default_queries(self, shots: int) -> int:
        return shots

    def episodes(
        self, split: str, *, ways: int = 5, shots: int = 1, queries: int | None = None, seed: int = 0
    ) -> Source:
        """The episodes of `train`, `val`, `test` or `trainval`. Shots and queries are per class.

        Regression ignores `ways`. Raises ValueError if the split has too few classes, or a class too few samples.
        """
        check_choice("split", split, (*SPLITS, "trainval"))
        if self.classification:
            check_count("ways", ways, 2)
        check_count("shots", shots, 1)
        queries = self.default_queries(shots) if queries is None else queries
        check_count("queries", queries, 1)
        return self._source(Protocol(split, ways if self.classification else 1, shots, queries, seed))

    @abstractmethod
    def _source(self, protocol: Protocol) -> Source: ...
