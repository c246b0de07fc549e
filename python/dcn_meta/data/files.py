"""Listing and opening image files in folders and zip archives alike."""

from __future__ import annotations

import os
import unicodedata
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

PathLike = str | os.PathLike[str]

# HEIC is listed so that such photos are refused by name, rather than passed over, unless a Pillow plugin reads them.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".gif", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm"),
)
_CLUTTER = (".", "__MACOSX", "@eaDir")


class File(NamedTuple):
    parts: tuple[str, ...]
    """The path below the listed folder or archive, in composed Unicode, which is the same on every system."""
    location: str
    stamp: tuple[int, ...] = ()
    """Changes whenever the content does."""
    archive: zipfile.ZipFile | None = None

    def open(self) -> IO[bytes]:
        return self.archive.open(self.location) if self.archive else open(self.location, "rb")

    def __str__(self) -> str:
        return f"{self.archive.filename}/{self.location}" if self.archive else self.location


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def existing(path: PathLike) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    return path


def visible(folder: PathLike) -> list[os.DirEntry[str]]:
    """A folder's entries, without hidden files and what file managers leave behind."""
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(_CLUTTER)]
    except OSError as error:
        raise ValueError(f"cannot list {folder}: {error.strerror}") from error


def list_images(path: Path) -> list[File]:
    """Every image at any depth of a folder or zip archive, sorted by path."""
    files = _walk(str(path), (), frozenset()) if path.is_dir() else _members(path)
    return sorted(files, key=lambda file: file[:2])


def _walk(folder: str, parts: tuple[str, ...], above: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real in above:
        raise ValueError(f"{folder} is a link to a folder that contains it")
    for entry in visible(folder):
        if entry.is_dir():
            yield from _walk(entry.path, (*parts, composed(entry.name)), above | {real})
        elif entry.name.lower().endswith(_SUFFIXES):
            try:
                stat = entry.stat()
            except OSError as error:
                raise ValueError(f"cannot read image {entry.path}: {error.strerror}") from error
            stamp = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
            yield File((*parts, composed(entry.name)), entry.path, stamp)


def _members(path: Path) -> Iterator[File]:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, OSError) as error:
        raise ValueError(f"{path} is neither a folder nor a readable zip archive: {error}") from error
    clutter = tuple(f"/{name}" for name in _CLUTTER)
    for member in archive.infolist():
        name = member.filename
        if name.lower().endswith(_SUFFIXES) and not any(map(f"/{name}".__contains__, clutter)):
            yield File(tuple(composed(name).split("/")), name, (member.file_size, member.CRC), archive)
