"""Where tests that are not about one backend run the fused ops: on a GPU if there is one, else in C++."""

from contextlib import contextmanager

import pytest
import torch

import dcn_kernels as dk

GPU = torch.cuda.is_available()
DEVICE, FUSED, DTYPE, TOLERANCE = (
    ("cuda", "triton", torch.float32, 1e-4) if GPU else ("cpu", "cpu", torch.float64, 1e-9)
)

_missing = dk.backends.fused(FUSED).unavailable()
needs_fused = pytest.mark.skipif(_missing is not None, reason=str(_missing))
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a CUDA device")


class OnMPS(torch.Tensor):
    """Stands in for a tensor on Apple's GPU, which has no float64."""

    is_mps = True

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        if function is torch.Tensor.cpu:
            return torch.tensor(result.tolist())
        assert not isinstance(result, cls) or result.dtype != torch.float64
        return result


@contextmanager
def tf32(matmul=False, convolution=False):
    """Set torch's two TF32 switches for a while."""
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = matmul, convolution
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


@pytest.fixture(autouse=True)
def full_precision():
    """Import this to turn TF32 off for a module's tests."""
    with tf32():
        yield
