"""Calls are replayed without being asked, and give what running them would."""

import copy
import functools
import gc
import random
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as fn
from torch import nn

from dcn_kernels.backends import cpu
from dcn_kernels.graphs import stretches
from dcn_meta import MAML, ProtoNet
from dcn_meta.learners import memory, replays
from dcn_meta.learners.on_features import OnFeatures
from dcn_meta.learners.stock import Stock
from support.learners import INNER_LOOP, METHODS, jittered, random_episodes, small_spec
from support.networks import Custom, episodes
from support.plain_loop import assert_close, plain_loss, with_gradients
from support.threads import threads

pytestmark = pytest.mark.skipif(bool(cpu.unavailable()), reason="the C++ extension is not built")

CALLS = 9


@pytest.fixture(autouse=True)
def _unpatched_modules(monkeypatch):
    """Making a model of `transformers` adds a method to `nn.Module`, after which no learner counts as stock."""
    monkeypatch.delattr(nn.Module, "smart_apply", raising=False)


def history(make, batches, between=lambda learner, index: None, evaluate=False):
    """Everything that a training loop sees, and which of its calls were replays."""
    torch.manual_seed(0)
    random.seed(0)
    learner, seen, active = make().train(not evaluate), [], []
    optimizer = torch.optim.SGD(learner.parameters(), 0.01)
    for index, batch in enumerate(batches):
        between(learner, index)
        optimizer.zero_grad()
        seen.append(learner(*batch[:3]) if evaluate else learner.meta_loss(*batch))
        active.append(learner._replays.active)
        if seen[-1].requires_grad:
            (3 * seen[-1]).backward()
            optimizer.step()
    return ([each.detach() for each in seen], learner.state_dict(), torch.rand(1)), active


def assert_as_without_replays(monkeypatch, *arguments, **options):
    actual, active = history(*arguments, **options)
    monkeypatch.setattr(replays, "PATIENCE", 10**9)
    assert_close(actual, history(*arguments, **options)[0])
    return active


@pytest.mark.parametrize("network", ["mlp", "conv4"])
@pytest.mark.parametrize("method", METHODS)
def test_training(method, network, monkeypatch):
    spec = small_spec(method, network, rates="log", inner_lr=0.01)
    batches = [random_episodes(spec, tasks=1 if network == "conv4" else 2) for _ in range(CALLS)]
    active = assert_as_without_replays(monkeypatch, lambda: jittered(spec), batches)
    assert active[-1] or network == "conv4"


@pytest.mark.parametrize("evaluate", [False, True])
def test_a_number_of_classes_that_changes(evaluate, monkeypatch):
    def batch(ways):
        x, _, queries, y = episodes(4, ways=2)
        return x, torch.arange(6).repeat(2, 1) % ways, queries, y

    def make():
        return ProtoNet(nn.Linear(4, 5).double())

    batches = [*(batch(2) for _ in range(CALLS)), batch(3), batch(2)]
    assert assert_as_without_replays(monkeypatch, make, batches, evaluate=evaluate)[CALLS - 1]


@pytest.mark.parametrize("method", METHODS)
def test_evaluation(method, monkeypatch):
    spec = small_spec(method, "mlp", **({"eval_steps": 2} if method in INNER_LOOP else {}))
    batches = [random_episodes(spec) for _ in range(CALLS)]
    assert assert_as_without_replays(monkeypatch, lambda: jittered(spec), batches, evaluate=True)[-1]


@pytest.mark.parametrize("count", [1, 2])
def test_groups_of_tasks(count, monkeypatch):
    monkeypatch.setattr(memory, "group_size", lambda *_: 2)
    monkeypatch.setattr(stretches, "LEAST_SPLIT", 0)

    def make():
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)
        return MAML(nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 3)).double(), 2, 0.1)

    with threads(count):
        assert assert_as_without_replays(monkeypatch, make, [episodes(3, 4, tasks=5) for _ in range(CALLS)])[-1]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers(layer, monkeypatch):
    def make():
        rnn = layer(4, 3, 2, batch_first=True, dropout=0.3)
        return MAML(Custom(lambda m, x: m.rnn(x)[0][:, -1], rnn=rnn).double(), 1, 0.1)

    assert assert_as_without_replays(monkeypatch, make, [episodes(2, 4) for _ in range(CALLS)])[-1]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_packed_sequences_whose_lengths_change(monkeypatch):
    def run(m, x):
        lengths = 1 + (x[:, :2, 0] > 0).sum(1)
        return m.rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0]

    def make():
        return MAML(Custom(run, rnn=nn.GRU(4, 3)).double(), 1, 0.1)

    assert_as_without_replays(monkeypatch, make, [episodes(3, 4) for _ in range(CALLS)])


