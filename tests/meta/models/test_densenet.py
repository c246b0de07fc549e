import copy
import sys

import pytest
import torch

from dcn_meta.models import LearnerSpec, build_learner, densenet
from support.learners import random_episodes

pytest.importorskip("torchvision")


def train_once(net, x):
    """The output, and the bytes kept for the backward pass."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = net(x)
    output.square().mean().backward()
    return output, sum(kept.values())


def test_recomputing_saves_memory_and_changes_nothing_else(monkeypatch):
    net, x = densenet.embedding((3, 84, 84)), torch.rand(2, 3, 84, 84)
    storing = copy.deepcopy(net)
    output, kept = train_once(net, x)
    monkeypatch.setattr(densenet, "checkpoint", lambda function, *inputs, **_: function(*inputs))
    expected, stored = train_once(storing, x)
    assert output.shape == (2, 744, 5, 5)
    assert kept < stored / 3
    torch.testing.assert_close(output, expected)
    for ours, theirs in zip(net.parameters(), storing.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    for ours, theirs in zip(net.buffers(), storing.buffers(), strict=True):
        if ours.is_floating_point():
            torch.testing.assert_close(ours, theirs)


def test_every_parameter_of_the_whole_model_gets_a_gradient():
    spec = LearnerSpec("dcn", "densenet", (3, 20, 20), 3, inner_steps=2, rates="learned", inner_clip=1.0)
    learner = build_learner(spec)
    learner.meta_loss(*random_episodes(spec, dtype=torch.float32)).backward()
    for name, parameter in learner.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.models", None)
    with pytest.raises(ImportError, match="`vision` extra"):
        densenet.embedding((3, 84, 84))
