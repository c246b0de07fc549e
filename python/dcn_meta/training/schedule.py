"""The outer learning rate over a run. Every point is a fraction of the run, so a schedule fits any number of steps."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class Schedule:
    """Multiplies the learning rate by a product of factors, each 1 by default. Points are fractions of the run."""

    warmup: Fraction = 0.0
    """The learning rate rises linearly over this first part of the run."""
    stages: Annotated[int, Field(ge=1)] = 1
    """How many equal stages the run has."""
    decay: Fraction = 0.5
    """Each stage has this multiple of the learning rate of the one before."""
    linear_from: Fraction = 1.0
    """From here the learning rate falls linearly, to reach zero just after the last step."""
    cycles_from: Fraction = 0.0
    """Where the cosine cycles start."""
    cycles: Annotated[int, Field(ge=0)] = 0
    """The run after `cycles_from` has this many half cosines, each from the full rate towards zero."""
    floor: Fraction = 0.0
    """The product is never less than this."""

    def factor(self, step: int, steps: int) -> float:
        """What multiplies the rate in update `step` of `steps`, counting from 0."""
        factor = self.decay ** (step * self.stages // steps)
        if step + 1 < self.warmup * steps:
            factor *= (step + 1) / (self.warmup * steps)
        if step > self.linear_from * steps:
            factor *= (steps - step) / (steps - self.linear_from * steps)
        start = round(self.cycles_from * steps)
        if self.cycles and step >= start:
            phase = (step - start) * self.cycles % (steps - start) / (steps - start)
            factor *= (math.cos(math.pi * phase) + 1) / 2
        return max(factor, self.floor)
