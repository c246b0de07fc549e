"""What goes wrong in fused kernels, ruled out for the C++ backend."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import dcn_kernels as dk
from dcn_kernels.backends import cpu
from support.ops import MAKERS, Case, assert_agree, make_case, three_orders

randn = torch.randn


def arguments(name, tasks=2):
    """Good keyword arguments for each op."""
    images, filters = randn(tasks, 2, 3, 4, 4), {"weight": randn(tasks, 5, 3, 3, 3), "bias": randn(tasks, 5)}
    return {
        "grouped_linear": {"x": randn(tasks, 3, 4, 5), "weight": randn(2, 6, 5)},
        "decoder_mix": {
            "hidden": randn(tasks, 3, 4, 5),
            "weight": randn(6, 2, 5),
            "bias": randn(2),
            "choice": randn(tasks, 3, 2),
        },
        "capsule_route": {"x": images, "weight": randn(3, 9, 2), "kernel_size": 3},
        "firing_strengths": {"state": randn(tasks, 3)},
        "task_conv2d": {"x": images, **filters},
        "task_linear": {"x": randn(tasks, 2, 3), "weight": randn(tasks, 5, 3), "bias": randn(tasks, 5)},
        "task_norm": {"x": images, "weight": randn(tasks, 3), "bias": randn(tasks, 3)},
        "tile_norm": {"tiles": randn(tasks, 3, 4, 4), "gain": randn(3), "shift": randn(3)},
        "conv_relu_pool": {"x": images, **filters},
        "activation": {"x": randn(tasks, 7), "function": "gelu"},
        "task_layer_norm": {"x": randn(tasks, 2, 9), "weight": randn(tasks, 9), "bias": randn(tasks, 9)},
        "attention": {name: randn(tasks, 2, 3, 4) for name in ("query", "key", "value")},
    }[name]


def call(name, **keywords):
    result = getattr(dk, name)(**keywords)
    return result[0] if isinstance(result, tuple) else result


def tensors(keywords):
    return {key: value for key, value in keywords.items() if isinstance(value, torch.Tensor)}


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], cpu.launch
    monkeypatch.setattr(cpu, "launch", lambda call: (seen.append(call), launch(call)))
    return seen


@pytest.mark.parametrize("name", MAKERS)
def test_every_order_is_fused(name, launches):
    three_orders(make_case(name, 0), "auto")
    assert {call.order for call in launches} == {0, 1, 2}


@pytest.mark.parametrize("name", MAKERS)
def test_derivatives_change_nothing_and_can_be_taken_twice(name):
    case = make_case(name, 1)
    inputs = [x.requires_grad_() for x in case.inputs]
    output = case.function(*inputs)
    grad, tangents = torch.randn_like(output).requires_grad_(), [torch.randn_like(x) for x in inputs]
    given = [*inputs, output, grad, *tangents]
    before = [x.detach().clone() for x in given]

    def derivatives():
        first = torch.autograd.grad(output, inputs, grad, create_graph=True)
        return *first, *torch.autograd.grad(first, [*inputs, grad], tangents, retain_graph=True, materialize_grads=True)

    assert all(map(torch.equal, derivatives(), derivatives()))
    assert all(map(torch.equal, given, before))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fill", [0.0, 3.0])
@pytest.mark.parametrize("name", MAKERS)
def test_zero_and_constant_inputs_have_finite_derivatives(name, fill, dtype):
    for index in range(2):
        case = make_case(name, 2)
        case.inputs[index % len(case.inputs)].fill_(fill)
        for backend in ("cpu", "reference"):
            assert all(each.isfinite().all() for each in three_orders(case, backend, dtype))


@pytest.mark.parametrize("scale", [1e4, -1e4])
def test_huge_routing_inputs(scale):
    x = torch.rand(2, 3, 17, 4, 4, dtype=torch.float64) * scale
    case = Case(lambda x, w: dk.capsule_route(x, w, 3, padding=1), [x, randn(17, 9, 4, dtype=torch.float64)])
    expected = three_orders(case, "reference")
    assert_agree(three_orders(case, "cpu"), expected, 1e-8)
    single = three_orders(case, "cpu", torch.float32)
    assert all(each.isfinite().all() for each in single)
    assert_agree(single[:1], expected[:1], 1e-4)


def test_an_offset_does_not_cancel_the_variance():
    x = randn(1, 400, 8, 5, 5) + 1e3
    _, moments = dk.task_norm(x, torch.ones(1, 8), torch.zeros(1, 8))
    torch.testing.assert_close(moments[0, 1].double(), x.double().var((0, 1, 3, 4), correction=0), rtol=1e-4, atol=0)


def test_winograd_rounds_like_float32():
    case = Case(lambda x, w: dk.task_conv2d(x, w, padding=1), [randn(2, 8, 64, 14, 14), randn(2, 64, 64, 3, 3)])
    assert_agree(three_orders(case, "cpu", torch.float32), three_orders(case, "reference"), 1e-5)


@pytest.mark.parametrize("name", MAKERS)
def test_nan_is_not_hidden(name):
    keywords = arguments(name)
    next(iter(keywords.values()))[0].fill_(torch.nan)
    output = call(name, **keywords)
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", MAKERS)
def test_zero_tasks(name, backend):
    keywords = arguments(name, tasks=0)
    last = list(tensors(keywords).values())[-1].requires_grad_()
    with dk.use_backend(backend):
        output = call(name, **keywords)
    assert output.shape == (0, *call(name, **arguments(name)).shape[1:])
    assert torch.equal(torch.autograd.grad(output.sum(), last)[0], torch.zeros_like(last))


@pytest.mark.parametrize("name", MAKERS)
def test_a_bad_argument_is_named(name):
    good = arguments(name)
    for index, (key, x) in enumerate(tensors(good).items()):
        bad = [x.tolist(), x.long(), x.to_sparse(), *([] if name == "activation" else [x.sum(), x[..., :0]])]
        if index:
            bad += [x.double(), x.to("meta"), torch.cat((x, x)) if name == "attention" else x[None]]
        for value in bad:
            with pytest.raises((TypeError, ValueError), match=key):
                call(name, **good | {key: value})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("grouped_linear", "weight", randn(2, 6, 4)),
        ("decoder_mix", "weight", randn(6, 2, 4)),
        ("decoder_mix", "bias", randn(3)),
        ("decoder_mix", "choice", randn(1, 3, 2)),
        ("decoder_mix", "lambd", -0.1),
        ("capsule_route", "weight", randn(3, 4, 2)),
        ("capsule_route", "weight", randn(3, 9, 13)),
        ("capsule_route", "kernel_size", 0),
        ("capsule_route", "iterations", 0),
        ("capsule_route", "x", randn(2, 2, 3, 2, 4)),
        ("firing_strengths", "state", randn(2, 40)),
        ("task_conv2d", "weight", randn(3, 5, 3, 3, 3)),
        ("task_conv2d", "bias", randn(2, 4)),
        ("task_conv2d", "stride", (1, 0)),
        ("task_conv2d", "padding", -1),
        ("task_conv2d", "dilation", 1.5),
        ("task_conv2d", "dilation", 2),
        ("task_norm", "samples", 3),
        ("task_norm", "moments", randn(2, 3, 3)),
        ("task_norm", "pool", "min"),
        ("task_norm", "activation", "tanh"),
        ("tile_norm", "size", (0, 3)),
        ("conv_relu_pool", "x", randn(2, 2, 3, 3, 4)),
    ],
)
def test_a_bad_size_is_named(name, key, value):
    with pytest.raises(ValueError, match=key):
        call(name, **arguments(name) | {key: value})


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MAKERS)
def test_every_pair_of_dtypes_under_autocast(name, half):
    good = arguments(name)
    expected = call(name, **good)
    for low in tensors(good):
        mixed = {key: (x.to(half) if key == low else x.clone()) for key, x in tensors(good).items()}
        leaves = [x.requires_grad_() for key, x in mixed.items() if (name, key) != ("conv_relu_pool", "x")]
        with torch.autocast("cpu", half):
            output = call(name, **good | mixed)
        assert_agree([output.float()], [expected], 0.03)
        grads = torch.autograd.grad(output.float().square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(grad.float().sum() for grad in grads), leaves, materialize_grads=True)
        assert [x.dtype for x in (*grads, *second)] == 2 * [x.dtype for x in leaves]


def test_gradients_that_nobody_asked_for_are_skipped(launches):
    keywords = {key: x.requires_grad_() for key, x in arguments("decoder_mix").items()}
    keywords["hidden"] = keywords["hidden"].tanh()
    torch.autograd.grad(dk.decoder_mix(**keywords).sum(), keywords["hidden"])
    assert [grad is not None for grad in launches[-1].input_grads] == [True, False, False, False]


def test_a_derivative_keeps_its_backend_outside_the_block_and_on_another_thread(launches):
    state = randn(2, 3, requires_grad=True)
    with dk.use_backend("cpu"):
        loss = dk.firing_strengths(state).square().sum()

    def backward():
        with dk.use_backend("reference"):
            loss.backward()

    thread = threading.Thread(target=backward)
    thread.start()
    thread.join()
    assert [call.order for call in launches] == [0, 1]


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="auto, reference, cpu, triton"), dk.use_backend("cuda"):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_offsets_past_two_to_the_31(name):
    """The first input's tasks lie 2**30 elements apart, in memory that is otherwise never touched."""
    keywords = arguments(name, tasks=4)
    key, x = next(iter(keywords.items()))
    if x.dim() == 5:
        x = x.movedim(2, 4).contiguous().movedim(4, 2)
    far = torch.empty_strided(x.shape, (2**30, *x.stride()[1:])).copy_(x)
    assert torch.equal(call(name, **keywords | {key: far}), call(name, **keywords))


