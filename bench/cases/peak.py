"""Probes of the machine's float32 arithmetic. Which is fastest depends on the processor and on torch's libraries."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as fn

from bench.case import Case, Run, Side, reference_backend


def _matmul(side: int, device: torch.device) -> Run:
    a, b = torch.randn(2, side, side, device=device)
    return Run(lambda: a @ b, dict)


def _conv(images: int, channels: int, side: int, device: torch.device) -> Run:
    """Unpadded, so that every product that is counted has to be made."""
    x, weight = (
        torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
        for shape in ((images, channels, side + 2, side + 2), (channels, channels, 3, 3))
    )
    return Run(lambda: fn.conv2d(x, weight), dict)


def cases(device_type: str) -> Iterator[Case]:
    scale = 1 if device_type == "cpu" else 8
    side = 1024 * scale
    probes = [("matmul", f"{side}x{side}", partial(_matmul, side), 2 * side**3)]
    for images, channels, side in ((32 * scale**2, 64, 28), (16 * scale**2, 128, 28), (16 * scale**2, 256, 14)):
        flops = 2 * images * side**2 * 9 * channels**2
        probes.append(("conv3x3", f"{channels}_channels", partial(_conv, images, channels, side), flops))
    for name, size, build, flops in probes:
        yield Case("peak", name, size, {"torch": Side(build, reference_backend)}, flops=flops, quick=True)
