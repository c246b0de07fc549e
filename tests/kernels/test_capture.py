import contextlib
import copy
import gc
import warnings
from argparse import Namespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import dcn_kernels as dk
from dcn_kernels.graphs import capture, cuda, replay, watch
from dcn_meta import MAML
from dcn_meta.models import LearnerSpec, build_learner

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
SPECS = {
    "sinusoid": LearnerSpec("dcn", "sinusoid", (1,), 1, inner_steps=2, inner_lr=0.003, rates="log"),
    "maml": LearnerSpec("maml", "sinusoid", (1,), 1, inner_lr=0.01, inner_clip=1.0),
    "images": LearnerSpec("dcn", "conv4", (1, 28, 28), 2, inner_decay=0.4, rates="learned"),
    "sampled weights": LearnerSpec("lgm", "mlp", (2,), 2),
}


def episodes(spec, device):
    labels = torch.arange(2).repeat(2, 1)
    return [
        tensor.to(device)
        for _ in range(2)
        for tensor in (torch.rand(2, 2, *spec.input_shape), labels if spec.outputs > 1 else torch.rand(2, 2, 1))
    ]


def descent(learner):
    parameters = list(learner.parameters())

    def step(*batch):
        loss = learner.meta_loss(*batch)
        grads = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            torch._foreach_add_(parameters, grads, alpha=-1e-3)
        return loss.detach()

    return step


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SPECS)
def test_captured_training_equals_plain_training(name, device):
    plain = build_learner(SPECS[name]).to(device)
    fast = copy.deepcopy(plain)
    steps = descent(plain), dk.capture(descent(fast))
    exact = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 1e-3, "atol": 1e-4}
    for index in range(6):
        batch, losses = episodes(SPECS[name], device), []
        for step in steps:
            torch.manual_seed(index)
            losses.append(step(*batch))
        torch.testing.assert_close(*losses, **exact)
    assert steps[1].active
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), **exact)


def changed_constant(x):
    return torch.tensor([1.0, 2.0, 3.0]).add_(x)


def changed_zeros(x):
    return torch.zeros(3).add_(x).unsqueeze_(0).mul_(2).t_() + x


def several_outputs(x):
    values, order = x.sort()
    return values[order] + torch.var_mean(x)[0]


@pytest.mark.parametrize(
    "step", [changed_constant, changed_zeros, several_outputs, lambda x: x[1:], lambda x: x.double()]
)
def test_replay_is_faithful(step):
    captured = dk.capture(step)
    for x in torch.randn(5, 3):
        assert torch.equal(captured(x), step(x))
    assert captured.active


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(x.numpy() + 1),
        lambda x: x + 1 if x[0] > 0 else x - 1,
        lambda x: x[x > 0],
        lambda x: torch.tensor([x.sum(), x.mean()]),
    ],
)
def test_a_step_that_reads_values_keeps_running_as_it_is(step):
    captured = dk.capture(step)
    with pytest.warns(RuntimeWarning, match="runs the step as it is, because it") as warned:
        assert all(torch.equal(captured(x), step(x)) and not captured.active for x in torch.randn(16, 3))
    assert len(warned) == 1


def test_a_large_step_keeps_running_as_it_is(monkeypatch):
    monkeypatch.setattr(replay, "MAX_BYTES", 100)
    captured = dk.capture(torch.exp)
    for x in torch.randn(4, 100):
        assert torch.equal(captured(x), x.exp())
    assert not captured.active


@pytest.mark.parametrize("device", DEVICES)
def test_each_call_runs_once_whatever_its_shape(device):
    total = torch.zeros((), device=device)
    captured = dk.capture(lambda x: total.add_(x.sum()))
    for size in (2, 2, 2, 2, 5, 2, 2):
        captured(torch.ones(size, device=device))
    assert total == 17


class Loop:
    """An ordinary training loop. `wrap` is `dk.capture` or does nothing."""

    def __init__(self, wrap):
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.05, momentum=0.5)
        self.total = torch.zeros(())
        self.step = wrap(self.inside)

    def inside(self, x):
        self.optimizer.zero_grad()
        loss = self.differentiate(x)
        self.optimizer.step()
        return loss

    def differentiate(self, x):
        loss = self.net(x).square().mean()
        loss.backward()
        return loss.detach()

    def __call__(self, index, x):
        return self.step(x)


class OptimiserOutside(Loop):
    inside = Loop.differentiate

    def __call__(self, index, x):
        if index % 20 < 18:  # now and then, gradients accumulate
            self.optimizer.zero_grad()
        loss = self.step(x)
        self.optimizer.step()
        return loss


