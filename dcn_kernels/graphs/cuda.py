from __future__ import annotations

from collections.abc import Callable

import torch


class CudaGraph:
    """Runs a step on a side stream, as torch requires before a capture, and then captures it there."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()

    def warm_up[Result](self, step: Callable[[], Result]) -> Result:
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            result = step()
        caller.wait_stream(self._stream)
        return result

    def capture[Result](self, step: Callable[[], Result]) -> Result:
        """Capturing runs nothing, so this also replays the step."""
        graph = torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self._device), graph:
            result = step()
        self.replay()
        return result

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()
