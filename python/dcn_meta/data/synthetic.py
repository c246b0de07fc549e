"""Classification tasks in the plane. Reconstructions: LGM-Net's authors did not release theirs."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .checks import check_choice
from .draws import Draws
from .episodes import Episodes
from .source import Protocol, Source, TaskSet, lay_out

Figure = Callable[[Draws, Tensor, int, int], Tensor]
"""Maps each class's place in [0, 1), `[T, ways, 1]`, the ways and a count to points `[T, ways, count, 2]`."""


def _polar(radius: Tensor, angle: Tensor) -> Tensor:
    return torch.stack((radius * angle.cos(), radius * angle.sin()), -1)


def _blobs(draws: Draws, place: Tensor, ways: int, count: int) -> Tensor:
    """One Gaussian in each sector of the disc."""
    angle = 2 * math.pi * (place + draws.uniform("angle", -0.2, 0.2, ways, 1) / ways)
    centre = _polar(draws.uniform("radius", 0.4, 1, ways, 1), angle)
    return centre + draws.normal("spread", ways, count, 2) * (0.4 / ways)


def _lines(draws: Draws, place: Tensor, ways: int, count: int) -> Tensor:
    """Parallel segments."""
    along = draws.uniform("along", -0.8, 0.8, ways, count)
    return torch.stack((along, (1.6 * place - 0.8).expand_as(along)), -1)


def _spirals(draws: Draws, place: Tensor, ways: int, count: int) -> Tensor:
    """Arms that wind a quarter to a half of a turn, either way."""
    radius = draws.uniform("along", 0.2, 1, ways, count)
    twist = draws.uniform("twist", 0.25, 0.5, 1, 1) * (2 * draws.integers("hand", 2, 1, 1) - 1)
    return _polar(radius, 2 * math.pi * (place + twist * (radius - 0.2) / 0.8))


def _circles(draws: Draws, place: Tensor, ways: int, count: int) -> Tensor:
    """Concentric rings."""
    return _polar(place, draws.uniform("along", 0, 2 * math.pi, ways, count))


_FIGURES: dict[str, Figure] = {"blobs": _blobs, "lines": _lines, "spirals": _spirals, "circles": _circles}
SYNTHETIC = tuple(_FIGURES)


class Synthetic(TaskSet):
    """`blobs`, `lines`, `spirals` or `circles`. Each task turns, scales and moves the figure, and deals the labels."""

    input_shape = (2,)

    def __init__(self, figure: str) -> None:
        check_choice("figure", figure, SYNTHETIC)
        self.figure = figure

    def default_queries(self, shots: int) -> int:
        return 15

    def _source(self, protocol: Protocol) -> Source:
        return _SyntheticSource(protocol, _FIGURES[self.figure])


class _SyntheticSource(Source):
    def __init__(self, protocol: Protocol, figure: Figure) -> None:
        super().__init__(protocol, Synthetic.input_shape)
        self._figure = figure

    def _draw(self, draws: Draws) -> Episodes:
        ways, count = self.ways, self.shots + self.queries
        place = (draws.permutation("places", ways)[..., None].float() + 0.5) / ways
        points = self._figure(draws, place, ways, count) + draws.normal("noise", ways, count, 2) * (0.08 / ways)
        pose = _polar(draws.uniform("scale", 0.7, 1.1, 1, 1), draws.uniform("turn", 0, 2 * math.pi, 1, 1))
        (x, y), (cos, sin) = points.unbind(-1), pose.unbind(-1)
        points = torch.stack((x * cos - y * sin, x * sin + y * cos), -1) + draws.uniform("centre", -0.3, 0.3, 1, 1, 2)
        return Episodes(*lay_out(draws, points, self.shots))
