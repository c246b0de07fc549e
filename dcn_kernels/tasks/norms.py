"""Which statistics each batch norm uses, and what becomes of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from dcn_kernels import internals
from dcn_kernels.nn.norm import BatchNorm, track_moments
from dcn_kernels.tasks.weights import Place

Choice = Literal["auto", "support", "batch", "running"]
Running = Tensor | tuple[Tensor, Tensor] | None
"""A norm's running mean and variance, in one tensor or two."""

NORMS = (internals.BatchNormBase, BatchNorm)
STOCK_FORWARDS = (internals.BatchNormBase.forward, nn.SyncBatchNorm.forward, BatchNorm.forward)


class Source(Enum):
    """Where a norm's statistics come from."""

    RUNNING = "its running statistics"
    TASK = "one task"
    ALL_TASKS = "all the tasks of a batch"


def check_choice(choice: Choice) -> Choice:
    if choice not in get_args(Choice):
        raise ValueError(f"batch_norm must be one of {', '.join(map(repr, get_args(Choice)))}, not {choice!r}")
    return choice


@dataclass
class Norms:
    """What the batch norms do in one call of `run`. One in evaluation mode always uses its running statistics.

    Args:
        choice: With `batch`, a norm uses the statistics of each task's input, as it would in a loop. With `support` it
            uses those `given`, if any are. `auto` is `support`, except that a norm with frozen parameters keeps its
            running statistics, and with `running` they all do.
        given: The `measured` of an earlier call, on the support sets.
        measure: Whether to fill `measured`.
        track: Whether to update running statistics, as one ordinary forward pass on each task would.
        shared: Whether norms that have running statistics take the samples of all tasks as one batch, unless the
            choice is `support`.
    """

    choice: Choice = "batch"
    given: Any = None
    measure: bool = False
    track: bool = True
    shared: bool = False
    measured: Any = field(default_factory=dict, init=False)
    """The mean and variance `[T, 2, C]` that each call of a norm took from the tasks. Gradients flow through them."""
    per_task: bool = field(default=False, init=False)
    """Whether any norm took statistics from one task."""

    def __post_init__(self) -> None:
        if check_choice(self.choice) == "batch":
            self.given, self.measure = None, False

    def source(self, norm: nn.Module) -> Source:
        if isinstance(norm, BatchNorm):
            has_running = norm.running is not None
        else:
            has_running = norm.running_var is not None and bool(norm.track_running_stats or not norm.training)
        trainable = {each.requires_grad for each in (norm.weight, norm.bias) if each is not None}
        return self.source_for(has_running, norm.training, frozen=trainable == {False})

    def source_for(self, has_running: bool, training: bool, frozen: bool = False) -> Source:
        if not has_running:
            return Source.TASK
        if not training or self.choice == "running":
            return Source.RUNNING
        if self.shared and self.choice != "support":
            return Source.ALL_TASKS
        return Source.RUNNING if frozen and self.choice == "auto" else Source.TASK


class NormCall(NamedTuple):
    """One call of a batch norm."""

    key: str | None
    """Where its statistics are kept, if they are: the module's name, with a number after its first call."""
    source: Source
    given: Tensor | None
    """The mean and variance `[2, C]`, unless they are to come from the input."""
    running: Running
    momentum: float | None
    counter: Tensor | None


