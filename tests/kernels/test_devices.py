"""What other devices ask of the ops, shown without those devices."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dcn_kernels as dk
from support.devices import DEVICE, FUSED, OnMPS, needs_fused


@needs_fused
@pytest.mark.parametrize("backward", ["another thread", "afterwards", "another backend"])
@pytest.mark.parametrize(
    ("outside", "inside"), [("reference", None), (None, None), (None, "reference"), ("reference", FUSED)]
)
def test_checkpointed_code_is_recomputed_on_the_backends_that_ran_it(outside, inside, backward):
    """On a GPU, torch always runs the backward pass on another thread."""
    x, seen = torch.randn(2, 3, 4, device=DEVICE, requires_grad=True), []

    def on(backend):
        return dk.use_backend(backend) if backend else nullcontext()

    def function(x):
        with on(inside):
            x = dk.task_layer_norm(x)
        seen.append(dk.backends.selected())
        return dk.activation(x, "gelu").square().sum()

    with on(outside):
        expected, loss = torch.autograd.grad(function(x), x), checkpoint(function, x, use_reentrant=False)
    if backward == "another thread":
        with ThreadPoolExecutor(1) as thread:
            actual = thread.submit(torch.autograd.grad, loss, x).result()
    else:
        with on("reference" if backward == "another backend" and not outside else None):
            actual = torch.autograd.grad(loss, x)
    assert torch.equal(actual[0], expected[0])
    assert seen == [outside or "auto"] * 3


def test_patch_moments_asks_apples_gpu_for_no_float64():
    x = torch.rand(2, 3, 2, 6, 6)
    with dk.use_backend("reference"):
        actual, expected = dk.patch_moments(x.as_subclass(OnMPS), 3), dk.patch_moments(x, 3)
    torch.testing.assert_close([each.cpu() for each in actual], [each.float() for each in expected])
