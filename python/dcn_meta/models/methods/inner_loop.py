"""What the configs of DCN, MAML and LEO share."""

from __future__ import annotations

from abc import ABC
from dataclasses import dataclass
from typing import Any

from torch import nn

from dcn_meta.learners.inner_loop import InnerOptions
from dcn_meta.learners.update_rule import Rates
from dcn_meta.models.methods.base import Experiment, MethodConfig, Values


@dataclass(frozen=True)
class InnerLoopConfig(MethodConfig, ABC):
    inner_steps: int = 1
    """Inner steps in training."""
    eval_steps: int | None = None
    """Inner steps in evaluation; `inner_steps` if None."""
    inner_lr: float = 0.4
    """The inner learning rate, or where a learned one starts."""
    inner_decay: float = 0.0
    """The share by which each inner step shrinks the adapted tensors."""
    rates: Rates = "fixed"
    """Whether the inner learning rate and decay are `fixed`, `learned`, or learned with the rate as a `log`."""
    inner_clip: float | None = None
    """The largest norm of a task's inner gradient."""
    first_order: bool = False
    """Treat the inner gradients as constants."""
    transductive: bool = False
    """Whether per-task norms use the queries' own statistics."""

    def options(self, embedding: nn.Module | None) -> InnerOptions:
        return InnerOptions(
            embedding=embedding,
            eval_steps=self.eval_steps,
            decay=self.inner_decay,
            rates=self.rates,
            clip=self.inner_clip,
            first_order=self.first_order,
            transductive=self.transductive,
        )

    def protocol(self) -> dict[str, Any]:
        return {"transductive": self.transductive, "inner_steps": self._steps_in_evaluation}

    def evaluation_cost(self) -> float:
        return (self._steps_in_evaluation + 1) / (self.inner_steps + 1)

    @property
    def _steps_in_evaluation(self) -> int:
        return self.inner_steps if self.eval_steps is None else self.eval_steps

    @classmethod
    def default_recipe(cls, experiment: Experiment) -> Values:
        values: Values = {"learner.rates": "log", "optimizer.clip_norm": 1.0}
        if experiment.data == "sinusoid":
            return values | {"learner.inner_steps": 5, "learner.inner_lr": 0.003, **_sinusoid_evaluation(experiment)}
        if experiment.network == "mlp":
            values["learner.inner_steps"] = 2
        if experiment.data == "omniglot":
            # Easy tasks soon give no gradient, so half of them take their characters from one alphabet.
            values |= {"data.alphabet_share": 0.5, "optimizer.rate_scale": 3.0}
            if experiment.ways < 10 and experiment.shots == 1:
                values |= {"tasks": 16, "data.train_queries": None if experiment.queries else 3}
        return values

    @classmethod
    def paper_recipe(cls, experiment: Experiment) -> Values:
        """The DCN paper's."""
        values: Values = {"optimizer.amsgrad": True, "optimizer.clamp": 10.0}
        if experiment.data == "sinusoid":
            return values | {"learner.inner_steps": 2, "learner.inner_lr": 0.01, **_sinusoid_evaluation(experiment)}
        values |= {"learner.transductive": True, "optimizer.rate_scale": 0.1}
        if experiment.data == "miniimagenet":
            values |= {"steps": 40_000, "snapshots": 20, "optimizer.weight_decay": 1.5e-4}
            values |= {"schedule.stages": 4, "schedule.cycles_from": 0.5, "schedule.cycles": 10}
        return values


def _sinusoid_evaluation(experiment: Experiment) -> Values:
    return {"learner.eval_steps": 10 if experiment.shots <= 5 else 20 if experiment.shots <= 10 else 30}


def published_code_updates(experiment: Experiment) -> Values:
    """How the DCN paper adapts latent codes, for DCN and for LEO."""
    if experiment.data == "sinusoid":
        return {}
    if experiment.data == "miniimagenet":
        learned = {"learner.rates": "learned", "learner.inner_decay": 0.004}
        return {**learned, "learner.inner_steps": 3, "learner.inner_clip": 1.0}
    return {"learner.rates": "learned", "learner.inner_decay": 0.4}


def last_layer(net: nn.Module, kind: type) -> str:
    """The name of the last layer of a kind."""
    return [name for name, module in net.named_modules() if isinstance(module, kind)][-1]
