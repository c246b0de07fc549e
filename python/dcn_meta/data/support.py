"""A support folder and loose images, as inputs for a trained learner."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .copies import without_copies
from .episodes import Device
from .files import File, PathLike, existing
from .layouts import class_folders
from .preprocess import Preprocess


class Support(NamedTuple):
    """One task's examples `[N, ...]` and labels `[N]`; label i is the class `names[i]`."""

    x: Tensor
    y: Tensor
    names: list[str]


def load_images(paths: Iterable[PathLike], preprocess: Preprocess, device: Device = "cpu") -> Tensor:
    """Image files as inputs `[N, ...]`, exactly as evaluation episodes hold them."""
    files = [File((), str(existing(path))) for path in paths]
    if not files:
        raise ValueError("no images were given")
    preprocess.check_visible(files)
    return preprocess.finish(preprocess.read(files, device).to(device))


def load_support(folder: PathLike, preprocess: Preprocess, device: Device = "cpu") -> Support:
    """A folder for each of two or more classes, with any number of images in each. Names are sorted."""
    stored, labels, names = stored_support(folder, preprocess, device)
    return Support(preprocess.finish(stored.to(device)), labels.to(device), names)


def stored_support(folder: PathLike, preprocess: Preprocess, device: Device = "cpu") -> Support:
    """As `load_support`, but mapped from the cache in the form that `preprocess.finish` takes, however large it is."""
    root = existing(folder)
    classes = class_folders(root)
    for name, files in classes.items():
        if not files:
            raise ValueError(f"class {name!r} in {folder} has 0 images, but needs at least 1")
    if len(classes) < 2:
        raise ValueError(f"{folder} has one class folder, {next(iter(classes))!r}, but needs at least 2")
    classes = without_copies(root, classes, across_classes=False)
    files = [file for members in classes.values() for file in members]
    preprocess.check_visible(files)
    labels = [label for label, members in enumerate(classes.values()) for _ in members]
    return Support(preprocess.read_cached(root, files, device), torch.tensor(labels), list(classes))
