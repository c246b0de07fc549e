"""The kernels of `task_conv2d` with a ReLU and any pool applied to each block before it leaves the registers."""

from collections.abc import Iterator

from dcn_kernels.backends.call import Call
from dcn_kernels.backends.triton import task_conv2d
from dcn_kernels.backends.triton.passes import Pass


def passes(call: Call) -> Iterator[Pass]:
    return task_conv2d.passes(call, relu=True, pool=int(call.options["pool"]))
