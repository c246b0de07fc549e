"""Data sets, and the episodes drawn from them."""

from .arrays import ClassArrays, RegressionArrays
from .episodes import Episodes
from .omniglot import SCHEMES, Omniglot
from .photos import ImageFolder, MiniImageNet
from .preprocess import Preprocess
from .sinusoid import Sinusoid, SinusoidSource
from .source import Source, TaskSet
from .support import Support, load_images, load_support
from .synthetic import SYNTHETIC, Synthetic

__all__ = [
    "SCHEMES",
    "SYNTHETIC",
    "ClassArrays",
    "Episodes",
    "ImageFolder",
    "MiniImageNet",
    "Omniglot",
    "Preprocess",
    "RegressionArrays",
    "Sinusoid",
    "SinusoidSource",
    "Source",
    "Support",
    "Synthetic",
    "TaskSet",
    "load_images",
    "load_support",
]
