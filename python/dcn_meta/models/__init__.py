"""The papers' networks, and the learners built on them."""

from dcn_meta.models.build import build_learner
from dcn_meta.models.spec import LearnerSpec

__all__ = ["LearnerSpec", "build_learner"]
