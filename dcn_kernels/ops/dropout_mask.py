from __future__ import annotations

import torch
from torch import Tensor

from dcn_kernels.backends.reference import dropout_mask as reference
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op

OP = Op(
    reference.dropout_mask,
    (True,),
    lambda seeds, size, _: (len(seeds), size),
    examples=[([(5, reference.SEED_BYTES)], (1100, 0.3))],
    constant_inputs=(0,),
)


def draw_seeds(x: Tensor) -> Tensor:
    """A seed from torch's generator for each index of the first axis of `x`."""
    return torch.randint(256, (x.shape[0], reference.SEED_BYTES), dtype=x.dtype, device=x.device)


def dropout_mask(x: Tensor, dropout: float) -> Tensor:
    """What dropout multiplies `x` `[T, ...]` by, in its layout. torch's generator takes many times longer on a CPU."""
    order = [0, *sorted(range(1, x.dim()), key=lambda axis: -x.stride()[axis])]
    mask = run(OP, (x.shape[1:].numel(), float(dropout)), seeds=draw_seeds(x))[0]
    return mask.view([x.shape[axis] for axis in order]).permute([order.index(axis) for axis in range(x.dim())])
