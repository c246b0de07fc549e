"""Episodes drawn from stored samples that are grouped by class, or by task."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .augment import as_inputs
from .draws import Draws
from .episodes import Episodes, send
from .source import Protocol, Source, lay_out

Transform = Callable[[Tensor, Draws, str], Tensor]
"""Turns stored samples `[T, N, ...]` into inputs. It is given random numbers and a stream name, and never a label."""


def fits(size: int, device: torch.device) -> bool:
    """Whether this many bytes take at most a quarter of the device's free memory, leaving the rest to training."""
    return device.type != "cuda" or size <= torch.cuda.mem_get_info(device)[0] // 4


def check_sizes(groups: Mapping[str, Sized], need: int, why: str, noun: str = "class", unit: str = "samples") -> None:
    """Raise, naming the smallest group, unless each has at least `need` members."""
    short = sorted((len(members), name) for name, members in groups.items() if len(members) < need)
    if short:
        count, name = short[0]
        others = f"; {len(short)} in all are too small" if short[1:] else ""
        raise ValueError(f"{noun} {name!r} has {count} {unit}, but an episode needs {need} ({why}){others}")


@dataclass(frozen=True)
class Pool:
    """The groups of one split. Group g is `samples[rows[starts[g] : starts[g] + counts[g]]]`."""

    samples: Tensor
    targets: Tensor | None
    rows: Tensor
    starts: Tensor
    counts: Tensor

    @classmethod
    def of(
        cls,
        samples: Tensor,
        groups: Mapping[str, Sequence[int]],
        protocol: Protocol,
        targets: Tensor | None = None,
    ) -> Pool:
        """Raises unless every group can fill an episode."""
        why = f"{protocol.shots} shots + {protocol.queries} queries"
        check_sizes(groups, protocol.shots + protocol.queries, why, "class" if targets is None else "task")
        counts = torch.tensor([len(rows) for rows in groups.values()], dtype=torch.int64)
        rows = torch.tensor(list(itertools.chain.from_iterable(groups.values())), dtype=torch.int64)
        return cls(samples, targets, rows, counts.cumsum(0) - counts, counts)

    def to(self, device: torch.device) -> Pool:
        """This split's samples on `device`, or on the host if they do not fit."""
        if self.samples.device == device:
            return self
        if not fits(len(self.rows) * self.samples[0].nbytes, device):
            return self.to(torch.device("cpu"))
        return replace(
            self,
            samples=self.samples[self.rows].to(device),
            targets=None if self.targets is None else self.targets[self.rows].to(device),
            rows=torch.arange(len(self.rows), device=device),
            starts=self.starts.to(device),
            counts=self.counts.to(device),
        )

    def pick(self, draws: Draws, groups: Tensor, count: int) -> Tensor:
        """Rows of `count` distinct samples of each group: `[T, G] -> [T, G, count]`."""
        within = draws.distinct("samples", self.counts[groups][..., None], groups.shape[1], count)
        return self.rows[self.starts[groups][..., None] + within]


def take(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]`, copying whole rows at a time."""
    return values.index_select(0, rows.flatten()).unflatten(0, rows.shape)


class PoolSource(Source):
    """A source over stored samples."""

    _pool: Pool

    def _move(self, device: torch.device) -> bool:
        self._pool = self._pool.to(device)
        return self._pool.samples.device.type == device.type


class ClassSource(PoolSource):
    """Distinct classes in random order, and distinct samples of each."""

    def __init__(
        self,
        protocol: Protocol,
        input_shape: tuple[int, ...],
        samples: Tensor,
        classes: Mapping[str, Sequence[int]],
        transform: Transform = as_inputs,
    ) -> None:
        super().__init__(protocol, input_shape)
        if len(classes) < self.ways:
            raise ValueError(
                f"the {protocol.split} split has {len(classes)} classes, but {self.ways}-way episodes need {self.ways}"
            )
        self._pool = Pool.of(samples, classes, protocol)
        self._transform = transform

    @property
    def sample_count(self) -> int:
        return len(self._pool.rows)

    @property
    def class_count(self) -> int:
        return len(self._pool.counts)

    def classes(self, start: int, count: int) -> Tensor:
        """The class behind each label of `batch(start, count)`: `[T, ways]`, each below `class_count`."""
        return send(self._identities(self._draws(self._span(start, count))), self.device)

    def _identities(self, draws: Draws) -> Tensor:
        return self._classes(draws)

    def _classes(self, draws: Draws) -> Tensor:
        return draws.distinct("classes", len(self._pool.counts), self.ways)

    def _samples(self, rows: Tensor, classes: Tensor, labels: Tensor) -> Tensor:
        return take(self._pool.samples, rows)

    def _rows(self, draws: Draws, classes: Tensor) -> Tensor:
        return self._pool.pick(draws, classes, self.shots + self.queries)

    def _draw(self, draws: Draws) -> Episodes:
        classes = self._classes(draws)
        support, support_y, query, query_y = lay_out(draws, self._rows(draws, classes), self.shots)
        stored = Episodes(
            self._samples(support, classes, support_y), support_y, self._samples(query, classes, query_y), query_y
        ).to(self.device)
        draws = Draws(send(draws.keys, self.device))
        return replace(
            stored,
            support_x=self._transform(stored.support_x, draws, "support"),
            query_x=self._transform(stored.query_x, draws, "query"),
        )


class RegressionSource(PoolSource):
    """One task an episode, and distinct samples of it."""

    def __init__(self, protocol: Protocol, x: Tensor, y: Tensor, tasks: Mapping[str, Sequence[int]]) -> None:
        super().__init__(protocol, tuple(x.shape[1:]), regression_outputs=y.shape[1])
        if not tasks:
            raise ValueError(f"the {protocol.split} split has no tasks")
        self._pool = Pool.of(x, tasks, protocol, y)

    def _draw(self, draws: Draws) -> Episodes:
        pool = self._pool
        assert pool.targets is not None
        rows = pool.pick(draws, draws.integers("task", len(pool.counts), 1), self.shots + self.queries)[:, 0]
        support, query = rows[:, : self.shots], rows[:, self.shots :]
        return Episodes(
            as_inputs(take(pool.samples, support)),
            take(pool.targets, support),
            as_inputs(take(pool.samples, query)),
            take(pool.targets, query),
        ).to(self.device)