@pytest.mark.slow
def test_an_output_of_more_than_two_to_the_31_elements():
    tasks = 2**31 // (9 * 4096) + 2
    hidden, weight, bias, choice = randn(tasks, 9, 64, 1), randn(64, 2, 1), randn(2), randn(tasks, 9, 2)
    assert torch.equal(
        dk.decoder_mix(hidden, weight, bias, choice)[-1:], dk.decoder_mix(hidden[-1:], weight, bias, choice[-1:])
    )


def test_a_saved_tensor_that_comes_back_changed_is_refused():
    keywords = {key: x.requires_grad_() for key, x in arguments("task_linear").items()}
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda x: x):
        loss = dk.task_linear(**keywords).sum()
    with pytest.raises(RuntimeError, match="another shape, dtype or device"):
        loss.backward()


def test_the_memoryless_zeros_of_an_absolute_error():
    def meta_gradient():
        (grad,) = torch.autograd.grad(dk.task_linear(x, weight).abs().mean(), weight, create_graph=True)
        return torch.autograd.grad(dk.task_linear(x, weight - 0.1 * grad).square().sum(), weight)

    x, weight = randn(2, 3, 4), randn(2, 5, 4, requires_grad=True)
    with dk.use_backend("reference"):
        expected = meta_gradient()
    torch.testing.assert_close(meta_gradient(), expected)


