# mypy: allow-untyped-defs, allow-incomplete-defs
"""Where a convolution's window falls, and the matrix of patches that it sees, read in place."""

from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dcn_kernels.backends.call import Window
from dcn_kernels.backends.triton.blocks import fetch, peel, wide
from dcn_kernels.backends.triton.grids import check_axis


class Geometry(NamedTuple):
    """A window on a task's images, whose (height, width) is `before` it and `after` it."""

    window: Window
    samples: int
    before: tuple[int, int]
    after: tuple[int, int]

    @classmethod
    def of(cls, x: Tensor, options: Mapping[str, float]) -> "Geometry":
        window = Window(**{name: int(options[name]) for name in Window._fields})
        samples, height, width = x.shape[1:4]
        check_axis(samples * height * width)
        rows, columns = (
            (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
            for size, (kernel, stride, padding, dilation) in ((height, window[0::2]), (width, window[1::2]))
        )
        return cls(window, samples, (height, width), (rows, columns))

    @property
    def taps(self) -> int:
        return self.window.kernel_h * self.window.kernel_w

    @property
    def pointwise(self) -> bool:
        return self.window[:6] == (1, 1, 1, 1, 0, 0)

    def flattened(self) -> "Geometry":
        """The same, with each pixel as a sample if the window allows. The compiler then drops the index arithmetic."""
        return Geometry(self.window, self.pixels(self.before), (1, 1), (1, 1)) if self.pointwise else self

    def pixels(self, size: tuple[int, int]) -> int:
        return self.samples * size[0] * size[1]


@triton.jit
def unravel(pixel, samples, size):
    """The place of pixels in images of `size`: their sample, row and column, and whether they exist."""
    line, column = peel(pixel, size[1])
    sample, row = peel(line, size[0])
    return sample, row, column, sample < samples


@triton.jit
def ravel(sample, row, column, size):
    return wide((sample * size[0] + row) * size[1] + column)


@triton.jit
def through_tap(place, tap, size, WINDOW: tl.constexpr, TRANSPOSED: tl.constexpr):
    """The input pixel that an output `place` sees through `tap`, and whether there is one; transposed, the converse.

    `size` is that of the images in which the result lies.
    """
    sample, row, column, exists = place
    down = tap // WINDOW.kernel_w * WINDOW.dilation_h - WINDOW.padding_h
    across = tap % WINDOW.kernel_w * WINDOW.dilation_w - WINDOW.padding_w
    if TRANSPOSED:
        row, row_rest = peel(row - down, WINDOW.stride_h)
        column, column_rest = peel(column - across, WINDOW.stride_w)
        exists = exists & (row_rest == 0) & (column_rest == 0)
    else:
        row, column = row * WINDOW.stride_h + down, column * WINDOW.stride_w + across
    return ravel(sample, row, column, size), exists & (row >= 0) & (row < size[0]) & (column >= 0) & (column < size[1])


@triton.jit
def patches(x, task, place, entry, size, CHANNELS: tl.constexpr, WINDOW: tl.constexpr, TRANSPOSED: tl.constexpr):
    """A block of the patches `[place, entry]`, where an entry is a tap and a channel. `place` holds column vectors."""
    tap, channel = peel(entry[None, :], CHANNELS)
    pixel, exists = through_tap(place, tap, size, WINDOW, TRANSPOSED)
    return fetch(x, task, pixel * CHANNELS + channel, exists & (tap < WINDOW.kernel_h * WINDOW.kernel_w))
