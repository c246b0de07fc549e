import copy
from collections import deque

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dcn_meta.data import Sinusoid
from dcn_meta.models import METHODS, build_learner
from dcn_meta.training.recipes import resolve
from dcn_meta.training.step import OuterStep
from dcn_meta.training.world import World
from support.runs import TinyLearner

SOURCE = Sinusoid().episodes("train", shots=5)


def outer_step(build, **changes):
    shapes = {"learner.input_shape": (1,), "learner.outputs": 1, "learner.inner_steps": 1}
    settings = resolve({"data.name": "sinusoid", "tasks": 5, "steps": 12, **shapes, **changes})
    torch.manual_seed(0)
    learner = build(settings.learner)
    return learner, OuterStep(learner, SOURCE, settings, World(torch.device("cpu")))


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_step_averages_its_parts_by_their_tasks(chunks):
    learner, step = outer_step(build_learner, chunks=chunks, **{"optimizer.clip_norm": None})
    step()
    parts = [(5, 5)] if chunks == 1 else [(5, 2), (7, 3)]
    copies = [copy.deepcopy(learner) for _ in parts]
    losses = [
        own.meta_loss(*SOURCE.batch(*part).tensors()) * part[1] / 5 for own, part in zip(copies, parts, strict=True)
    ]
    sum(losses).backward()
    torch.testing.assert_close(step(), sum(losses).detach())
    gradients = dict(zip(step.optimizer.parameters, step.optimizer.layout.views(step.optimizer.gradient), strict=True))
    for name, parameter in learner.named_parameters():
        torch.testing.assert_close(gradients[parameter], sum(own.get_parameter(name).grad for own in copies))
    moments = sum(own.moments * part[1] / 5 for own, part in zip(copies, parts, strict=True))
    torch.testing.assert_close(learner.moments, moments)


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("build", [TinyLearner, build_learner])
def test_capturing_changes_nothing(build, chunks):
    results = []
    for capture in (False, True):
        learner, step = outer_step(build, capture=capture, chunks=chunks)
        results.append(([step().clone() for _ in range(12)], learner.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_step_reads_no_value_on_the_host(chunks):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            assert function not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
            return function(*arguments, **keywords or {})

    learner, step = outer_step(TinyLearner, capture=False, chunks=chunks)
    with NoReads():
        step()
    assert learner.net[1].num_batches_tracked == 2
    assert (learner.frozen, learner.unused.tolist()) == (1, [1, 1])
    assert learner.rate != 1


@pytest.mark.parametrize(
    "options",
    [
        "sinusoid --inner-steps 2",
        "sinusoid --method maml --recipe paper --chunks 2",
        *(f"blobs --method {method} --shots 1 --queries 1" for method in METHODS),
    ],
)
def test_the_trainers_step_is_captured(dcn, monkeypatch, options):
    """Replayed steps run none of the learner's Python code, and validating and saving do not end the replay."""
    steps = deque()  # a list that changed would be a reason to record again
    take, differentiate = OuterStep.__call__, OuterStep._differentiate
    monkeypatch.setattr(OuterStep, "__call__", lambda self: steps.append("replayed") or take(self))
    monkeypatch.setattr(OuterStep, "_differentiate", lambda *a: steps.__setitem__(-1, "ran") or differentiate(*a))
    dcn("train", options, "--steps 10 --tasks 4 --snapshots 5 --set val_episodes=2 --out run")
    assert steps[0] == "ran"
    assert list(steps)[4:] == ["replayed"] * 6
