"""Memory stays nearly flat in the inner steps and in the tasks, and the gradient stays the same."""

import copy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk
from dcn_meta import MAML, ProtoNet
from dcn_meta.learners import memory, network
from support.learners import INNER_LOOP, jittered, random_episodes, small_spec
from support.networks import Custom, Residual, episodes
from support.peak_bytes import PeakBytes
from support.plain_loop import assert_close, assert_equals_the_loop, plain_loss, with_gradients


@pytest.fixture
def no_budget(monkeypatch):
    """Every task is a group of its own, and every early step is recomputed."""
    monkeypatch.setattr(memory, "CPU_BUDGET", 1)


def with_and_without_budget(learner, batch, monkeypatch, between=lambda learner: None):
    results = []
    for budget in (1, 1 << 40):
        monkeypatch.setattr(memory, "CPU_BUDGET", budget)
        own = copy.deepcopy(learner)
        torch.manual_seed(1)
        loss = own.meta_loss(*batch)
        between(own)
        results.append((with_gradients(loss, own), own.state_dict(), torch.rand(1)))
    return results


def test_groups_and_recomputed_steps_equal_the_loop(no_budget):
    assert_equals_the_loop(Residual(), episodes(2, 8, 8, tasks=3), steps=4)


@pytest.mark.parametrize(
    "options", [{}, {"step_weights": [1, 0, 2, 1], "optimizer": "momentum", "rates": "log", "per_step": True}]
)
def test_running_statistics_move_once(options, monkeypatch):
    assert_close(*with_and_without_budget(MAML(Residual().double(), 4, **options), episodes(2, 8, 8), monkeypatch))


@pytest.mark.parametrize("method", INNER_LOOP)
def test_every_inner_loop_recomputes_what_it_computed(method, monkeypatch):
    spec = small_spec(method, "mlp", inner_steps=4, rates="log")
    assert_close(*with_and_without_budget(jittered(spec), random_episodes(spec), monkeypatch))


def test_recomputation_sees_the_same_dropout_and_modes(monkeypatch):
    net = nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Tanh(), nn.Linear(9, 3)).double()
    assert_close(*with_and_without_budget(MAML(net, 4, 0.1), episodes(4, tasks=1), monkeypatch, lambda m: m.eval()))


def test_recomputation_draws_the_same_from_a_modules_own_generator(monkeypatch):
    net = Custom(lambda m, x: m.layer(x * torch.rand(4, generator=m.own)), layer=nn.Linear(4, 3), own=torch.Generator())
    assert_close(*with_and_without_budget(MAML(net.double(), 4, 0.1), episodes(4, tasks=1), monkeypatch))


def test_recomputation_keeps_its_backend_and_autocast_on_another_thread(no_budget):
    learner, batch, found = MAML(Residual(), 4), episodes(2, 8, 8, tasks=1, dtype=torch.float32), []
    with dk.use_backend("reference"), torch.autocast("cpu", torch.bfloat16):
        loss = learner.meta_loss(*batch)
    thread = threading.Thread(target=lambda: found.append(torch.autograd.grad(loss, learner.net.head.weight)))
    thread.start()
    thread.join()
    assert found[0][0].isfinite().all()


def test_a_parameter_changed_before_the_backward_pass_is_noticed(no_budget):
    learner = MAML(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double(), 4, adapted="0")
    loss = learner.meta_loss(*episodes(4, tasks=1))
    with torch.no_grad():
        learner.net[2].bias += 1
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()


@pytest.mark.parametrize("outsider", ["input", "derived input", "loss", "hook"])
def test_groups_give_every_tensor_its_gradient(outsider, no_budget):
    net, batch = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)).double(), episodes(4, tasks=3)
    extra = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    if "input" in outsider:
        batch[0] = batch[0] * (extra if outsider == "input" else extra * net[0].bias)
    if outsider == "hook":
        net[0].weight.register_hook(lambda grad: 2 * grad)

    def loss(output, target):
        return fn.cross_entropy(output * (extra if outsider == "loss" else 1), target)

    actual = MAML(net, 1, 0.1, loss=loss).meta_loss(*batch)
    own = {name: p * 1 for name, p in net.named_parameters()}  # the loop's inner gradients do not pass the hook
    plain = Custom(lambda m, x: torch.func.functional_call(net, dict(zip(own, m._parameters.values(), strict=True)), x))
    plain._parameters.update({name.replace(".", "_"): p for name, p in own.items()})
    expected = plain_loss(plain, batch, 1, 0.1, loss)
    leaves = [extra, *net.parameters()]
    assert_close(
        *(torch.autograd.grad(3 * each, leaves, None, True, materialize_grads=True) for each in (actual, expected))
    )


