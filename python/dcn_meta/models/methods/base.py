"""What a method tells the library and the command about itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from dcn_meta.learners import Learner

Values = dict[str, Any]
"""Settings by their dotted names, such as `optimizer.lr`."""


@dataclass(frozen=True)
class Experiment:
    """What a recipe is chosen for. `queries` is None unless the user has set it."""

    data: Literal["sinusoid", "omniglot", "miniimagenet", "folder", "synthetic"]
    network: str
    ways: int
    shots: int
    queries: int | None
    within_alphabet: bool


@dataclass(frozen=True)
class MethodConfig(ABC):
    """A method. A subclass is a frozen dataclass whose fields, each with a default, are its `learner.*` settings."""

    networks: ClassVar[tuple[str, ...]]
    """The names that `build` takes."""
    own_networks: ClassVar[dict[str, str]] = {}
    """The network for each data set on which the method does not take the usual one."""
    regresses: ClassVar[bool] = True
    """Whether it takes real-valued targets as well as labels."""

    @abstractmethod
    def build(self, network: str, shape: tuple[int, ...], outputs: int) -> Learner:
        """A new learner for samples of this shape."""

    @classmethod
    def default_recipe(cls, experiment: Experiment) -> Values:
        """The method's settings, by dotted name. They go over those of the data set."""
        return {}

    @classmethod
    def paper_recipe(cls, experiment: Experiment) -> Values:
        """The same for `--recipe paper`."""
        return {}

    def protocol(self) -> dict[str, Any]:
        """The options that `dcn eval` reports with a score."""
        return {}

    def evaluation_cost(self) -> float:
        """The cost of evaluating a task, as a multiple of the forward pass of training."""
        return 1.0
