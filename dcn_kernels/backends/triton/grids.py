"""How many programs a pass gets, and how it multiplies.

Every choice follows from shapes and the kind of GPU. So nothing waits for the GPU, a CUDA graph can hold every launch,
and each sum is always taken in the same order.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from dcn_kernels.backends.triton.tiles import PROGRAMS_PER_MULTIPROCESSOR, SPLIT_PRODUCTS

MAX_AXIS = 2**30  # leaves a 32-bit index room for the last block and for a loop's last step

_H100_MULTIPROCESSORS = 132


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """The interpreter plans as for an H100."""
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else _H100_MULTIPROCESSORS


def full_gpu(device: torch.device) -> int:
    """How many programs fill `device`."""
    return PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(device)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def check_axis(size: int) -> int:
    if size > MAX_AXIS:
        raise ValueError(f"the triton backend takes up to 2**30 pixels, or values on one axis, in a task; got {size}")
    return size


def blocks(size: int, block: int) -> int:
    """How many blocks cover an axis that a kernel indexes in 32 bits."""
    return -(-check_axis(size) // block)


def count_splits(device: torch.device, programs: int, steps: int, least: int = 4) -> int:
    """Among how many programs to share each sum of `steps` steps to fill the GPU, leaving each at least `least`."""
    return max(1, min(full_gpu(device) // programs, steps // least))


def precision(op: str, x: Tensor, convolution: bool = False) -> str:
    """How to multiply matrices like `x`: with TF32 only where torch's own matrix product or convolution may."""
    settings: Any = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    if x.dtype != torch.float32:
        return "ieee"
    if settings.fp32_precision == "tf32":
        return "tf32"
    return "tf32x3" if op in SPLIT_PRODUCTS and is_hopper(x.device) else "ieee"


def workspace(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
