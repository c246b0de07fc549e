"""Leaving out files that are copies of others, which would sit on both sides of a split or a task."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .cache import cached
from .files import File
from .layouts import ClassFiles


def without_copies(root: Path, classes: ClassFiles, across_classes: bool = True) -> ClassFiles:
    """Of files with the same bytes, only the first, in the order of `classes`."""
    files = [(name, file) for name, members in classes.items() for file in members]
    digests = cached(root, "digest", [file for _, file in files], _digests, "Looking for copies").numpy()
    firsts: dict[tuple[str, bytes], File] = {}
    kept: ClassFiles = {name: [] for name in classes}
    copies = []
    for (name, file), digest in zip(files, digests, strict=True):
        first = firsts.setdefault(("" if across_classes else name, digest.tobytes()), file)
        if first is file:
            kept[name].append(file)
        else:
            copies.append(f"{str(file)!r} is the same file as {str(first)!r}")
    if copies:
        warnings.warn(f"copies are left out, {len(copies)} in all: {copies[0]}", stacklevel=4)
    return kept


def _digests(files: Sequence[File]) -> Tensor:
    return torch.from_numpy(np.stack([np.frombuffer(_digest(file), np.uint8) for file in files]))


def _digest(file: File) -> bytes:
    digest = hashlib.sha256()
    try:
        with file.open() as stream:
            for block in iter(partial(stream.read, 2**20), b""):
                digest.update(block)
    except Exception as error:  # zipfile and its decompressors have their own kinds
        raise ValueError(f"cannot read image {file}: {error}") from error
    return digest.digest()
