"""The papers' networks, and the learners built on them."""

from dcn_meta.models.build import build_learner
from dcn_meta.models.spec import NETWORKS, LearnerSpec

__all__ = ["NETWORKS", "LearnerSpec", "build_learner"]
