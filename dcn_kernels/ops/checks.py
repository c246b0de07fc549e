"""Argument checks that ops share. Nothing unchecked reaches a kernel."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from dcn_kernels.backends.call import MAX_POOL, MAX_POOL_CEIL, MEAN_POOL, NO_POOL

Pair = int | tuple[int, int]
Pool = Literal["mean", "max", "max_ceil"] | None

_POOLS = {None: NO_POOL, "mean": MEAN_POOL, "max": MAX_POOL, "max_ceil": MAX_POOL_CEIL}


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor")


def check_shape(name: str, x: Tensor, axes: str, sizes: dict[str, int]) -> None:
    """Raise unless `x` has the named axes, with the sizes already in `sizes`. Adds the others to `sizes`.

    Only T, the tasks, may be empty.
    """
    check_tensor(name, x)
    names, shape = axes.split(), x.shape
    if len(shape) != len(names):
        raise ValueError(f"{name} must have shape [{', '.join(names)}], got {list(shape)}")
    for axis, size in zip(names, shape, strict=True):
        if sizes.setdefault(axis, size) != size:
            raise ValueError(
                f"{name} must have shape [{', '.join(names)}] with {axis} = {sizes[axis]}, got {list(shape)}"
            )
        if size == 0 and axis != "T":
            raise ValueError(f"{name} must have shape [{', '.join(names)}] with {axis} > 0, got {list(shape)}")


def pair(name: str, value: Pair, least: int) -> tuple[int, int]:
    """An int, or a pair of them, as (height, width)."""
    both = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2 or not all(isinstance(each, int) and least <= each < 2**20 for each in both):
        raise ValueError(
            f"{name} must be an int, or a pair of ints, of at least {least} and below 2**20; got {value!r}"
        )
    return both[0], both[1]


def window(x: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair) -> tuple[int, ...]:
    """The eight ints that place a kernel on x `[T, N, C, H, W]`: kernel, stride, padding and dilation, each (h, w)."""
    result = (
        *pair("kernel_size", kernel_size, 1),
        *pair("stride", stride, 1),
        *pair("padding", padding, 0),
        *pair("dilation", dilation, 1),
    )
    height, width = window_output(x.shape[3], x.shape[4], *result)
    if height < 1 or width < 1:
        raise ValueError(
            f"x is {x.shape[3]}x{x.shape[4]} with padding {result[4:6]}, "
            f"too small for a kernel of {result[0:2]} with dilation {result[6:8]}"
        )
    return result


def window_output(height: int, width: int, *window: int) -> tuple[int, int]:
    kh, kw, sh, sw, ph, pw, dh, dw = window
    return (height + 2 * ph - dh * (kh - 1) - 1) // sh + 1, (width + 2 * pw - dw * (kw - 1) - 1) // sw + 1


def pool_code(pool: Pool, height: int, width: int) -> int:
    if pool not in _POOLS:
        raise ValueError(f"pool must be 'mean', 'max', 'max_ceil' or None, not {pool!r}")
    if 0 in pool_output(height, width, _POOLS[pool]):
        raise ValueError(f"x gives a map of {height}x{width}, too small for a 2x2 pool")
    return _POOLS[pool]


def pool_output(height: int, width: int, pool: int) -> tuple[int, int]:
    if pool == NO_POOL:
        return height, width
    extra = 1 if pool == MAX_POOL_CEIL else 0
    return (height + extra) // 2, (width + extra) // 2


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in sizes)
