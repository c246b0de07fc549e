"""A step as a CUDA graph."""

from __future__ import annotations

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dcn_kernels import internals
from dcn_kernels.tasks.trees import map_tensors

_WAITS = "called a synchronizing CUDA operation"  # the start of torch's warning


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since each stream keeps its own cached memory and cuBLAS workspace."""
    return torch.cuda.Stream(device)


class CudaGraph:
    """Runs a step on a side stream, as torch requires before a capture, and then captures it there."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _side_stream(device)
        self._graph = torch.cuda.CUDAGraph()
        self._has_waited = False

    def warm_up[Result](self, step: Callable[[], Result]) -> Result:
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream), self._noting_waits():
                return step()
        finally:
            caller.wait_stream(self._stream)

    @contextmanager
    def _noting_waits(self) -> Iterator[None]:
        """Some operators wait for the GPU inside, such as `linalg.solve`. A capture that met one would break off."""
        mode, show, self._has_waited = torch.cuda.get_sync_debug_mode(), warnings.showwarning, False

        def note(message: Warning | str, *details: Any, **options: Any) -> None:
            if str(message).startswith(_WAITS):
                self._has_waited = True
            else:
                show(message, *details, **options)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            warnings.filterwarnings("always", _WAITS)
            warnings.showwarning = note
            torch.cuda.set_sync_debug_mode(mode or "warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def capture[Result](self, step: Callable[[], Result]) -> Result:
        """Capturing runs nothing, so this also replays the step."""
        if self._has_waited:
            raise RuntimeError("one of its operators waits for the GPU")
        try:
            result = self._recorded(self._graph, step)
        except RuntimeError:  # after a broken capture, torch refuses to draw random numbers until another has ended
            self._recorded(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=self._device))
            raise
        self._replay()
        return result

    def _recorded[Result](self, graph: torch.cuda.CUDAGraph, step: Callable[[], Result]) -> Result:
        pool, collects = torch.cuda.graph_pool_handle(), gc.isenabled()
        capture = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        gc.disable()  # to collect another graph would break this capture
        try:
            # A broken capture does not restore the stream either.
            with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.current_stream()), capture:
                return step()
        except RuntimeError:
            internals.release_pool(self._device, pool)
            raise
        finally:
            if collects:
                gc.enable()

    def replayer[Result](self, result: Result) -> Callable[[], Result]:
        """A function that repeats the captured step and gives a copy of its `result`."""

        def replay() -> Result:
            self._replay()
            return map_tensors(torch.Tensor.clone, result)

        return replay

    def _replay(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()
