"""Classes of photographs: a user's folders, and miniImageNet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from .arrays import ClassSet, Given
from .augment import photo_augment, task_augment, task_pose
from .copies import without_copies
from .draws import Draws
from .episodes import Device
from .files import PathLike, existing
from .images import read_image
from .layouts import ClassFiles, csv_lists, split_folders
from .pool import ClassSource, check_sizes
from .preprocess import VERSION, Preprocess
from .source import SPLITS, Protocol, Source
from .splits import Splits, checked_splits, group_rows, lasting_splits, select

_MINIIMAGENET_SIDE = 84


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
        files = {name: files[name] for split in SPLITS for name in classes[split]}
        if not files:
            raise ValueError("classes names no class in any split")
        check_sizes(files, max(2, min_images), "shots + queries", unit="images")
        if preprocess.version > 1:
            files = without_copies(root, files)
            check_sizes(files, max(2, min_images), "shots + queries", unit="images that are not copies")
        names = sorted(files)
        self.classes, self.preprocess, self.augment = classes, preprocess, augment
        self._groups = group_rows(name for name in names for _ in files[name])
        self._samples = preprocess.read_cached(root, [file for name in names for file in files[name]], device)
        self.input_shape = tuple(preprocess.finish(self._samples[0]).shape)

    def _source(self, protocol: Protocol) -> Source:
        groups = select(self._groups, self.classes, protocol.split)
        if self.augment and protocol.training:
            return self._augmented(protocol, groups)
        return ClassSource(protocol, self.input_shape, self._samples, groups, self.preprocess.finish)

    def _augmented(self, protocol: Protocol, groups: Mapping[str, Sequence[int]]) -> Source:
        transform = partial(photo_augment, size=self.preprocess.size)
        return ClassSource(protocol, self.input_shape, self._samples, groups, transform)


class _PosedSource(ClassSource):
    """Each pose of a class counts as another, or a classifier of all classes would learn that left is right."""

    def __init__(
        self,
        protocol: Protocol,
        input_shape: tuple[int, ...],
        samples: Tensor,
        classes: Mapping[str, Sequence[int]],
        poses: int,
    ) -> None:
        super().__init__(protocol, input_shape, samples, classes, partial(task_augment, poses=poses))
        self._poses = poses

    @property
    def class_count(self) -> int:
        return self._poses * super().class_count

    def _identities(self, draws: Draws) -> Tensor:
        return self._poses * self._classes(draws) + task_pose(draws, self._poses)


class ImageFolder(_Photos):
    """A folder of images for each class, split by class.

    Args:
        path: The folder that holds the class folders, or a zip archive of it. If it holds `train`, `val` and `test`,
            their class folders are the splits.
        size: The side of the square RGB inputs.
        backbone: A timm model, whose frozen features become the inputs in place of pixels.
        augment: Flip each training task as a whole, and shift each of its images slightly.
        classes: The class names of `train`, `val` and `test`. None splits them 64:16:20, and records that
            in the cache, so that they stay there when classes are added.
        min_classes: The least number of classes that such a split leaves in each part: the ways you will ask for.
        device: Where the backbone runs.
        min_images: Refuse a smaller class before any image is decoded: the shots and queries you will ask for.
        preprocess: A trained model's `data.preprocess`, in place of `size` and `backbone`, to read the folder as then.
        rotate: With `augment`, also give each training task a random quarter turn.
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
        *,
        preprocess: Preprocess | None = None,
        rotate: bool = False,
    ) -> None:
        if rotate and not augment:
            raise ValueError("rotate is a part of augment, which is off")
        self.rotate = rotate
        preprocess = preprocess or Preprocess.for_photos(size, backbone)
        if preprocess.backbone and augment:
            raise ValueError("a backbone's features are computed once, so they cannot be augmented")
        root = existing(path)
        files, splits = split_folders(root, raw_names=preprocess.version == 1)
        if classes is not None:
            splits = checked_splits(classes, files)
        elif splits is None:
            splits = lasting_splits(root, files, min_classes)
        super().__init__(root, files, splits, preprocess, augment, min_images, device)

    def _augmented(self, protocol: Protocol, groups: Mapping[str, Sequence[int]]) -> Source:
        if self.preprocess.version == 1:
            return super()._augmented(protocol, groups)
        return _PosedSource(protocol, self.input_shape, self._samples, groups, 8 if self.rotate else 2)


class MiniImageNet(_Photos):
    """miniImageNet (Vinyals et al., 2016) as `[3, 84, 84]`, from a copy of your own.

    A copy whose images have that size already is used as it is.

    Args:
        path: A folder with `train/`, `val/` and `test/` class folders, or with `images/` beside `train.csv`, `val.csv`
            and `test.csv`.
        augment: Flip, crop and jitter training images as the DCN paper does.
        preprocess: A trained model's `data.preprocess`, to read the images as then.
    """

    def __init__(self, path: PathLike, augment: bool = True, *, preprocess: Preprocess | None = None) -> None:
        root = existing(path)
        listed = (root / "train.csv").exists() and not (root / "train").is_dir()
        raw_names = preprocess is not None and preprocess.version == 1
        files, splits = csv_lists(root) if listed else split_folders(root, raw_names)
        if splits is None:
            raise ValueError(
                f"{root} must hold train/, val/ and test/, or images/ with train.csv, val.csv and test.csv"
            )
        if preprocess is None:
            firsts = (read_image(members[0], _MINIIMAGENET_SIDE) for members in files.values() if members)
            is_prepared = all(image.size == (_MINIIMAGENET_SIDE,) * 2 for image in firsts)
            preprocess = Preprocess("photo" if is_prepared else "miniimagenet", _MINIIMAGENET_SIDE, version=VERSION)
        super().__init__(root, files, splits, preprocess, augment)

    def default_queries(self, shots: int) -> int:
        return 15
