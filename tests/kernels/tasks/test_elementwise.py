"""The activations, gated pairs and RMS norms that `dk.tasks.run` finds, and the lookalikes that it leaves."""

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk
from dcn_kernels.backends import cpu
from dcn_kernels.tasks import elementwise_routes
from support.networks import Custom, assert_runs_as_a_loop

pytestmark = pytest.mark.skipif(bool(cpu.unavailable()), reason="the C++ extension is not built")


@pytest.fixture(autouse=True)
def _small_tensors_count(monkeypatch):
    monkeypatch.setattr(elementwise_routes, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(elementwise_routes, "_LEAST_WIDTH", 1)


@pytest.fixture
def kernels(monkeypatch):
    """Checks a function of a network, `a` and `b` against a loop, and lists its kernels with their counts of inputs."""

    def check(run):
        net = Custom(lambda m, x: run(m, m.first(x), m.second(x)), first=nn.Linear(3, 4), second=nn.Linear(3, 4))
        net.gain = nn.Parameter(torch.randn(4))
        net.register_buffer("fixed_gain", torch.randn(4))
        assert_runs_as_a_loop(net, 3)
        calls, launch = [], cpu.launch
        monkeypatch.setattr(cpu, "launch", lambda call: (calls.append(call), launch(call)))
        dk.tasks.run(net, dk.tasks.expand(net, 2), torch.randn(2, 4, 3, dtype=torch.float64))
        return [(c.op, sum(x is not None for x in c.inputs)) for c in calls if c.op != "task_conv2d"]

    return check


def by_a_product(m, x):
    z = 2 * m.layer(x)
    return torch.autograd.grad((z.sin() + z * z).sum(), z, create_graph=True)[0]


def changed_by_an_operator(m, x):
    h = m.layer(x) + 0
    y = h * 2
    torch.ops.aten.add_.Tensor(h, 1)
    return y.sin()


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: torch.sin(3 * m.layer(x)),
        lambda m, x: fn.gelu(m.layer(x).T * -0.5, approximate="tanh"),
        lambda m, x: fn.silu(m.layer(x)) * fn.leaky_relu(m.layer(x), 0.2).tanh(),
        lambda m, x: torch.sigmoid(m.layer(x)[:, None].expand(-1, 2, -1)).view(len(x), -1),
        lambda m, x: fn.elu(2 * m.layer(x)) + fn.elu(m.layer(x), 0.3) + fn.elu(0 * m.layer(x) + m.layer(x).relu()),
        lambda m, x: fn.mish(m.layer(x) * 3),
        lambda m, x: fn.softplus(m.layer(x) * 30) + fn.softplus(m.layer(x), 7) + fn.softplus(m.layer(x), 2, 1),
        lambda m, x: torch.cosine_similarity(x1=torch.sin(x=m.layer(x)), x2=m.layer(x)),
        by_a_product,
        changed_by_an_operator,
    ],
)
def test_activations(run):
    assert_runs_as_a_loop(Custom(run, layer=nn.Linear(3, 5)), 3)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, a, b: fn.silu(a) * b,
        lambda m, a, b: b * fn.gelu(a),
        lambda m, a, b: torch.mul(fn.gelu(1.5 * a, approximate="tanh"), 2 * b),
        lambda m, a, b: a.T.sigmoid().mul(b.T),
        lambda m, a, b: a * torch.sigmoid(1.702 * a),
        lambda m, a, b: fn.silu(a[:, :2]) * a[:, 2:],
    ],
)
def test_a_gated_pair_is_one_kernel(run, kernels, together):
    assert kernels(run) == [("activation", 2)]


