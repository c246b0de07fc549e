"""Dividing classes, or regression tasks, among the splits."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from .cache import cache_folder, lock, slot
from .checks import check_count
from .draws import stable_hash
from .source import SPLITS

Splits = dict[str, list[str]]
Groups = dict[str, list[int]]


def label_name(label: object, where: str) -> str:
    """A label as text, the same for 3, 3.0 and `tensor([3])`."""
    if isinstance(label, Tensor | np.ndarray | np.generic):
        label = label.tolist()
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if not isinstance(label, str | int):
        raise ValueError(f"{where} must be a whole number or a string, not {label!r:.40}")
    return str(label)


def group_rows(names: Iterable[str]) -> Groups:
    """The positions of each name."""
    groups: Groups = {}
    for row, name in enumerate(names):
        groups.setdefault(name, []).append(row)
    return groups


def _shuffled(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (stable_hash("split", name), name))


def cut(names: Iterable[str], val: int, test: int) -> Splits:
    """Splits of these sizes, from a fixed shuffle that depends on the names alone and not on their order."""
    order = _shuffled(names)
    return {"train": sorted(order[val + test :]), "val": sorted(order[test : val + test]), "test": sorted(order[:test])}


def default_splits(names: Collection[str], least: int, noun: str = "classes") -> Splits:
    """64%, 16% and 20% of the names, adjusted so that each split has at least `least`."""
    check_count("min_classes", least, 1)
    if len(names) < 3 * least:
        raise ValueError(
            f"found {len(names)} {noun}, but need {3 * least}: {least} each for training, validation and testing"
        )
    return cut(names, max(least, round(0.16 * len(names))), max(least, round(0.2 * len(names))))


def lasting_splits(root: Path, names: Collection[str], least: int) -> Splits:
    """`default_splits` of a folder's classes, except that each stays in the split that it was first given.

    That takes a record, since no rule on the names alone can both keep them in place and fill every split.
    """
    fresh = default_splits(names, least, f"class folders in {root}")
    name = slot(root, ("splits", least))
    path = cache_folder() / "splits" / f"{name}.json"
    try:
        with lock(name):
            homes = _recorded(path)
            splits = _extended(homes, fresh)
            if any(len(part) < least for part in splits.values()):
                warnings.warn(f"{root} has lost classes, so it is split anew: trained classes may move", stacklevel=3)
                homes, splits = {}, fresh
            if not homes.keys() >= set(names):
                path.parent.mkdir(exist_ok=True)
                partial = path.with_suffix(".partial")
                partial.write_text(json.dumps(homes | {name: split for split in SPLITS for name in splits[split]}))
                partial.replace(path)
            return splits
    except OSError as error:
        warnings.warn(f"cannot record the split in {path.parent} ({error}); keep `classes` yourself", stacklevel=3)
        return _extended(_recorded(path), fresh)


def _recorded(path: Path) -> dict[str, str]:
    try:
        return {name: split for name, split in json.loads(path.read_bytes()).items() if split in SPLITS}
    except (OSError, ValueError, AttributeError):
        return {}


def _extended(homes: Mapping[str, str], fresh: Splits) -> Splits:
    """The names of `fresh`, each in its home. Those without one fill the splits up to the sizes of `fresh`."""
    names = _shuffled(name for part in fresh.values() for name in part)
    splits = {split: [name for name in names if homes.get(name) == split] for split in SPLITS}
    for name in (name for name in names if name not in homes):
        splits[next((each for each in ("test", "val") if len(splits[each]) < len(fresh[each])), "train")].append(name)
    return {split: sorted(part) for split, part in splits.items()}


def checked_splits(given: Mapping[str, Iterable[object]], names: Collection[str], noun: str = "class") -> Splits:
    """Raises if a name is unknown or in two splits. A split that is left out is empty."""
    home: dict[str, str] = {}
    for split, members in given.items():
        if split not in SPLITS:
            raise ValueError(f"the splits are train, val and test, not {split!r}")
        for name in (label_name(member, f"a {noun} of the {split} split") for member in members):
            if name not in names:
                raise ValueError(f"{noun} {name!r} of the {split} split is not in the data")
            if home.setdefault(name, split) != split:
                raise ValueError(f"{noun} {name!r} is in both the {home[name]} and the {split} split")
    return {split: sorted(name for name in home if home[name] == split) for split in SPLITS}


def select(groups: Mapping[str, Sequence[int]], splits: Splits, split: str) -> dict[str, Sequence[int]]:
    """The groups of one split, or of `trainval`."""
    names = sorted(splits["train"] + splits["val"]) if split == "trainval" else splits[split]
    return {name: groups[name] for name in names}
