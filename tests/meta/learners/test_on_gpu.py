"""Users' loops on a GPU, where replays are CUDA graphs. `make gpu-check` runs these."""

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

import dcn_kernels as dk
from dcn_kernels.graphs import capture
from dcn_meta import MAML
from support.devices import full_precision, needs_gpu  # noqa: F401
from support.learners import INNER_LOOP, METHODS, jittered, random_episodes, small_spec
from support.networks import Custom, Residual, episodes
from support.plain_loop import plain_loss, with_gradients

pytestmark = [needs_gpu, pytest.mark.filterwarnings("error::RuntimeWarning", "error:.*AccumulateGrad")]

CALLS = 9


def on_gpu(batch):
    return [x.to("cuda", torch.float32 if x.is_floating_point() else x.dtype) for x in batch]


def assert_as_without_replays(make, batches, between=lambda learner, index: None, evaluate=False):
    """Returns which calls of a training loop were replays. Each call's loss is still alive during the next."""
    histories, active = [], []
    for replay in (True, False):
        torch.manual_seed(0)
        learner, seen = make().float().cuda().train(not evaluate), []
        learner.replay, optimizer = replay, torch.optim.SGD(learner.parameters(), 0.01)
        for index, batch in enumerate(map(on_gpu, batches)):
            between(learner, index)
            optimizer.zero_grad()
            seen.append(learner(*batch[:3]) if evaluate else learner.meta_loss(*batch))
            active.append(learner._replays.active)
            if not evaluate:
                seen[-1].backward()
                optimizer.step()
        histories.append((seen, learner.state_dict(), torch.rand(1, device="cuda")))
    torch.testing.assert_close(*histories)
    return active[: len(batches)]


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(48, 3))


def recurrent():
    return Custom(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.LSTM(16, 3, batch_first=True))


def volumes():
    return nn.Sequential(nn.Conv3d(2, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize(
    ("make", "shape"), [(Residual, (2, 8, 8)), (encoder, (3, 16)), (recurrent, (3, 16)), (volumes, (2, 4, 4, 4))]
)
def test_a_replayed_meta_gradient_is_the_loops(make, shape, together):
    net, batch = make().double(), episodes(*shape)
    expected = with_gradients(plain_loss(net, batch, 1, 0.01), net)
    learner = MAML(net.float().cuda(), 1, 0.01, transductive=True)
    for _ in range(CALLS):
        actual = with_gradients(learner.meta_loss(*on_gpu(batch)), net)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, check_device=False, check_dtype=False)
    assert learner._replays.active


@pytest.mark.parametrize(("method", "evaluate"), [*((m, False) for m in METHODS), *((m, True) for m in INNER_LOOP)])
def test_every_method(method, evaluate):
    spec = small_spec(method, "mlp", rates="log", inner_lr=0.01)
    batches = [random_episodes(spec) for _ in range(CALLS)]
    assert assert_as_without_replays(lambda: jittered(spec), batches, evaluate=evaluate)[-1]


def body():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 3))


CHANGES = {
    "nothing": lambda learner: None,
    "lr": lambda learner: setattr(learner, "lr", 0.3),
    "freezing": lambda learner: learner.net[0].requires_grad_(False),
    "new memory": lambda learner: learner.cpu().cuda(),
    "the seed": lambda learner: torch.manual_seed(1),
    "tf32": lambda learner: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_is_never_stale(change):
    def between(learner, index):
        if index == 0:
            torch.backends.cuda.matmul.allow_tf32 = False
        if index == CALLS:
            CHANGES[change](learner)

    batches = [episodes(4) for _ in range(CALLS + 3)]
    assert assert_as_without_replays(lambda: MAML(body(), 2, 0.1), batches, between)[CALLS - 1]


def test_a_number_in_the_loss_may_change():
    scale = {}

    def make():
        return MAML(body(), 2, 0.1, loss=lambda output, y: scale["now"] * fn.cross_entropy(output, y))

    def between(learner, index):
        scale["now"] = 0.5 if index < CALLS else 2.0

    assert assert_as_without_replays(make, [episodes(4) for _ in range(CALLS + 3)], between)[CALLS - 1]


def solves(m, x):
    return m.body(torch.linalg.solve(torch.eye(len(x), device=x.device) + x @ x.T, x))


def seeds(m, x):
    torch.cuda.manual_seed(0)
    return m.body(x)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "run",
    [solves, seeds, lambda m, x: m.body(x) * m.weights[0].sum(), lambda m, x: m.body(x * torch.ones(4).cuda())],
    ids=["a wait inside an operator", "a seed", "a parameter by another name", "a copy from the host"],
)
def test_what_is_never_replayed(run):
    def make():
        layers = body()
        return MAML(Custom(run, body=layers, weights=[layers[4].bias]), 1, 0.1)

    assert not any(assert_as_without_replays(make, [episodes(4) for _ in range(CALLS)]))


def test_a_large_step_keeps_no_memory(monkeypatch):
    monkeypatch.setattr(capture, "GPU_SHARE", 1e-9)
    assert not any(assert_as_without_replays(lambda: MAML(body(), 2, 0.1), [episodes(4) for _ in range(CALLS)]))


def test_a_users_own_graph_can_hold_a_learner():
    learner, batch = MAML(body().cuda(), 2, 0.1), on_gpu(episodes(4))

    def step():
        return torch.autograd.grad(learner.meta_loss(*batch), list(learner.parameters()))

    for _ in range(CALLS):
        torch.manual_seed(0)
        expected = step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = step()
    torch.manual_seed(0)
    graph.replay()
    torch.testing.assert_close(actual, expected)


def test_torch_works_after_a_broken_capture():
    def step(x):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        return fn.dropout(x)

    captured, x = dk.capture(step), torch.ones(99, device="cuda")
    with pytest.warns(RuntimeWarning, match="runs the step as it is"):
        assert all(set(captured(x).tolist()) == {0, 2} for _ in range(CALLS))
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved
