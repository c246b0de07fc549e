"""What `dk.tasks.run` fuses, and that no network can tell."""

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk
from dcn_kernels.backends import cpu
from dcn_kernels.tasks import blocks
from support.networks import Custom, assert_runs_as_a_loop, assert_same_to_second_order, task_values
from support.ops import assert_agree

pytestmark = pytest.mark.skipif(bool(cpu.unavailable()), reason="the C++ extension is not built")


@pytest.fixture
def fusions(monkeypatch):
    """Each block that runs: its activation, its pool, and whether its convolution is folded in."""
    seen, foldable = [], blocks.Normed._foldable

    def noted(block, *arguments):
        conv = foldable(block, *arguments)
        seen.append((block.activation, block.pool, conv is not None))
        return conv

    monkeypatch.setattr(blocks.Normed, "_foldable", noted)
    return seen


def block(run):
    return Custom(run, conv=nn.Conv2d(2, 3, 3), norm=nn.BatchNorm2d(3))


@pytest.mark.parametrize(
    ("tail", "fused"),
    [
        ([nn.ReLU(True), nn.MaxPool2d(2)], ("relu", "max", True)),
        ([nn.ReLU(), nn.AvgPool2d((2, 2))], ("relu", "mean", True)),
        ([nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()], ("relu", "max_ceil", True)),
        ([nn.ELU(), nn.MaxPool2d(2), nn.MaxPool2d(2)], ("elu", "max", False)),
        ([nn.LeakyReLU(0.2, True), nn.AvgPool2d(2)], ("leaky_relu", "mean", False)),
        ([nn.MaxPool2d(2), nn.LeakyReLU()], ("leaky_relu", "max", False)),
        ([nn.MaxPool2d(2), nn.LeakyReLU(-0.5)], (None, "max", False)),
        ([nn.AvgPool2d(2), nn.ReLU(True)], (None, "mean", False)),
        ([nn.ELU(0.5), nn.MaxPool2d(2)], (None, None, False)),
        ([nn.ReLU6(), nn.MaxPool2d(2)], (None, None, False)),
        ([nn.ReLU(), nn.ELU()], ("relu", None, True)),
        *[
            ([nn.ReLU(), nn.MaxPool2d(2, **o)], ("relu", None, True))
            for o in ({"stride": 1}, {"padding": 1}, {"dilation": 2})
        ],
        *[
            ([nn.ReLU(), nn.AvgPool2d(2, **o)], ("relu", None, True))
            for o in ({"ceil_mode": True}, {"divisor_override": 3})
        ],
    ],
    ids=str,
)
def test_fuses_only_what_is_equivalent(tail, fused, fusions, together):
    assert_runs_as_a_loop(nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), *tail), 2, 7, 9)
    assert fusions == [fused]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.1), nn.LeakyReLU(3)], ids=str)
@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(2)], ids=str)
def test_a_residual_block_ends_in_one_kernel(activation, pool, monkeypatch, together):
    calls, fused = [], blocks.activate_and_pool
    monkeypatch.setattr(blocks, "activate_and_pool", lambda *arguments: (calls.append(1), fused(*arguments))[1])
    assert_runs_as_a_loop(block(lambda m, x: pool(activation(m.norm(m.conv(x)) + m.conv(x).sin()))), 2, 7, 9)
    assert calls == [1]


def shortcut_in_place(m, x):
    y = same = m.norm(m.conv(x))
    before = y.relu()
    y += (shortcut := m.conv(x).sin() + 0)
    y.add_(shortcut)
    fn.relu(y, inplace=True)
    shortcut.zero_()
    return torch.cat((y, same, before))


def test_a_shortcut_added_in_place_makes_a_new_tensor(monkeypatch, together):
    def run(m, x):
        y = same = m.norm(m.conv(x))
        y += m.conv(x).sin()
        y.relu_()
        assert y is same
        return fn.max_pool2d(same, 2)

    calls, fused = [], blocks.activate_and_pool
    monkeypatch.setattr(blocks, "activate_and_pool", lambda *arguments: (calls.append(1), fused(*arguments))[1])
    assert_runs_as_a_loop(block(run), 2, 7, 9)
    assert calls == [1]


def step_by_step(m, x):
    x = m.conv(x)
    assert (x.shape, x.dim(), len(x), x.dtype) == ((4, 3, 4, 4), 4, 4, torch.float64)
    x = m.norm(x)
    x.relu_()
    return torch.max_pool2d(x, 2).view(x.size(0), -1)


@pytest.mark.parametrize("run", [step_by_step, lambda m, x: fn.max_pool2d(fn.relu(m.norm(m.conv(x))), 2, 2)])
def test_a_forward_of_ones_own_is_fused(run, fusions, together):
    assert_runs_as_a_loop(block(run), 2, 6, 6)
    assert fusions == [("relu", "max", True)]


def input_changed_afterwards(m, x):
    x = x * 2
    y = m.norm(m.conv(x))
    x.zero_()
    return y.detach() + m.conv(x)


def rectified_then_changed(m, x):
    y = m.conv(x) + 1
    z = fn.leaky_relu(y * 1)
    pooled = fn.max_pool2d(z, 2)
    later = y.relu()
    y.sub_(3)
    return pooled.sum() + z + later + y


