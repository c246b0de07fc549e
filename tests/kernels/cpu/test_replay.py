"""A replay gives the bits of the step that it recorded, however it is shared among threads."""

import random

import pytest
import torch
import torch.nn.functional as fn

import dcn_kernels as dk
from dcn_kernels.graphs import arena, program, stretches
from dcn_kernels.graphs.steps import Operator
from support.ops import AWKWARD, MAKERS, make_case
from support.threads import threads

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _small_steps_count(monkeypatch):
    monkeypatch.setattr(stretches, "LEAST_SPLIT", 0)
    monkeypatch.setattr(arena, "LEAST_REUSED", 0)
    monkeypatch.setattr(arena, "LARGE", 600)


def assert_replays(step, draw, count=2):
    captured = dk.capture(step)
    with threads(count):
        for _ in range(6):
            inputs = draw()
            torch.testing.assert_close(captured(*inputs), step(*inputs), rtol=0, atol=0, equal_nan=True)
    assert captured.active


def written_through_views(a, b):
    y = a.clone()
    y[:, ::2].add_(b[:, ::2], alpha=0.7)
    y[1:].mul_(b[:-1])
    y[0].zero_()
    return y


# Each takes and returns `[6, 4, 5]`. Several move values from one task to another.
STEPS = [
    lambda a, b: a + b,
    lambda a, b: a.add(b, alpha=0.3),
    lambda a, b: a.sub(b[0], alpha=1.7),
    lambda a, b: a * b[:, :1] - 2,
    lambda a, b: -a / 3,
    lambda a, b: a / (b * b + 1),
    lambda a, b: a.addcmul(b, b[..., :1], value=-0.6),
    lambda a, b: a.relu(),
    lambda a, b: aten.threshold_backward(a, b, 0.1),
    lambda a, b: aten.mse_loss_backward(a[0, 0, 0], a, b, 1),
    lambda a, b: torch.cat((a[3:], b[:3])),
    lambda a, b: torch.cat((a[..., 2:], b[..., :0], b[..., :2]), -1),
    lambda a, b: aten.slice_backward(a[:, :2], a.shape, 1, -3, 3, 1),
    lambda a, b: aten.slice_backward(a[:, :0], a.shape, 1, 2, 2, 1),
    lambda a, b: a.pow(2) + b.pow(1) * (a * a).pow(0.5) + 2 ** b.tanh(),
    lambda a, b: torch.stack((a[:, 0], b[:, 3], a[:, 1].double(), b[:, 1]), 1).to(a.dtype),
    lambda a, b: torch.stack((a[:, 0], b[:, 3], a[:, 1], b[:, 1]), -2),
    lambda a, b: aten.select_backward(a[..., 1], a.shape, -1, -2) + aten.select_backward(b[0], a.shape, 0, 5),
    lambda a, b: aten._log_softmax_backward_data(b, a.mT.contiguous().mT.log_softmax(1), 1, a.dtype),
    lambda a, b: a.permute(2, 0, 1).reshape(a.shape) + torch.ones_like(b),
    lambda a, b: a.mT.contiguous().mT * b,
    lambda a, b: a.double().add(b).to(a.dtype),
    lambda a, b: a - b.sum(0),
    lambda a, b: torch.complex(a, b).conj().imag * b,
    lambda a, b: dk.task_linear(a, b.mT.contiguous()[..., :1] * b[:, :1]).tanh(),
    lambda a, b: dk.task_layer_norm(a, b[:1, 0].expand(6, -1)),
    lambda a, b: dk.grouped_linear(a, torch.cat((b[0], b[5, :1]))[None]),
    written_through_views,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, dtype):
    rng = random.Random(seed)
    plan = [(step, rng.randrange(1, 5), rng.randrange(1, 5)) for step in rng.sample(STEPS * 2, 2 * len(STEPS))]

    def step(*values):
        values = list(values)
        for function, first, second in plan:
            values.append(function(values[-first], values[-second]))
        return values[4::5]

    assert_replays(step, lambda: torch.randn(4, 6, 4, 5, dtype=dtype).unbind(), count=1 + seed % 3)


def test_each_step():
    assert_replays(lambda *x: [step(*x) for step in STEPS], lambda: torch.randn(2, 6, 4, 5))


@pytest.mark.parametrize("shape", [(3, 37, 19), (1, 4001, 9), (2, 9, 4001), (70, 66, 8)])
def test_transposes_and_short_rows(shape):
    def step(a):
        return a.mT.contiguous(), a.transpose(0, 1).contiguous(), a[..., 1:] * a[..., :1] + a[0, 0, 1:]

    assert_replays(step, lambda: [torch.randn(shape)])


