from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dcn_kernels.graphs.cuda import CudaGraph
from dcn_kernels.graphs.replay import Recording
from dcn_kernels.graphs.surroundings import Surroundings
from dcn_kernels.graphs.watch import TOO_LARGE, Watch
from dcn_kernels.tasks.trees import map_tensors

_WORTHWHILE = 20  # calls, after which a recording has paid for itself
GPU_SHARE = 1 / 16
"""The share of a GPU's memory that a graph may keep, if nobody has asked for it."""


class Captured[Result]:
    """What `capture` returns."""

    def __init__(self, step: Callable[..., Result], is_ours: bool = False) -> None:
        """A step that `is_ours` has run before and touches no `grad`, and nobody is told if it cannot be recorded."""
        self.active = False
        """Whether the last call bypassed the step's Python code."""
        self.obstacle: str | None = None
        """Why the last attempt to record it failed."""
        self._step, self._is_ours, self._warn = step, is_ours, not is_ours
        self._layout: list[Any] | None = None
        self._inputs: list[Tensor] = []
        self._written: set[int] = set()  # the arguments that the step changes in place
        self._calls: Iterator[Result] | None = None
        self._count = 0  # calls since the last attempt to record began

    def __call__(self, *arguments: Tensor) -> Result:
        if not arguments or not all(isinstance(x, Tensor) and not x.requires_grad for x in arguments):
            raise TypeError("a captured step takes one or more tensors, which need no gradient")
        layout = [(x.shape, x.dtype, x.device) for x in arguments]
        if self._layout is None and arguments[0].device.type in ("cpu", "cuda"):
            with torch.inference_mode(False):
                self._layout, self._inputs = layout, [torch.empty_like(x) for x in arguments]
        self.active = False
        if layout != self._layout:
            return self._step(*arguments)
        torch._foreach_copy_(self._inputs, arguments)
        calls, self._calls = self._calls or self._each_call(), None  # an exception ends it, so the next call restarts
        result, self._calls = next(calls), calls
        self._count += 1
        for index in self._written:
            arguments[index].copy_(self._inputs[index])
        return result if self.active else map_tensors(Tensor.clone, result)  # a replay may write to the same memory

    def _drop(self) -> None:
        """Frees the recording now. It refers to this object, so it would otherwise wait for the garbage collector."""
        self._calls = None

    def _run(self) -> Result:
        versions = [x._version for x in self._inputs]
        torch.clear_autocast_cache()  # a cast made before the step would not be recorded, and so would go stale
        result = self._step(*self._inputs)
        torch.clear_autocast_cache()
        self._written.update(index for index, x in enumerate(self._inputs) if x._version != versions[index])
        # A replayed result has no graph. One kept alive would also tie the next call's gradients to this CUDA stream.
        return map_tensors(Tensor.detach, result)

    def _each_call(self) -> Iterator[Result]:
        """Makes one call at a time. The longer a step has resisted recording, the rarer the attempts."""
        plain_calls = 0 if self._is_ours else 1  # the first creates lazy state and compiles kernels
        while True:
            for _ in range(plain_calls):
                yield self._run()
            self._count = 0
            yield from self._record_and_repeat()
            plain_calls = 1 if self._count > _WORTHWHILE else max(1, 8 * plain_calls)

    def _record_and_repeat(self) -> Iterator[Result]:
        """Watches two calls. If they work on the same memory, repeats the step while its surroundings stay the same."""
        device = self._inputs[0].device
        graph = _graph_for(device)
        max_bytes = math.inf
        if self._is_ours and device.type == "cuda":
            max_bytes = GPU_SHARE * torch.cuda.get_device_properties(device).total_memory

        def watched(watch: Watch) -> Result:
            return graph.warm_up(partial(watch.run, self._run)) if graph else watch.run(self._run)

        first = Watch(device, max_bytes) if graph else Recording(keep=False)
        yield watched(first)
        if first.obstacle:
            return self._give_up(first.obstacle)
        second: Any = Watch(device) if graph else Recording(keep=True)
        second.follow(first)
        surroundings = Surroundings(first, self._step, not self._is_ours)
        result = watched(second)
        if second.obstacle or first.outside.keys() != second.outside.keys():
            self._give_up(second.obstacle or "it keeps its state in new tensors")
            yield result
            return
        if graph:  # on a GPU, the recording is a call of its own
            yield result
            if not surroundings.unchanged():
                return
            try:
                result = graph.capture(self._run)
            except RuntimeError as error:  # nothing has run, so the next plain call takes this one's place
                return self._give_up(str(error).partition("\n")[0])
        surroundings.step_ended()
        self.obstacle = None
        replay = (graph or second).replayer(result)
        yield result
        del result

        def replayed() -> Result:
            result = replay()
            surroundings.restore_grads()
            self.active = True
            return result

        while surroundings.unchanged():
            yield replayed()

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = obstacle
        if self._warn and obstacle != TOO_LARGE:
            self._warn = False
            warnings.warn(f"dk.capture runs the step as it is, because {obstacle}", RuntimeWarning, stacklevel=5)


def _graph_for(device: torch.device) -> CudaGraph | None:
    return CudaGraph(device) if device.type == "cuda" else None


def capture[Result](step: Callable[..., Result]) -> Captured[Result]:
    """Speed up a function of tensors that is called again and again, such as a training step with its optimiser.

    The first few calls run `step`; later ones repeat the tensor operations that it made, on the same memory. Its Python
    code then no longer runs, so its side effects do not recur. It is recorded anew after a change to a module that it
    uses, an optimiser's settings, a variable that it names, autocast or the backend. Pass whatever else varies as a
    tensor.

    A step that cannot be recorded, such as one that reads a tensor's value on the host, runs as it is and says once
    why. So, silently, does a call with other shapes than the first, and on a CPU a step too large to gain.
    """
    return Captured(step)
