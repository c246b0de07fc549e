"""Listing and opening image files in folders and zip archives alike."""

from __future__ import annotations

import contextlib
import os
import unicodedata
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

PathLike = str | os.PathLike[str]

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".gif", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".heic", ".heif", ".pbm", ".pgm", ".ppm"),
)
_CLUTTER = (".", "__MACOSX", "@eaDir")
_UTF8_FLAG = 0x800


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


def list_images(path: Path, raw_names: bool = False) -> list[File]:
    """Every image at any depth of a folder or zip archive, sorted by path.

    With `raw_names` an archive's names stay as `zipfile` gives them, which is how version 1 of `Preprocess` knows them.
    """
    files = _walk(str(path), (), frozenset()) if path.is_dir() else _members(path, raw_names)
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


def _members(path: Path, raw_names: bool) -> Iterator[File]:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, OSError) as error:
        raise ValueError(f"{path} is neither a folder nor a readable zip archive: {error}") from error
    for member in archive.infolist():
        parts = tuple(composed(member.filename).split("/")) if raw_names else _parts(member)
        if member.filename.lower().endswith(_SUFFIXES) and not any(part.startswith(_CLUTTER) for part in parts):
            yield File(parts, member.filename, (member.file_size, member.CRC), archive)


def _parts(member: zipfile.ZipInfo) -> tuple[str, ...]:
    """The path that a member's name means, whichever tool wrote it."""
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return tuple(part for part in composed(name).replace("\\", "/").split("/") if part not in ("", "."))