def changed_after_its_pool(m, x):
    y = m.conv(x) + 0
    pooled = fn.max_pool2d(y.relu(), 2).sum()
    y -= 1
    return pooled + y


def with_infinities(value, pool):
    return lambda m, x: pool(m.conv(x).masked_fill(x[:, :1, 2:, 2:] > 0.5, value).relu(), 2).clamp(max=5)


def written_through(reshape):
    def run(m, x):
        y = m.norm(m.conv(x)) + 0
        reshape(y).mul_(2)
        return y

    return run


def reused(m, x):
    a = m.conv(x)
    b = m.norm(a)
    return fn.max_pool2d(b.relu(), 2).sum() + a + b


def made_without_gradients(m, x):
    with torch.no_grad():
        y = m.norm(m.conv(x))
    return y.relu() * m.conv(x)


def read_by_strides(m, x):
    return m.norm(m.conv(x)).as_strided((4, 5), (48, 2))


def outside_python(x):
    """As a C++ extension would call torch."""
    with torch._C.DisableTorchFunction():
        return x.sin()


@pytest.mark.parametrize(
    ("run", "is_routed"),
    [
        (lambda m, x: x @ m.weight, True),
        (lambda m, x: torch.matmul(x[0, :2], m.weight.T.contiguous().T), True),
        (lambda m, x: torch.addmm(m.bias, x.flatten(0, 1), m.weight), True),
        (lambda m, x: x.flatten(0, 1).mm(m.weight), True),
        (lambda m, x: x[0] @ m.weight, False),
        (lambda m, x: torch.addmm(m.bias[:1], x.flatten(0, 1), m.weight), False),
        (lambda m, x: torch.addmm(m.bias, x.flatten(0, 1), m.weight, alpha=2), False),
    ],
)
def test_a_product_with_a_weight_is_a_linear_map(run, is_routed, monkeypatch, together):
    calls, launch = [], cpu.launch
    monkeypatch.setattr(cpu, "launch", lambda call: (calls.append(call), launch(call)))
    net = Custom(run, weight=nn.Parameter(torch.randn(3, 5)), bias=nn.Parameter(torch.randn(5)))
    assert_runs_as_a_loop(net, 16, 3)
    assert bool(calls) == is_routed


@pytest.mark.parametrize("layer", [nn.Conv2d(4, 3, 2), nn.ConvTranspose2d(4, 3, 2), nn.GroupNorm(2, 4)], ids=str)
def test_a_loop_keeps_images_channels_last_as_torch_does(layer):
    net = Custom(lambda m, x: m.layer(x.movedim(3, 1)).movedim(1, 3).view(len(x), -1), layer=layer)
    net.register_forward_hook(lambda *_: None)
    assert_runs_as_a_loop(net, 3, 5, 4)


@pytest.mark.parametrize(
    "tail", [[nn.ReLU(True), nn.MaxPool2d(2)], [nn.ELU(), nn.AvgPool2d(2)], [nn.SiLU(True), nn.MaxPool2d(2)]], ids=str
)
@pytest.mark.parametrize(
    ("norm", "kernels"),
    [
        (nn.GroupNorm(1, 66), ["task_layer_norm", "task_norm"]),
        (nn.GroupNorm(2, 66), ["task_norm"]),
        (nn.InstanceNorm2d(66, affine=True), ["task_norm"]),
    ],
    ids=str,
)
def test_a_group_norm_takes_its_activation_and_pool(norm, kernels, tail, monkeypatch, together):
    net = nn.Sequential(nn.Conv2d(2, 66, 3), norm, *tail)
    assert_runs_as_a_loop(net, 2, 6, 7)
    calls, launch = [], cpu.launch
    monkeypatch.setattr(cpu, "launch", lambda call: (calls.append(call), launch(call)))
    dk.tasks.run(net, dk.tasks.expand(net, 2), torch.randn(2, 4, 2, 6, 7, dtype=torch.float64))
    assert [call.op for call in calls] == ["task_conv2d", *kernels]
    assert calls[-1].options["activation"]
    assert calls[-1].options["pool"]


def test_a_silu_does_not_pass_a_maximum(together):
    assert_runs_as_a_loop(nn.Sequential(nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.SiLU()), 2, 6, 7)


