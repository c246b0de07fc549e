# mypy: allow-untyped-defs, allow-incomplete-defs
"""What every kernel is made of: indices, loads, stores and matrix products.

A tensor reaches a kernel as `(pointer, stride of its first axis)`, or as None. An element is named by its `index` on
that axis and its `offset` from there. Indices along one axis are 32-bit, and whatever multiplies them is 64-bit.
A tensor that is written may have epilogues after its stride, each as `operator, other operand, result`.
"""

import triton
import triton.language as tl

from dcn_kernels.backends.triton import interpreted, passes

INTERPRETED = tl.constexpr(interpreted())
ADD, RELU = tl.constexpr(passes.ADD), tl.constexpr(passes.RELU)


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
def _boolean(mask):
    """Triton 3.9's interpreter turns a comparison of scalars into integers as it broadcasts it, and refuses those."""
    if INTERPRETED:
        mask = mask != 0
    return mask


@triton.jit
def fetch(tensor, index, offset, mask):
    """Elements in their own dtype; zero where masked."""
    return tl.load(tensor[0] + tl.cast(index, tl.int64) * tensor[1] + offset, _boolean(mask), 0.0)


@triton.jit
def load(tensor, index, offset, mask):
    """Elements as float32. None gives a scalar zero."""
    if tensor is None:  # noqa: SIM108
        value = 0.0
    else:
        value = fetch(tensor, index, offset, mask).to(tl.float32)
    return value


@triton.jit
def _epilogue(value, start, offset, mask, OPERATOR: tl.constexpr, other, result):
    """What torch's operator would make of `value` once it is stored."""
    value = tl.cast(tl.cast(value, result.dtype.element_ty), tl.float32)
    if OPERATOR == RELU:
        value = tl.where(value <= 0, 0.0, value)
    else:
        operand = tl.load(other + start + offset, mask, 0.0).to(tl.float32)
        value = value + operand if OPERATOR == ADD else tl.where(operand <= 0, 0.0, value)
    tl.store(result + start + offset, value, mask)
    return value


@triton.jit
def store(tensor, index, offset, mask, value):
    """Write elements, unless `tensor` is None."""
    if tensor is not None:
        start, mask = wide(index) * tensor[1], _boolean(mask)
        tl.store(tensor[0] + start + offset, value, mask)
        for n in tl.static_range(2, len(tensor), 3):
            value = _epilogue(value, start, offset, mask, tensor[n], tensor[n + 1], tensor[n + 2])


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b`, accumulated in float32.

    Transpose only what comes from memory: on Hopper, Triton 3.4 to 3.7.0 is reported to get `tl.trans` of a
    half-precision product wrong.
    """
    if INTERPRETED:  # it would multiply the bits of bfloat16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)
