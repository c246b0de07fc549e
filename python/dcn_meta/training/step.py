"""One outer step: the meta-gradient of a batch of tasks, whole or in parts, and the update."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import dcn_kernels as dk
from dcn_meta.data import Episodes, Source
from dcn_meta.data.pool import ClassSource
from dcn_meta.learners import Learner
from dcn_meta.learners.on_features import OnFeatures
from dcn_meta.training.merged import Merged
from dcn_meta.training.optimizer import FlatAdam, Layout
from dcn_meta.training.seeds import seed_torch
from dcn_meta.training.settings import FitSettings
from dcn_meta.training.world import World, split_evenly


class OuterStep:
    """Update n trains `learner` on episodes `n * T` up to `(n + 1) * T`, cut into `chunks` parts for each rank.

    Every part starts from the same buffers and has its own random seed, and the parts' gradients and changes to
    the buffers are averaged. So the result depends on the number of parts but not on how ranks share them, and a
    resumed run needs no random state.
    """

    def __init__(self, learner: Learner, source: Source, settings: FitSettings, world: World, start: int = 0) -> None:
        self._learner, self._source, self._settings, self._world = learner, source, settings, world
        self.done = start
        """How many updates have been taken."""
        trainable = {name: p for name, p in learner.named_parameters() if p.requires_grad}
        self.optimizer = FlatAdam(trainable, learner.rate_parameters(), settings.optimizer)
        self._gradients = self.optimizer.layout.views(self.optimizer.gradient)

        parts = split_evenly(range(settings.tasks), settings.chunks * world.size)
        own = parts[world.rank * settings.chunks : (world.rank + 1) * settings.chunks]
        self._parts = [
            (part, source.stream(len(part), start * settings.tasks + part.start, settings.tasks)) for part in own
        ]
        self._is_whole = len(parts) == 1
        wrap = dk.capture if settings.capture else lambda function: function
        self._evaluate = Merged(self._loss_and_gradients, learner) if settings.capture else self._loss_and_gradients
        if self._is_whole:
            self._whole = wrap(self._differentiate_and_update)
            return
        self._named_buffers = dict(learner.named_buffers())
        self._statistics = [buffer for buffer in learner.buffers() if _can_average(buffer)]
        self._buffers = self._statistics + [buffer for buffer in learner.buffers() if not _can_average(buffer)]
        self._before = [buffer.clone() for buffer in self._buffers]
        layout = Layout(self._statistics)
        sizes = [self.optimizer.layout.size, layout.size, 1]
        self._total = self.optimizer.values.new_zeros(sum(sizes))  # one tensor, so one exchange between ranks
        self._total_gradient, changes, self._total_loss = self._total.split(sizes)
        self._total_changes = layout.views(changes)
        self._add_part = {len(part): wrap(partial(self._accumulate, len(part) / settings.tasks)) for part in own}

    def __call__(self) -> Tensor:
        """Take the next update. The loss returned may be overwritten by the next call."""
        settings = self._settings
        self.optimizer.lr.fill_(settings.optimizer.lr * settings.schedule.factor(self.done, settings.steps))
        loss = self._whole(*self._begin(*self._parts[0])) if self._is_whole else self._in_parts()
        self.done += 1
        return loss

    def _in_parts(self) -> Tensor:
        self._total.zero_()
        _copy(self._before, self._buffers)
        for part, stream in self._parts:
            self._add_part[len(part)](*self._begin(part, stream))
        self._world.sum_(self._total)
        if self._statistics:
            _copy(self._statistics, self._before[: len(self._statistics)])
            torch._foreach_add_(self._statistics, self._total_changes)
        self.optimizer.gradient.copy_(self._total_gradient)
        self.optimizer.step()
        return self._total_loss[0]

    def _begin(self, part: range, stream: Iterator[Episodes]) -> Sequence[Tensor]:
        """Draw the part's tasks, and seed what the learner draws (dropout, sampled weights)."""
        first = self.done * self._settings.tasks + part.start
        seed_torch(self._world.device, (self._settings.seed * 0x9E3779B97F4A7C15 + first + 1) % 2**63)
        if isinstance(self._learner, OnFeatures) and isinstance(self._source, ClassSource):
            return *next(stream).tensors(), self._source.classes(first, len(part))
        return next(stream).tensors()

    def _loss_and_gradients(self, *batch: Tensor) -> list[Tensor]:
        enabled = self._settings.bfloat16
        with torch.autocast(self._world.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False):
            loss = self._learner.meta_loss(*batch)
        gradients = torch.autograd.grad(loss, self.optimizer.parameters, materialize_grads=True)
        return [loss.detach(), *(gradient.to_dense() if gradient.is_sparse else gradient for gradient in gradients)]

    def _differentiate(self, *batch: Tensor) -> Tensor:
        loss, *gradients = self._evaluate(*batch)
        _copy(self._gradients, gradients)
        return loss

    def _differentiate_and_update(self, *batch: Tensor) -> Tensor:
        loss = self._differentiate(*batch)
        self.optimizer.step()
        return loss

    def _accumulate(self, share: float, *batch: Tensor) -> Tensor:
        _copy(self._buffers, self._before)
        loss = self._differentiate(*batch)
        self._take_back_buffers()
        # Scaled, then added: a fused multiply-add would round differently from the sum over ranks.
        self._total_gradient.add_(self.optimizer.gradient.mul_(share))
        self._total_loss.add_(loss * share)
        if self._statistics:
            changes = torch._foreach_sub(self._statistics, self._before[: len(self._statistics)])
            torch._foreach_mul_(changes, share)
            torch._foreach_add_(self._total_changes, changes)
        return loss

    def _take_back_buffers(self) -> None:
        """A module may assign a new tensor to a buffer, where the parts need it changed in place."""
        for name, now in list(self._learner.named_buffers()):
            if (own := self._named_buffers.get(name, now)) is not now:
                module, _, leaf = name.rpartition(".")
                setattr(self._learner.get_submodule(module), leaf, own.copy_(now.detach()))


def _can_average(buffer: Tensor) -> bool:
    """Not a counter, nor a mask that holds infinities."""
    return buffer.is_floating_point() and bool(buffer.isfinite().all())


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
