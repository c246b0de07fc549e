"""Classes of photographs: a user's folders, and miniImageNet."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from .arrays import ClassSet, Given
from .augment import photo_augment
from .episodes import Device
from .files import PathLike, existing
from .layouts import ClassFiles, csv_lists, split_folders
from .pool import ClassSource, check_sizes
from .preprocess import Preprocess
from .source import Protocol, Source
from .splits import Splits, checked_splits, default_splits, group_rows, select


class _Photos(ClassSet):
    preprocess: Preprocess

    def __init__(
        self,
        root: Path,
        files: ClassFiles,
        classes: Splits,
        preprocess: Preprocess,
        augment: bool,
        min_images: int = 2,
        device: Device = "cpu",
    ) -> None:
        names = sorted(name for part in classes.values() for name in part)
        if not names:
            raise ValueError("classes names no class in any split")
        check_sizes({name: files[name] for name in names}, max(2, min_images), "shots + queries", unit="images")
        self.classes, self.preprocess, self.augment = classes, preprocess, augment
        self._groups = group_rows(name for name in names for _ in files[name])
        self._samples = preprocess.read_cached(root, [file for name in names for file in files[name]], device)
        self.input_shape = tuple(preprocess.finish(self._samples[0]).shape)

    def _source(self, protocol: Protocol) -> Source:
        augment = partial(photo_augment, size=self.preprocess.size)
        return ClassSource(
            protocol,
            self.input_shape,
            self._samples,
            select(self._groups, self.classes, protocol.split),
            augment if self.augment and protocol.training else self.preprocess.finish,
        )


class ImageFolder(_Photos):
    """A folder of images for each class, split by class.

    Args:
        path: The folder that holds the class folders, or a zip archive of it. If it holds `train`, `val` and `test`,
            their class folders are the splits.
        size: The side of the square RGB inputs.
        backbone: A timm model, whose frozen features become the inputs in place of pixels.
        augment: Flip, crop and jitter training images as for miniImageNet.
        classes: The class names of `train`, `val` and `test`. None splits them 64:16:20.
        min_classes: The least number of classes that such a split leaves in each part: the ways you will ask for.
        device: Where the backbone runs.
        min_images: Refuse a smaller class before any image is decoded: the shots and queries you will ask for.
    """

    def __init__(
        self,
        path: PathLike,
        size: int = 84,
        backbone: str | None = None,
        augment: bool = False,
        classes: Given | None = None,
        min_classes: int = 5,
        device: Device = "cpu",
        min_images: int = 2,
    ) -> None:
        if backbone and augment:
            raise ValueError("a backbone's features are computed once, so they cannot be augmented")
        preprocess = Preprocess("backbone", backbone=backbone) if backbone else Preprocess("photo", size)
        root = existing(path)
        files, splits = split_folders(root)
        if classes is not None:
            splits = checked_splits(classes, files)
        elif splits is None:
            splits = default_splits(files, min_classes, f"class folders in {root}")
        super().__init__(root, files, splits, preprocess, augment, min_images, device)


class MiniImageNet(_Photos):
    """miniImageNet (Vinyals et al., 2016) as `[3, 84, 84]`, from a copy of your own.

    Args:
        path: A folder with `train/`, `val/` and `test/` class folders, or with `images/` beside `train.csv`, `val.csv`
            and `test.csv`.
        augment: Flip, crop and jitter training images as the DCN paper does.
    """

    def __init__(self, path: PathLike, augment: bool = True) -> None:
        root = existing(path)
        listed = (root / "train.csv").exists() and not (root / "train").is_dir()
        files, splits = csv_lists(root) if listed else split_folders(root)
        if splits is None:
            raise ValueError(
                f"{root} must hold train/, val/ and test/, or images/ with train.csv, val.csv and test.csv"
            )
        super().__init__(root, files, splits, Preprocess("miniimagenet"), augment)

    def default_queries(self, shots: int) -> int:
        return 15