@pytest.mark.parametrize("shape", [(3, 37, 19), (2, 9, 4001), (4, 130, 70)])
def test_operands_in_opposite_layouts(shape):
    def step(a):
        turned = (a * a).mT.contiguous().mT
        return a.add(turned, alpha=0.3), turned - a, a.addcmul(turned, turned[:1]), (a + 1).mul_(turned)

    assert_replays(step, lambda: [torch.randn(shape)])


def test_infinities_and_nans_pass_as_in_torch():
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 1.0])
    assert_replays(lambda *x: [step(*x) for step in STEPS[:10]], lambda: special[torch.randint(5, (2, 6, 4, 5))])


@pytest.mark.parametrize("name", MAKERS)
def test_every_op_in_three_orders(name):
    for seed in range(6):
        case = make_case(name, seed, AWKWARD)

        def step(*inputs, function=case.function):
            inputs = [x.clone().requires_grad_() for x in inputs]
            y = function(*inputs)
            first = torch.autograd.grad(y, inputs, y * y, create_graph=True)
            return y, torch.autograd.grad(first, inputs, inputs, materialize_grads=True)

        assert_replays(step, lambda case=case: [x.float() * (1 + torch.rand(())) for x in case.inputs])


def test_tasks_that_do_not_divide_among_the_threads():
    def step(x, weight):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = dk.task_conv2d(x, weight, padding=1)
        return y, *torch.autograd.grad(y, (x, weight), y)

    assert_replays(step, lambda: (torch.randn(7, 5, 32, 14, 14), torch.randn(7, 32, 32, 3, 3)), count=2)


@pytest.mark.parametrize("tasks", [3, 5, 7])
def test_norms_of_tasks_that_do_not_divide_among_the_threads(tasks):
    def step(x, weight):
        y = dk.task_norm(x := x.detach().requires_grad_(), weight, weight, activation="silu", group=4)[0]
        return y, *torch.autograd.grad(y, x, x.detach())

    inputs = torch.randn(tasks, 1, 24, 30, 30), torch.randn(tasks, 24)
    assert_replays(step, lambda: tuple(map(torch.randn_like, inputs)), count=2)
    with dk.use_backend("reference"):
        expected = step(*inputs)
    with threads(2):
        torch.testing.assert_close(step(*inputs), expected, rtol=1e-4, atol=1e-4)


def test_a_tensor_that_the_step_keeps_follows_the_replays():
    kept = {}

    def step(x):
        kept["doubled"] = x * 2
        return (kept["doubled"] + 1) * 3 + 4

    captured = dk.capture(step)
    for _ in range(6):
        captured(x := torch.randn(300))
    assert captured.active
    assert kept["doubled"].equal(x * 2)


def test_a_loop_overwrites_what_it_is_the_last_to_read(monkeypatch):
    places, place = [], arena.place
    monkeypatch.setattr(arena, "place", lambda steps, own: (place(steps, own), places.extend(x.start for x in own)))
    assert_replays(lambda x: ((x * 2 + 1).relu() * x + 3).sum(), lambda: torch.randn(1, 40, 40))
    assert len(places) > len(set(places)) == 2  # the second is the sum's
    assert_replays(lambda x: ((y := x * 2) + y.T).sum(0), lambda: torch.randn(1, 40, 40))


def test_a_number_keeps_the_sign_of_its_zero():
    assert_replays(lambda x: (1 / (x * 0.0), 1 / (x * -0.0), x.new_full((9,), 3) + x), lambda: torch.rand(1, 9))


def test_a_tensor_may_move_between_replays():
    scales = [torch.ones(300)]
    captured = dk.capture(lambda x: x * scales[0])
    for _ in range(5):
        captured(torch.ones(300))
    scales[0].share_memory_().fill_(2)
    assert captured(torch.ones(300)).eq(2).all()
    assert captured.active


def test_a_small_network_replays_with_few_calls_of_torch(monkeypatch):
    bound, bind = [], program._bind
    monkeypatch.setattr(program, "_bind", lambda steps: bound.append(steps) or bind(steps))

    def step(x, weight):
        for _ in range(5):
            weight = weight.detach().requires_grad_()
            (grad,) = torch.autograd.grad(fn.mse_loss(dk.task_linear(x, weight).relu(), x), weight)
            weight = weight - 0.1 * grad
        return weight

    assert_replays(step, lambda: torch.randn(2, 4, 8, 8))
    *steps, _copy_out = bound[-1]
    assert steps
    assert not [step for step in steps if isinstance(step, Operator)]
