"""Chains of elementwise ops that a network writes out, and that run as one kernel once they are complete."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch import Tensor

from dcn_kernels.ops.activation import activation
from dcn_kernels.ops.task_layer_norm import task_layer_norm
from dcn_kernels.tasks.axis import TaskAxis
from dcn_kernels.tasks.norms import NormLedger


class Scaled(NamedTuple):
    """A tensor times a number."""

    x: Tensor
    factor: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        return axis.take(self.x) * self.factor


class Activated(NamedTuple):
    """The arguments of `activation`."""

    x: Tensor
    function: str
    scale: float
    negative_slope: float = 0.01
    factor: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        factor = axis.take(self.factor)
        return activation(axis.take(self.x), self.function, self.scale, self.negative_slope, factor=factor)


class Squares(NamedTuple):
    """`x.square().mean(-1, keepdim=True).add(eps)`, then its root or inverse root, as far as `stage`."""

    x: Tensor
    stage: Literal["square", "mean", "add", "sqrt", "rsqrt"] = "square"
    eps: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape) if self.stage == "square" else (*self.x.shape[:-1], 1)

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        y = axis.take(self.x).square()
        y = y if self.stage == "square" else y.mean(-1, keepdim=True)
        y = y + self.eps if self.eps else y
        return y.sqrt() if self.stage == "sqrt" else y.rsqrt() if self.stage == "rsqrt" else y


class RmsNormed(NamedTuple):
    """An RMS norm over the last axis."""

    x: Tensor
    eps: float
    weight: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        x = axis.take(self.x)
        rows = x.reshape(len(x), -1, x.shape[-1])
        return task_layer_norm(rows, axis.take(self.weight), None, self.eps, rms=True).view(x.shape)