class Scheduled(Loop):
    def __call__(self, index, x):
        self.optimizer.param_groups[0]["lr"] = 0.05 / (1 + index // 7)
        return self.step(x)


class ChangesMode(Loop):
    def __call__(self, index, x):
        self.net.train(index < 6)
        return self.step(x)


class AssignsData(Loop):
    def inside(self, x):
        self.net.zero_grad()
        loss = self.differentiate(x)
        for parameter in self.net.parameters():
            parameter.data = parameter.data - 0.05 * parameter.grad
        return loss


class RebindsState(Loop):
    def inside(self, x):
        self.total = self.total + super().inside(x)
        return self.total


class Checkpointed(Loop):
    def differentiate(self, x):
        loss = checkpoint(self.net, x, use_reentrant=False).square().mean()
        loss.backward()
        return loss.detach()


@pytest.mark.filterwarnings("ignore:dk.capture runs the step")
@pytest.mark.parametrize(
    ("loop", "replays"),
    [
        (Loop, True),
        (OptimiserOutside, True),
        (Scheduled, True),
        (ChangesMode, True),
        (AssignsData, False),
        (RebindsState, False),
        (Checkpointed, False),
    ],
)
def test_ordinary_loops_train_as_they_do_uncaptured(loop, replays):
    def losses(wrap):
        run, active = loop(wrap), False
        for index in range(30):
            yield run(index, torch.randn(4, 3)).item()
            active |= getattr(run.step, "active", False)
        assert active == (replays and wrap is dk.capture)

    assert list(losses(dk.capture)) == list(losses(lambda step: step))


def test_an_argument_changes_in_place():
    x, step = torch.zeros(2), dk.capture(lambda x: x.add_(1))
    for _ in range(6):
        step(x)
    assert step.active
    assert x.tolist() == [6, 6]


@pytest.mark.filterwarnings("ignore:dk.capture runs the step")
def test_an_array_is_read_afresh_and_left_alone():
    array = torch.zeros(1).numpy()
    step = dk.capture(lambda x: x + torch.from_numpy(array))
    for index in range(6):
        array[0] = index
        assert step(torch.zeros(1)) == index == array[0]


def test_a_call_after_an_error_works():
    step = dk.capture(lambda index: torch.arange(3.0).index_select(0, index))
    for failing in (0, 2, 5):
        for _ in range(failing):
            assert step(torch.tensor([2])) == 2
        with pytest.raises(IndexError):
            step(torch.tensor([3]))


def test_each_result_keeps_its_value():
    step = dk.capture(lambda x: {"double": 2 * x})
    results = [step(torch.tensor([float(index)])) for index in range(8)]
    assert step.active
    assert [result["double"].item() for result in results] == list(range(0, 16, 2))


@pytest.mark.parametrize(
    "change",
    ["steps", "lr", "mode", "layer", "attribute", "hook", "variable", "dict", "namespace", "autocast", "backend"],
)
def test_a_change_after_the_recording_takes_effect(change):
    net, x = nn.Sequential(nn.Linear(3, 8), nn.LeakyReLU(), nn.Dropout(), nn.Linear(8, 3)), torch.randn(2, 5, 3)
    learner, scale, table, arguments = MAML(net, lr=0.1), 1.0, {"scale": 1.0}, Namespace(scale=1.0)

    def plain(x):
        loss = learner.meta_loss(x, x.sin(), x, x.cos()) * scale * table["scale"] * arguments.scale
        return loss.detach(), dk.backends.selected()

    step, context = dk.capture(plain), contextlib.nullcontext()
    for _ in range(5):
        step(x)
    assert step.active
    match change:
        case "steps" | "lr":
            setattr(learner, change, 3)
        case "mode":
            learner.eval()
        case "layer":
            net[1] = nn.Tanh()
        case "attribute":
            net[1].negative_slope = 0.5
        case "hook":
            net[1].register_forward_hook(lambda module, inputs, output: -output)
        case "variable":
            scale = 2.0
        case "dict":
            table["scale"] = 2.0
        case "namespace":
            arguments.scale = 2.0
        case _:
            context = torch.autocast("cpu") if change == "autocast" else dk.use_backend("reference")
    with context:
        results = [torch.manual_seed(1) and each(x) for each in (step, plain)]
    assert results[0] == results[1]


def scheduled(x):
    return x * torch.ones(())  # as fused Adam reads a rate that is a tensor on the CPU


@pytest.mark.parametrize(
    ("step", "obstacle"),
    [
        (lambda x: x.sin() * 2, None),
        (lambda x: torch.vmap(lambda row: 0.5 * row.sum())(x), None),
        (scheduled, "has a tensor on cpu"),
        (lambda x: x.sum().cpu(), "has a tensor on cpu"),
        (lambda x: torch.ops.aten.index(x, [None, torch.arange(2)]), "has a tensor on cpu"),
        (lambda x: torch.ops.aten.lift_fresh(x), "from Python's values"),
        (lambda x: torch.optim.Adam([nn.Parameter(x)], foreach=False).step(), "capturable"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_a_cuda_graph_cannot_hold_is_found_beforehand(step, obstacle, monkeypatch):
    monkeypatch.setattr(watch.Watch, "_generator_states", lambda self: [])  # there is no GPU to ask
    watcher = watch.Watch(torch.device("cuda", 0))
    with FakeTensorMode():
        x = torch.empty(2, 3, device="cuda:0")
        watcher.run(lambda: step(x))
    assert watcher.obstacle is None if obstacle is None else obstacle in watcher.obstacle


def test_a_graph_that_fails_to_record_leaves_a_working_step(monkeypatch):
    class Failing:
        def warm_up(self, step):
            return step()

        def capture(self, step):
            raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(capture, "_graph_for", lambda device: Failing())
    total = torch.zeros(())
    step = dk.capture(lambda x: total.add_(x))
    with pytest.warns(RuntimeWarning, match="not permitted when stream is capturing") as warned:
        assert [step(torch.ones(())).item() for _ in range(20)] == list(range(1, 21))
    assert len(warned) == 1


def test_a_captured_evaluation_leaves_the_gradients_alone():
    net = nn.Linear(3, 1)
    evaluate = dk.capture(lambda x: net(x).sum())
    for x in torch.randn(8, 3):
        net.zero_grad()
        net(x).backward()
        evaluate(x)
        assert torch.equal(net.weight.grad[0], x)
    assert evaluate.active


class Trainer:
    def __init__(self):
        self.net, self.count = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1)), 0
        self.settings = Namespace(scale=1.0, sizes=(1, 2), count=0)

    @torch.enable_grad()
    def step(self, x):
        loss = sum(self.net(x).sum() * self.settings.scale * SCALES[0] for _ in range(1))
        return torch.autograd.grad(loss, [p for p in self.net.parameters() if p.requires_grad])


SCALES = (1.0,)


@pytest.mark.parametrize("change", ["unfrozen", "new memory", "setting", "global", "counters"])
def test_a_method_follows_what_it_reads_and_nothing_else(change, monkeypatch):
    trainer, x = Trainer(), torch.randn(2, 3)
    step = dk.capture(trainer.step)
    for _ in range(5):
        step(x)
    match change:
        case "unfrozen":
            trainer.net.requires_grad_()
        case "new memory":
            trainer.net[0].weight.data = torch.randn(3, 3)
        case "setting":
            trainer.settings.scale = 2.0
        case "global":
            monkeypatch.setitem(globals(), "SCALES", (2.0,))
        case "counters":
            trainer.count = trainer.settings.count = trainer.net.count = 1
            monkeypatch.setitem(globals(), "grad", 1)  # named like an attribute that it uses
    torch.testing.assert_close(step(x), trainer.step(x))
    assert step.active == (change == "counters")


@pytest.fixture
def cuda_graph(monkeypatch):
    """Torch's CUDA module is a mock, so this tests only what `CudaGraph` asks of it."""
    monkeypatch.setattr(torch, "cuda", mock.MagicMock(**{"get_sync_debug_mode.return_value": 0}))
    monkeypatch.setattr(cuda, "_side_stream", torch.cuda.Stream)
    monkeypatch.setattr(cuda.internals, "release_pool", mock.Mock())
    return cuda.CudaGraph(torch.device("cpu"))


def test_a_step_that_waited_for_the_gpu_is_not_captured(cuda_graph):
    def step():
        warnings.warn("called a synchronizing CUDA operation (Triggered internally)", stacklevel=1)
        warnings.warn("the user's own", stacklevel=1)

    with pytest.warns(UserWarning, match="the user's own") as warned:
        cuda_graph.warm_up(step)
    assert len(warned) == 1
    assert torch.cuda.set_sync_debug_mode.call_args_list == [mock.call("warn"), mock.call(0)]
    with pytest.raises(RuntimeError, match="waits for the GPU"):
        cuda_graph.capture(step)
    cuda_graph.warm_up(lambda: None)
    assert cuda_graph.capture(gc.isenabled) is False
    assert gc.isenabled()


def test_a_broken_capture_is_cleared_up(cuda_graph):
    with pytest.raises(RuntimeError, match="invalidated"):
        cuda_graph.capture(mock.Mock(side_effect=RuntimeError("invalidated")))
    cuda.internals.release_pool.assert_called_once()
    assert torch.cuda.graph.call_count == 2
    assert gc.isenabled()


@pytest.mark.filterwarnings("ignore:dk.capture runs the step as it is")
@pytest.mark.parametrize(
    ("choose", "is_replayed"),
    [(lambda own: own, True), (lambda own: own.manual_seed(1), False), (lambda _: torch.Generator(), False)],
)
def test_a_generator_of_ones_own(choose, is_replayed):
    own, results = torch.Generator(), []

    def step(x):
        return x + torch.rand(3, generator=choose(own))

    for function in (step, captured := dk.capture(step)):
        own.manual_seed(0)
        results.append([function(torch.rand(3, generator=own)) for _ in range(7)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert captured.active == is_replayed
