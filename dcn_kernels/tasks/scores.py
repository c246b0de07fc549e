"""The scores of attention that a network writes out. They are never computed if all they do is weigh some values."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from dcn_kernels.tasks.axis import TaskAxis, with_rank
from dcn_kernels.tasks.norms import NormLedger


class Scores(NamedTuple):
    """`(x @ other * scale + bias).masked_fill(hidden, -inf)`, and perhaps its softmax along the last axis."""

    x: Tensor
    other: Tensor
    scale: float = 1.0
    bias: Tensor | None = None
    hidden: Tensor | None = None
    has_softmax: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.x.shape[:-1], self.other.shape[-1]

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        y = axis.take(self.x) @ axis.take(self.other)
        y = y if self.scale == 1 else y * self.scale
        if self.bias is not None:
            y = y + with_rank(axis.take(self.bias), self.x.dim())
        if self.hidden is not None:
            y = y.masked_fill(with_rank(axis.take(self.hidden), self.x.dim()), -math.inf)
        return y.softmax(-1) if self.has_softmax else y
