"""The methods, one a file, under the interface in `base`."""

from dcn_meta.learners.base import Learner
from dcn_meta.learners.dcn import DCN
from dcn_meta.learners.inner_loop import InnerLoopLearner
from dcn_meta.learners.leo import LEO
from dcn_meta.learners.lgm import LGMNet
from dcn_meta.learners.maml import MAML
from dcn_meta.learners.matching import MatchingNet
from dcn_meta.learners.metric import MetricLearner
from dcn_meta.learners.network import NetworkLearner
from dcn_meta.learners.optimizers import SGD, Adam
from dcn_meta.learners.proto import ProtoNet

__all__ = [
    "DCN",
    "LEO",
    "MAML",
    "SGD",
    "Adam",
    "InnerLoopLearner",
    "LGMNet",
    "Learner",
    "MatchingNet",
    "MetricLearner",
    "NetworkLearner",
    "ProtoNet",
]