class NormLedger:
    """Follows the norms through one call of `run`."""

    def __init__(self, norms: Norms, modules: Mapping[str, nn.Module]) -> None:
        self.norms = norms
        self._modules = {name: module for name, module in modules.items() if isinstance(module, NORMS)}
        self.sources = {name: norms.source(module) for name, module in self._modules.items()}
        self.spans_tasks = Source.ALL_TASKS in self.sources.values()
        self.needs_router = any(
            source is Source.TASK or self._modules[name].training != (source is Source.ALL_TASKS)
            for name, source in self.sources.items()
        )
        """Whether any norm is to do something else than it would unaided."""
        self._counters = {name: getattr(norm, "num_batches_tracked", None) for name, norm in self._modules.items()}
        self._current: str | None = None
        self.batches: list[tuple[NormCall, Tensor, int]] = []
        """What running statistics are still to follow: moments `[batches, 2, C]`, each of so many values."""
        self.begin(None)

    def overrides(self) -> Iterator[tuple[Place, Any]]:
        """What makes each norm announce itself, and keeps it from counting its own batches."""
        for name, norm in self._modules.items():
            yield (vars(norm), "forward"), partial(self._forward, name, norm.forward)
            if type(norm).forward in STOCK_FORWARDS:
                yield (vars(norm), "training"), False
            elif norm.training and (counter := self._counters[name]) is not None:
                yield (internals.tensor_tables(norm)[1], "num_batches_tracked"), counter.clone()

    def _forward(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, self._current = self._current, name
        try:
            return forward(*args, **kwargs)
        finally:
            self._current = outer

    def begin(self, given: Mapping[str, Tensor] | None) -> None:
        """Starts a forward pass."""
        self._given = given
        self._calls: Counter[str] = Counter()
        self.measured: dict[str, Tensor] = {}

    def call(self, x: Tensor, running: Running, training: bool, momentum: float | None) -> NormCall:
        """What to do for the norm that is being called, with these arguments."""
        name, counter = self._current, None
        if name is None:
            source = self.norms.source_for(running is not None, training)
        else:
            source, counter = self.sources[name] if running is not None else Source.TASK, self._counters[name]
            momentum = self._modules[name].momentum
            running = running if source is Source.RUNNING or _tracks(self._modules[name]) else None
        place = "()" if name is None else name
        key: Any = f"{place}#{self._calls[place]}" if self._calls[place] else place
        self._calls[place] += 1
        given = None
        if source is Source.RUNNING:
            given = torch.stack(running) if isinstance(running, tuple) else running
        elif source is Source.TASK and name is None and len(x) == 1 and key not in (self._given or ()):
            key = None  # an instance norm, written as a batch of one
        elif source is Source.TASK:
            self.norms.per_task = True
            if self._given is not None and (given := self._given.get(key)) is None:
                raise ValueError(
                    f"the queries reach a batch norm, {key!r}, that the support set did not, so it has no statistics; "
                    "use batch_norm='batch' or 'running'"
                )
        return NormCall(key, source, given, running, momentum, counter)

    def observe(self, call: NormCall, moments: Tensor, count: int) -> None:
        """Notes the moments `[batches, 2, C]` that a norm took from its input."""
        if call.running is not None and self.norms.track and not any(call is each[0] for each in self.batches):
            self.batches.append((call, moments.detach(), count))

    @torch.no_grad()
    def update_running(self) -> None:
        for call, moments, count in self.batches:
            if isinstance(call.running, Tensor) and len(moments) == 1 and call.momentum is not None:
                track_moments(call.running, moments[0], count, call.momentum)
            else:
                _follow(call, moments, count)


def _tracks(norm: nn.Module) -> bool:
    return bool(getattr(norm, "track_running_stats", True))


def _follow(call: NormCall, moments: Tensor, count: int) -> None:
    """Updates running statistics as torch does, with one batch after another."""
    batches, momentum, counter = len(moments), call.momentum, call.counter
    if counter is not None:
        counter.add_(batches)
    share: Any
    if momentum is None and counter is not None:  # a plain average of all batches
        average, share = moments.mean(0), batches / counter.to(moments.dtype)
    elif not momentum:
        return
    elif batches == 1:
        average, share = moments[0], momentum
    else:
        decay = (1 - momentum) ** torch.arange(batches - 1, -1, -1, dtype=moments.dtype, device=moments.device)
        share = 1 - (1 - momentum) ** batches
        average = (moments * decay[:, None, None]).sum(0) * (momentum / share)
    assert call.running is not None
    mean, variance = call.running
    share = share.to(mean.dtype) if isinstance(share, Tensor) else share
    mean.lerp_(average[0].to(mean.dtype), share)
    variance.lerp_((average[1] * (count / max(count - 1, 1))).to(variance.dtype), share)
