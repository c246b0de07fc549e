# mypy: allow-untyped-defs, allow-incomplete-defs
"""Sums that several programs share. Each writes its part, and a later pass adds them in a fixed order."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from dcn_kernels.backends.triton.blocks import load, peel, span, store, wide
from dcn_kernels.backends.triton.grids import blocks, workspace
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit


@triton.jit
def sum_of_parts(parts, index, count, size, column, real, BLOCK_PARTS: tl.constexpr):
    """Some columns of the sum of `count` rows of `size`, which start at `parts[index]`. `column` is a row vector."""
    total = tl.zeros((BLOCK_PARTS, column.shape[1]), tl.float32)
    for step in range(tl.cdiv(count, BLOCK_PARTS)):
        part = span(step, BLOCK_PARTS)[:, None]
        total += load(parts, index, wide(part) * size + column, real & (part < count))
    return tl.sum(total, 0, keep_dims=True)


@kernel(writes=["result"], varying=["count"])
def _add_parts(program, parts, result, count, size, BLOCK_PARTS: tl.constexpr, BLOCK: tl.constexpr):
    index, block = peel(program, tl.cdiv(size, BLOCK))
    column = span(block, BLOCK)[None, :]
    total = sum_of_parts(parts, index, count, size, column, column < size, BLOCK_PARTS)
    store(result, index, column, column < size, total)


def add_parts(parts: Tensor, result: Tensor) -> Pass:
    """`result[B, ...] = parts[B, count, ...].sum(1)`."""
    size, tile = result.shape[1:].numel(), fit("parts")
    programs = len(result) * blocks(size, tile["BLOCK"])
    return _add_parts(programs, parts=parts, result=result, count=parts.shape[1], size=size, **tile)


class Parts:
    """`count` parts of each row of `result`. A result that is `shared` by all tasks is one row."""

    def __init__(self, result: Tensor | None, count: int, shared: bool = False) -> None:
        self._result = result[None] if result is not None and shared else result
        self._parts = None
        if self._result is not None and count > 1:
            self._parts = workspace(self._result, len(self._result), count, *self._result.shape[1:])
        self.rows = self._result if self._parts is None else self._parts.flatten(0, 1)
        """Where a kernel writes them: `[B * count, ...]`."""

    def add(self) -> Iterator[Pass]:
        if self._parts is not None and self._result is not None:
            yield add_parts(self._parts, self._result)