def mean_square(a):
    return a.pow(2).mean(-1, keepdim=True)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, a, b: m.gain * (a * torch.rsqrt(mean_square(a) + 1e-2)),
        lambda m, a, b: m.gain * (a * torch.rsqrt(mean_square(a) + 1e-2)).to(a.dtype),
        lambda m, a, b: ((0.1 + (a * a).mean(1, True)).rsqrt() * a).type_as(a) * (1 + m.gain),
        lambda m, a, b: a / torch.sqrt(torch.mean(a**2, dim=(-1,), keepdim=True) + 0.1) * m.fixed_gain,
        lambda m, a, b: (c := 3 * a).div(c.square().mean(-1, True).add(0.5).sqrt()) * m.gain * m.gain,
    ],
)
def test_an_rms_norm_written_out_is_one_kernel(run, kernels, together):
    assert kernels(run) == [("task_layer_norm", 2)]


def changed_before_its_norm(m, a, b):
    a = a + 0
    root = (mean_square(a) + 0.1).rsqrt()
    with torch.no_grad():
        (copy := a.detach().clone()).mul_(2)
    return copy * root + a * root


def changed_before_its_product(m, a, b):
    a = a.detach() + 0
    gate = fn.silu(a)
    a.mul_(2)
    return gate * b + a


def statistics_without_gradients(m, a, b):
    with torch.no_grad():
        root = (mean_square(a) + 0.1).rsqrt()
    return a * root


@pytest.mark.parametrize(
    "run",
    [
        lambda m, a, b: b * (mean_square(a) + 0.1).rsqrt(),
        lambda m, a, b: a * (mean_square(a) + 0.1).sqrt(),
        lambda m, a, b: a / (mean_square(a) + 0.1).rsqrt(),
        lambda m, a, b: (mean_square(a) + 0.1).sqrt() / a,
        lambda m, a, b: a * (mean_square(a) + 0.1 + 0.2).rsqrt(),
        lambda m, a, b: a * mean_square(a).add(0.1, alpha=3).rsqrt(),
        lambda m, a, b: a * (mean_square(a).detach() + 0.1).rsqrt(),
        lambda m, a, b: a * (a.pow(4).mean(-1, keepdim=True) + 0.1).rsqrt(),
        lambda m, a, b: a * (a.pow(2).mean(0, keepdim=True) + 0.1).rsqrt(),
        lambda m, a, b: a * (a.pow(2).mean(-1) + 0.1).rsqrt(),
        lambda m, a, b: a.div((mean_square(a) + 0.1).sqrt(), rounding_mode="floor") + b,
        lambda m, a, b: fn.silu(a) * b[:, :1],
        lambda m, a, b: (b.T * fn.silu(a)).T.view(-1),
        lambda m, a, b: (y := fn.silu(a)) * y,
        changed_before_its_norm,
        changed_before_its_product,
        statistics_without_gradients,
    ],
)
def test_a_lookalike_is_not_fused(run, kernels):
    assert set(kernels(run)) <= {("activation", 1)}


def looked_at_in_inference_mode(m, a, b):
    gate, square = a.sigmoid(), b**2
    with torch.inference_mode():
        gate.mean(), torch.zeros(1).add_(1)
    return gate + square


def reshaped_in_place(m, a, b):
    gate = fn.gelu(a)
    gate.unsqueeze_(1)
    return (gate * b[:, None]).sum(1) / gate.size(1)


def made_under_autocast(m, a, b):
    with torch.autocast("cpu", torch.bfloat16):
        gate = fn.silu(a)
    return gate * b


@pytest.mark.parametrize(
    "run",
    [
        looked_at_in_inference_mode,
        reshaped_in_place,
        made_under_autocast,
        lambda m, a, b: y + b if (y := fn.silu(a)).contiguous() is y else a,
        lambda m, a, b: (y := fn.silu(a)) * b * a + y,
        lambda m, a, b: fn.silu(a) * fn.gelu(b),
        lambda m, a, b: a * (root := (mean_square(a) + 0.1).rsqrt()) * b + root,
        lambda m, a, b: a * (mean_square(a) + 0.1).rsqrt() * m.gain[:, None],
    ],
)
def test_the_parts_of_a_chain_keep_their_values(run, kernels, together):
    assert kernels(run)
