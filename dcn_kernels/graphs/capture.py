from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from dcn_kernels.graphs.cuda import CudaGraph
from dcn_kernels.graphs.replay import Replay

Result = TypeVar("Result")


class Captured(Generic[Result]):
    """What `capture` returns."""

    def __init__(self, step: Callable[..., Result]) -> None:
        self._step = step
        self._inputs: list[Tensor] = []
        self._layout: list[tuple[object, ...]] = []
        self._runner: CudaGraph[Result] | Replay[Result] | None = None

    def __call__(self, *arguments: Tensor) -> Result:
        if not arguments or not all(isinstance(x, Tensor) and not x.requires_grad for x in arguments):
            raise TypeError("a captured step takes one or more tensors, which need no gradient")
        layout: list[tuple[object, ...]] = [(x.shape, x.dtype, x.device) for x in arguments]
        if self._runner is None and arguments[0].device.type in ("cpu", "cuda"):
            self._layout, self._inputs = layout, [torch.empty_like(x) for x in arguments]
            inputs, step, device = self._inputs, self._step, arguments[0].device
            self._runner = (
                CudaGraph(lambda: step(*inputs), device) if device.type == "cuda" else Replay(lambda: step(*inputs))
            )
        if self._runner is None or layout != self._layout:
            return self._step(*arguments)
        torch._foreach_copy_(self._inputs, arguments)
        return self._runner()

    @property
    def active(self) -> bool:
        """Whether calls now bypass the step's Python code."""
        return self._runner is not None and self._runner.active


def capture(step: Callable[..., Result]) -> Captured[Result]:
    """Speed up a function of tensors that is called again and again, such as a training step with its optimiser.

    Each call still has the effect of one call of `step`. The first few run it; later ones repeat the tensor operations
    that it made, on the same memory. So `step` must make the same operations every time: it may update tensors in place,
    but its Python side effects do not recur, and Python numbers that it reads stay as they were. The tensors that it
    returns are overwritten by the next call. A call with other shapes than the first runs `step` itself.

    On a GPU, reading a tensor's value on the host is an error. On a CPU such a step keeps running as it is, and so does
    one that is too large to gain.
    """
    return Captured(step)
