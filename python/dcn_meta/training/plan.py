"""When a run logs, validates and keeps snapshots. It follows from the settings alone, so it survives a restart."""

from __future__ import annotations

from dataclasses import dataclass

from dcn_meta.training.settings import FitSettings, Settings

_VALIDATION_SHARE = 0.1
_FORWARD_SHARE = 0.5  # of a training step; evaluation has no outer backward pass
_MOST_EPISODES = 1000
_LEAST_SINUSOIDS = 500  # they are cheap, and their errors so skewed that a few mislead


@dataclass(frozen=True)
class Plan:
    log_every: int
    snapshots: frozenset[int]
    val_episodes: int

    @staticmethod
    def of(settings: FitSettings) -> Plan:
        steps, count, episodes = settings.steps, min(settings.snapshots, settings.steps), settings.val_episodes
        if episodes is None:
            data, least = settings.data, settings.tasks
            queries = data.queries or data.shots
            cost = _FORWARD_SHARE * max(1, (data.shots + queries) / (data.shots + (data.train_queries or queries)))
            if isinstance(settings, Settings):
                if settings.learner.network != "wide":  # whose cost is all in the embedding
                    cost *= settings.learner.config.evaluation_cost()
                least = max(least, _LEAST_SINUSOIDS if settings.data.name == "sinusoid" else 0)
            budget = int(_VALIDATION_SHARE * steps * settings.tasks / cost)
            count = max(1, min(count, budget // least))
            episodes = max(least, min(_MOST_EPISODES, budget // count))
        snapshots = settings.ensemble_steps or [steps * (n + 1) // count for n in range(count)]
        return Plan(settings.log_every or max(1, min(100, steps // 50)), frozenset({*snapshots, steps}), episodes)
