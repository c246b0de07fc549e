"""Kernels are checked before they first run, and the reference stands in for those that fail."""

import contextlib
import importlib
import os
import tempfile
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import dcn_kernels as dk
from dcn_kernels.ops import verdicts
from dcn_kernels.ops.op import OPS
from dcn_meta import MAML
from support.devices import DEVICE, GPU
from support.triton_cases import TRUSTED

pytestmark = pytest.mark.usefixtures("kernels")


@contextlib.contextmanager
def new_machine():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, DCN_CACHE=folder),
        mock.patch.multiple(verdicts, trusted=TRUSTED, _known={}),
    ):
        yield


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.bfloat16, marks=[] if GPU else pytest.mark.slow),
        pytest.param(torch.float16, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name == "capsule_route" else []) for name in sorted(OPS)]
)
def test_sound_kernels_pass(name, dtype):
    assert verdicts._check(OPS[name], torch.device(DEVICE), dtype) == (verdicts.PASSED, True)


def meta_gradient(backend):
    torch.manual_seed(0)
    learner = MAML(nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)), 1, 0.5).to(DEVICE)
    x, y = torch.randn(2, 5, 3, device=DEVICE), torch.randn(2, 5, 4, device=DEVICE)
    with dk.use_backend(backend):
        return torch.autograd.grad(learner.meta_loss(x, y, x, y), list(learner.parameters()))


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_faulty_kernel_warns_once_and_the_reference_stands_in(fault):
    module = importlib.import_module("dcn_kernels.backends.triton.task_layer_norm")
    passes = module.passes

    def faulty(call):
        if fault == "raises":
            raise RuntimeError("ptxas failed")
        for each in passes(call):
            each.arguments["DUAL"] = False  # only the double backward is affected
            yield each

    with new_machine(), mock.patch.object(module, "passes", faulty), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        torch.testing.assert_close(meta_gradient("triton"), meta_gradient("reference"), rtol=1e-3, atol=1e-5)
        (message,) = (str(each.message) for each in warned if each.category is verdicts.KernelWarning)
        assert "task_layer_norm runs in plain PyTorch" in message
        assert ("double backward" if fault == "wrong" else "ptxas failed") in message
        expected = {"task_conv2d float32": "passed", "task_layer_norm float32": "differ from it in the double backward"}
        assert verdicts.remembered(torch.device(DEVICE)) == dict(list(expected.items())[: 1 + (fault == "wrong")])


def test_a_later_process_reads_the_verdict():
    with new_machine():
        assert verdicts.trusted("firing_strengths", torch.device(DEVICE), torch.float32)
        verdicts._known.clear()
        with mock.patch.object(verdicts, "_check", side_effect=AssertionError):
            assert verdicts.trusted("firing_strengths", torch.device(DEVICE), torch.float32)
