"""Meta-learners with one interface, their data and their training."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dcn_meta import data
    from dcn_meta.learners import (
        DCN,
        LEO,
        MAML,
        InnerLoopLearner,
        Learner,
        LGMNet,
        MatchingNet,
        MetricLearner,
        NetworkLearner,
        ProtoNet,
    )
    from dcn_meta.models import LearnerSpec, build_learner
    from dcn_meta.training.ensemble import Ensemble
    from dcn_meta.training.evaluation import Score, evaluate
    from dcn_meta.training.fitting import fit
    from dcn_meta.training.saved import load
    from dcn_meta.training.trainer import Outcome

__all__ = [
    "DCN",
    "LEO",
    "MAML",
    "Ensemble",
    "InnerLoopLearner",
    "LGMNet",
    "Learner",
    "LearnerSpec",
    "MatchingNet",
    "MetricLearner",
    "NetworkLearner",
    "Outcome",
    "ProtoNet",
    "Score",
    "build_learner",
    "data",
    "evaluate",
    "fit",
    "load",
]

_HOMES = ("learners", "models", "training.evaluation", "training.ensemble", "training.saved", "training.fitting")


def __getattr__(name: str) -> Any:
    """Import on first use, so that `dcn --help` does not wait for torch."""
    if name in ("data", "learners", "models"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := importlib.import_module(f"{__name__}.{home}"), name):
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
