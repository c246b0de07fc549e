"""Data sets, and the episodes drawn from them."""

from .episodes import Episodes
from .omniglot import Omniglot
from .preprocess import Preprocess
from .sinusoid import Sinusoid
from .source import Source, TaskSet
from .synthetic import SYNTHETIC, Synthetic

__all__ = ["SYNTHETIC", "Episodes", "Omniglot", "Preprocess", "Sinusoid", "Source", "Synthetic", "TaskSet"]
