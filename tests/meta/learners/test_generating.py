"""LEO and LGM-Net on networks of the user's own."""

import pytest
import torch
from torch import nn

from dcn_kernels.nn import GeneratedConv2d, GeneratedLinear
from dcn_meta.data import Synthetic
from dcn_meta.learners import LEO, LGMNet
from dcn_meta.models import LearnerSpec
from support.learners import jittered, random_episodes, small_spec, trained_accuracy

EPISODES = random_episodes(small_spec("leo", "mlp"), dtype=torch.float32)


def odd_network():
    """It has a frozen, a tied and an unused parameter."""
    tied = nn.Linear(3, 3)
    net = nn.Sequential(
        nn.Linear(2, 4).requires_grad_(False), GeneratedLinear(4, 3, code_size=5), tied, nn.Tanh(), tied
    )
    net.unused = nn.Parameter(torch.ones(1))
    return net


@pytest.mark.parametrize("make", [lambda net, encoder: LEO(net, [encoder], 2, 0.1), LGMNet], ids=["leo", "lgm"])
def test_frozen_tied_and_unused_parameters(make):
    net, encoder = odd_network(), nn.Linear(2, 10)
    make(net, encoder).meta_loss(*EPISODES).backward()
    assert net[0].weight.grad is None
    assert net.unused.grad is None
    assert all(weight.grad.any() for weight in (net[1].to_weight.weight, net[2].weight, encoder.weight))


class OwnForward(nn.Module):
    def __init__(self, conv, outputs):
        super().__init__()
        self.conv, self.head = conv, nn.Linear(4 * 9, outputs)

    def forward(self, x):
        return self.head(self.conv(x).relu().view(len(x), -1))


@pytest.mark.parametrize("make", [lambda net, encoder: LEO(net, [encoder], 1, 0.1), LGMNet], ids=["leo", "lgm"])
def test_a_forward_that_calls_view(make):
    learner = make(OwnForward(GeneratedConv2d(2, 4, 3), 3), OwnForward(nn.Conv2d(2, 4, 3), 64))
    learner.meta_loss(*random_episodes(small_spec("leo", shape=(2, 5, 5)), dtype=torch.float32)).backward()
    assert all(parameter.grad.any() for parameter in learner.parameters())


def test_leo_adapts_codes_and_ordinary_parameters_but_no_generator():
    learner = LEO(odd_network(), [nn.Linear(2, 10)], 1, 0.1).eval()
    before, after = (learner.adapt(*EPISODES[:2], steps).values for steps in (0, 1))
    assert set(after) == {"unused", "1.code", "2.weight", "2.bias"}
    assert {name for name in after if not torch.equal(before[name], after[name])} == {"1.code", "2.weight", "2.bias"}


def test_lgm_weights_follow_the_support_set_but_not_its_labels():
    spec = small_spec("lgm", "mlp")
    learner, (x, y, _, _) = jittered(spec).eval(), random_episodes(spec)
    plain, relabelled, prior = (
        learner.adapt(x, labels, prior=prior).weights[0]["0"].weight
        for labels, prior in ((y, False), (2 - y, False), (y, True))
    )
    assert torch.equal(plain, relabelled)
    assert not torch.allclose(*plain)
    assert torch.allclose(*prior)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LEO(nn.Linear(2, 3), []), "no GeneratedLinear"),
        (lambda: LGMNet(nn.Linear(2, 3), None), "no GeneratedLinear"),
        (lambda: LEO(odd_network(), []), "1 generated layers, but there are 0 encoders"),
        (lambda: LGMNet(odd_network().append(GeneratedLinear(3, 3)), None), r"one code_size, got \[5, 32\]"),
        (lambda: LGMNet(odd_network(), None, weight_samples=-1), "weight_samples"),
        (lambda: LGMNet(odd_network(), nn.Linear(2, 5)).adapt(*EPISODES[:2]), r"must return \[samples, 10\]"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_context_encoder_finds_the_centre_of_the_circles():
    data = Synthetic("circles")
    with_encoder, without = (
        trained_accuracy(LearnerSpec("lgm", "mlp", (2,), 5, context_encoder=encoder), data, steps=300, shots=5)
        for encoder in (True, False)
    )
    assert with_encoder > without + 0.15
