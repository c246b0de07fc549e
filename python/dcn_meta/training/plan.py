"""When a run logs, validates and keeps snapshots. It follows from the settings alone, so it survives a restart."""

from __future__ import annotations

from dataclasses import dataclass

from dcn_meta.training.recipes import GRADIENT_METHODS
from dcn_meta.training.settings import Settings

_VALIDATION_SHARE = 0.1
_MOST_EPISODES = 1000
_LEAST_SINUSOIDS = 500  # they are cheap, and their errors so skewed that a few mislead


@dataclass(frozen=True)
class Plan:
    log_every: int
    snapshots: frozenset[int]
    val_episodes: int

    @staticmethod
    def of(settings: Settings) -> Plan:
        steps, count, episodes = settings.steps, min(settings.snapshots, settings.steps), settings.val_episodes
        if episodes is None:
            budget = int(_VALIDATION_SHARE * steps * settings.tasks / _evaluation_cost(settings))
            least = max(settings.tasks, _LEAST_SINUSOIDS if settings.data.name == "sinusoid" else 0)
            count = max(1, min(count, budget // least))
            episodes = max(least, min(_MOST_EPISODES, budget // count))
        snapshots = settings.ensemble_steps or [steps * (n + 1) // count for n in range(count)]
        return Plan(settings.log_every or max(1, min(100, steps // 50)), frozenset({*snapshots, steps}), episodes)


def _evaluation_cost(settings: Settings) -> float:
    """The cost of evaluating a task, as a share of training on one: it has no outer backward pass."""
    spec = settings.learner
    if spec.method not in GRADIENT_METHODS:
        return 0.5 * max(1, spec.weight_samples)
    steps = spec.inner_steps if spec.eval_steps is None else spec.eval_steps
    return 0.5 * (steps + 1) / (spec.inner_steps + 1)
