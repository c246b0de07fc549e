"""Under torch.compile the fused ops give their first derivative, and raise rather than give a wrong second."""

import contextlib
import copy
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import dcn_kernels as dk
from support.devices import DEVICE, DTYPE, FUSED, TOLERANCE, full_precision, needs_fused  # noqa: F401
from support.ops import MAKERS, SMALL, assert_agree, make_case

pytestmark = needs_fused


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def leaves(case):
    return [x.to(DEVICE, DTYPE).requires_grad_() for x in case.inputs]


def first_order(function, inputs, parameters=()):
    output = function(*inputs)
    return [output, *torch.autograd.grad(output.sin().sum(), [*inputs, *parameters])]


def compile_(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("name", MAKERS)
def test_every_op_compiles_to_the_fused_kernel(name):
    case, graphs = make_case(name, 1, SMALL), []

    def backend(graph, examples):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    inputs = leaves(case)
    assert_agree(first_order(compile_(case.function, backend), inputs), first_order(case.function, inputs), TOLERANCE)
    assert "dcn_kernels.forward(" in graphs[0]
    assert repr(FUSED) in graphs[0]


def block(x, weight, scale):
    y, moments = dk.task_norm(dk.task_conv2d(x, weight, padding=1), scale, scale.cos(), activation="elu", pool="mean")
    return y * moments.mean()


def block_inputs(tasks=2, samples=3, side=4):
    shapes = (tasks, samples, 2, side, side), (tasks, 5, 2, 3, 3), (tasks, 5)
    return [torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=True) for shape in shapes]


def mixture(hidden, weight, bias, state):
    return dk.decoder_mix(hidden, weight, bias, dk.firing_strengths(state))


def mixture_inputs():
    shapes = (2, 1, 3, 5), (3, 4, 5), (4,), (2, 1, 2)
    return tuple(torch.rand(shape, device=DEVICE, dtype=DTYPE) for shape in shapes)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.slow
def test_inductor_with_changing_shapes():
    compiled = compile_(block, "inductor", dynamic=True)
    for inputs in (block_inputs(7, 6, 4), block_inputs(4, 8, 9)):
        assert_agree(first_order(compiled, inputs), first_order(block, inputs), TOLERANCE)


def test_an_input_without_a_gradient_and_no_grad():
    x, weight, scale = block_inputs()
    compiled, eager = (lambda w, f=f: f(x.detach(), w, scale.detach()) for f in (compile_(block), block))
    assert_agree(first_order(compiled, [weight]), first_order(eager, [weight]), TOLERANCE)
    with torch.no_grad():
        assert_agree([compiled(weight)], [eager(weight)], TOLERANCE)


def test_attention_with_dropout():
    def attend(*inputs):
        return dk.attention(*inputs, dropout_p=0.3)

    inputs, results = [torch.randn(2, 2, 5, 4, device=DEVICE, dtype=DTYPE, requires_grad=True) for _ in range(3)], []
    for function in (compile_(attend), attend):
        torch.manual_seed(0)
        results.append(first_order(function, inputs))
    assert_agree(*results, TOLERANCE)


def test_compiled_code_follows_use_backend():
    graphs, inputs = [], block_inputs()
    compiled = compile_(block, lambda graph, _: graphs.append(graph.code) or graph)
    compiled(*inputs)
    with dk.use_backend("reference"):
        compiled(*inputs)
    assert ["dcn_kernels.forward(" in code for code in graphs] == [True, False]


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("scale", [1, 2], ids=["leaf", "intermediate"])
def test_a_second_derivative_raises(backend, scale):
    state = torch.rand(3, 4, device=DEVICE, dtype=DTYPE, requires_grad=True)
    compiled = compile_(lambda s: dk.firing_strengths(s if scale == 1 else s * scale)[:, 0].sum(), backend)

    def second():
        (first,) = torch.autograd.grad(compiled(state), state, create_graph=True)
        (first * state).sum().backward()

    with pytest.raises(RuntimeError, match=r"only a first derivative|double backward|donated buffers"):
        second()


def _dual(function, state):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(state, state.cos()))).tangent


