"""Fused, twice-differentiable kernels for meta-learning, and layers built on them."""

from dcn_kernels import nn, tasks
from dcn_kernels.backends import backend_info, use_backend
from dcn_kernels.graphs.capture import capture
from dcn_kernels.ops.activation import activation
from dcn_kernels.ops.attention import attention
from dcn_kernels.ops.capsule_route import capsule_route
from dcn_kernels.ops.conv_relu_pool import conv_relu_pool, patch_moments
from dcn_kernels.ops.decoder_mix import decoder_mix
from dcn_kernels.ops.firing_strengths import firing_strengths
from dcn_kernels.ops.grouped_linear import grouped_linear
from dcn_kernels.ops.task_conv2d import task_conv2d, task_linear
from dcn_kernels.ops.task_layer_norm import task_layer_norm
from dcn_kernels.ops.task_norm import task_norm
from dcn_kernels.ops.tile_norm import tile_norm

__all__ = [
    "activation",
    "attention",
    "backend_info",
    "capsule_route",
    "capture",
    "conv_relu_pool",
    "decoder_mix",
    "firing_strengths",
    "grouped_linear",
    "nn",
    "patch_moments",
    "task_conv2d",
    "task_layer_norm",
    "task_linear",
    "task_norm",
    "tasks",
    "tile_norm",
    "use_backend",
]
