# mypy: allow-untyped-defs, allow-incomplete-defs
"""The host's side of a launch: block sizes, grids, workspaces and sums over programs.

Every choice here follows from shapes alone. So nothing waits for the GPU, a CUDA graph can hold every launch, and each
sum is always taken in the same order.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dcn_kernels.backends.triton.blocks import load, peel, rectangle, span, store

Tile = dict[str, int]

MAX_AXIS = 2**30  # leaves a 32-bit index room for the last block and for a loop's last step
MAX_PROGRAMS = 2**31 - 1  # of a grid's first axis, the only one used
FULL_GPU = 4 * 132  # programs: four for each multiprocessor of an H100

TILES = ({"BLOCK_PARTS": 32, "BLOCK": 64},)


def fit(tiles: Sequence[Tile], **sizes: int) -> Tile:
    """The first tile that covers `sizes` as far as any does."""
    needs = {name: min(size, max(tile[name] for tile in tiles)) for name, size in sizes.items()}
    return next(tile for tile in tiles if all(tile[name] >= need for name, need in needs.items()))


def check_axis(size: int) -> int:
    if size > MAX_AXIS:
        raise ValueError(f"the triton backend takes up to 2**30 pixels, or values on one axis, in a task; got {size}")
    return size


def blocks(size: int, block: int) -> int:
    """How many blocks cover an axis that a kernel indexes in 32 bits."""
    return -(-check_axis(size) // block)


def count_splits(programs: int, steps: int, least: int = 4) -> int:
    """Among how many programs to share each sum of `steps` steps to fill the GPU, leaving each at least `least`."""
    return max(1, min(FULL_GPU // programs, steps // least))


def precision(x: Tensor, convolution: bool = False) -> str:
    """How to multiply matrices like `x`: with TF32 only where torch's own matrix product or convolution may."""
    settings: Any = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tf32" if x.dtype == torch.float32 and settings.fp32_precision == "tf32" else "ieee"


def workspace(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def start(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Launch `kernel`, giving it each tensor in the form that `blocks.load` takes."""
    if programs > MAX_PROGRAMS:
        raise ValueError(f"the triton backend needs {programs} programs for this, over CUDA's limit; use fewer tasks")
    kernel[(programs,)](*[(x, x.stride(0)) if isinstance(x, Tensor) else x for x in arguments], **constants)


@triton.jit(do_not_specialize=["count"])
def _add_parts(parts, result, count, size, BLOCK_PARTS: tl.constexpr, BLOCK: tl.constexpr):
    index, block = peel(tl.program_id(0), tl.cdiv(size, BLOCK))
    column = span(block, BLOCK)
    total = tl.zeros((BLOCK_PARTS, BLOCK), tl.float32)
    for step in range(tl.cdiv(count, BLOCK_PARTS)):
        total += load(parts, index, *rectangle(span(step, BLOCK_PARTS), count, column, size))
    store(result, index, column, column < size, tl.sum(total, 0))


def add_parts(parts: Tensor, result: Tensor) -> None:
    """`result[B, ...] = parts[B, count, ...].sum(1)`."""
    size, tile = result.shape[1:].numel(), TILES[0]
    start(_add_parts, len(result) * blocks(size, tile["BLOCK"]), parts, result, parts.shape[1], size, **tile)


@contextmanager
def in_parts(result: Tensor | None, count: int, shared: bool = False) -> Iterator[Tensor | None]:
    """Where kernels write `count` parts of each row of `result`, as `[B * count, ...]`. Adds them up on exit.

    A result that is `shared` by all tasks is one row.
    """
    if result is not None and shared:
        result = result[None]
    if result is None or count == 1:
        yield result
        return
    parts = workspace(result, len(result), count, *result.shape[1:])
    yield parts.flatten(0, 1)
    add_parts(parts, result)