def test_replays_within_one_autocast_block_follow_the_weights():
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 3))
    learner, batch = MAML(net, 1, 0.1, adapted=["2.*"]).eval(), episodes(1, 4, 4, dtype=torch.float32)[:3]
    with torch.autocast("cpu"):
        before = [learner(*batch) for _ in range(CALLS)]
    net[0].weight.detach().neg_()
    with torch.autocast("cpu"):
        after, was_replayed, learner.replay = learner(*batch), learner._replays.active, False
        assert torch.equal(after, learner(*batch))
    assert was_replayed
    assert not torch.equal(after, before[-1])


def test_the_outer_backward_pass_is_outside_autocast():
    def run(m, x):
        with torch.autocast("cpu", enabled=False):
            return m.layer(x)

    learner, batch, grads = ProtoNet(Custom(run, layer=nn.Linear(4, 9)), ways=3), episodes(4, dtype=torch.float32), []
    batch[1] = torch.arange(3).repeat(2, 2)
    for _ in range(CALLS):
        with torch.autocast("cpu"):
            loss = learner.meta_loss(*batch)
        grads.append(torch.autograd.grad(loss, learner.net.layer.weight))
    assert learner._replays.active
    torch.testing.assert_close(grads, grads[:1] * CALLS)


def test_a_network_with_dropout_that_fills_a_tensor(monkeypatch):
    def run(m, x):
        y = torch.zeros(len(x), 3, dtype=x.dtype)
        y[:] = m.layer(fn.dropout(x))
        return y

    def make():
        return MAML(Custom(run, layer=nn.Linear(4, 3)).double())

    assert assert_as_without_replays(monkeypatch, make, [episodes(4) for _ in range(CALLS)])[-1]


def test_an_abandoned_recording_updates_running_statistics_once(monkeypatch):
    outsider = nn.Parameter(torch.ones((), dtype=torch.float64))

    def make_with_outsider():
        return MAML(make().net.body, 2, 0.1, loss=lambda output, y: fn.cross_entropy(outsider * output, y))

    assert not any(assert_as_without_replays(monkeypatch, make_with_outsider, [episodes(4) for _ in range(CALLS)]))


@pytest.mark.parametrize("evaluate", [False, True])
def test_derivatives_by_the_input(evaluate, monkeypatch):
    def run(m, x):
        y = m.body(x := x.clone().requires_grad_())
        return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0][:, :3]

    def make():
        return MAML(Custom(run, body=nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))).double(), 2, 0.1)

    assert assert_as_without_replays(monkeypatch, make, [episodes(4) for _ in range(CALLS)], evaluate=evaluate)[-1]


@pytest.mark.parametrize("method", [MAML, ProtoNet])
@pytest.mark.parametrize("form", [lambda x: {"input1": x, "input2": -x}, lambda x: (x, -x)], ids=["dict", "tuple"])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_several_inputs(form, method, monkeypatch):
    labels = torch.arange(3).repeat(2, 2)
    batches = [(form(x), labels, form(queries), y) for x, _, queries, y in (episodes(4) for _ in range(CALLS))]
    assert assert_as_without_replays(monkeypatch, lambda: method(nn.Bilinear(4, 4, 3).double()), batches)[-1]


class NormWithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh() * (SETTINGS["gain"] if self.training else 1)


def test_a_norm_with_its_own_forward(monkeypatch):
    def between(learner, index):
        SETTINGS["gain"] = 1 + (index >= CALLS)

    def make():
        return MAML(nn.Sequential(nn.Linear(4, 5), NormWithActivation(5), nn.Linear(5, 3)).double(), 2, 0.1)

    assert assert_as_without_replays(monkeypatch, make, [episodes(4) for _ in range(CALLS + 2)], between)[CALLS - 1]


