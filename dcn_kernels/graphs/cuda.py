from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")

_WARM_UP_CALLS = 3  # they compile the kernels and create lazy state, which a capture may not do


class CudaGraph(Generic[Result]):
    """Runs `step` a few times on a side stream, then as a CUDA graph."""

    def __init__(self, step: Callable[[], Result], device: torch.device) -> None:
        self._step, self._device = step, device
        self._stream = torch.cuda.Stream(device)
        self._calls = 0
        self._captured: tuple[torch.cuda.CUDAGraph, Result] | None = None

    @property
    def active(self) -> bool:
        return self._captured is not None

    def __call__(self) -> Result:
        with torch.cuda.device(self._device):
            if self._calls < _WARM_UP_CALLS:
                self._calls += 1
                return self._warm_up()
            if self._captured is None:  # capturing runs nothing, so the replay below is this call's step
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                    result = self._step()
                self._captured = graph, result
            graph, result = self._captured
            graph.replay()
            return result

    def _warm_up(self) -> Result:
        caller = torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            result = self._step()
        caller.wait_stream(self._stream)
        return result
