"""Every kernel compiles, with every tile, for the GPUs that it will meet. No GPU is needed."""

import os
import re
import subprocess
import sys

import pytest

from scripts.count_launches import count
from support.triton_cases import IMAGES, MODELS
from support.triton_compiler import launches_of, never_launched, obstacles_to_a_graph, precisions, resources_of_a_step

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # sm_80 has 163 KiB, but sm_86 and sm_89 get the same code with less
CASES = (*MODELS, *IMAGES)
PRODUCTS = ("grouped_linear", "decoder_mix", "task_conv2d", "task_linear", "conv_relu_pool", "attention")
# Compiling every case takes ten minutes, so the quick run has one for each op: the papers' own, if there is one.
ONE_EACH = [name for name in CASES if "dcn4" in name]
ONE_EACH += ["activation gated", "attention causal", "dropout_mask", "task_layer_norm transformer", "tile_norm resized"]
QUICK = {
    *((name, "ieee", 80) for name in ONE_EACH),
    ("decoder_mix dcn4", "tf32", 90),
    ("task_linear dcn4", "bfloat16", 90),
    ("task_norm dcn4", "bfloat16", 90),
}
EVERY = [
    pytest.param(name, precision, capability, marks=[] if (name, precision, capability) in QUICK else pytest.mark.slow)
    for name in CASES
    for precision in ("ieee", "tf32", "bfloat16", "float16")
    for capability in (80, 90)
    if precision != "tf32" or name.startswith(PRODUCTS)
]


def test_the_cases_launch_every_kernel_with_every_tile(compiler):
    assert compiler(never_launched) == []


@pytest.mark.parametrize(("name", "precision", "capability"), EVERY)
def test_compiles(compiler, name, precision, capability):
    launches = compiler(launches_of, name, precision, capability)
    assert launches
    for launch in launches:
        assert launch.shared <= SHARED_MEMORY[capability], launch.name
        assert not re.search(r"\b(atom|red)\.", launch.ptx), f"{launch.name} is not deterministic"
        multiplies = name.startswith(PRODUCTS) and any(kernel != "_add_parts" for _, kernel, _ in launch.passes)
        assert bool(re.search(r"mma(\.sync|_async)", launch.ptx)) == (multiplies and precision != "ieee")


@pytest.fixture
def folder(request, name):
    return str(request.getfixturevalue("shared") / "data" / "omniglot") if name == "omniglot" else None


@pytest.mark.parametrize(("name", "launches", "operators"), [("omniglot", 91, 261), ("sinusoid", 318, 333)])
def test_a_default_step_keeps_to_its_launches_and_operators(compiler, folder, name, launches, operators):
    found = compiler(count, name, folder)
    assert 0 < found["launches"] <= launches
    assert 0 < found["operators"] + found["operators in the sampler"] <= operators
    assert compiler(obstacles_to_a_graph, name, folder) == ([None, None], set())


@pytest.mark.slow
@pytest.mark.parametrize("merged", [True, False], ids=["merged", "apart"])
@pytest.mark.parametrize("name", ["omniglot", "sinusoid"])
def test_no_kernel_of_a_default_step_spills_registers(compiler, folder, name, merged):
    kernels = compiler(resources_of_a_step, name, folder, merged)
    assert kernels
    assert [(kernel, stack) for kernel, _, stack in kernels if stack] == []


def test_tf32_follows_each_of_torchs_switches(compiler):
    assert compiler(precisions, False, False) == ["ieee", "ieee"]
    assert compiler(precisions, True, False) == ["tf32", "ieee"]
    assert compiler(precisions, False, True) == ["ieee", "tf32"]


def test_without_a_gpu_or_the_interpreter_it_says_why():
    code = "import dcn_kernels as dk; print(dk.backend_info()['triton'])"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert re.match("missing: (torch sees no CUDA device|Triton, which comes with)", result.stdout)
