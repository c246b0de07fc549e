"""Decoding image files as a viewer shows them."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError
from torch import Tensor

from .files import File

MAX_PIXELS = 128_000_000
PADDING = (128, 128, 128)
_THREAD_BYTES = 4096
"""Smaller files are decoded faster by one thread, as their time goes to the interpreter."""
_NEARLY_WHITE = 224
_FAINT = 16
"""An image whose 8-bit values span less than this looks blank."""
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def to_rgb(image: Image.Image, adaptive: bool = True) -> Image.Image:
    """Upright 8-bit RGB. Transparency is shown on white, and 16-bit values are scaled from their full range.

    With `adaptive`, neither may hide the picture: one that is nearly white is shown on black, and 16-bit values are
    scaled from the fewest of 8, 10, 12 or 16 bits that hold them.
    """
    is_deep = any(";16" in str(tile[3]) for tile in getattr(image, "tile", None) or ())  # loading forgets it
    image.load()
    image = _upright(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image, adaptive)
    elif adaptive and is_deep and is_blank(image) and np.asarray(image.convert("RGB")).max() < _FAINT:
        # Of 16-bit colour, Pillow keeps the high byte alone.
        raise ValueError("its 16-bit colours are all nearly black; scale them to the full range, or save it in 8 bits")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = "black" if adaptive and _is_nearly_white(image) else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails on any that has the wrong type."""
    try:
        method = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers ignore damaged metadata too
        return image
    return image if method is None else image.transpose(method)


def _eight_bits(image: Image.Image, adaptive: bool) -> Image.Image:
    values, top = np.asarray(image), 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and (most := values.max()) <= top):
        raise ValueError(f"its values are outside [0, {top}]; save it with 8 or 16 bits a channel")
    if adaptive and image.mode != "F":
        top = next(limit for limit in (255, 1023, 4095, 65535) if most <= limit)
    return Image.fromarray(np.rint(values * np.float32(255 / top)).astype(np.uint8))


def _is_nearly_white(image: Image.Image) -> bool:
    """Whether the visible part of an RGBA image is."""
    visible = image.getchannel("A").point(lambda alpha: 255 * (alpha >= _FAINT))
    shades = ImageStat.Stat(image.convert("L"), visible)
    return shades.count[0] > 0 and shades.mean[0] >= _NEARLY_WHITE


def is_blank(image: Image.Image) -> bool:
    return all(most - least < _FAINT for least, most in ImageStat.Stat(image).extrema)


def _open(stream: IO[bytes]) -> Image.Image:
    try:
        return Image.open(stream)
    except UnidentifiedImageError:
        with contextlib.suppress(ImportError):
            import pillow_heif

            pillow_heif.register_heif_opener()
        return Image.open(stream)


def read_image(file: File, side: int, adaptive: bool = True) -> Image.Image:
    """The file as RGB, for use at about `side` pixels. A far larger JPEG is decoded at a fraction of its size."""
    try:
        with file.open() as stream:
            image = _open(stream)
            if image.width * image.height <= MAX_PIXELS:
                image.draft(None, (4 * side, 4 * side))
                return to_rgb(image, adaptive)
    except Image.DecompressionBombError:
        pass
    except FileNotFoundError:
        raise FileNotFoundError(f"{file} does not exist") from None
    except UnidentifiedImageError:
        is_heic = file.location.lower().endswith((".heic", ".heif")) and "HEIF" not in Image.OPEN
        cause = "HEIC needs the `heic` extra" if is_heic else "it is damaged, or in a format that Pillow lacks"
        raise ValueError(f"cannot read image {file}: {cause}") from None
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders, and zipfile, has its own kinds
        raise ValueError(f"cannot read image {file}: {error}") from error
    raise ValueError(f"image {file} is over the limit of {MAX_PIXELS / 1e6:g} megapixels; shrink it first")


def pad(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Image.Image:
    """The whole image, as large as fits in `size`, in the middle of a grey background."""
    longest = min(image.size) * min(size)
    if max(image.size) > longest:  # or it would be less than a pixel thick
        image = image.resize((min(image.width, longest), min(image.height, longest)), resample)
    return ImageOps.pad(image, size, resample, PADDING)


def to_bytes(image: Image.Image) -> Tensor:
    """uint8 `[C, H, W]`."""
    return torch.from_numpy(np.atleast_3d(np.array(image)).transpose(2, 0, 1))


def check_room(count: int, like: Tensor) -> None:
    """Raise if the machine could never hold `count` such samples."""
    size = count * like.nbytes
    if hasattr(os, "sysconf") and size > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise ValueError(
            f"{count} samples of shape {tuple(like.shape)} need {size / 1e9:.1f} GB, but this machine has "
            f"{memory / 1e9:.1f} GB; use smaller images or a backbone's features"
        )


def allocate(count: int, like: Tensor) -> Tensor:
    """Room for `count` samples."""
    check_room(count, like)
    return torch.empty(count, *like.shape, dtype=like.dtype)


def decode(files: Sequence[File], read: Callable[[File], Image.Image]) -> Tensor:
    """The pixels that `read` gives of each file, uint8 `[N, C, H, W]`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
        first = to_bytes(read(files[0]))
        out = allocate(len(files), first).numpy()
        out[0] = first.numpy()

        def fill(row: int) -> None:
            out[row] = to_bytes(read(files[row])).numpy()

        rest = range(1, len(files))
        if sum(file.stamp[0] for file in files if file.stamp) < _THREAD_BYTES * len(files):
            for row in rest:
                fill(row)
        else:
            with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
                list(pool.map(fill, rest))
    return torch.from_numpy(out)