@pytest.mark.parametrize(
    "run",
    [
        input_changed_afterwards,
        shortcut_in_place,
        changed_after_its_pool,
        *[with_infinities(value, pool) for value in (torch.inf, -torch.inf) for pool in (fn.max_pool2d, fn.avg_pool2d)],
        rectified_then_changed,
        written_through(lambda y: y.view(len(y), -1)),
        written_through(lambda y: y.flatten(1)),
        written_through(lambda y: y.contiguous()),
        written_through(lambda y: y.permute(0, 2, 3, 1).contiguous()),
        written_through(lambda y: y.permute(0, 2, 3, 1).reshape(-1, 3)),
        lambda m, x: fn.group_norm(m.conv(x), 1).view(len(x), -1),
        lambda m, x: fn.instance_norm(m.conv(x)).add_(m.conv(x)).relu_().view(len(x), -1),
        lambda m, x: fn.conv_transpose2d(m.conv(x), m.conv.weight, stride=2).view(len(x), -1),
        reused,
        made_without_gradients,
        read_by_strides,
        lambda m, x: outside_python(m.norm(m.conv(x))),
        lambda m, x: torch.func.grad(lambda y: y.sin().sum())(m.norm(m.conv(x))),
        lambda m, x: torch.cat([m.conv(x), m.norm(m.conv(x))], 1),
        lambda m, x: m.norm(m.conv(x.contiguous(memory_format=torch.channels_last))),
    ],
)
def test_a_network_cannot_tell(run, detours):
    assert_runs_as_a_loop(block(run), 2, 6, 6)
    assert not any("one task at a time" in reason for reason in detours())


@pytest.mark.parametrize("position", range(4))
def test_hooks_still_run(position):
    net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2))
    net[position].register_forward_hook(lambda module, inputs, output: output.sin())
    assert_runs_as_a_loop(net, 2, 6, 6)


@pytest.mark.parametrize("pool", ["mean", "max", "max_ceil"])
@pytest.mark.parametrize(
    "geometry",
    [{"padding": 1, "bias": False}, {"stride": 2, "dilation": (1, 2)}, {"padding": 1, "padding_mode": "reflect"}],
)
@pytest.mark.parametrize(("per_task", "training"), [(True, True), (False, True), (False, False)])
def test_a_folded_block_equals_the_reference(pool, geometry, per_task, training, fusions):
    norm = dk.nn.BatchNorm(5, per_task=per_task, activation="relu", pool=pool)
    net = dk.nn.ConvBlock(nn.Conv2d(2, 5, 3, **geometry), norm).double().train(training)
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    support, queries = torch.randn(2, 2, 3, 2, 7, 9, dtype=torch.float64) + 1
    values, results = task_values(net, 2) if per_task else {}, []
    for backend in ("cpu", "reference"):
        with dk.use_backend(backend):
            norms = dk.tasks.Norms("support", measure=True, track=False, shared=True)
            first = dk.tasks.run(net, values, support, norms=norms)
            norms = dk.tasks.Norms("support", norms.measured, track=False, shared=True)
            results.append(torch.cat((first, dk.tasks.run(net, values, queries, norms=norms))))
    assert [folded for *_, folded in fusions] == [True, True, False, False]
    assert_same_to_second_order(*results, list(values.values() or net.parameters()))


def first_block():
    return nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.AvgPool2d(2))


def test_a_folded_block_keeps_the_edges_of_smooth_bright_images(fusions):
    net, x = first_block(), 255 * torch.rand(64, 1, 1, 1) + 0.1 * torch.randn(64, 1, 12, 12)
    net[0].weight.data -= net[0].weight.data.mean((2, 3), keepdim=True)
    assert_agree([dk.tasks.run(net, {}, x[None])[0].double()], [net.double()(x.double())], 5e-4)
    assert fusions == [("relu", "mean", True)]


def test_a_first_block_gives_its_input_a_gradient_when_asked():
    assert_runs_as_a_loop(first_block(), x=torch.randn(2, 3, 1, 6, 6, dtype=torch.float64, requires_grad=True))


def test_autocast_gives_a_pending_result_its_dtype():
    def run(m, x):
        y = m.norm(m.conv(x))
        seen.append(y.dtype)
        return fn.max_pool2d(y.relu(), 2)

    net, x, seen = block(run), torch.randn(2, 3, 2, 6, 6), []
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = dk.tasks.run(net, dk.tasks.expand(net, 2), x), net(x[0])
    assert seen == [actual.dtype, expected.dtype] == [torch.bfloat16] * 2
    assert_agree([actual[0].float()], [expected.float()], 0.03)


@pytest.mark.parametrize("tasks", [1, 3])
def test_a_large_shared_linear_map_takes_the_faster_product(monkeypatch, tasks):
    launched, launch = [], cpu.launch
    monkeypatch.setattr(cpu, "launch", lambda call: (launched.append(len(call.inputs[0])), launch(call)))
    torch.manual_seed(0)
    net, x = nn.Linear(300, 500), torch.randn(tasks, 4, 20, 300, requires_grad=True)

    def orders(y):
        grads = torch.autograd.grad(y.sin().sum(), [x, *net.parameters()], create_graph=True)
        return [y, *grads, *torch.autograd.grad(grads[0].square().sum(), [x, *net.parameters()])]

    for is_faster in (False, True):
        monkeypatch.setattr(cpu, "beats_blas", lambda is_faster=is_faster: is_faster)
        assert_agree(orders(dk.tasks.run(net, {}, x)), orders(net(x)), 1e-4)
        assert set(launched) == ({1} if is_faster else set())


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("size", [1, (1, 1), (1, 2)])
def test_a_global_pool_of_fused_images_is_batched(size, together):
    assert_runs_as_a_loop(nn.Sequential(nn.Conv2d(2, 3, 3), nn.AdaptiveAvgPool2d(size), nn.Flatten()), 2, 7, 9)
