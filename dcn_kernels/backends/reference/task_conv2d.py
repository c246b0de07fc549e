from __future__ import annotations

import torch.nn.functional as fn
from torch import Tensor


def task_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, *window: int) -> Tensor:
    """x [T, N, H, W, C], weight [T, kh, kw, O, C], bias [T, O] -> [T, N, H', W', O].

    `window` is kernel, stride, padding, dilation (h, w).
    """
    kernel, stride, padding, dilation = window[0:2], window[2:4], window[4:6], window[6:8]
    if (kernel, stride, padding) == ((1, 1), (1, 1), (0, 0)):
        y = (x.flatten(1, 3) @ weight[:, 0, 0].mT).unflatten(1, x.shape[1:4])
    else:
        images, filters = x.permute(1, 0, 4, 2, 3).flatten(1, 2), weight.permute(0, 3, 4, 1, 2).flatten(0, 1)
        if len(filters) == 1:  # in float64, torch cannot differentiate a single filter that is channels last
            filters = filters.contiguous()
        y = fn.conv2d(images, filters, None, stride, padding, dilation, groups=len(x))
        y = y.unflatten(1, (len(x), -1)).permute(1, 0, 3, 4, 2)
    return y if bias is None else y + bias[:, None, None, None]
