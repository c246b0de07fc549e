"""From image files to a network's inputs: one path for data sets, prediction and export."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from .augment import centre_crop
from .backbone import Backbone, load_backbone
from .cache import cached
from .checks import check_choice, check_count
from .episodes import Device
from .files import File
from .images import PADDING, decode, is_blank, pad, read_image

MAX_SIZE = 1024
VERSION = 2
"""The version that newly opened data gets."""


@dataclass(frozen=True)
class Preprocess:
    """How an image becomes an input. Its fields are plain values, to be saved with a model.

    - `omniglot`: grey, Lanczos to `size`, background = 0 and ink = 1.
    - `photo`: RGB, the whole picture padded to a square of `size`.
    - `miniimagenet`: the central square resized to `size * 100 / 84`, then its central `size` pixels.
    - `backbone`: the features of the timm model `backbone`, of the whole picture padded to that model's size.

    `version` keeps a model's inputs as they were in training. Fields that were saved without one are version 1, which
    crops the centre of a photo and does not adapt to its transparency or bit depth.
    """

    kind: str = "photo"
    size: int = 84
    backbone: str | None = None
    version: int = 1

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, ("omniglot", "miniimagenet", "photo", "backbone"))
        check_count("size", self.size, 1)
        if self.size > MAX_SIZE:
            raise ValueError(f"size must be at most {MAX_SIZE} pixels, not {self.size}")
        if (self.kind == "backbone") != bool(self.backbone):
            raise ValueError(f"kind 'backbone' and a backbone's name go together, not {self.kind!r}, {self.backbone!r}")
        if self.version not in range(1, VERSION + 1):
            raise ValueError(f"preprocessing has versions 1 to {VERSION}, not {self.version!r}; upgrade dcn-kernels")
        if self.backbone:
            object.__setattr__(self, "backbone", self.backbone.removeprefix("timm/"))

    @classmethod
    def for_photos(cls, size: int = 84, backbone: str | None = None) -> Preprocess:
        """The latest version, giving pixels or a backbone's features."""
        return cls("backbone", backbone=backbone, version=VERSION) if backbone else cls("photo", size, version=VERSION)

    def read(self, files: Sequence[File], device: Device = "cpu") -> Tensor:
        """The compact form that is stored, on the host: uint8 pixels, or features computed on `device`."""
        backbone = self._backbone(device)
        picture = partial(self._picture, backbone)
        if backbone is None:
            pixels = decode(files, picture)
            return _ink(pixels) if self.kind == "omniglot" else pixels
        step = 8 if torch.device(device).type == "cpu" else 128
        batches = (decode(files[start : start + step], picture) for start in range(0, len(files), step))
        return torch.cat([backbone(x.to(device, memory_format=torch.channels_last)).cpu() for x in batches])

    def read_cached(self, root: Path, files: Sequence[File], device: Device = "cpu") -> Tensor:
        backbone = self._backbone(device)
        recipe = (self.kind, self.backbone, backbone.fingerprint if backbone else self.size, self.version)
        return cached(
            root, recipe, files, partial(self.read, device=device), "Computing features" if backbone else "Decoding"
        )

    def finish(self, stored: Tensor, *_: object) -> Tensor:
        """The stored form as inputs, without augmentation."""
        return stored if self.backbone else centre_crop(stored, size=self.size)

    def check_visible(self, files: Sequence[File]) -> None:
        """Raise for a picture that this version would read as blank, though it is not."""
        for file in () if self._is_adaptive else files:
            if is_blank(read_image(file, self.size, adaptive=False)) and not is_blank(read_image(file, self.size)):
                raise ValueError(
                    f"image {file} is blank as this model was trained to read it, with white behind transparency and "
                    "16 bits at their full range; save it as 8-bit RGB, or train again"
                )

    def module(self, device: Device = "cpu") -> nn.Module:
        """From uint8 `[N, C, H, W]` pictures, prepared as `describe` says, to inputs."""
        return copy.deepcopy(self._backbone(device)) or _Pixels(self)

    def describe(self, device: Device = "cpu") -> dict[str, Any]:
        """How to prepare an upright picture with Pillow, in plain values."""
        backbone = self._backbone(device)
        size, resample = self._frame(backbone)
        mode, method = "L" if self.kind == "omniglot" else "RGB", f"Image.Resampling.{resample.name}"
        image = f"image.convert({mode!r})"
        code = {
            "stretch": f"{image}.resize({size}, {method})",
            "pad": f"ImageOps.pad({image}, {size}, {method}, {PADDING})",
            "crop": f"Compose({backbone.crop_steps})({image})"
            if backbone
            else f"ImageOps.fit({image}, {size}, {method})",
        }
        found = {"mode": mode, "size": list(size), "resample": resample.name, "fit": self._fit, "code": code[self._fit]}
        return found | ({"color": list(PADDING)} if self._fit == "pad" else {})

    @property
    def _is_adaptive(self) -> bool:
        """Omniglot's own drawings are the same either way."""
        return self.version > 1 or self.kind == "omniglot"

    @property
    def _fit(self) -> str:
        if self.kind == "omniglot":
            return "stretch"
        return "crop" if self.version == 1 or self.kind == "miniimagenet" else "pad"

    def _backbone(self, device: Device) -> Backbone | None:
        return load_backbone(self.backbone, str(device)) if self.backbone else None

    def _frame(self, backbone: Backbone | None) -> tuple[tuple[int, int], Image.Resampling]:
        if backbone:
            return backbone.size, backbone.resample
        side = round(self.size * 100 / 84) if self.kind == "miniimagenet" else self.size
        return (side, side), Image.Resampling.LANCZOS if self.kind == "omniglot" else Image.Resampling.BILINEAR

    def _picture(self, backbone: Backbone | None, file: File) -> Image.Image:
        size, resample = self._frame(backbone)
        image = read_image(file, max(size), self._is_adaptive)
        if self._fit == "stretch":
            return image.convert("L").resize(size, resample)
        if self._fit == "pad":
            return pad(image, size, resample)
        return backbone.crop(image) if backbone else ImageOps.fit(image, size, resample)


def _ink(pixels: Tensor) -> Tensor:
    """How far each pixel is from the background, which is the median of the border, on the side of the strokes."""
    x = pixels.float()
    border = torch.cat((x[..., 0, :], x[..., -1, :], x[..., 0], x[..., -1]), -1)
    background = border.sort(-1).values[..., border.shape[-1] // 2, None, None]
    is_dark_ink = background - x.amin((-2, -1), True) >= x.amax((-2, -1), True) - background
    ink = torch.where(is_dark_ink, background - x, x - background).clamp_min(0)
    return (ink * 255 / torch.where(is_dark_ink, background, 255 - background).clamp_min(1)).round().to(torch.uint8)


class _Pixels(nn.Module):
    def __init__(self, preprocess: Preprocess) -> None:
        super().__init__()
        self.preprocess = preprocess

    def forward(self, pixels: Tensor) -> Tensor:
        return self.preprocess.finish(_ink(pixels) if self.preprocess.kind == "omniglot" else pixels)
