"""From image files to a network's inputs: one path for data sets and for prediction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps
from torch import Tensor

from .augment import centre_crop
from .backbone import load_backbone
from .cache import cached
from .checks import check_choice, check_count
from .episodes import Device
from .files import File
from .images import decode, to_bytes

MAX_SIZE = 1024


@dataclass(frozen=True)
class Preprocess:
    """How an image becomes an input. Its fields are plain values, to be saved with a model.

    - `omniglot`: grey, Lanczos to `size`, ink = 1.
    - `photo`: RGB, the central square resized to `size`.
    - `miniimagenet`: the central square resized to `size * 100 / 84`, then its central `size` pixels.
    - `backbone`: the features of the timm model `backbone`, which sets its own size.
    """

    kind: str = "photo"
    size: int = 84
    backbone: str | None = None

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("omniglot", "miniimagenet", "photo", "backbone"))
        check_count("size", self.size, 1)
        if self.size > MAX_SIZE:
            raise ValueError(f"size must be at most {MAX_SIZE} pixels, not {self.size}")
        if (self.kind == "backbone") != bool(self.backbone):
            raise ValueError(f"kind 'backbone' and a backbone's name go together, not {self.kind!r}, {self.backbone!r}")
        if self.backbone:
            object.__setattr__(self, "backbone", self.backbone.removeprefix("timm/"))

    @property
    def _side(self) -> int:
        return round(self.size * 100 / 84) if self.kind == "miniimagenet" else self.size

    def _convert(self, image: Image.Image) -> Tensor:
        shape = (self._side, self._side)
        if self.kind == "omniglot":
            return to_bytes(ImageOps.invert(image.convert("L").resize(shape, Image.Resampling.LANCZOS)))
        return to_bytes(ImageOps.fit(image, shape, Image.Resampling.BILINEAR))

    def read(self, files: Sequence[File], device: Device = "cpu") -> Tensor:
        """The compact form that is stored, on the host: uint8 pixels, or features computed on `device`."""
        if self.backbone:
            return load_backbone(self.backbone, str(device)).features(files)
        return decode(files, self._side, self._convert)

    def read_cached(self, root: Path, files: Sequence[File], device: Device = "cpu") -> Tensor:
        recipe = load_backbone(self.backbone, str(device)).fingerprint if self.backbone else self.size
        return cached(root, (self.kind, self.backbone, recipe), files, lambda: self.read(files, device))

    def finish(self, stored: Tensor, *_: object) -> Tensor:
        """The stored form as inputs, without augmentation."""
        return stored if self.backbone else centre_crop(stored, size=self.size)
