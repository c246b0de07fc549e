"""`task_batched`: what it keeps, fuses and refuses."""

import pytest
import torch
from dcn_kernels.nn.probe import Needs, probe
from torch import nn

import dcn_kernels as dk
from dcn_kernels.nn import norm as norm_module
from support.networks import Custom, assert_same_to_second_order, task_by_task, task_values


def assert_equals_a_loop(net, shape, converted=None):
    net.double()
    x, values = torch.randn(2, 3, *shape, dtype=torch.float64), task_values(net, 2)
    with dk.nn.TaskScope(2, 3, values, contiguous=True):
        actual = (converted or dk.nn.task_batched(net))(x.flatten(0, 1))
    assert_same_to_second_order(actual, task_by_task(net, values, x), list(values.values()))
    assert actual.is_contiguous()


@pytest.fixture
def fusions(monkeypatch):
    """The activation and pool of each batch norm that runs."""
    seen, plan = [], norm_module.BatchNorm.plan
    monkeypatch.setattr(
        norm_module.BatchNorm, "plan", lambda norm, x: seen.append((norm.activation, norm.pool)) or plan(norm, x)
    )
    return seen


@pytest.mark.parametrize(
    ("tail", "fused"),
    [
        ([nn.ReLU(True), nn.MaxPool2d(2)], ("relu", "max")),
        ([nn.ReLU(), nn.AvgPool2d((2, 2))], ("relu", "mean")),
        ([nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()], ("relu", "max_ceil")),
        ([nn.ELU(), nn.MaxPool2d(2), nn.MaxPool2d(2)], ("elu", "max")),
        ([nn.AvgPool2d(2), nn.ReLU(True)], (None, "mean")),
        ([nn.ELU(0.5), nn.MaxPool2d(2)], (None, None)),
        ([nn.ReLU6(), nn.MaxPool2d(2)], (None, None)),
        ([nn.ReLU(), nn.ELU()], ("relu", None)),
        *[
            ([nn.ReLU(), nn.MaxPool2d(2, **o)], ("relu", None))
            for o in ({"stride": 1}, {"padding": 1}, {"dilation": 2})
        ],
        *[([nn.ReLU(), nn.AvgPool2d(2, **o)], ("relu", None)) for o in ({"ceil_mode": True}, {"divisor_override": 3})],
    ],
    ids=str,
)
def test_fuses_only_what_is_equivalent(tail, fused, fusions):
    assert_equals_a_loop(nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), *tail), (2, 7, 9))
    assert fusions == [fused]


def test_a_stock_first_block_never_stores_its_convolution(monkeypatch):
    if dk.backends.choose(torch.zeros(1)) == "reference":
        pytest.skip("the reference backend does not fold")
    net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2))
    monkeypatch.setattr(dk.nn.TaskConv2d, "forward", lambda *_: pytest.fail("the convolution ran alone"))
    assert_equals_a_loop(net, (1, 6, 6))


def test_a_subclass_that_only_fills_a_sequential_is_fused(fusions):
    class Filled(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU())

    class Skip(Filled):
        def forward(self, x):
            return x + super().forward(x)

    assert_equals_a_loop(nn.Sequential(Filled(), Skip()), (2, 3, 3))
    assert fusions == [("relu", None), (None, None)]


def test_a_fused_sequential_can_be_sliced_and_iterated():
    def run(m, x):
        early = m.layers[:2](x).view(len(x), -1)
        for layer in m.layers:
            x = layer(x)
        return torch.cat((early, x.view(len(x), -1)), 1)

    layers = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2))
    assert_equals_a_loop(Custom(run, layers=layers), (2, 6, 6))


@pytest.mark.parametrize("position", range(4))
def test_hooks_still_run(position):
    net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2))
    net[position].register_forward_hook(lambda module, inputs, output: output.sin())
    assert_equals_a_loop(net, (2, 6, 6))


def test_layers_reached_through_plain_attributes_are_adapted():
    class Indirect(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(3, 3) for _ in range(3))
            self.order, self.table, self.finish = [self.a], {"b": self.b}, self.last

        def last(self, x):
            return self.c(x)

        def forward(self, x):
            return self.finish(self.table["b"](self.order[0](x)))

    net = Indirect()
    assert_equals_a_loop(net, (3,))
    assert net.order[0] is net.a


def test_a_subclass_that_only_initialises_is_adapted():
    class Wide(nn.Linear):
        def reset_parameters(self):
            nn.init.normal_(self.weight)

    assert_equals_a_loop(Wide(3, 2, bias=False), (3,))