TRANSFORMS = {
    "grad of grad": lambda f, s: grad(lambda s: grad(lambda s: f(s).square().sum())(s).square().sum())(s),
    "vmap": lambda f, s: vmap(f)(s),
    "jvp": lambda f, s: jvp(f, (s,), (s.cos(),))[1],
    "dual": _dual,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_inside_compiled_code_are_right(transform):
    state = torch.rand(3, 2, device=DEVICE, dtype=DTYPE)
    with dk.use_backend("reference"):
        expected = TRANSFORMS[transform](dk.firing_strengths, state)
    assert_agree([compile_(lambda s: TRANSFORMS[transform](dk.firing_strengths, s))(state)], [expected], TOLERANCE)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_around_compiled_code_are_right_or_raise(transform):
    state = torch.rand(3, 2, device=DEVICE, dtype=DTYPE)
    with dk.use_backend("reference"):
        expected = TRANSFORMS[transform](dk.firing_strengths, state)
    compiled = compile_(dk.firing_strengths)
    compiled(state)
    with contextlib.suppress(RuntimeError):
        assert_agree([TRANSFORMS[transform](compiled, state)], [expected], TOLERANCE)


JIT_TRACE = getattr(torch.jit, "trace", None)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(JIT_TRACE, marks=pytest.mark.skipif(not JIT_TRACE, reason="this torch has no jit.trace")),
        lambda function, inputs: make_fx(function)(*inputs),
        lambda function, inputs: make_fx(function, tracing_mode="fake")(*inputs),
        lambda function, inputs: torch.export.export(Wrapped(function), inputs).module(),
    ],
    ids=["jit.trace", "make_fx", "fake tensors", "export"],
)
def test_a_trace_is_right_on_other_inputs(trace):
    with torch.no_grad():
        traced, others = trace(mixture, mixture_inputs()), mixture_inputs()
        assert_agree([traced(*others)], [mixture(*others)], TOLERANCE)


def test_an_exported_activation_takes_any_batch():
    x, batch = torch.randn(2000, 3), {0: torch.export.Dim("batch")}
    program = torch.export.export(Wrapped(lambda x: dk.activation(x, "tanh")), (x[:4],), dynamic_shapes=(batch,))
    torch.testing.assert_close(program.module()(x), x.tanh())


def test_autocast():
    inputs = [x.detach().float().requires_grad_() for x in block_inputs()]
    with torch.autocast(DEVICE, torch.bfloat16):
        got, want = compile_(block)(*inputs), block(*inputs)
    assert got.dtype == want.dtype
    grads = [torch.autograd.grad(y.float().sin().sum(), inputs) for y in (got, want)]
    assert_agree([got, *grads[0]], [want, *grads[1]], 2**-7)


@pytest.mark.parametrize("training", [True, False])
def test_layers_compile_alone(training):
    decoder = dk.nn.Decoder(8, states=2, latent=(4, 4), hidden=(8, 4))
    net = torch.nn.Sequential(
        dk.nn.ConvBlock(
            torch.nn.Conv2d(1, 4, 3, padding=1), dk.nn.BatchNorm(4, per_task=False, activation="relu", pool="mean")
        ),
        dk.nn.DCNConv2d(4, 6, 3, padding=1, decoder=decoder),
        dk.nn.BatchNorm(6, per_task=True, activation="elu"),
        torch.nn.Flatten(),
        dk.nn.DCNLinear(54, 5, decoder=decoder),
    )
    net.to(DEVICE, DTYPE).train(training)
    twin, x = copy.deepcopy(net), torch.randn(5, 1, 6, 6, device=DEVICE, dtype=DTYPE)
    results = []
    for module, function in ((net, compile_(net)), (twin, twin)):
        output = function(x)
        grads = torch.autograd.grad(output.sin().sum(), list(module.parameters()), materialize_grads=True)
        results.append([output, *grads, *module.buffers()])
    assert_agree(*results, 10 * TOLERANCE)


def test_eager_use_imports_neither_the_compiler_nor_triton():
    code = (
        "import sys, torch, dcn_kernels as dk\n"
        "dk.firing_strengths(torch.rand(2, requires_grad=True)).sum().backward()\n"
        "print([name for name in ('torch._dynamo', 'triton') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
