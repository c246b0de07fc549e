import math

import pytest

from dcn_meta.training.recipes import resolve
from dcn_meta.training.schedule import Schedule


def paper(name, method="dcn"):
    settings = resolve({"data.name": name, "learner.method": method, "recipe": "paper"})
    return lambda step: settings.optimizer.lr * settings.schedule.factor(step, settings.steps)


def test_omniglot_halves_every_sixth():
    rate = paper("omniglot")
    assert [rate(step) for step in (0, 9999, 10_000, 59_999)] == pytest.approx([1e-3, 1e-3, 5e-4, 1e-3 / 32])


def test_miniimagenet_follows_equation_14():
    rate = paper("miniimagenet")
    for t in range(1, 40_001, 37):
        cosine = (math.cos(math.pi * ((t - 1) % 2000) / 2000) + 1) / 2 if t > 20_000 else 1
        assert rate(t - 1) == pytest.approx(1e-3 * 0.5 ** ((t - 1) // 10_000) * cosine)


def test_lgm_decays_to_its_floor():
    rate = paper("miniimagenet", "lgm")
    for step in (0, 1499, 1500, 60_000, 119_999):
        assert rate(step) == pytest.approx(max(1e-6, 1e-3 * 0.9 ** (step // 1500)))


def test_warmup_and_linear_decay():
    factors = [Schedule(warmup=0.25, linear_from=0.5).factor(step, 8) for step in range(8)]
    assert factors == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("steps", [1, 2, 3, 7, 100])
def test_every_step_of_any_run_moves(steps):
    schedule = Schedule(warmup=0.1, stages=6, linear_from=0.5, cycles_from=0.5, cycles=10)
    assert all(0 < schedule.factor(step, steps) <= 1 for step in range(steps))


def test_a_schedule_scales_with_the_run():
    schedule = Schedule(stages=4, linear_from=0.3, cycles_from=0.5, cycles=5)
    assert [schedule.factor(n, 100) for n in range(100)] == pytest.approx(
        [schedule.factor(10 * n, 1000) for n in range(100)]
    )