class KeepsNormsFixed(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


@pytest.mark.parametrize(
    ("kind", "prepare", "pretrained", "keeps"),
    [
        (nn.Sequential, lambda net: None, True, False),
        (nn.Sequential, lambda net: net.eval(), True, False),
        (nn.Sequential, lambda net: net[1].eval(), True, True),
        (nn.Sequential, lambda net: net[1].requires_grad_(False), True, True),
        (nn.Sequential, lambda net: net.eval()[1].requires_grad_(False), True, True),
        (nn.Sequential, lambda net: net[1].requires_grad_(False), False, False),
        (KeepsNormsFixed, lambda net: net.eval(), True, True),
    ],
)
def test_which_norms_keep_their_running_moments(kind, prepare, pretrained, keeps):
    net = kind(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2))
    if pretrained:
        net(torch.randn(4, 2, 6, 6))
    prepare(net)
    converted, before = dk.nn.task_batched(net.double()), net[1].running_mean.clone()
    net[1].train(not keeps)
    for training in (True, False):
        assert_equals_a_loop(net, (2, 6, 6), converted.train(training))
    assert torch.equal(net[1].running_mean, before)


def test_a_frozen_norm_takes_up_moments_that_are_loaded_later():
    source, x = nn.BatchNorm1d(3), torch.randn(5, 3)
    source(x + 1)
    converted = dk.nn.task_batched(nn.BatchNorm1d(3).requires_grad_(False))
    converted.load_state_dict(source.state_dict())
    torch.testing.assert_close(converted(x), source.eval()(x))


def test_one_value_per_channel_is_refused():
    with dk.nn.TaskScope(2, 4, support=1), pytest.raises(ValueError, match="more than one value"):
        dk.nn.task_batched(nn.BatchNorm1d(3))(torch.randn(8, 3))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def patched(layer):
    layer.forward = lambda x: x @ layer.weight
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (nn.PReLU, "no per-task form"),
        (lambda: nn.Embedding(3, 3), "no per-task form"),
        (lambda: nn.LSTM(3, 3), "no per-task form"),
        (lambda: nn.ConvTranspose2d(3, 3, 1), "no per-task form"),
        (lambda: nn.MultiheadAttention(4, 2), "no per-task form"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 4), "no per-task form"),
        (lambda: Doubled(3, 3), "forward or parameters of its own"),
        (lambda: patched(nn.Linear(3, 3)), "forward or parameters of its own"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), "parametrisation"),
        (lambda: nn.utils.spectral_norm(nn.Conv2d(3, 3, 1)), "parametrisation or a hook"),
    ],
)
def test_refused_by_name_until_frozen(make, reason):
    net = nn.Sequential(nn.Linear(3, 3), nn.Sequential(make()))
    with pytest.raises(ValueError, match=f"layer '1.0'.*{reason}.*Freeze it.*`embedding`"):
        dk.nn.task_batched(net)
    net[1].requires_grad_(False)
    assert set(dk.nn.task_batched(net).parameters()) == set(net.parameters())


def test_other_refusals():
    with pytest.raises(ValueError, match=r"layer '0'.*run the network once"):
        dk.nn.task_batched(nn.Sequential(nn.LazyLinear(3)))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        dk.nn.task_batched(torch.relu)


@pytest.mark.parametrize(
    ("run", "needs"),
    [
        (lambda m, x: m.conv(x).flatten(1), Needs(contiguous=False, own_input=False)),
        (lambda m, x: m.conv(x).view(len(x), -1), Needs(contiguous=True, own_input=False)),
        (lambda m, x: m.conv(x.relu_()), Needs(contiguous=False, own_input=True)),
    ],
)
def test_only_code_that_needs_copies_gets_them(run, needs):
    net = dk.nn.task_batched(Custom(run, conv=nn.Conv2d(2, 3, 1)))
    assert probe(net, dict(net.named_parameters()), torch.randn(2, 2, 3, 3)) == needs


def test_generated_layers_are_probed_too():
    def probed(run):
        layers = {"generated": dk.nn.GeneratedLinear(3, 3, filters="gaussian"), "head": nn.Linear(3, 2)}
        net = dk.nn.task_batched(Custom(run, **layers))
        return probe(net, {"head.weight": net.head.weight}, torch.randn(4, 6, 3))

    assert probed(lambda m, x: m.head(m.generated(x))) == Needs(contiguous=False, own_input=False)
    with pytest.raises(ValueError, match="keep the samples first"):
        probed(lambda m, x: m.head(m.generated(x.transpose(0, 1)).mean(0)))


def test_a_closure_over_the_users_layer_is_refused():
    layer = nn.Linear(3, 3)
    net = dk.nn.task_batched(Custom(lambda m, x: layer(x), layer=layer))
    with pytest.raises(ValueError, match=r"'layer\.weight' is used directly"):
        probe(net, dict(net.named_parameters()), torch.randn(2, 3))
