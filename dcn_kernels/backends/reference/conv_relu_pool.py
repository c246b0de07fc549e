from __future__ import annotations

from torch import Tensor

from dcn_kernels.backends.call import RELU
from dcn_kernels.backends.reference.task_conv2d import task_conv2d
from dcn_kernels.backends.reference.task_norm import activate_and_pool


def conv_relu_pool(x: Tensor, weight: Tensor, bias: Tensor, pool: int, *window: int) -> Tensor:
    """`task_conv2d`, ReLU and any 2x2 pool, for x with few channels that needs no gradient.

    The fused backends never store the convolution's output: each derivative computes it again.
    """
    return activate_and_pool(task_conv2d(x, weight, bias, *window), RELU, pool)
