"""Layers. Each is an ordinary module, which `dcn_kernels.tasks` runs for a batch of tasks as it does any other."""

from dcn_kernels.nn.dcn_layers import DCNConv2d, DCNLayer, DCNLinear
from dcn_kernels.nn.decoder import Decoder
from dcn_kernels.nn.generated import GeneratedConv2d, GeneratedLayer, GeneratedLinear, Weights
from dcn_kernels.nn.norm import BatchNorm, ConvBlock
from dcn_kernels.nn.to_dcn import to_dcn

__all__ = [
    "BatchNorm",
    "ConvBlock",
    "DCNConv2d",
    "DCNLayer",
    "DCNLinear",
    "Decoder",
    "GeneratedConv2d",
    "GeneratedLayer",
    "GeneratedLinear",
    "Weights",
    "to_dcn",
]
