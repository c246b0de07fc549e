from __future__ import annotations

import torch
import torch.nn.functional as fn
from torch import Tensor


def patches(x: Tensor, *window: int) -> Tensor:
    """x [T, N, H, W, C] -> what each kernel position sees, [T, N, C, P, H'*W']."""
    kernel, stride, padding, dilation = window[0:2], window[2:4], window[4:6], window[6:8]
    if (kernel, stride, padding) == ((1, 1), (1, 1), (0, 0)):  # `unfold` would loop over the samples to copy them
        return x.flatten(2, 3).mT.unsqueeze(3)
    columns = fn.unfold(x.flatten(0, 1).permute(0, 3, 1, 2), kernel, dilation, padding, stride)
    return columns.view(*x.shape[:2], x.shape[-1], kernel[0] * kernel[1], -1)


def patch_moments(x: Tensor, *window: int) -> Tensor:
    """x [T, N, H, W, C] -> [T, 1 + K, K]: the mean, then the covariance, of the patches `[kh, kw, C]` flattened to K.

    Each tap but the first is taken as its difference from the first. In smooth images those are small, and their
    moments would be lost in the rounding of the taps' own.
    """
    u = patches(x, *window).permute(0, 3, 2, 1, 4).flatten(3)
    u = torch.cat((u[:, :1], u[:, 1:] - u[:, :1]), 1).flatten(1, 2)
    mean = u.mean(2, keepdim=True)
    u = u - mean
    return torch.cat((mean.mT, u @ u.mT / u.shape[2]), 1)
