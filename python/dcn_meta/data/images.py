"""Decoding image files as a viewer shows them."""

from __future__ import annotations

import os
import warnings
import zipfile
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from .files import File

MAX_PIXELS = 128_000_000
_THREAD_BYTES = 4096
"""Smaller files are decoded faster by one thread, as their time goes to the interpreter."""
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with white behind any transparency. It may change `image`."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= top):
            raise ValueError(f"its values are outside [0, {top}]; save it with 8 or 16 bits a channel")
        image = Image.fromarray(np.rint(values * np.float32(255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(file: File, side: int) -> Image.Image:
    """The file as RGB, for use at about `side` pixels. A far larger JPEG is decoded at a fraction of its size."""
    try:
        with file.open() as stream:
            image = Image.open(stream)
            if image.width * image.height <= MAX_PIXELS:
                image.draft(None, (4 * side, 4 * side))
                return to_rgb(image)
    except Image.DecompressionBombError:
        pass
    except FileNotFoundError:
        raise FileNotFoundError(f"{file} does not exist") from None
    except UnidentifiedImageError:
        raise ValueError(f"cannot read image {file}: it is damaged, or in a format that Pillow lacks") from None
    except _UNREADABLE as error:
        raise ValueError(f"cannot read image {file}: {error}") from error
    raise ValueError(f"image {file} is over the limit of {MAX_PIXELS / 1e6:g} megapixels; shrink it first")


def to_bytes(image: Image.Image) -> Tensor:
    """uint8 `[C, H, W]`."""
    return torch.from_numpy(np.atleast_3d(np.array(image)).transpose(2, 0, 1))


def allocate(count: int, like: Tensor) -> Tensor:
    """Room for `count` samples, refused at once if the machine could never hold them."""
    size = count * like.nbytes
    if hasattr(os, "sysconf") and size > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise ValueError(
            f"{count} samples of shape {tuple(like.shape)} need {size / 1e9:.1f} GB, but this machine has "
            f"{memory / 1e9:.1f} GB; use smaller images or a backbone's features"
        )
    return torch.empty(count, *like.shape, dtype=like.dtype)


def decode(files: Sequence[File], side: int, convert: Callable[[Image.Image], Tensor]) -> Tensor:
    """`convert` of every image, stacked."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit
        first = convert(read_image(files[0], side))
        out = allocate(len(files), first).numpy()
        out[0] = first.numpy()

        def fill(row: int) -> None:
            out[row] = convert(read_image(files[row], side)).numpy()

        rest = range(1, len(files))
        if sum(file.stamp[0] for file in files if file.stamp) < _THREAD_BYTES * len(files):
            for row in rest:
                fill(row)
        else:
            with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
                list(pool.map(fill, rest))
    return torch.from_numpy(out)
