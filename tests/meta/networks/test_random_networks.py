"""Second-order MAML equals a plain loop on networks composed at random, from layers and from bare code."""

import random

import pytest
import torch
import torch.nn.functional as fn
from torch import nn

from support.networks import Custom, episodes
from support.plain_loop import assert_equals_the_loop


def written_through_a_view(m, x):
    x = x + 0
    x.view(len(x), -1)[:, ::2] *= 2
    return x


def written_after_a_copy(m, x):
    other = x.permute(0, 2, 3, 1).contiguous().clone()
    other.mul_(3)
    return x + other.permute(0, 3, 1, 2)


def reused_before_and_after_relu(m, x):
    y = m.norm(m.conv(x))
    return fn.relu(y) + y.sin()


def added_in_place(m, x):
    y = m.norm(m.conv(x))
    y += x
    return y.relu_()


def without_gradient(m, x):
    y = m.norm(x)
    with torch.no_grad():
        scale = y.relu().mean()
    return y * scale


def conv(rng, c):
    side, groups = rng.choice((1, 2, 3, 3)), rng.choice((1, 1, 2, c))
    padding = rng.choice((side // 2, side // 2, 1, "same" if side % 2 else 1))
    mode = rng.choice(("zeros", "zeros", "replicate"))
    return nn.Conv2d(c, c, side, padding=padding, groups=groups, bias=rng.random() < 0.5, padding_mode=mode)


def norm(rng, c):
    return nn.BatchNorm2d(c, affine=rng.random() < 0.8, track_running_stats=rng.random() < 0.7).train(
        rng.random() < 0.8
    )


def block(rng, c):
    tail = [rng.choice(ACTIVATIONS)(), rng.choice(POOLS)()]
    rng.shuffle(tail)
    return nn.Sequential(conv(rng, c), norm(rng, c), *tail)


def at_least_two(pool):
    return lambda: Custom(lambda m, x: pool(x) if min(x.shape[2:]) > 3 else x)


ACTIVATIONS = [nn.ReLU, lambda: nn.ReLU(True), nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Hardswish, nn.PReLU, nn.LeakyReLU]
POOLS = [
    at_least_two(pool)
    for pool in (nn.MaxPool2d(2), nn.AvgPool2d(2), nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(3, 2))
]
ON_IMAGES = [
    conv,
    norm,
    block,
    block,
    lambda rng, c: nn.GroupNorm(2, c),
    lambda rng, c: nn.InstanceNorm2d(c, affine=True),
    lambda rng, c: nn.ConvTranspose2d(c, c, 2),
    lambda rng, c: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    lambda rng, c: Custom(lambda m, x: x * m.gate(x.mean((2, 3))).sigmoid()[..., None, None], gate=nn.Linear(c, c)),
    lambda rng, c: Custom(lambda m, x: m.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), norm=nn.LayerNorm(c)),
    lambda rng, c: Custom(lambda m, x: x.view(len(x), -1).flip(1).view_as(x)),
    lambda rng, c: Custom(lambda m, x: m.a(x) if x[0, 0, 0, 0] > 0.1 else m.b(x), a=conv(rng, c), b=nn.Tanh()),
    lambda rng, c: Custom(written_through_a_view),
    lambda rng, c: Custom(written_after_a_copy),
    lambda rng, c: Custom(without_gradient, norm=norm(rng, c)),
    *(
        lambda rng, c, run=run: Custom(run, conv=nn.Conv2d(c, c, 3, padding=1), norm=norm(rng, c))
        for run in (reused_before_and_after_relu, added_in_place)
    ),
]
ON_SEQUENCES = [
    lambda rng, c: nn.Sequential(nn.Linear(c, 7), rng.choice(ACTIVATIONS)(), nn.Linear(7, c, bias=False)),
    lambda rng, c: rng.choice((nn.LayerNorm, nn.RMSNorm))(c),
    lambda rng, c: nn.TransformerEncoderLayer(c, 2, 5, 0.0, batch_first=True, norm_first=rng.random() < 0.5),
    lambda rng, c: Custom(lambda m, x: m.attend(x, x, x)[0], attend=nn.MultiheadAttention(c, 2)),
    lambda rng, c: Custom(lambda m, x: m.rnn(x[:, :4])[0], rnn=rng.choice((nn.GRU, nn.LSTM))(c, c, batch_first=True)),
    lambda rng, c: Custom(
        lambda m, x: m.norm(m.conv(x.mT)).relu().mT, conv=nn.Conv1d(c, c, 3, 1, 1), norm=nn.BatchNorm1d(c)
    ),
    lambda rng, c: Custom(lambda m, x: fn.glu(m.up(x)) + x, up=nn.Linear(c, 2 * c)),
    lambda rng, c: Custom(lambda m, x: torch.sin(3 * m.layer(x)) / len(x), layer=nn.Linear(c, c)),
    lambda rng, c: Custom(lambda m, x: torch.einsum("nlc,cd->nld", x, m.w), w=nn.Parameter(torch.randn(c, c) / 2)),
    lambda rng, c: Custom(
        lambda m, x: fn.scaled_dot_product_attention(m.q(x), x, x, is_causal=True), q=nn.Linear(c, c)
    ),
]


def random_network(rng):
    c = rng.choice((2, 4, 6))
    layers = [nn.Conv2d(2, c, rng.choice((1, 3))), *([norm(rng, c), nn.ReLU(), rng.choice(POOLS)()] * rng.randrange(2))]
    layers += [rng.choice(ON_IMAGES)(rng, c) for _ in range(rng.randint(1, 4))]
    layers.append(Custom(lambda m, x: x.flatten(2).mT))
    layers += [rng.choice(ON_SEQUENCES)(rng, c) for _ in range(rng.randrange(3))]
    net = nn.Sequential(*layers, Custom(lambda m, x: m.head(x.tanh().mean(1)), head=nn.Linear(c, 3)))
    for parameter in list(net.parameters())[:-1]:
        parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        parameter.requires_grad_(rng.random() < 0.85)
    return net


@pytest.mark.parametrize("seed", range(60))
def test_a_random_network(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch = episodes(2, rng.randint(6, 9), rng.randint(6, 9), tasks=rng.randint(1, 3))
    assert_equals_the_loop(random_network(rng), batch, rng.randint(1, 3), 0.02)
