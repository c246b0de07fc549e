"""What a batch norm does in a learner."""

import copy

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

from dcn_meta import MAML, MatchingNet, ProtoNet
from support.networks import Custom, Residual, episodes
from support.plain_loop import assert_close, call, descend, plain_loss, with_gradients

IMAGE = (2, 8, 8)


def small(**options):
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5, **options), nn.ReLU(), nn.Linear(5, 3)).double()


def pretrained(net):
    net(3 * torch.randn(20, 4, dtype=torch.float64) + 1)
    return net


def by_support_statistics(net, weights, support, queries):
    """Each call of a norm on the queries takes the statistics that it took from the support set."""
    statistics, recording = [], True

    def replace(norm, inputs, _):
        x = inputs[0].movedim(1, -1)
        if recording:
            statistics.append(torch.var_mean(x.flatten(0, -2), 0, correction=0))
        variance, mean = statistics[-1] if recording else statistics.pop(0)
        return ((x - mean) / (variance + norm.eps).sqrt() * norm.weight + norm.bias).movedim(-1, 1)

    hooks = [m.register_forward_hook(replace) for m in net.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
    call(net, weights, support)
    recording = False
    output = call(net, weights, queries)
    for hook in hooks:
        hook.remove()
    return output


def called_twice():
    return Custom(lambda m, x: m.head(m.norm(m.norm(x).sin())), norm=nn.BatchNorm1d(4), head=nn.Linear(4, 3))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(("make", "shape"), [(Residual, IMAGE), (called_twice, (4,))])
def test_queries_take_the_support_sets_statistics_and_gradients_flow_through_them(make, shape, hooked):
    net, batch, losses = make().double(), episodes(*shape), []
    if hooked:
        net.register_forward_hook(lambda *_: None)
    for x, y, queries, targets in zip(*batch, strict=True):
        *_, weights = descend(net, x, y, 2, 0.05)
        losses.append(fn.cross_entropy(by_support_statistics(net, weights, x, queries), targets))
    learner, expected = MAML(net, 2, 0.05), with_gradients(torch.stack(losses).mean(), net)
    assert_close(with_gradients(learner.meta_loss(*batch), net), expected)
    assert_close(learner.eval().meta_loss(*batch), expected[0])


def test_predict_does_not_run_the_support_set_again():
    sizes, body = [], small()
    learner = MAML(Custom(lambda m, x: sizes.append(len(x)) or m.body(x), body=body)).eval()
    x, y, queries, _ = episodes(4)
    state = learner.adapt(x, y)
    sizes.clear()
    learner.predict(state, queries)
    assert sizes == [4]
    assert state.statistics["body.1"].shape == (2, 2, 5)


def functional(m, x):
    return m.head(fn.batch_norm(m.body(x), None, None, training=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda: ProtoNet(small(track_running_stats=False)),
        lambda: MatchingNet(small(track_running_stats=False, affine=False)),
        lambda: MAML(nn.Linear(3, 3).double(), embedding=small(track_running_stats=False)),
        lambda: MAML(Custom(functional, body=nn.Linear(4, 5), head=nn.Linear(5, 3)).double()),
        lambda: ProtoNet(small()).eval(),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_an_answer_depends_on_its_own_support_set_alone(make, training):
    learner, (x, _, queries, _), y = make(), episodes(4), torch.arange(3).repeat(2, 2)
    learner.train(training and learner.training)
    assert_close(learner(x[1:], y[1:], queries[1:, 2:3]), learner(x, y, queries)[1:, 2:3])


def test_norms_that_span_the_tasks_mix_nothing_else():
    net = Custom(lambda m, x: m.body(x + torch.arange(len(x))[:, None]) / len(x), body=small())
    x, y = episodes(4)[0], torch.arange(6).repeat(2, 1)
    expected = net.body((x + torch.arange(6)[:, None]).flatten(0, 1)).unflatten(0, (2, 6)) / 6
    assert_close(ProtoNet(net).adapt(x, y).means, expected)


@pytest.mark.parametrize(
    ("prepare", "choice", "running"),
    [
        (lambda net: net, "auto", False),
        (lambda net: net.eval(), "auto", True),
        (lambda net: net.eval(), "batch", True),
        (lambda net: net.eval(), "support", True),
        (lambda net: net[1].eval(), "auto", True),
        (lambda net: net[:2].requires_grad_(False), "auto", True),
        (lambda net: net[:2].requires_grad_(False), "support", False),
        (lambda net: net[:2].requires_grad_(False), "batch", False),
        (lambda net: net, "running", True),
    ],
)
@pytest.mark.parametrize("loaded", ["before", "after", "never"])
def test_which_norms_use_their_running_statistics(prepare, choice, running, loaded):
    net, weights, batch = small(), pretrained(small()).state_dict(), episodes(4)
    prepare(net)
    net.load_state_dict(weights if loaded == "before" else {}, strict=False)
    learner = MAML(net, 2, 0.1, batch_norm=choice)
    net.load_state_dict(weights if loaded == "after" else {}, strict=False)
    before, expected = net[1].running_mean.clone(), plain_loss(copy.deepcopy(net).eval(), batch, 2, 0.1)
    losses = [learner.train(mode).meta_loss(*batch).detach() for mode in (True, False, True)]
    assert_close(losses, losses[:1] * 3)
    assert torch.allclose(losses[0], expected, 0, 1e-9) == running
    assert torch.equal(net[1].running_mean, before) == running


def test_a_second_learner_on_an_evaluated_network_is_like_the_first():
    net, batch = small(), episodes(4)
    assert_close(MAML(net).eval().meta_loss(*batch), MAML(net).meta_loss(*batch).detach())


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("hooked", [False, True])
def test_running_statistics_are_those_that_ordinary_training_leaves(momentum, hooked):
    net = small(momentum=momentum)
    ordinary, learner = copy.deepcopy(net), MAML(net, 3, 0.1)
    if hooked:
        net.register_forward_hook(lambda *_: None)
    for _ in range(2):
        batch = episodes(4, tasks=3)
        learner.train().meta_loss(*batch).backward()
        learner.eval()(*batch[:3])
        for support in batch[0]:
            ordinary(support)
    assert_close(net.state_dict(), ordinary.state_dict())


def test_an_embeddings_norms_are_those_of_ordinary_training():
    embedding, batch = small(), episodes(4)
    ordinary = copy.deepcopy(embedding)
    MAML(nn.Linear(3, 3).double(), 3, embedding=embedding).meta_loss(*batch)
    for x in batch[::2]:
        ordinary(x.flatten(0, 1))
    assert_close(embedding.state_dict(), ordinary.state_dict())


def test_what_a_norm_cannot_do_is_named():
    x, y, queries, _ = episodes(4)
    with pytest.raises(ValueError, match="'1' needs more than one value"):
        MAML(small())(x[:, :1], y[:, :1], queries)
    branching = Custom(lambda m, x: (m.a if len(x) == 6 else m.b)(x), a=small(), b=small())
    with pytest.raises(ValueError, match=r"'b\.1', that the support set did not"):
        MAML(branching)(x, y, queries)
    with pytest.raises(ValueError, match="batch_norm must be one of"):
        MAML(small(), batch_norm="task")
    with pytest.raises(ValueError, match="transductive=True means"):
        MAML(small(), batch_norm="running", transductive=True)


def test_an_instance_norm_written_as_a_batch_of_one():
    def run(m, x):
        y = fn.batch_norm(m.conv(x).view(1, -1, 3, 3), None, None, training=True)
        return m.head(y.view(len(x), -1))

    net, batch = Custom(run, conv=nn.Conv2d(2, 4, 3), head=nn.Linear(36, 3)).double(), episodes(2, 5, 5)
    assert_close(MAML(net, 2, 0.1).meta_loss(*batch), plain_loss(net, batch, 2, 0.1))


@pytest.mark.parametrize("make", [small, lambda: Custom(functional, body=nn.Linear(4, 5), head=nn.Linear(5, 3))])
@pytest.mark.parametrize("training", [True, False])
def test_a_hook_changes_no_statistics(make, training):
    learner, batch = ProtoNet(make().double()).train(training), episodes(4)[:3]
    expected = learner(*batch)
    learner.net.register_forward_hook(lambda *_: None)
    assert_close(learner(*batch), expected)


def test_norms_that_cannot_span_the_tasks_say_so():
    net, batch = small().append(nn.BatchNorm1d(3, track_running_stats=False).double()), episodes(4)[:3]
    expected = ProtoNet(net, batch_norm="support")(*batch)
    net.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"it has hooks.*batch_norm='support'"):
        ProtoNet(net)(*batch)
    assert_close(ProtoNet(net, batch_norm="support")(*batch), expected)
