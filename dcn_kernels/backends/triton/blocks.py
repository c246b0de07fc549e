# mypy: allow-untyped-defs, allow-incomplete-defs
"""What every kernel is made of: indices, loads, stores and matrix products.

A tensor reaches a kernel as `(pointer, stride of its first axis)`, or as None. An element is named by its `index` on
that axis and its `offset` from there. Indices along one axis are 32-bit, and whatever multiplies them is 64-bit.
"""

import triton
import triton.language as tl

from dcn_kernels.backends.triton import interpreted

INTERPRETED = tl.constexpr(interpreted())


@triton.jit
def span(block, BLOCK: tl.constexpr):
    return block * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def peel(index, count):
    """`divmod`: takes the last axis off a flat index."""
    return index // count, index % count


@triton.jit
def wide(index):
    return tl.cast(index, tl.int64)


@triton.jit
def rectangle(row, rows, column, columns):
    """The offsets and the mask of a block of a dense matrix."""
    return wide(row)[:, None] * columns + column[None, :], (row < rows)[:, None] & (column < columns)[None, :]


@triton.jit
def fetch(tensor, index, offset, mask):
    """Elements in their own dtype; zero where masked."""
    return tl.load(tensor[0] + tl.cast(index, tl.int64) * tensor[1] + offset, mask, 0.0)


@triton.jit
def load(tensor, index, offset, mask):
    """Elements as float32. None gives a scalar zero."""
    if tensor is None:  # noqa: SIM108
        value = 0.0
    else:
        value = fetch(tensor, index, offset, mask).to(tl.float32)
    return value


@triton.jit
def store(tensor, index, offset, mask, value):
    """Write elements, unless `tensor` is None."""
    if tensor is not None:
        tl.store(tensor[0] + tl.cast(index, tl.int64) * tensor[1] + offset, value, mask)


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b`, accumulated in float32."""
    if INTERPRETED:  # it would multiply the bits of bfloat16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)
