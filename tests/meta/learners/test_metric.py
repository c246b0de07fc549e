"""The learners that take any number of classes."""

import math

import pytest
import torch
from torch import nn

from dcn_meta.learners import MatchingNet, ProtoNet
from dcn_meta.models import build_learner
from support.learners import METRIC, jittered, random_episodes, small_spec

every_method = pytest.mark.parametrize("method", METRIC)


@every_method
@pytest.mark.parametrize("labels", [[0], [0, 1, 1, 1], [6, 0, 1, 2, 3, 4, 5, 5, 6]])
def test_any_ways_and_uneven_shots(method, labels):
    learner = build_learner(small_spec(method, "mlp", (70,))).eval()
    y, centres = torch.tensor([labels]), torch.randn(7, 70)
    output = learner(centres[y] + 0.1 * torch.randn(*y.shape, 70), y, centres[y])
    assert learner.any_ways
    assert output.shape == (1, len(labels), max(labels) + 1)
    assert torch.equal(output.argmax(2), y)


@every_method
def test_repeating_a_sample_does_not_favour_its_class(method):
    learner = jittered(small_spec(method, "mlp", context_encoder=False)).eval()
    x, y, queries = torch.randn(1, 2, 2).double(), torch.tensor([[0, 1]]), torch.randn(1, 4, 2).double()
    torch.testing.assert_close(learner(x[:, [0, 1, 1, 1]], y[:, [0, 1, 1, 1]], queries), learner(x, y, queries))


@every_method
@pytest.mark.parametrize("training", [True, False])
def test_a_class_with_no_sample_is_never_the_answer(method, training):
    spec = small_spec(method, "mlp")
    learner, (x, _, queries, _) = jittered(spec).train(training), random_episodes(spec)
    output = learner(x, torch.tensor([[0, 2, 2, 0], [0, 1, 2, 1]]), queries)
    assert output.isfinite().all()
    assert output.softmax(2)[0, :, 1].max() < 1e-30
    if training:
        learner.mean_loss(output, torch.zeros(2, 3, dtype=torch.long)).backward()
        assert all(parameter.grad.isfinite().all() for parameter in learner.parameters())


@every_method
def test_bad_labels_are_refused(method):
    spec = small_spec(method, "mlp")
    learner, (x, y, _, _) = jittered(spec), random_episodes(spec)
    with pytest.raises(ValueError, match="only classifies"):
        learner.adapt(x, y.double())
    with pytest.raises(ValueError, match="from 1 to 3; they must be from 0 to 2"):
        learner.adapt(x, y + 1)
    with pytest.raises(ValueError, match="from -1 to 1"):
        learner.eval().adapt(x, y - 1)


@pytest.mark.parametrize(("setting", "value"), [("ways", 0), ("temperature", 0.0), ("temperature", math.nan)])
def test_bad_settings_are_refused(setting, value):
    with pytest.raises(ValueError, match=setting):
        ProtoNet(nn.Identity(), **{setting: value})


def test_prototypes_far_from_the_origin():
    x, queries = torch.tensor([[[0.0], [1.0]]]) + 1e5, torch.tensor([[[0.25]]]) + 1e5
    output = ProtoNet(nn.Identity())(x, torch.tensor([[0, 1]]), queries)
    torch.testing.assert_close(output, -torch.tensor([[[0.25, 0.75]]]).square())


def test_without_a_temperature_the_true_class_is_capped():
    x, y = torch.tensor([[[1.0]] + [[-1.0]] * 4]), torch.arange(5)[None]
    best = MatchingNet(nn.Identity(), temperature=1.0, learn_temperature=False)(x, y, x[:, :1]).exp()
    assert best[0, 0, 0].item() == pytest.approx(math.e / (math.e + 4 / math.e))


@pytest.mark.parametrize("learner", [ProtoNet, MatchingNet])
def test_a_stock_network_with_frozen_tied_and_unused_parameters(learner):
    first, tied = nn.Linear(2, 4).requires_grad_(False), nn.Linear(4, 4)
    net = nn.Sequential(first, nn.BatchNorm1d(4), tied, nn.Tanh(), tied)
    net.unused = nn.Parameter(torch.ones(1))
    learner(net).meta_loss(*random_episodes(small_spec("proto", "mlp"), dtype=torch.float32)).backward()
    assert first.weight.grad is None
    assert net.unused.grad is None
    assert tied.weight.grad.any()
