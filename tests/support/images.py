"""Small image folders for tests."""

import zipfile

import numpy as np
from PIL import Image, PngImagePlugin


def noise(seed, size=(12, 12)):
    """An RGB image that no turn or flip leaves unchanged."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_classes(root, counts, image=None):
    """A folder for each name in `counts`. By default an image's red is its class's position and its green its own.

    Each file also holds its path, so none is a copy of another.
    """
    for position, (name, count) in enumerate(counts.items()):
        for number in range(count):
            path, text = root / name / f"{number:03}.png", PngImagePlugin.PngInfo()
            text.add_text("path", ascii(path))
            save(image or Image.new("RGB", (12, 12), (position, number, 0)), path, pnginfo=text)
    return root


def numbered(classes, count):
    return {f"c{position:02}": count for position in range(classes)}


def codes(x):
    """The class and the number that `write_classes` put in each image of `[..., 3, H, W]`."""
    return (x[..., :2, 0, 0] * 255).round().long().unbind(-1)


class Unflagged(zipfile.ZipInfo):
    """A zip member whose name is UTF-8, without the flag that says so."""

    def _encodeFilenameFlags(self):
        return self.filename.encode(), self.flag_bits & ~0x800
