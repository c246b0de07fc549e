"""Each learner against ordinary torch run one task at a time."""

import pytest
import torch
import torch.nn.functional as fn

from support.learners import INNER_LOOP, METHODS, jittered, random_episodes, small_spec
from support.plain_learners import Plain

pytestmark = pytest.mark.usefixtures("together")

INNER = [
    {},
    {"transductive": True, "inner_steps": 2, "rates": "learned", "inner_decay": 0.3},
    {"first_order": True, "inner_steps": 2, "inner_decay": 0.1},
    {"inner_clip": 0.2, "inner_steps": 2, "rates": "log"},
]
LGM = [
    {},
    {"context_encoder": False, "learned_temperature": False},
    {"intertask_norm": False},
    {"intertask_norm": False, "transductive": True},
]
TRAINING = [
    *((method, settings) for method in INNER_LOOP for settings in INNER),
    ("dcn", {"choice": False}),
    *(("lgm", settings) for settings in LGM),
    *((method, {"learned_temperature": learned}) for method in ("proto", "matching") for learned in (True, False)),
]
EVALUATION = [
    *((method, {"eval_steps": 3, "rates": "log"}) for method in METHODS),
    ("lgm", {"weight_samples": 3}),
    ("lgm", {"context_encoder": False}),
    ("lgm", {"intertask_norm": False}),
]


@pytest.fixture
def draws(monkeypatch):
    """A list that every normal draw is added to."""
    made = []

    def recorded(draw):
        return lambda *args, **kwargs: made.append(draw(*args, **kwargs)) or made[-1]

    for name in ("randn", "randn_like"):
        monkeypatch.setattr(torch, name, recorded(getattr(torch, name)))
    return made


def forget_first_call(learner, batch, draws):
    """The first call on a shape of task makes one more pass, to measure its memory."""
    learner.meta_loss(*batch)
    draws.clear()


def plain(spec, learner, draws):
    return Plain(spec, dict(learner.named_parameters()) | dict(learner.named_buffers()), learner.training, list(draws))


def assert_close(actual, expected, name=""):
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-9, msg=lambda message: f"{name}: {message}")


@pytest.mark.parametrize(("method", "settings"), TRAINING, ids=str)
def test_loss_and_meta_gradients(method, settings, draws):
    spec = small_spec(method, **settings)
    learner, (*inputs, targets) = jittered(spec), random_episodes(spec)
    forget_first_call(learner, (*inputs, targets), draws)
    loss = learner.meta_loss(*inputs, targets)
    outputs, penalty = plain(spec, learner, draws)(*inputs)
    expected = sum(map(fn.cross_entropy, outputs, targets)) / len(targets) + penalty
    assert_close(loss, expected)
    names, parameters = zip(*learner.named_parameters(), strict=True)
    gradients = (torch.autograd.grad(each, parameters) for each in (loss, expected))
    for name, ours, theirs in zip(names, *gradients, strict=True):
        assert_close(ours, theirs, name)


@pytest.mark.parametrize(("method", "settings"), EVALUATION, ids=str)
def test_evaluation(method, settings, draws):
    spec = small_spec(method, **settings)
    learner, inputs = jittered(spec).eval(), random_episodes(spec)[:3]
    output = learner(*inputs)
    assert len(draws) == ("weight_samples" in settings or "context_encoder" in settings)
    assert_close(output, torch.stack(plain(spec, learner, draws)(*inputs)[0]))
