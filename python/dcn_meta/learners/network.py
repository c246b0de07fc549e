"""What the six learners share: they run a user's networks through `dcn_kernels.tasks`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels import backends, tasks
from dcn_kernels.tasks import trees
from dcn_kernels.tasks.norms import NORMS, Choice, Source, check_choice
from dcn_kernels.tasks.runner import call_with
from dcn_kernels.tasks.snapshots import exclusive
from dcn_kernels.tasks.standalone import standalone
from dcn_meta.learners import memory
from dcn_meta.learners.base import Learner
from dcn_meta.learners.groups import mean_in_groups
from dcn_meta.learners.inputs import Tasks, check_inputs, check_targets
from dcn_meta.learners.losses import Loss
from dcn_meta.learners.replays import Replays, can_rehearse

Statistics = Any
"""What a network's batch norms took from the support sets, as `Norms.measured` has it."""


class NetworkLearner[State](Learner[State], ABC):
    """A learner that computes what a loop over the tasks would.

    Args:
        batch_norm: What a batch norm in training mode does, as `dcn_kernels.tasks.Norms` describes.
        transductive: Short for `batch_norm="batch"`.
        loss: The outer loss.
    """

    replay: bool = True
    """Whether calls may be recorded and replayed."""

    def __init__(self, batch_norm: Choice, transductive: bool, loss: Loss) -> None:
        self._held: dict[str, list[nn.Module]] = {}
        """For each network, the modules that the user has put in evaluation mode."""
        super().__init__(loss)
        if transductive and batch_norm not in ("auto", "batch"):
            raise ValueError(f"transductive=True means batch_norm='batch', not {batch_norm!r}")
        self.batch_norm: Choice = "batch" if transductive else check_choice(batch_norm)
        self._costs, self._replays = memory.Costs(), Replays()

    @property
    def transductive(self) -> bool:
        return self.batch_norm == "batch"

    @transductive.setter
    def transductive(self, value: bool) -> None:
        if value != self.transductive:
            self.batch_norm = "batch" if value else "auto"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self._hold(name, value)

    def _hold(self, name: str, net: nn.Module) -> None:
        # In place: to a captured step, a new list would be a reason to record again.
        self._held.setdefault(name, [])[:] = [module for module in net.modules() if not module.training]

    def train(self, mode: bool = True) -> Any:
        """Sets the mode. A module that was in evaluation mode when handed over, or was put there alone, stays there."""
        for name, net in self.named_children():
            if net.training:
                self._hold(name, net)
            else:  # put in evaluation mode as a whole, by the learner or for use alone
                held = self._held.setdefault(name, [])
                held[:] = [module for module in held if not module.training]
        super().train(mode)
        for module in (module for held in self._held.values() for module in held):
            module.training = False
        return self

    def meta_loss(self, support_x: Tasks, support_y: Tasks, query_x: Tasks, query_y: Tasks) -> Tensor:
        """The outer objective: the mean over tasks of the query loss, plus any penalty that the method has.

        It has a gradient only in training mode. Where that saves much memory, it takes the tasks a few at a time.
        """
        support_x, count = check_inputs("support_x", support_x)
        query_x, _ = check_inputs("query_x", query_x, count)
        batch = (
            support_x,
            check_targets("support_y", support_y, count),
            query_x,
            check_targets("query_y", query_y, count),
        )
        return self._call(self._in_groups, batch)

    def _in_groups(self, *batch: Tasks) -> Tensor:
        count = trees.count_tasks("support_x", batch[0]) or 0
        if count > 1 and self._tracks_gradients() and not self._spans_tasks():
            is_replayed = self.replay and trees.tensors(batch)[0].is_cpu and self._can_replay(batch)
            is_replayed = is_replayed and can_rehearse(list(self.modules()))
            size = memory.group_size(self._cost(*batch[:2]), self._passes(), batch[0], batch[2], is_replayed)
            if size < count:
                return mean_in_groups(self._objective, self, batch, count, size)
        return self._objective(*batch)

    def forward(self, support_x: Tasks, support_y: Tasks, query_x: Tasks) -> Tasks:
        if self._tracks_gradients():
            return self._answers(support_x, support_y, query_x)
        support_x, count = check_inputs("support_x", support_x)
        batch = support_x, check_targets("support_y", support_y, count), check_inputs("query_x", query_x, count)[0]
        return self._call(self._answers, batch)

    def _call(self, method: Callable[..., Any], batch: tuple[Tasks, ...]) -> Any:
        return self._replays.call(self, method, batch)

    def _answers(self, *batch: Tasks) -> Tasks:
        return super().forward(*batch)

    def _is_built_in(self) -> bool:
        """False for a subclass from elsewhere, whose own code may do anything."""
        return type(self).__module__.startswith(__package__ or "")

    def _can_replay(self, batch: tuple[Tasks, ...]) -> bool:
        """Whether `_rehearse` runs all the code from elsewhere that a call on `batch` would, and that is worth it."""
        if not (self._is_built_in() and trees.is_stacked(batch)) or backends.selected() == "reference":
            return False
        with torch.inference_mode(False):
            cost = self._cost(*batch[:2])
        return not cost.stateful and cost.share < 1

    @abstractmethod
    def _rehearse(self, support_x: Any, support_y: Any, query_x: Any, *query_y: Any) -> Any:
        """Calls the user's networks and losses on one task, as a call would, and returns their results."""

    def _objective(self, *batch: Tasks) -> Tensor:
        """`meta_loss`, on all these tasks at once."""
        return super().meta_loss(*batch)

    def _passes(self) -> int:
        """How many times training passes over a support set."""
        return 1

    def _cost(self, support_x: Tasks, support_y: Tasks) -> memory.Cost:
        return self._costs.find(self, self._one_pass, support_x, support_y)

    def _one_pass(self, support_x: Tasks, support_y: Tasks) -> object:
        """What `memory.Cost` is the cost of. It returns tensors that show what the networks computed."""
        return self.adapt(support_x, support_y)

    def _shared_networks(self) -> list[nn.Module]:
        """The networks whose batch norms are those of ordinary training."""
        return list(self.children())

    def _spans_tasks(self) -> bool:
        """Whether one task's loss depends on the others in the batch."""
        norms = tasks.Norms(self.batch_norm, shared=True)
        modules = (module for net in self._shared_networks() for module in net.modules())
        return any(isinstance(module, NORMS) and norms.source(module) is Source.ALL_TASKS for module in modules)

    def _run_shared(
        self,
        net: nn.Module,
        x: Tasks,
        given: Statistics = None,
        weights: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> tuple[Tasks, Statistics]:
        """A network that is not adapted, on support sets or, given their statistics, on queries."""
        if type(net) is nn.Identity and not options:
            return net(x), {}
        norms = tasks.Norms(self.batch_norm, given, measure=given is None, shared=True)
        output = tasks.run(net, weights or {}, x, norms=norms, **options)
        return tuple(output) if type(output) is list else output, norms.measured

    def _standalone(
        self,
        net: nn.Module,
        task: int,
        given: Statistics,
        weights: Mapping[str, Any] | None = None,
        shared: bool = True,
    ) -> nn.Module:
        """`net` as it answers one task's queries in evaluation mode."""
        weights, given = trees.select((dict(weights or {}), given), task)
        return standalone(net, weights, tasks.Norms(self.batch_norm, given, shared=shared))

    def _tracks_gradients(self) -> bool:
        return self.training and torch.is_grad_enabled()

    @contextmanager
    def _tracking(self) -> Iterator[bool]:
        """The context of `adapt` and `predict`. It gives whether they keep a graph."""
        tracked = self._tracks_gradients()
        with exclusive, torch.inference_mode(False), torch.set_grad_enabled(tracked):
            yield tracked


class Predictor(nn.Sequential):
    """Modules in a row. Each gets a dict as keywords and a tuple as arguments, as in a learner."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        first, *rest = self
        x = first(*args, **kwargs)
        for module in rest:
            x = module(**x) if isinstance(x, Mapping) else module(*x) if type(x) in (tuple, list) else module(x)
        return x


def rehearse_shared(net: nn.Module, x: Any) -> Any:
    """What `NetworkLearner._run_shared` does, for one task."""
    output = x if type(net) is nn.Identity else call_with(net, x)
    return tuple(output) if type(output) is list else output


def in_a_row(*modules: nn.Module) -> nn.Module:
    modules = tuple(module for module in modules if type(module) is not nn.Identity) or modules[:1]
    predictor = modules[0] if len(modules) == 1 else Predictor(*modules)
    for module in predictor.modules():
        module.training = False
    return predictor
