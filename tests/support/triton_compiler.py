"""Compile, with no GPU, whatever an op launches. Arguments are specialised by Triton itself, as in a real launch.

This replaces Triton's driver, so it runs in a process of its own.
"""

import functools
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import torch

import dcn_kernels as dk
from dcn_kernels.ops import verdicts
from support.devices import tf32
from support.ops import three_orders
from support.triton_cases import IMAGES, MODELS, backend_modules


class Launch(NamedTuple):
    module: str
    kernel: str
    keywords: dict
    shared: int | None = None
    ptx: str = ""


class _Driver:
    """Has one device for each compute capability."""

    capability = 0

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)


@functools.cache
def _driver():
    import triton

    triton.runtime.driver.set_active(driver := _Driver())
    return driver


def record(action, capability=None):
    """The launches of `action()` on CPU tensors, none of which runs. They are compiled if given a capability."""
    from triton import JITFunction

    launches, real_run, _driver().capability = [], JITFunction.run, capability

    def run(kernel, *arguments, grid, warmup, **keywords):
        built = ()
        if capability:
            binary = real_run(kernel, *arguments, grid=grid, warmup=True, **keywords)
            built = binary.metadata.shared, binary.asm["ptx"]
        launches.append(Launch(kernel.__module__, kernel.__name__, keywords, *built))

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(JITFunction, "run", run))
        backend = dk.backends.fused("triton")
        stack.enter_context(mock.patch.multiple(backend, unavailable=lambda: None, refuses=lambda *_: None))
        stack.enter_context(mock.patch.object(verdicts, "trusted", return_value=True))
        stack.enter_context(dk.use_backend("triton"))
        action()
    return launches


def launches_of(name, precision="ieee", capability=None):
    """The launches of a case in all its orders. `precision` is "ieee", "tf32" or the name of a half dtype."""
    dtype = getattr(torch, precision, torch.float32)
    if name in IMAGES:
        shape, kernel = IMAGES[name]
        return record(lambda: dk.patch_moments(torch.empty(shape, dtype=dtype), kernel, padding=1), capability)
    with tf32(precision == "tf32", precision == "tf32"):
        return record(lambda: three_orders(MODELS[name](), "triton", dtype), capability)


def never_launched():
    """The kernels and tiles in the backend's source that no case launches."""
    launches = [launch for name in (*MODELS, *IMAGES) for launch in launches_of(name)]
    missing = []
    for module in backend_modules():
        for name, kernel in vars(module).items():
            if "tl.program_id" in getattr(kernel, "src", "") and kernel.__module__ == module.__name__:
                used = [each.keywords for each in launches if each[:2] == (module.__name__, name)]
                missing += [(name, tile) for tile in module.TILES if not any(tile.items() <= k.items() for k in used)]
    return missing


def precisions(matmul, convolution):
    """How a linear layer and a convolution multiply under torch's two switches."""
    from dcn_kernels.backends.triton import task_conv2d

    x = torch.zeros(1, 1, 1, 2, 2)
    with tf32(matmul, convolution), mock.patch.object(task_conv2d, "start") as start:
        record(lambda: (dk.task_linear(x[0, 0], x[0, 0]), dk.task_conv2d(x, x)))
    return [next(each for each in call.args if isinstance(each, str)) for call in start.call_args_list]
