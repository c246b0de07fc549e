"""A user's own samples: arrays, or a torch Dataset."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from .images import allocate, to_bytes, to_rgb
from .pool import ClassSource, RegressionSource
from .reread import RereadSource, random_state
from .source import Protocol, Source, TaskSet
from .splits import Groups, Splits, checked_splits, default_splits, group_rows, label_name, select

Given = Mapping[str, Iterable[object]]
_PROBES = 32


class ClassSet(TaskSet):
    """Stored samples in named classes, each of which belongs to one split."""

    classes: Splits
    """The class names of each split."""
    _groups: Groups
    _samples: Tensor

    def default_queries(self, shots: int) -> int:
        """15, or as many as the smallest class can spare."""
        counts = (len(self._groups[name]) for names in self.classes.values() for name in names)
        return max(1, min(15, min(counts, default=0) - shots))

    def _source(self, protocol: Protocol) -> Source:
        return ClassSource(
            protocol, self.input_shape, self._samples, select(self._groups, self.classes, protocol.split)
        )


class ClassArrays(ClassSet):
    """Classification from samples `x` `[N, ...]` and a label, a number or a string, for each.

    Samples become float32; uint8 images `[N, C, H, W]` stay compact and are scaled to [0, 1] as they are drawn.

    Args:
        classes: The labels of `train`, `val` and `test`. None splits them 64:16:20.
        min_classes: The least number of classes that such a split leaves in each part.
    """

    _read: Callable[[int], Tensor] | None = None
    """Gives a sample afresh. `_samples` then holds only their numbers."""

    def __init__(self, x: Any, labels: Iterable[object], classes: Given | None = None, min_classes: int = 5) -> None:
        self._samples = _values("x", x)
        self.input_shape = tuple(self._samples.shape[1:])
        self._groups = group_rows(_names("labels", labels, len(self._samples)))
        self.classes = (
            default_splits(self._groups, min_classes) if classes is None else checked_splits(classes, self._groups)
        )

    @classmethod
    def from_dataset(cls, dataset: Dataset, classes: Given | None = None, min_classes: int = 5) -> ClassArrays:
        """From `(sample, label)` pairs, where a sample is a tensor, an array or a PIL image.

        Each is read once and kept. If the dataset has a random transform, episodes read their items again instead.
        """
        before = random_state()
        samples, labels = [], []
        room = None
        for row, item in enumerate(_items(dataset)):
            if not isinstance(item, tuple | list) or len(item) < 2:
                raise ValueError(f"item {row} of the dataset must be a (sample, label) pair, not {type(item).__name__}")
            sample = _tensor(f"item {row}", item[0])
            if row == 0:
                first = sample
                room = None if isinstance(dataset, IterableDataset) else allocate(len(dataset), first)  # type: ignore[arg-type]
            if (sample.shape, sample.dtype) != (first.shape, first.dtype):
                raise ValueError(
                    f"item {row} of the dataset is {sample.dtype} {tuple(sample.shape)}, but item 0 is {first.dtype} "
                    f"{tuple(first.shape)}; give the dataset a transform that makes them alike"
                )
            if room is None:
                samples.append(sample.clone())
            else:
                room[row] = sample
            labels.append(item[1])
        if not labels:
            raise ValueError("the dataset is empty")
        x = torch.stack(samples) if room is None else room
        data, is_random = cls(x, labels, classes, min_classes), random_state() != before
        if room is not None:
            read = partial(_sample, dataset)
            # A transform with a generator of its own shows only in what it gives.
            if is_random or any(not torch.equal(read(row % len(x)), x[row % len(x)]) for row in range(_PROBES)):
                data._read, data._samples = partial(_checked_sample, read, data.input_shape), torch.arange(len(x))
        elif is_random:
            warnings.warn("an IterableDataset is read once, so a random transform in it is applied once", stacklevel=2)
        return data

    def _source(self, protocol: Protocol) -> Source:
        if self._read is None:
            return super()._source(protocol)
        classes = select(self._groups, self.classes, protocol.split)
        return RereadSource(protocol, self.input_shape, self._samples, classes, self._read)


class RegressionArrays(TaskSet):
    """Regression from samples `x` `[N, ...]`, targets `y` `[N]` or `[N, outputs]`, and the task that each is from.

    Args:
        tasks: The task ids of `train`, `val` and `test`. None splits them 64:16:20.
    """

    classification = False

    def __init__(self, x: Any, y: Any, task_ids: Iterable[object], tasks: Given | None = None) -> None:
        self._x, self._y = _values("x", x), _values("y", y)
        if len(self._y) != len(self._x) or self._y.dim() != 2:
            raise ValueError(f"y must be [{len(self._x)}] or [{len(self._x)}, outputs], not {list(np.shape(y))}")
        self.input_shape = tuple(self._x.shape[1:])
        self._groups = group_rows(_names("task_ids", task_ids, len(self._x)))
        self.tasks = (
            default_splits(self._groups, 1, "tasks") if tasks is None else checked_splits(tasks, self._groups, "task")
        )
        """The task ids of each split, as strings."""

    def _source(self, protocol: Protocol) -> Source:
        return RegressionSource(protocol, self._x, self._y, select(self._groups, self.tasks, protocol.split))


def _items(dataset: Any) -> Iterator[Any]:
    return iter(dataset) if isinstance(dataset, IterableDataset) else (dataset[row] for row in range(len(dataset)))


def _sample(dataset: Dataset, row: int) -> Tensor:
    return _tensor(f"item {row}", dataset[row][0])


def _checked_sample(read: Callable[[int], Tensor], shape: tuple[int, ...], row: int) -> Tensor:
    sample = _values(f"item {row}", read(row)[None])[0]
    if sample.shape != shape:
        raise ValueError(f"item {row} of the dataset is now {tuple(sample.shape)}, but its samples were {shape}")
    return sample


def _tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    if isinstance(values, Image.Image):
        return to_bytes(to_rgb(values))
    try:
        return torch.from_numpy(np.require(np.asarray(values), requirements=("C", "W")))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers") from error


def _values(name: str, values: Any) -> Tensor:
    x = _tensor(name, values)
    if not x.dim() or not x.numel() or x.is_complex():
        raise ValueError(f"{name} must be real, [samples, ...] and not empty, got {x.dtype} {tuple(x.shape)}")
    if x.dtype == torch.uint8 and x.dim() == 4:
        return x
    x = x.float()[:, None] if x.dim() == 1 else x.float()
    finite = torch.stack(x.flatten(1).aminmax(dim=1)).isfinite().all(0)
    if not finite.all():
        raise ValueError(f"{name} has a NaN or infinite value in row {int(finite.int().argmin())}")
    return x


def _names(name: str, labels: Any, count: int) -> list[str]:
    labels = labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels
    names = [label_name(label, f"{name}[{row}]") for row, label in enumerate(labels)]
    if len(names) != count:
        raise ValueError(f"{name} has {len(names)} entries, but x has {count} samples")
    return names