@pytest.mark.parametrize("evaluate", [False, True])
@pytest.mark.parametrize("is_tracked", [lambda y: torch.is_grad_enabled(), lambda y: y.requires_grad])
def test_code_that_runs_without_gradients_is_never_stale(is_tracked, evaluate, monkeypatch):
    def run(m, x):
        y = m.layer(x)
        with torch.set_grad_enabled(evaluate and torch.is_grad_enabled()):
            shift = y * 1 if is_tracked(y * 1) else y / SETTINGS["temperature"]
        return y + shift

    def between(learner, index):
        SETTINGS["temperature"] = 1 + (index >= CALLS)

    def make():
        return MAML(Custom(run, layer=nn.Linear(4, 3)).double())

    batches = [episodes(4) for _ in range(CALLS + 2)]
    assert assert_as_without_replays(monkeypatch, make, batches, between, evaluate=evaluate)[CALLS - 1]


def test_the_log_says_why_a_learner_is_not_replayed(caplog):
    caplog.set_level("INFO", "dcn_kernels")
    history(lambda: MAML(Custom(takes_an_address, layer=nn.Linear(4, 3)).double()), [episodes(4)] * 4)
    assert "MAML is not replayed: it calls data_ptr" in caplog.text


def test_a_leaf_from_outside_gets_its_gradient():
    scale, batch = torch.ones((), dtype=torch.float64, requires_grad=True), episodes(4)
    learner = MAML(nn.Linear(4, 3).double(), loss=lambda output, y: fn.cross_entropy(scale * output, y))
    grads = [torch.autograd.grad(learner.meta_loss(*batch), [scale, *learner.parameters()]) for _ in range(CALLS)]
    assert_close(grads, grads[:1] * CALLS)


SETTINGS = {}


def forward(m, x):
    x = m.body(x * SETTINGS["nested"]["scale"] + SETTINGS["tensor"])
    return x.flip(1) if SETTINGS["flip"] else x


def loss(output, target):
    return fn.cross_entropy(output, target, label_smoothing=SETTINGS["smoothing"])


def make():
    SETTINGS.update(nested={"scale": 1.0}, tensor=torch.zeros(4).double(), flip=False, smoothing=0.0)
    body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Tanh(), nn.Linear(5, 3))
    return MAML(Custom(forward, body=body).double(), 2, 0.1, loss=loss, step_weights=[0.5, 0.5])