def test_a_grouped_loss_can_be_differentiated_twice(no_budget):
    net, batch, results = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double(), episodes(4), []
    for loss in (MAML(net, 4, 0.1).meta_loss(*batch), plain_loss(net, batch, 4, 0.1)):
        grads = torch.autograd.grad(loss.square(), list(net.parameters()), create_graph=True)
        results.append(with_gradients(sum(grad.square().sum() for grad in grads), net))
    assert_close(*results)


def test_a_change_that_recomputation_would_see_is_noticed(no_budget):
    settings = {"scale": 1}
    net = Custom(lambda m, x: m.layer(x) * settings["scale"], layer=nn.Linear(4, 3)).double()
    loss = MAML(net, 4).meta_loss(*episodes(4, tasks=1))
    settings["scale"] = 2
    with pytest.raises(RuntimeError, match="another loss when it was recomputed"):
        loss.backward()


def test_a_scaled_loss_keeps_float16_gradients_from_underflowing(no_budget):
    net, batch = nn.Linear(4, 3), episodes(4, dtype=torch.float32)
    learner, grads = MAML(net, loss=lambda y, target: 1e-8 * fn.cross_entropy(y.float(), target)), []
    for enabled in (True, False):
        with torch.autocast("cpu", torch.float16, enabled):
            loss = learner.meta_loss(*batch)
        grads.append(torch.autograd.grad(loss * 1e8, net.weight))
    torch.testing.assert_close(*grads, rtol=0, atol=2e-3)


def test_groups_share_what_was_derived_from_a_parameter(no_budget):
    learner, batch = MAML(nn.Linear(4, 3).double(), 2), episodes(4)
    learner.log_lr = nn.Parameter(torch.tensor(-2.0, dtype=torch.float64))
    learner.lr = learner.log_lr.exp()
    expected = plain_loss(learner.net, batch, 2, learner.log_lr.exp())
    assert_close(with_gradients(learner.meta_loss(*batch), learner), with_gradients(expected, learner))


def test_large_weights_are_not_kept_for_every_step(no_budget):
    net = nn.Sequential(nn.Linear(4, 200), nn.Tanh(), nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 3))
    assert_equals_the_loop(net, episodes(4, tasks=1), 12, 0.01)
    assert peak(MAML(net, 64), episodes(4, tasks=1)) < 32 * sum(p.nbytes for p in net.parameters())


def peak(learner, batch):
    learner.meta_loss(*batch)
    with PeakBytes() as meter:
        learner.meta_loss(*batch).backward()
    return meter.peak


@pytest.mark.parametrize(("has_hook", "groups"), [(False, [1]), (True, [])])
def test_groups_are_small_only_where_they_can_be_replayed(has_hook, groups, monkeypatch):
    sizes, mean = [], network.mean_in_groups
    monkeypatch.setattr(memory, "REPLAYED_BYTES", 1)
    monkeypatch.setattr(
        network, "mean_in_groups", lambda *arguments: (sizes.append(arguments[-1]), mean(*arguments))[1]
    )
    net = nn.Linear(4, 3)
    if has_hook:
        net.register_forward_hook(lambda *_: None)
    assert_equals_the_loop(net, episodes(4, tasks=3))
    assert sorted(set(sizes)) == groups


def wide():
    return nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 3))


def many_samples(tasks):
    return [part for _ in range(2) for part in (torch.randn(tasks, 3000, 2), torch.randint(3, (tasks, 3000)))]


def test_flat_in_the_steps(no_budget):
    assert peak(MAML(wide(), 30), many_samples(1)) < 1.2 * peak(MAML(wide(), 3), many_samples(1))


@pytest.mark.parametrize("method", [MAML, ProtoNet])
def test_flat_in_the_tasks(method, monkeypatch):
    monkeypatch.setattr(memory, "CPU_BUDGET", 4 << 20)
    inputs = 3000 * 32  # of one task: the meter counts them, through their views
    few, many = (peak(method(wide()), many_samples(tasks)) - tasks * inputs for tasks in (24, 96))  # several groups
    assert many < 1.2 * few


FIFTY_STEPS = """
import re, torch, dcn_meta
from bench import networks

def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

learner = dcn_meta.MAML(networks.conv4(), 50, 0.01)
labels = torch.arange(5).repeat(4, 5)
batch = [part for _ in range(2) for part in (torch.rand(4, 25, 1, 28, 28), labels)]
idle = megabytes("VmRSS")
learner.meta_loss(*batch).backward()
print(megabytes("VmHWM") - idle)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_fifty_steps_of_conv4_need_under_300_megabytes():
    code = f"import sys; sys.path.append({str(Path(__file__).parents[3])!r})\n{FIFTY_STEPS}"
    assert float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) < 300
