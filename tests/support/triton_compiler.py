"""Compile, with no GPU, whatever an op launches. Arguments are specialised by Triton itself, as in a real launch.

This replaces Triton's driver, so it runs in a process of its own.
"""

import functools
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch

import dcn_kernels as dk
from dcn_kernels.backends.triton.tiles import TILES
from dcn_kernels.graphs.watch import Watch
from scripts.count_launches import default_step, triton_without_a_gpu
from support.devices import tf32
from support.ops import three_orders
from support.triton_cases import IMAGES, MODELS, backend_modules


class Launch(NamedTuple):
    name: str
    passes: list
    """The module and the name of each one's kernel, and its constants."""
    shared: int | None = None
    ptx: str = ""
    cubin: bytes = b""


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

    from dcn_kernels.backends.triton import schedule

    launches, real_run, real_launch, _driver().capability = [], JITFunction.run, schedule.launch, capability

    def launch(chains):
        launches.append(Launch("", [_describe(each) for chain in chains for each in chain]))
        real_launch(chains)

    def run(kernel, *arguments, grid, warmup, **keywords):
        built = ()
        if capability:
            binary = real_run(kernel, *arguments, grid=grid, warmup=True, **keywords)
            built = binary.metadata.shared, binary.asm["ptx"], binary.asm["cubin"]
        launches[-1] = Launch(kernel.__name__, launches[-1].passes, *built)

    with triton_without_a_gpu(run), mock.patch.object(schedule, "launch", launch):
        action()
    return launches


def _describe(each):
    constants = {name: each.arguments[name] for name in each.kernel.constants}
    return each.kernel.module.rpartition(".")[2], each.kernel.name, constants


def resources(cubin):
    """A thread's registers, and the bytes of its stack, which is where registers spill to."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def resources_of_a_step(name, folder, merged):
    """The name and the `resources` of each kernel in a default step on sm_90, with its ops merged or apart."""
    step, _ = default_step(name, folder)
    with mock.patch("dcn_meta.training.merged.is_stock", return_value=merged):
        kernels = {launch.cubin: launch.name for launch in record(step, 90)}
    return [(kernel, *resources(cubin)) for cubin, kernel in kernels.items()]


def obstacles_to_a_graph(name, folder):
    """Why a default step could not be captured, as found by two watched calls."""
    step, _ = default_step(name, folder)
    whole = functools.partial(step._whole, *step._begin(*step._parts[0]))
    watches = [Watch(torch.device("cpu")) for _ in range(2)]
    record(lambda: [whole(), *(watch.run(whole) for watch in watches)])
    return [watch.obstacle for watch in watches], watches[0].outside.keys() ^ watches[1].outside.keys()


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
    from dcn_kernels.backends.triton.passes import Kernel

    passes = [each for name in (*MODELS, *IMAGES) for launch in launches_of(name) for each in launch.passes]
    missing = []
    for module in backend_modules():
        op = module.__name__.rpartition(".")[2]
        for name, kernel in vars(module).items():
            if isinstance(kernel, Kernel) and kernel.module == module.__name__:
                used = [each[2] for each in passes if each[:2] == (op, name)]
                tiles = [{key: tile[key] for key in tile.keys() & kernel.constants} for tile in TILES[op]]
                missing += [(name, tile) for tile in tiles if not any(tile.items() <= k.items() for k in used)]
    return missing


def precisions(matmul, convolution):
    """How a linear layer and a convolution multiply under torch's two switches."""
    x = torch.zeros(1, 1, 1, 2, 2)
    with tf32(matmul, convolution):
        launches = record(lambda: (dk.task_linear(x[0, 0], x[0, 0]), dk.task_conv2d(x, x)))
    return [constants["PRECISION"] for launch in launches for _, _, constants in launch.passes]
