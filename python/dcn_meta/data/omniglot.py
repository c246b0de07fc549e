"""Omniglot's handwritten characters (Lake, Salakhutdinov and Tenenbaum, 2015)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .augment import as_inputs, random_distortion, random_shift
from .cache import cache_folder
from .checks import check_choice, check_count
from .draws import Draws
from .files import File, PathLike, existing, list_images
from .pool import ClassSource, Transform
from .preprocess import Preprocess
from .source import SPLITS, Protocol, Source, TaskSet
from .splits import Splits, cut, group_rows, select

URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
ARCHIVES = {
    "images_background": "md5:68d2efa1b9178cc56df9314c21c6e718",
    "images_evaluation": "md5:6b91aef0f799c5bb55b94e3f2daec811",
}
SCHEMES = ("vinyals", "random", "lake")

_SIDE, _FULL_SIDE = 28, 105
_DRAWINGS = 20
_CHARACTERS = {"images_background": 964, "images_evaluation": 659}
_VAL = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
_VINYALS_TEST = {
    *(f"Gurmukhi/character{number}" for number in range(42, 46)),
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
}


class Omniglot(TaskSet):
    """1,623 characters of 20 drawings, `[1, 28, 28]` with ink = 1. In training each quarter turn is a class.

    Args:
        path: A folder with `images_background` and `images_evaluation`, zipped or unpacked. None downloads them.
        scheme: How characters are split: `vinyals`, `random` or `lake`.
        turn_test: Make each quarter turn a class in validation and testing too, as the DCN paper does.
        shift: Move each training image at random by up to this many pixels.
        within_alphabet: Keep every episode inside one alphabet. None does so for `lake`'s validation and test.
        mirror: In training, make the mirror image of each quarter turn a class too.
        alphabet_share: The share of training episodes that stay inside one alphabet, and so are harder, where
            `within_alphabet` is None.
        distort: Turn, shear, stretch and bend each training image at random, by up to this share of its size.
        resolution: The side of the images, in place of 28. The drawings have 105 pixels.
    """

    input_shape = (1, _SIDE, _SIDE)
    test_episodes = 1800
    preprocess: Preprocess = Preprocess("omniglot", _SIDE)

    def __init__(
        self,
        path: PathLike | None = None,
        scheme: str = "vinyals",
        turn_test: bool = False,
        shift: int = 0,
        within_alphabet: bool | None = None,
        *,
        mirror: bool = False,
        alphabet_share: float = 0.0,
        distort: float = 0.0,
        resolution: int = _SIDE,
    ) -> None:
        check_choice("scheme", scheme, SCHEMES)
        check_count("shift", shift, 0)
        check_count("resolution", resolution, 1)
        if resolution > _FULL_SIDE:
            raise ValueError(f"resolution must be at most {_FULL_SIDE} pixels, not {resolution}")
        if shift > resolution // 2:
            raise ValueError(f"shift must be at most {resolution // 2} pixels, not {shift}")
        if not 0 <= alphabet_share <= 1:
            raise ValueError(f"alphabet_share must be from 0 to 1, not {alphabet_share}")
        if not 0 <= distort < 0.5:  # from there on, an image could collapse to a line
            raise ValueError(f"distort must be from 0 to less than 0.5, not {distort}")
        self.scheme, self.turn_test, self.shift, self.within_alphabet = scheme, turn_test, shift, within_alphabet
        self.mirror, self.alphabet_share, self.distort = mirror, alphabet_share, distort
        self.input_shape, self.preprocess = (1, resolution, resolution), Preprocess("omniglot", resolution)
        root = download() if path is None else existing(path)
        background, evaluation = (_drawings(root, part) for part in ARCHIVES)
        files = background + evaluation
        self._groups = group_rows(map(_character, files))
        self._samples = self.preprocess.read_cached(root, files)
        self.classes = _split(scheme, sorted(self._groups), set(map(_character, evaluation)))
        """The characters of each split, as `alphabet/character`."""

    def _source(self, protocol: Protocol) -> Source:
        training = protocol.training
        if training:
            poses, share = 8 if self.mirror else 4, self.alphabet_share
        else:
            poses, share = 4 if self.turn_test else 1, self.scheme == "lake"
        return _OmniglotSource(
            protocol,
            self._samples,
            select(self._groups, self.classes, protocol.split),
            self._augmentation() if training else as_inputs,
            poses,
            alphabet_share=float(share if self.within_alphabet is None else self.within_alphabet),
            one_pose=training and self.scheme == "lake",
        )

    def _augmentation(self) -> Transform:
        if self.distort:
            return partial(random_distortion, limit=self.distort, shift=self.shift)
        return partial(random_shift, limit=self.shift) if self.shift else as_inputs


def download() -> Path:
    """The folder with the official archives. One that fails its checksum is not kept."""
    import pooch

    folder = cache_folder() / "omniglot"
    for part, checksum in ARCHIVES.items():
        url = f"{URL}/{part}.zip"
        try:
            pooch.retrieve(url, checksum, f"{part}.zip", folder)
        except (ValueError, OSError) as error:
            cause = "it failed its checksum" if isinstance(error, ValueError) else " ".join(str(error).split())
            raise ValueError(f"cannot download {url}: {cause}; try again, or give a folder that holds it") from error
    return folder


def _character(file: File) -> str:
    return "/".join(file.parts[-3:-1])


def _alphabet(character: str) -> str:
    return character.partition("/")[0]


def _drawings(root: Path, part: str) -> list[File]:
    """The files of one half of the data set. An incomplete copy would change the splits, so it is refused."""
    path = next((path for path in (root / f"{part}.zip", root / part) if path.exists()), None)
    if path is None:
        raise FileNotFoundError(f"{root} must be a folder that holds {part}.zip or {part}/")
    files = list_images(path)
    counts = Counter(map(_character, files))
    if len(counts) != _CHARACTERS[part]:
        raise ValueError(f"{path} has {len(counts)} characters, but Omniglot's {part} has {_CHARACTERS[part]}")
    for name, count in counts.items():
        if count != _DRAWINGS:
            raise ValueError(f"{name} in {path} has {count} drawings, but Omniglot has {_DRAWINGS} of each character")
    return files


def _split(scheme: str, characters: list[str], evaluation: set[str]) -> Splits:
    if scheme == "random":
        return cut(characters, val=100, test=423)
    test = evaluation if scheme == "lake" else _VINYALS_TEST
    splits: Splits = {split: [] for split in SPLITS}
    for name in characters:
        alphabet = _alphabet(name)
        splits["test" if name in test or alphabet in test else "val" if alphabet in _VAL else "train"].append(name)
    return splits


class _OmniglotSource(ClassSource):
    """Class c is character `c // poses` in pose `c % poses`: four quarter turns, then the same of its mirror image.

    Poses are applied as episodes are drawn. With `one_pose`, an episode inside an alphabet has one for all its classes.
    """

    def __init__(
        self,
        protocol: Protocol,
        samples: Tensor,
        characters: Mapping[str, Sequence[int]],
        transform: Transform,
        poses: int,
        alphabet_share: float,
        one_pose: bool,
    ) -> None:
        super().__init__(protocol, tuple(samples.shape[1:]), samples, characters, transform)
        self._poses, self._alphabet_share, self._one_pose = poses, alphabet_share, one_pose
        pixels = torch.arange(samples[0].numel()).view(samples.shape[2:])
        posed = [image.rot90(turn).flatten() for image in (pixels, pixels.flip(1)) for turn in range(4)]
        self._posed = torch.stack(posed[:poses])
        alphabets = list(group_rows(map(_alphabet, characters)).values())
        if (largest := max(map(len, alphabets))) < self.ways and alphabet_share == 1:
            raise ValueError(
                f"the largest alphabet of the {protocol.split} split has {largest} characters, "
                f"but {self.ways}-way episodes within an alphabet need {self.ways}"
            )
        ranges = [(rows[0], len(rows)) for rows in alphabets if len(rows) >= self.ways]
        self._ranges = poses * torch.tensor([*ranges, (0, len(characters))])
        """The first class and the number of classes of each alphabet that can fill an episode, then of the split."""

    @property
    def class_count(self) -> int:
        return super().class_count * self._poses

    def _move(self, device: torch.device) -> bool:
        resident = super()._move(device)
        home = self._pool.samples.device
        self._posed, self._ranges = self._posed.to(home), self._ranges.to(home)
        return resident

    def _classes(self, draws: Draws) -> Tensor:
        whole = len(self._ranges) - 1
        within = draws.uniform("within alphabet", 0, 1, 1) < self._alphabet_share
        first, count = self._ranges[draws.integers("alphabet", max(1, whole), 1).where(within, whole)].unbind(-1)
        if not self._one_pose:
            return first + draws.distinct("classes", count, self.ways)
        step = torch.where(within, self._poses, 1)
        return first + draws.integers("pose", step, 1) + step * draws.distinct("classes", count // step, self.ways)

    def _rows(self, draws: Draws, classes: Tensor) -> Tensor:
        return super()._rows(draws, classes // self._poses)

    def _samples(self, rows: Tensor, classes: Tensor, labels: Tensor) -> Tensor:
        images = super()._samples(rows, classes, labels)
        if self._poses == 1:
            return images
        pixels = self._posed.index_select(0, (classes % self._poses).gather(1, labels).flatten())
        return images.view(pixels.shape).gather(1, pixels).view(images.shape)
