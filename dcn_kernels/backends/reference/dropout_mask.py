"""Dropout by a hash of a seed and each element's place, so that a kernel can make any part of a mask again."""

from __future__ import annotations

import torch
from torch import Tensor

SEED_BYTES = 4
"""A seed is a 32-bit word, held as a number for each byte, which is exact in every floating-point dtype."""

_WORD = 2**32 - 1


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words, with multipliers from Chris Wellons's hash prospector."""
    x = x & _WORD
    x = (x ^ (x >> 16)) * 0x21F0AAAD & _WORD
    x = (x ^ (x >> 15)) * 0x735A2D97 & _WORD
    return x ^ (x >> 15)


def mask_rows(seeds: Tensor, rows: int, columns: int, dropout: float) -> Tensor:
    """seeds [T, 4] -> [T, rows, columns]: zero with probability `dropout`, and otherwise `1 / (1 - dropout)`."""
    shift, row, column = (torch.arange(size, device=seeds.device) for size in (SEED_BYTES, rows, columns))
    keys = _mix(((seeds.long() & 255) << 8 * shift).sum(1, keepdim=True) + row)
    words = _mix(keys[..., None] + (column & _WORD) * 0x61C88647)
    return ((words >> 8).float() * 2**-24 >= dropout).to(seeds.dtype) * (1 / (1 - dropout))


def dropout_mask(seeds: Tensor, size: int, dropout: float) -> Tensor:
    """seeds [T, 4] -> [T, size]"""
    return mask_rows(seeds, 1, size, dropout)[:, 0]
