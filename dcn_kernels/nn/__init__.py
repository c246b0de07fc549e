"""Drop-in layers. Alone they are ordinary modules; inside a `TaskScope` they run a batch of tasks at once."""

from dcn_kernels.nn.conv_block import ConvBlock
from dcn_kernels.nn.convert import task_batched
from dcn_kernels.nn.dcn_layers import DCNConv2d, DCNLayer, DCNLinear
from dcn_kernels.nn.decoder import Decoder
from dcn_kernels.nn.generated import GeneratedConv2d, GeneratedLayer, GeneratedLinear
from dcn_kernels.nn.norm import BatchNorm
from dcn_kernels.nn.scope import TaskScope, Weights, current_scope
from dcn_kernels.nn.task_layers import TaskConv1d, TaskConv2d, TaskLinear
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
    "TaskConv1d",
    "TaskConv2d",
    "TaskLinear",
    "TaskScope",
    "Weights",
    "current_scope",
    "task_batched",
    "to_dcn",
]
