"""An `nn.Sequential` that runs convolution, batch norm, activation and pool as one block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from dcn_kernels.nn.conv_block import ConvBlock
from dcn_kernels.nn.scope import current_scope
from dcn_kernels.nn.stock_norms import TaskBatchNorm
from dcn_kernels.nn.task_layers import TaskConv2d
from dcn_kernels.nn.twin import alias, has_hooks
from dcn_kernels.ops.checks import Pool
from dcn_kernels.ops.task_norm import Activation


class FusedSequential(nn.Sequential):
    """Its layers keep their names and work alone, as indexing and slicing need. Layers with hooks are not fused."""

    def forward(self, input: Any) -> Any:
        scope, layers, start, fused = current_scope(), list(self), 0, False
        while start < len(layers):
            block, length = _block(layers[start : start + 4])
            if block is None:
                input = layers[start](scope.returned(input) if fused else input)
            else:
                with replace(scope, contiguous=False):
                    input = block(input)
            start, fused = start + length, block is not None
        return scope.returned(input) if fused else input


def _block(layers: Sequence[nn.Module]) -> tuple[nn.Module | None, int]:
    """One module for the first few of `layers`, if they fuse, and how many it stands for."""
    first, *rest = layers
    if has_hooks(first):
        return None, 1
    if type(first) is TaskConv2d and rest and isinstance(rest[0], TaskBatchNorm):
        norm, length = _block(rest)
        return (ConvBlock(first, norm), 1 + length) if isinstance(norm, TaskBatchNorm) else (None, 1)
    if not isinstance(first, TaskBatchNorm):
        return None, 1
    norm, length = alias(first), 1
    for layer in rest:
        activation, pool = _activation(layer), _pool(layer) if norm.of_images else None
        if has_hooks(layer):
            break
        if activation and not norm.activation and norm.pool != "mean":  # a rising function commutes with a maximum
            norm.activation = activation
        elif pool and not norm.pool:
            norm.pool = pool
        else:
            break
        length += 1
    return norm, length


def _activation(layer: nn.Module) -> Activation:
    if type(layer) is nn.ELU and layer.alpha == 1:
        return "elu"
    return "relu" if type(layer) is nn.ReLU else None


def _pool(layer: nn.Module) -> Pool:
    def both(value: Any, size: int) -> bool:
        return value in (size, (size, size), [size, size])

    if type(layer) is not nn.MaxPool2d and type(layer) is not nn.AvgPool2d:
        return None
    if not (both(layer.kernel_size, 2) and both(layer.stride, 2) and both(layer.padding, 0)):
        return None
    if isinstance(layer, nn.AvgPool2d):
        return None if layer.ceil_mode or layer.divisor_override else "mean"
    if layer.return_indices or not both(layer.dilation, 1):
        return None
    return "max_ceil" if layer.ceil_mode else "max"
