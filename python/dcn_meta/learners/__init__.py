"""The methods, one a file, under the interface in `base`."""

from dcn_meta.learners.base import Learner
from dcn_meta.learners.dcn import DCN
from dcn_meta.learners.maml import MAML

__all__ = ["DCN", "MAML", "Learner"]