CHANGES = {
    "a global number": lambda learner: SETTINGS["nested"].update(scale=2.0),
    "a global tensor": lambda learner: SETTINGS.update(tensor=torch.ones(4).double()),
    "a tensor's values": lambda learner: SETTINGS["tensor"].add_(1),
    "a branch": lambda learner: SETTINGS.update(flip=True),
    "the loss's setting": lambda learner: SETTINGS.update(smoothing=0.3),
    "the loss": lambda learner: setattr(learner, "loss", fn.cross_entropy),
    "lr": lambda learner: setattr(learner, "lr", 0.3),
    "a step's weight": lambda learner: learner.step_weights.__setitem__(0, 2.0),
    "batch_norm": lambda learner: setattr(learner, "batch_norm", "batch"),
    "first_order": lambda learner: setattr(learner, "first_order", True),
    "dropout": lambda learner: setattr(learner.net.body[2], "p", 0.6),
    "a norm's mode": lambda learner: learner.net.body[1].eval(),
    "a norm's momentum": lambda learner: setattr(learner.net.body[1], "momentum", 0.9),
    "replay": lambda learner: setattr(learner, "replay", False),
    "the mode": lambda learner: learner.eval(),
    "a layer": lambda learner: learner.net.body.__setitem__(3, nn.ReLU()),
    "freezing": lambda learner: learner.net.body[0].requires_grad_(False),
    "new memory": lambda learner: learner.float().double(),
    "a hook": lambda learner: learner.net.register_forward_hook(lambda module, inputs, output: -output),
    "a gradient hook": lambda learner: learner.net.body[0].weight.register_hook(lambda grad: 2 * grad),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_is_never_stale(change, monkeypatch):
    def between(learner, index):
        if index == CALLS:
            CHANGES[change](learner)

    assert assert_as_without_replays(monkeypatch, make, [episodes(4) for _ in range(CALLS + 3)], between)[CALLS - 1]


def make_stock():
    return MAML(make().net.body, 2, 0.1, step_weights=[0.5, 0.5])


def hook_all_modules(learner, monkeypatch):
    hooks = {0: lambda module, inputs, output: 2 * output if type(module) is nn.Tanh else None}
    monkeypatch.setattr(nn.modules.module, "_global_forward_hooks", hooks)


STOCK_CHANGES = {
    **{name: lambda learner, _, name=name: CHANGES[name](learner) for name in ("the loss", "lr", "a step's weight")},
    **{name: lambda learner, _, name=name: CHANGES[name](learner) for name in ("batch_norm", "new memory", "a hook")},
    "dropout": lambda learner, _: setattr(learner.net[2], "p", 0.6),
    "a norm's mode": lambda learner, _: learner.net[1].eval(),
    "a buffer": lambda learner, _: setattr(learner.net[1], "running_mean", torch.ones(5).double()),
    "a layer": lambda learner, _: learner.net.__setitem__(3, nn.ReLU()),
    "a layer of one's own": lambda learner, _: learner.net.append(Custom(lambda m, x: x * random.random())),
    "freezing": lambda learner, _: learner.net[0].requires_grad_(False),
    "a layer's forward": lambda learner, _: setattr(learner.net[3], "forward", lambda x: Reversed.apply(x)),
    "a class's forward": lambda _, patch: patch.setattr(nn.Tanh, "forward", lambda self, x: x.sin()),
    "a function": lambda _, patch: patch.setattr(fn, "linear", lambda x, weight, bias: x @ weight.T),
    "a layer's class": lambda learner, _: setattr(learner.net[3], "__class__", nn.Softsign),
    "a weight's strides": lambda learner, _: read_by_columns(learner.net[0].weight),
    "a global hook": hook_all_modules,
}


def read_by_columns(weight):
    weight.data = weight.data.view(weight.shape[::-1]).T


def test_code_from_elsewhere_is_not_stock():
    learner = make_stock()
    assert Stock.of(learner)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not Stock.of(learner)
    for owner in (fn, torch, torch.Tensor):
        with mock.patch.object(owner, "relu", functools.wraps(owner.relu)(lambda x: x)):
            assert not Stock.of(learner)
    for patch in (random.Random().expovariate, torch.enable_grad()(lambda x: x)):
        with mock.patch.object(fn, "relu", patch):
            assert not Stock.of(learner)
    learner.loss = functools.update_wrapper(functools.partial(fn.cross_entropy), fn.cross_entropy)
    assert not Stock.of(learner)


@pytest.mark.parametrize("change", STOCK_CHANGES)
def test_stock_layers_are_not_rehearsed_again_and_never_stale(change, monkeypatch):
    rehearsals, rehearse = [], replays._rehearse
    monkeypatch.setattr(replays, "_rehearse", lambda *arguments: (rehearsals.append(1), rehearse(*arguments))[1])

    def between(learner, index):
        if index == 0:
            patch.undo()
        if index == CALLS:
            assert len(rehearsals) == 3 or replays.PATIENCE > CALLS
            STOCK_CHANGES[change](learner, patch)

    with monkeypatch.context() as patch:
        batches = [episodes(4) for _ in range(CALLS + 3)]
        assert assert_as_without_replays(monkeypatch, make_stock, batches, between)[CALLS - 1]


ARRAY = np.ones(4)


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


def reads_a_constant_that_it_overwrote(m, x):
    total = torch.zeros(2, dtype=x.dtype)
    total[1:].copy_(x[0, :1])
    return m.layer(x) * (1 + bool(total.sum() > 0))


def test_reading_a_constant_on_the_host_is_replayed_and_never_stale(monkeypatch):
    def run(m, x):
        return m.layer(x) * int((torch.arange(len(x)) < m.limit).sum())

    def make():
        return MAML(Custom(run, layer=nn.Linear(4, 3), limit=2).double())

    def between(learner, index):
        learner.net.limit = 2 + (index >= CALLS)

    assert assert_as_without_replays(monkeypatch, make, [episodes(4) for _ in range(CALLS + 2)], between)[CALLS - 1]


def takes_an_address(m, x):
    return m.layer(x) * bool(x.data_ptr())


def stores(m, x):
    m.output = m.layer(x)
    return m.output


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.layer(x) if x.sum() > 0 else -m.layer(x),
        lambda m, x: m.layer(x) if random.random() < 0.9 else -m.layer(x),
        lambda m, x: m.layer(x * torch.as_tensor(ARRAY)),
        lambda m, x: m.layer(x) * m.outsiders[0],
        lambda m, x: m.layer(x) if m.generator.random() < 0.9 else -m.layer(x),
        lambda m, x: Reversed.apply(m.layer(x)),
        lambda m, x: m.layer(x + m.average.data.mul_(0.9).add_(0.1)),
        lambda m, x: m.layer(x) * (1 + bool(torch.rand(()) < 0.5)),
        lambda m, x: m.layer(x) * (1 + bool(torch.zeros(4).double().add_(x[0]).sum() > 0)),
        reads_a_constant_that_it_overwrote,
        takes_an_address,
        lambda m, x: m.layer(torch.as_strided_scatter(x.clone(), x[0].sin(), (4,), (1,), 0)),
        stores,
    ],
)
def test_what_is_never_replayed(run, monkeypatch):
    def make():
        members = {"outsiders": [torch.ones(3, requires_grad=True)], "generator": np.random.default_rng(0)}
        net = Custom(run, layer=nn.Linear(4, 3), **members)
        net.register_buffer("average", torch.zeros(4))
        return MAML(net.double())

    assert not any(assert_as_without_replays(monkeypatch, make, [episodes(4) for _ in range(CALLS)]))


