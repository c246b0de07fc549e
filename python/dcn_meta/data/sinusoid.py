"""Few-shot regression of sine waves (Finn, Abbeel and Levine, 2017)."""

from __future__ import annotations

import math

from torch import Tensor

from .draws import Draws
from .episodes import Episodes
from .source import Protocol, Source, TaskSet


class Sinusoid(TaskSet):
    """`y = amplitude * sin(x + phase)`, with amplitude in [0.1, 5], phase in [0, pi] and x in [-5, 5]."""

    input_shape = (1,)
    classification = False
    test_episodes = 15_000

    def _source(self, protocol: Protocol) -> SinusoidSource:
        return SinusoidSource(protocol, self.input_shape, regression_outputs=1)


class SinusoidSource(Source):
    def _draw(self, draws: Draws) -> Episodes:
        support = draws.uniform("support", -5, 5, self.shots, 1)
        query = draws.uniform("query", -5, 5, self.queries, 1)
        return Episodes(support, _wave(draws, support), query, _wave(draws, query))

    def curves(self, start: int, count: int, x: Tensor) -> Tensor:
        """The true functions of `batch(start, count)` at the points `x`: `[P] -> [T, P]`."""
        return _wave(self._draws(self._span(start, count)), x.to(self.device).view(1, -1, 1))[..., 0]


def _wave(draws: Draws, x: Tensor) -> Tensor:
    return draws.uniform("amplitude", 0.1, 5, 1, 1) * (x + draws.uniform("phase", 0, math.pi, 1, 1)).sin()
