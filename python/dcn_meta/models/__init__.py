"""The papers' networks, and the methods that build learners on them."""

from dcn_meta.models.methods import METHODS
from dcn_meta.models.methods.base import Experiment, MethodConfig
from dcn_meta.models.spec import LearnerSpec, build_learner, networks_of

NETWORKS = {name: networks_of(config) for name, config in METHODS.items()}
"""The networks of each built-in method."""

__all__ = ["METHODS", "NETWORKS", "Experiment", "LearnerSpec", "MethodConfig", "build_learner"]
