"""Reading the classes of image files from the folders they are in, or from CSV lists."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from pathlib import Path

from .files import File, composed, list_images, visible
from .source import SPLITS
from .splits import Splits, checked_splits

ClassFiles = dict[str, list[File]]

_SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def _by_folder(files: list[File], depth: int, folder: Path | None) -> ClassFiles:
    """Files by their folder at `depth`. A subfolder of `folder` with no images is there too, as an empty class."""
    classes: ClassFiles = {composed(entry.name): [] for entry in visible(folder) if entry.is_dir()} if folder else {}
    for file in files:
        if len(file.parts) > depth + 1:
            classes.setdefault(file.parts[depth], []).append(file)
    return dict(sorted(classes.items()))


def _is_class(files: list[File], depth: int) -> bool:
    """Whether the folder at `depth` holds most of its images itself, rather than in further folders."""
    return 2 * sum(len(file.parts) == depth + 2 for file in files) >= len(files)


def _inside(folder: Path | None, name: str) -> Path | None:
    return folder and next(Path(entry.path) for entry in visible(folder) if composed(entry.name) == name)


def _top_folders(path: Path, raw_names: bool = False) -> tuple[ClassFiles, int, Path | None]:
    """The first level that has several folders, with its depth and, unless it is in an archive, its path."""
    if path.is_dir():
        entries = visible(path)
        archives = [entry.path for entry in entries if entry.name.lower().endswith(".zip")]
        if len(archives) == 1 and not any(entry.is_dir() for entry in entries):
            path = Path(archives[0])
    depth, folder = 0, path if path.is_dir() else None
    classes = _by_folder(list_images(path, raw_names), depth, folder)
    while len(classes) == 1:
        ((name, files),) = classes.items()
        if _is_class(files, depth):
            break
        depth, folder = depth + 1, _inside(folder, name)
        classes = _by_folder(files, depth, folder)
    if not any(classes.values()):
        raise ValueError(f"{path} has no class folders with images; expected {path / 'CLASS' / 'IMAGE.jpg'}")
    return classes, depth, folder


def class_folders(path: Path) -> ClassFiles:
    """The images under each folder of `path`, which may be zipped or wrapped in one more folder."""
    return _top_folders(path)[0]


def split_folders(path: Path, raw_names: bool = False) -> tuple[ClassFiles, Splits | None]:
    """As `class_folders`, but if the folders are `train`, `val` and `test`, the classes inside them and their split."""
    top, depth, folder = _top_folders(path, raw_names)
    parts = {_SPLIT_FOLDERS[name.lower()]: name for name in top if name.lower() in _SPLIT_FOLDERS}
    if len(parts) < 2 or "train" not in parts or _is_class(top[parts["train"]], depth):
        return top, None
    inner = {split: _by_folder(top[name], depth + 1, _inside(folder, name)) for split, name in parts.items()}
    return _joined(path, inner)


def _joined(path: Path, inner: dict[str, ClassFiles]) -> tuple[ClassFiles, Splits]:
    classes = {name: files for part in inner.values() for name, files in part.items()}
    try:
        splits = checked_splits(inner, classes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}; few-shot splits must not share classes") from None
    for split in SPLITS:
        if not splits[split]:
            raise ValueError(f"{path} has no classes for the {split} split; it needs train, val and test")
    return dict(sorted(classes.items())), splits


def csv_lists(path: Path) -> tuple[ClassFiles, Splits]:
    """The classes of `images/` according to `train.csv`, `val.csv` and `test.csv`."""
    if not (path / "images").is_dir():
        raise FileNotFoundError(f"{path} has train.csv but no images/ folder")
    images = {"/".join(file.parts): file for file in list_images(path / "images")}
    listed: dict[str, str] = {}
    inner: dict[str, ClassFiles] = {split: {} for split in SPLITS}
    for split, classes in inner.items():
        for filename, label, where in sorted(_rows(path / f"{split}.csv")):
            if filename not in images:
                raise FileNotFoundError(f"{where}: {filename!r} is not an image in {path / 'images'}")
            if filename in listed:
                raise ValueError(f"{where}: {filename!r} is also listed at {listed[filename]}")
            listed[filename] = where
            classes.setdefault(label, []).append(images[filename])
    return _joined(path, inner)


def _rows(path: Path) -> Iterator[tuple[str, str, str]]:
    """The file name, label and place of each row below the header."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} does not exist") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    for delimiter in ",;\t":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = ([composed(cell.strip()) for cell in row] for row in reader)
        headers = ([cell.lower() for cell in row] for row in rows)
        try:
            header = next((row for row in headers if "filename" in row and "label" in row), None)
            if header is None:
                continue
            for row in filter(any, rows):
                cells, where = dict(zip(header, row, strict=False)), f"{path} line {reader.line_num}"
                if not (cells.get("filename") and cells.get("label")) or any(row[len(header) :]):
                    raise ValueError(f"{where}: expected a filename and a label, got {delimiter.join(row)!r:.80}")
                yield cells["filename"], cells["label"], where
            return
        except csv.Error as error:
            raise ValueError(f"{path} line {reader.line_num}: {error}") from error
    raise ValueError(f"{path} needs a header line with the columns filename and label, in UTF-8")