def test_a_threshold_of_zero_passes_the_gradient_of_heads_that_are_zero():
    case = Case(lambda *tensors: dk.decoder_mix(*tensors, lambd=0), list(arguments("decoder_mix").values()))
    case.inputs[1].zero_(), case.inputs[2].zero_()
    expected = three_orders(case, "reference")
    assert expected[2].abs().min() > 0
    assert_agree(three_orders(case, "cpu"), expected, 1e-10)


@pytest.mark.parametrize("mapped", [False, True])
def test_the_first_blocks_ops_give_images_their_gradient(mapped):
    weight, bias = randn(1, 2, 1, 3, 3), randn(1, 2)

    def function(x):
        return dk.patch_moments(x, 3)[1].sum() + dk.conv_relu_pool(x, weight, bias).square().sum()

    x = randn(2, 1, 2, 1, 4, 4, requires_grad=True)
    actual = torch.autograd.grad(torch.vmap(function)(x).sum() if mapped else sum(map(function, x)), x)
    with dk.use_backend("reference"):
        torch.testing.assert_close(actual, torch.autograd.grad(sum(map(function, x)), x))


def test_tracing_before_dispatch_sees_the_computation():
    traced, state = make_fx(dk.firing_strengths, pre_dispatch=True)(randn(2, 3)), randn(2, 3)
    torch.testing.assert_close(traced(state), dk.firing_strengths(state))


OUT_OF_MEMORY = """
import re, resource, torch, dcn_kernels as dk
torch.set_num_threads(2)
x, weight = torch.randn(1, 8, 16, 16, 512).movedim(4, 2), torch.randn(1, 3, 3, 500, 512, requires_grad=True)
y = dk.task_conv2d(x, weight.permute(0, 3, 4, 1, 2), padding=1)
grad, outcomes = torch.ones_like(y), set()
torch.autograd.grad(y, weight, grad, retain_graph=True)
for megabytes in range(0, 200, 2):
    used = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), resource.RLIM_INFINITY))
    try:
        torch.autograd.grad(y, weight, grad, retain_graph=True)
        break
    except (MemoryError, RuntimeError) as error:
        outcomes.add(type(error).__name__)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print("MemoryError" in outcomes, megabytes < 198)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thread_that_runs_out_of_memory_does_not_leave_the_other_waiting():
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
    done = subprocess.run(
        [sys.executable, "-c", OUT_OF_MEMORY], env=environment, capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "True True\n", done.stderr
