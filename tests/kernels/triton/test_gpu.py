"""What only a GPU can show."""

import pytest
import torch

import dcn_kernels as dk
from support.devices import full_precision, needs_gpu, tf32  # noqa: F401
from support.ops import three_orders
from support.triton_cases import MODELS, poisoned

pytestmark = needs_gpu

DCN4 = [name for name in MODELS if "dcn4" in name]
KINKED = ("decoder_mix", "task_norm", "conv_relu_pool")  # a few of their millions of values round across a kink


def errors(actual, expected):
    return [((got - want).norm() / want.norm().clamp_min(1)).item() for got, want in zip(actual, expected, strict=True)]


def all_orders(case, inputs):
    output = case.function(*inputs)
    first = torch.autograd.grad(output.sin().sum(), inputs, create_graph=True)
    return [output, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), inputs)]


def test_cuda_tensors_get_the_kernels_and_float64_the_reference():
    assert dk.backends.choose(torch.zeros(1, device="cuda")) == "triton", dk.backend_info()
    assert dk.backends.choose(torch.zeros(1, device="cuda", dtype=torch.float64)) == "reference"


@pytest.mark.parametrize("name", MODELS)
def test_real_sizes_are_right_to_float32_and_repeat_exactly(name):
    case = MODELS[name]()
    with poisoned():
        actual, again = (three_orders(case, "triton", torch.float32, "cuda") for _ in range(2))
    assert all(map(torch.equal, actual, again))
    output, *derivatives = errors(actual, three_orders(case, "reference", device="cuda"))
    assert output < 1e-5
    assert max(derivatives) < (5e-3 if name.startswith(KINKED) else 1e-4)


@pytest.mark.parametrize("name", ["grouped_linear dcn4", "decoder_mix dcn4", "task_conv2d dcn4", "conv_relu_pool dcn4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["tf32", "bfloat16"])
def test_tensor_cores(name, dtype):
    """The inputs are exact in both formats, so the products are too, and the masks are those of float64."""
    case = MODELS[name]()
    case.inputs[:] = [x.bfloat16().double() for x in case.inputs]
    with tf32(True, True), poisoned():
        actual = three_orders(case, "triton", dtype, "cuda")
    assert max(errors(actual, three_orders(case, "reference", device="cuda"))) < (1e-2 if dtype.itemsize == 4 else 3e-2)


@pytest.mark.parametrize(
    "name", [name for name in DCN4 if not name.startswith("conv_relu_pool")] + ["task_norm hidden"]
)
def test_a_cuda_graph_holds_all_three_orders(name):
    """Capture fails on any wait for the device, and misses any launch on another stream."""
    case, graph, stream = MODELS[name](), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        inputs = [x.to("cuda", torch.float32).requires_grad_() for x in case.inputs]
        all_orders(case, inputs)
        with torch.cuda.graph(graph, stream=stream):
            captured = all_orders(case, inputs)
        inputs[0].detach().mul_(0.5)
        graph.replay()
        assert all(map(torch.equal, captured, all_orders(case, inputs)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("name", DCN4)
def test_launches_go_to_the_tensors_device(name):
    case = MODELS[name]()
    with torch.cuda.device(0):
        here, there = (three_orders(case, "triton", torch.float32, device) for device in ("cuda:0", "cuda:1"))
    assert max(errors(there, here)) < 1e-5


@pytest.mark.slow
def test_the_last_task_of_tensors_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    options = {"device": "cuda", "dtype": torch.float16}
    x = torch.randn(2049, 4, 64, 64, 64, **options).permute(0, 1, 4, 2, 3)
    weight, scale = torch.randn(2049, 64, 64, 1, 1, **options) / 8, torch.rand(2049, 64, **options) + 0.5

    def last_task(x, weight, scale):
        x = x.detach().requires_grad_()
        y = dk.task_norm(dk.task_conv2d(x, weight), scale, scale, activation="elu")[0]
        return y[-1].detach().float(), torch.autograd.grad(y, x, x.detach())[0][-1].float()

    assert max(errors(last_task(x, weight, scale), last_task(x[-1:], weight[-1:], scale[-1:]))) < 2e-3
