"""Decoded images and features, kept between runs as plain arrays."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .files import File

_VERSION = 1
"""Raised whenever a change to decoding changes the arrays."""
_WORTH_A_NOTICE = 1000


def cache_folder() -> Path:
    """`$DCN_CACHE`, or else the user's cache folder."""
    if folder := os.environ.get("DCN_CACHE"):
        return Path(folder).expanduser()
    import pooch

    return Path(pooch.os_cache("dcn-kernels"))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def cached(root: Path, recipe: object, files: Sequence[File], compute: Callable[[], Tensor]) -> Tensor:
    """`compute()`, which applies `recipe` to `files`, mapped from disk if neither has changed since it last ran.

    There is one entry for each root and recipe: a new one replaces the last.
    """
    slot = _digest((str(root.resolve()), recipe))
    content = _digest((_VERSION, [(file.parts, file.stamp) for file in files]))
    path = cache_folder() / "arrays" / f"{slot}-{content}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return _read(path)
    if len(files) >= _WORTH_A_NOTICE:
        print(f"Preparing {len(files):,} images; later runs will find them in the cache", file=sys.stderr, flush=True)
    values = compute()
    try:
        _write(path, values)
        for old in set(path.parent.glob(f"{slot}-*.npy")) - {path}:
            old.unlink(missing_ok=True)
        return _read(path)
    except OSError as error:
        warnings.warn(f"cannot cache data in {path.parent} ({error}); set DCN_CACHE to another folder", stacklevel=2)
        return values


def _read(path: Path) -> Tensor:
    return torch.from_numpy(np.load(path, mmap_mode="c", allow_pickle=False))


def _write(path: Path, values: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            np.save(stream, values.numpy(), allow_pickle=False)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