def warmed_up():
    learner, batch = MAML(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double(), 2, 0.1), episodes(4)
    for _ in range(CALLS):
        learner.meta_loss(*batch)
    assert learner._replays.active
    return learner, batch


def test_two_replays_can_share_a_backward_pass_and_be_differentiated_twice():
    (learner, batch), other, results = warmed_up(), episodes(4), []
    for objective in (lambda batch: learner.meta_loss(*batch), lambda batch: plain_loss(learner.net, batch, 2, 0.1)):
        total = objective(batch) * objective(other)
        first = torch.autograd.grad(total, list(learner.parameters()), retain_graph=True)
        again = torch.autograd.grad(total, list(learner.parameters()), create_graph=True)
        results.append((first, with_gradients(sum(grad.square().sum() for grad in again), learner)))
    assert_close(*results)


def test_a_dropped_recording_is_freed_at_once():
    learner, batch = warmed_up()
    (recording,) = (weakref.ref(kind.captured) for kind in learner._replays._kinds.values())
    learner.net[0].requires_grad_(False)
    gc.disable()
    try:
        learner.meta_loss(*batch)
        assert recording() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("method", METHODS)
def test_training_through_the_aliases_that_a_gpu_needs(method, monkeypatch):
    monkeypatch.setattr(replays, "_alias", lambda parameter: nn.Parameter(parameter.detach()))
    spec = small_spec(method, "mlp", rates="log", inner_lr=0.01)
    batches = [random_episodes(spec) for _ in range(CALLS)]
    assert assert_as_without_replays(monkeypatch, lambda: jittered(spec), batches)[-1]


def test_bad_labels_get_their_message_and_a_copy_starts_afresh():
    learner, batch = warmed_up()
    assert_close(copy.deepcopy(learner).meta_loss(*batch), learner.meta_loss(*batch))
    with pytest.raises(ValueError, match="labels must be from 0 to 2"):
        learner.meta_loss(batch[0], batch[1] + 3, *batch[2:])


def test_a_replay_leaves_gradients_to_accumulate():
    learner, batches = warmed_up()[0], [episodes(4), episodes(4, tasks=3)]
    for _ in range(CALLS + 2):
        learner.zero_grad()
        for batch in batches:
            learner.meta_loss(*batch).backward()
        with torch.no_grad():
            learner.meta_loss(*batches[0])
        expected = with_gradients(sum(plain_loss(learner.net, batch, 2, 0.1) for batch in batches), learner)[1]
        assert_close([parameter.grad for parameter in learner.parameters()], expected)
        with torch.no_grad():
            learner.net[0].weight += 0.1
    assert learner._replays.active


def test_replay_can_be_turned_off_from_outside_an_embedding():
    learner = OnFeatures(nn.Linear(4, 4), make_stock(), 4, 7).double().eval()
    for replay in (True, False):
        learner.replay = replay
        for _ in range(CALLS):
            learner(*episodes(4)[:3])
        assert learner.learner._replays.active == learner.replay == replay
