"""The kernels of `task_conv2d` with a ReLU and a pool applied to each block before it leaves the registers."""

from dcn_kernels.backends.call import Call
from dcn_kernels.backends.triton import task_conv2d


def launch(call: Call) -> None:
    task_conv2d.launch(call, pool=int(call.options[0]))
