"""Dicts, trees of outputs, tasks without targets, and tasks of unequal size."""

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

from dcn_meta import MAML, Ensemble, ProtoNet
from support.learners import METHODS, jittered, random_episodes, small_spec
from support.networks import Custom, Residual, episodes
from support.plain_loop import assert_close, assert_equals_the_loop, with_gradients


def cut(batch, shots, queries):
    sizes = shots, shots, queries, queries
    return [[x[:size] for x, size in zip(part, each, strict=True)] for part, each in zip(batch, sizes, strict=True)]


@pytest.mark.parametrize("loss", [{}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}], ids=["default", "own"])
def test_unequal_tasks_equal_the_loop(loss, together):
    assert_equals_the_loop(Residual(), cut(episodes(2, 8, 8, tasks=4), (6, 3, 6, 4), (2, 4, 3, 2)), **loss)


def test_tasks_of_unequal_image_sizes():
    net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    tasks = [[x[0] for x in episodes(2, side, 5)] for side in (4, 7, 4)]
    assert_equals_the_loop(net, [list(part) for part in zip(*tasks, strict=True)])


@pytest.mark.parametrize("network", ["conv4", "mlp"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_answers_each_unequal_task_as_it_would_alone(method, network):
    spec = small_spec(method, network)
    learner = Ensemble([jittered(spec), jittered(spec)]).eval()
    x, _, queries, _ = cut(random_episodes(spec, 3, 6), (6, 3, 4), (2, 3, 1))
    y = [torch.arange(len(each)) % 3 for each in x]
    alone = [learner(*(part[None] for part in task))[0] for task in zip(x, y, queries, strict=True)]
    assert_close(learner(x, y, queries), alone)


@pytest.mark.parametrize("method", METHODS)
def test_a_list_of_equal_tasks_trains_as_their_tensor_does(method):
    spec = small_spec(method, "mlp")
    learner, batch, results = jittered(spec), random_episodes(spec), []
    for form in (lambda x: x, list):
        torch.manual_seed(1)
        results.append(with_gradients(learner.meta_loss(*map(form, batch)), learner))
    assert_close(*results)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_on_unequal_tasks(method):
    spec = small_spec(method)
    learner, batch = jittered(spec), cut(random_episodes(spec, 3, 6), (6, 4, 5), (2, 3, 1))
    batch[1] = [torch.arange(len(x)) % 3 for x in batch[0]]
    assert all(
        grad.isfinite().all() and grad.any() for grad in with_gradients(learner.meta_loss(*batch), learner)[1][-2:]
    )


def test_norms_span_unequal_tasks_as_they_do_equal_ones():
    net, x = (
        nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)).double(),
        [each[:n] for each, n in zip(episodes(4)[0], (2, 5), strict=True)],
    )
    means = ProtoNet(net).adapt(x, [torch.arange(2), torch.arange(5)]).means
    assert_close(torch.cat((means[0, :2], means[1])), net(torch.cat(x)))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, mask, scale=1.0):
        y = self.layer(x * mask) * scale
        return {"logits": y, "extras": (y.square().mean(), None)}


def masked(x):
    return {"x": x, "mask": x > -0.5}


def tree_loss(output, target):
    return fn.cross_entropy(output["logits"], target) + output["extras"][0]


def test_dicts_in_and_trees_out(together):
    x, y, queries, targets = episodes(4)
    assert_equals_the_loop(TwoInputs(), [masked(x), y, masked(queries), targets], loss=tree_loss)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: tuple(masked(x).values()),
        lambda x: masked(x) | {"scale": 1.0},
        lambda x: list(map(masked, x)),
        lambda x: {"x": list(x), "mask": x > -0.5},
    ],
    ids=["tuple", "constant", "list of dicts", "dict of lists"],
)
def test_other_forms_of_the_same_inputs(form):
    learner, (x, y, queries, targets) = MAML(TwoInputs().double(), loss=tree_loss), episodes(4)
    expected = learner.meta_loss(masked(x), y, masked(queries), targets)
    assert_close(learner.meta_loss(form(x), y, form(queries), targets), expected)


def test_no_targets():
    net, (x, _, queries, targets) = Custom(lambda m, x: m.layer(x) - x, layer=nn.Linear(4, 4)), episodes(4)

    def reconstruction(output, _):
        return output.square().mean()

    assert_equals_the_loop(net, [x, None, queries, None], loss=reconstruction)
    learner = MAML(net, inner_loss=reconstruction)
    assert_close(learner.meta_loss(x, None, queries, targets), learner.mean_loss(learner(x, None, queries), targets))
    with pytest.raises(TypeError, match="NoneType; give the learner a `loss`"):
        MAML(net).adapt(x, None)


def test_samples_on_the_second_axis():
    net = Custom(lambda m, x: m.rnn(x)[1][0], rnn=nn.GRU(4, 3))
    x, y, queries, targets = episodes(5, 4)
    assert_equals_the_loop(net, [x.transpose(1, 2), y, queries.transpose(1, 2), targets])
