from __future__ import annotations

import torch
import torch.nn.functional as fn
from torch import Tensor


def tile_norm(tiles: Tensor, gain: Tensor, shift: Tensor, rows: int, columns: int, eps: float) -> Tensor:
    """tiles [T, P, R, C], gain and shift [P] -> [T, P, rows, columns]."""
    variance, mean = torch.var_mean(tiles, (2, 3), correction=0, keepdim=True)
    tiles = (tiles - mean) * torch.rsqrt(variance + eps) * gain[:, None, None] + shift[:, None, None]
    if tiles.shape[2:] == (rows, columns):
        return tiles
    return fn.interpolate(tiles, (rows, columns), mode="bilinear", align_corners=True)
