"""Decoded images and features, kept between runs as plain arrays."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from rich.console import Console
from rich.progress import track
from torch import Tensor

from .files import File
from .images import check_room

Compute = Callable[[Sequence[File]], Tensor]
"""Gives a row for each file, whatever the other files are."""

_VERSION = 1
"""Raised whenever a change to decoding changes the arrays."""
_CHUNK = 128
_DIGITS = 24
_WORTH_A_NOTICE = 1000


def cache_folder() -> Path:
    """`$DCN_CACHE`, or else the user's cache folder."""
    if folder := os.environ.get("DCN_CACHE"):
        return Path(folder).expanduser()
    import pooch

    return Path(pooch.os_cache("dcn-kernels"))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:_DIGITS]


def slot(root: Path, recipe: object) -> str:
    """The name under which something is kept of the data at `root`."""
    return _digest((str(root.resolve()), recipe))


def lock(name: str) -> FileLock:
    """Held while a slot is written. The system frees it however its process ends."""
    folder = cache_folder() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / name)


def cached(root: Path, recipe: object, files: Sequence[File], compute: Compute, activity: str) -> Tensor:
    """`compute(files)`, which applies `recipe`, mapped from disk. Only new and changed files are computed.

    There is one entry for each root and recipe: a new one replaces the last.
    """
    name, folder = slot(root, recipe), cache_folder() / "arrays"
    keys = [_digest((_VERSION, file.parts, file.stamp)) for file in files]
    path = folder / f"{name}-{_digest(keys)}.npy"
    _clear_abandoned(folder)
    if (values := _read(path)) is not None:
        return values
    try:
        folder.mkdir(exist_ok=True, parents=True)
        with lock(name):
            if (values := _read(path)) is None:  # or another process wrote it while this one waited
                earlier = list(folder.glob(f"{name}-*.npy"))
                _write(path, keys, _chunks(files, keys, _rows(earlier), compute, activity))
                for old in set(earlier) - {path}:
                    old.unlink(missing_ok=True)
                values = _read(path)
    except OSError as error:
        warnings.warn(f"cannot cache data in {folder} ({error}); set DCN_CACHE to another folder", stacklevel=2)
    return torch.cat(list(_chunks(files, keys, {}, compute, activity))) if values is None else values


def _clear_abandoned(folder: Path) -> None:
    for partial in folder.glob("*.partial"):
        with contextlib.suppress(OSError), lock(partial.name[:_DIGITS]).acquire(timeout=0):
            partial.unlink()


def _chunks(
    files: Sequence[File], keys: list[str], known: dict[str, np.ndarray], compute: Compute, activity: str
) -> Iterator[Tensor]:
    """Every file's row, a few at a time."""
    new = sum(key not in known for key in keys)
    console = Console(stderr=True)
    if new >= _WORTH_A_NOTICE and not console.is_terminal:
        print(f"{activity}: {new:,} images; later runs will find them in the cache", file=sys.stderr, flush=True)
    starts, has_bar = range(0, len(files), _CHUNK), console.is_terminal and new > _CHUNK
    for start in track(starts, activity, console=console, transient=True) if has_bar else starts:
        rows = range(start, min(start + _CHUNK, len(files)))
        missing = [files[row] for row in rows if keys[row] not in known]
        computed = iter(compute(missing).numpy() if missing else ())
        chunk = torch.from_numpy(np.stack([known[keys[row]] if keys[row] in known else next(computed) for row in rows]))
        check_room(len(files), chunk[0])
        yield chunk


def _read(path: Path) -> Tensor | None:
    try:
        return torch.from_numpy(np.load(path, mmap_mode="c", allow_pickle=False))
    except (OSError, ValueError, EOFError):
        return None


def _rows(paths: Iterable[Path]) -> dict[str, np.ndarray]:
    """The rows of these entries, by their keys."""
    rows: dict[str, np.ndarray] = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError, EOFError), path.open("rb") as stream:
            values = np.load(path, mmap_mode="r", allow_pickle=False)
            stream.seek(values.offset + values.nbytes)
            rows |= zip(stream.read().decode().split(), np.asarray(values), strict=True)
    return rows


def _write(path: Path, keys: list[str], chunks: Iterable[Tensor]) -> None:
    """An entry is a `.npy` file, followed by each row's key."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as stream:
            for chunk in map(Tensor.numpy, chunks):
                if not stream.tell():
                    header = {"descr": chunk.dtype.str, "fortran_order": False, "shape": (len(keys), *chunk.shape[1:])}
                    np.lib.format.write_array_header_1_0(stream, header)
                stream.write(chunk.tobytes())
            stream.write(" ".join(keys).encode())
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
