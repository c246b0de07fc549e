"""What the configs of LGM-Net, Prototypical Networks and Matching Networks share."""

from __future__ import annotations

from abc import ABC
from dataclasses import dataclass
from typing import Any, ClassVar

from dcn_meta.models.methods.base import Experiment, MethodConfig, Values

COSINE_TEMPERATURE = 0.1


@dataclass(frozen=True)
class MetricConfig(MethodConfig, ABC):
    networks: ClassVar[tuple[str, ...]] = ("conv4", "mlp")
    regresses = False

    learned_temperature: bool = True
    """If False, there is no temperature, as in the papers."""

    def temperature(self, start: float) -> dict[str, Any]:
        """The learner's keywords for a temperature that starts at `start`, if it has one."""
        learned = self.learned_temperature
        return {"temperature": start if learned else 1.0, "learn_temperature": learned}

    @classmethod
    def default_recipe(cls, experiment: Experiment) -> Values:
        if experiment.data != "omniglot":
            return {}
        # Easy tasks soon give no gradient, so training has more ways, unless one alphabet must supply them.
        ways = 60 if experiment.shots == 1 else 20
        is_harder = ways > experiment.ways and not experiment.within_alphabet
        return {"tasks": 4, "data.train_ways": ways if is_harder else None}

    @classmethod
    def paper_recipe(cls, experiment: Experiment) -> Values:
        return {"learner.learned_temperature": False}
