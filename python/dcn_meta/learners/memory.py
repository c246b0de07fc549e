"""How much of a meta-gradient's graph is kept at once. No choice made here changes the gradient."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from dcn_kernels import internals
from dcn_kernels.graphs.cuda import is_capturing
from dcn_kernels.tasks import trees
from dcn_kernels.tasks.norms import NORMS
from dcn_kernels.tasks.snapshots import Attributes, Circumstances, is_state
from dcn_meta.learners.inputs import Tasks

CPU_BUDGET = 192 << 20
"""The bytes of graph to keep on a CPU. That much arithmetic dwarfs the Python that one more group of tasks costs."""
USUAL_TENSORS = 60
"""A pass that saves more tensors than this has more Python, so its budget grows in proportion, up to fourfold."""
GPU_SHARE = 1 / 4
"""The same on a GPU, as a share of its memory."""
REPLAYED_BYTES = 10 << 20
"""The bytes of graph that keep one thread busy. A group takes no more than that where it costs no Python."""
KEPT_STEPS = 2
"""The last inner steps, which are never recomputed."""

_MOST_SHAPES = 64


class Cost(NamedTuple):
    """Of one pass over one task's support set, with its gradient if the method takes one."""

    size: int = 0
    """The bytes that its graph keeps."""
    budget: float = math.inf
    stateful: bool = False
    """Whether it changes what the next pass computes. Tasks must then go in turn, and nothing can be repeated."""

    @property
    def share(self) -> float:
        return self.size / self.budget


class Costs:
    """Measures the cost of each shape of task, once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Cost] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Costs, ()

    def find(self, learner: nn.Module, one_pass: Callable[[Tasks, Tasks], object], x: Tasks, y: Tasks) -> Cost:
        largest = max(range(len(x)), key=lambda index: _size(x[index])) if isinstance(x, list) else 0
        task = trees.select((x, y), slice(largest, largest + 1))
        device = trees.tensors(x)[0].device
        if internals.transformed() or internals.traced() or device.type == "meta" or is_capturing(device):
            return Cost()
        shapes = [(each.shape, each.dtype) for each in trees.tensors(task)]
        key = (
            device,
            learner.training,
            torch.is_grad_enabled(),
            *shapes,
            *((each.shape, each.requires_grad) for each in learner.parameters()),
        )
        if key not in self._known:
            if len(self._known) == _MOST_SHAPES:
                self._known.clear()
            task = trees.map_tensors(Tensor.clone, task)  # or the memory of all the tasks would count
            self._known[key] = _measure(learner, lambda: one_pass(*task), device)
        return self._known[key]


def _size(x: Tasks) -> int:
    return sum(each.numel() for each in trees.tensors(x))


def _measure(learner: nn.Module, one_pass: Callable[[], object], device: torch.device) -> Cost:
    """Runs the pass twice, and undoes all that it does."""
    seen: weakref.WeakSet[Any] = weakref.WeakSet()
    sizes = []

    def count(x: Tensor) -> Tensor:
        if (memory := internals.storage(x)) is not None and memory not in seen:
            seen.add(memory)
            sizes.append(memory.nbytes())
        return x.detach()

    circumstances = Circumstances(learner, device)
    with circumstances.again():
        seen.update(each.untyped_storage() for each in learner.parameters() if not nn.parameter.is_lazy(each))
        try:
            with saved_tensors_hooks(count, lambda x: x):
                first = [x.detach() for x in trees.tensors(one_pass())]
            circumstances.reseed()
            stateful = _is_stateful(learner, one_pass, first)
        except Exception:  # torch.func refuses such hooks; any fault of the network's own is about to be raised again
            return Cost()
    budget = CPU_BUDGET * min(max(len(sizes) / USUAL_TENSORS, 1), 4)
    if device.type == "cuda":
        budget = GPU_SHARE * torch.cuda.get_device_properties(device).total_memory
    return Cost(sum(sizes), budget, stateful)


def _is_stateful(learner: nn.Module, one_pass: Callable[[], object], first: list[Tensor]) -> bool:
    """Whether a second pass computes something else than the first, or still changes a buffer or a counter.

    Running statistics do not count, since no pass in training reads what another wrote to them.
    """
    modules = [module for module in learner.modules() if not isinstance(module, NORMS) and module is not learner]
    attributes = Attributes(modules)
    buffers = [(x, internals.version(x)) for module in modules for x in module.buffers(recurse=False)]
    second = trees.tensors(one_pass())
    return (
        any(a.is_floating_point() and _differ(a, b) for a, b in zip(first, second, strict=True))
        or any(map(is_state, attributes.changes()))
        or any(internals.version(x) != old for x, old in buffers)
    )


def _differ(a: Tensor, b: Tensor) -> bool:
    """By more than a GPU's order of summation could cause."""
    return not torch.allclose(
        a, b, 0, 16 * torch.finfo(a.dtype).eps * float(a.nan_to_num().abs().max()), equal_nan=True
    )


def group_size(cost: Cost, passes: int, support_x: Tasks, query_x: Tasks, is_replayed: bool) -> float:
    """How many tasks `meta_loss` may take at once."""
    if cost.stateful:
        return 1
    queries = _size(query_x) / max(_size(support_x), 1) / 2  # a query has no inner gradient
    if cost.share * (passes + queries) > 1:  # even one task recomputes its early steps
        passes = min(passes, KEPT_STEPS)
    if not cost.share:
        return math.inf
    budget = min(cost.budget, REPLAYED_BYTES * torch.get_num_threads()) if is_replayed else cost.budget
    return max(1, budget // (cost.size * (passes + queries)))


def recomputed_spans(cost: Cost, steps: int, tasks: int, weight_bytes: int) -> list[range]:
    """The runs of inner steps that keep only their first weights for the backward pass.

    Each is one step, unless a task's `weight_bytes` are large beside a step's graph.
    """
    if cost.stateful or cost.share * tasks * steps <= 1:
        return []
    early = range(max(0, steps - KEPT_STEPS))
    length = max(1, math.isqrt(len(early) * weight_bytes // cost.size))
    return [early[first : first + length] for first in early[::length]]
