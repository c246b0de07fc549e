"""How many programs a pass gets, and how it multiplies.

Every choice follows from shapes and the kind of GPU. So nothing waits for the GPU, a CUDA graph can hold every launch,
and each sum is always taken in the same order.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from dcn_kernels.backends.triton.tiles import PROGRAMS_PER_MULTIPROCESSOR

MAX_AXIS = 2**30  # leaves a 32-bit index room for the last block and for a loop's last step

_H100_MULTIPROCESSORS = 132


@functools.cache
def full_gpu(device: torch.device) -> int:
    """How many programs fill `device`. The interpreter plans as for an H100."""
    is_gpu = device.type == "cuda"
    count = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else _H100_MULTIPROCESSORS
    return PROGRAMS_PER_MULTIPROCESSOR * count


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


def precision(x: Tensor, convolution: bool = False) -> str:
    """How to multiply matrices like `x`: with TF32 only where torch's own matrix product or convolution may."""
    settings: Any = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tf32" if x.dtype == torch.float32 and settings.fp32_precision == "tf32" else "ieee"


def workspace(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
