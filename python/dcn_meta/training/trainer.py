"""The training loop."""

from __future__ import annotations

import copy
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import dcn_kernels as dk
from dcn_meta import models
from dcn_meta.training import datasets
from dcn_meta.training.checkpoint import Checkpoint, write_atomically
from dcn_meta.training.evaluation import Score, evaluate
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.interrupts import deferred_interrupts
from dcn_meta.training.listeners import Listener, TensorBoard
from dcn_meta.training.plan import Plan
from dcn_meta.training.recipes import GRADIENT_METHODS
from dcn_meta.training.settings import Settings
from dcn_meta.training.step import OuterStep
from dcn_meta.training.world import World

_LONGEST_WINDOW = 1000
"""The most steps that pass without a look at the loss."""


@dataclass(frozen=True)
class Outcome:
    step: int
    seconds: float
    score: Score | None
    """Of the weights as they are now, if they were validated."""
    signal: int | None = None
    """The signal that stopped the run early."""


class Trainer:
    """Opens the data and builds the learner, which finds what is wrong with the settings. Only `run` writes files.

    Args:
        settings: What to train.
        folder: Where.
        world: The processes that take part.
        start: The checkpoint to go on from.
        data_memory: An earlier run's memory of the data, to split a folder as that run did.
    """

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        world: World,
        start: Checkpoint | None = None,
        data_memory: Mapping[str, Any] | None = None,
    ) -> None:
        _check(settings, world)
        self._folder, self._world, self._is_new = folder, world, start is None
        self._board = [TensorBoard(folder.tensorboard)] if settings.tensorboard else []
        data, device = settings.data, world.device
        task_set = datasets.open_data(data, device, start.data if start else data_memory)
        self._data_memory = datasets.remember(task_set)
        source = datasets.episodes(task_set, data, "trainval" if data.with_val else "train", device, settings.seed)
        self._validation = None if data.with_val else datasets.episodes(task_set, data, "val", device)
        test = datasets.episodes(task_set, data, "test", torch.device("cpu"))  # so an unscorable run is refused now

        found = {"learner.input_shape": source.input_shape, "learner.outputs": source.outputs}
        if data.name == "folder":
            found["data.queries"] = test.queries  # by default they depend on the smallest class, which may change
        self.settings = settings = settings.replace(found)
        torch.manual_seed(settings.seed)
        self.learner = models.build_learner(settings.learner).to(device).train()
        self._try_out(source.batch(0, min(2, settings.tasks // (settings.chunks * world.size))).tensors())
        self._outer = OuterStep(self.learner, source, settings, world, start.step if start else 0)
        self._plan = Plan.of(settings)
        self._seconds, self._saved_step = (start.seconds, start.step) if start else (0.0, 0)
        self._saved_at = time.monotonic()
        if start:
            self.learner.load_state_dict(start.learner)
            for name, view in self._outer.optimizer.state().items():
                view.copy_(start.optimizer[name])

    def _try_out(self, batch: Sequence[Tensor]) -> None:
        with dk.use_backend(self.settings.backend):
            try:
                copy.deepcopy(self.learner).meta_loss(*batch)
            except RuntimeError as error:
                spec = self.settings.learner
                raise ValueError(
                    f"{spec.method} on {spec.network} cannot take inputs of shape {list(spec.input_shape)}: {error}"
                ) from error

    def run(self, listeners: Sequence[Listener] = (), overwrite: bool = False, stop_at: int | None = None) -> Outcome:
        """Train to the last step, to `stop_at` or to a signal, and save. A loss that is not finite raises."""
        world = self._world
        listeners = [*listeners, *self._board] if world.is_writer else []
        with ExitStack() as stack:
            stack.enter_context(dk.use_backend(self.settings.backend))
            signals = stack.enter_context(deferred_interrupts())
            world.on_writer(lambda: self._prepare_folder(stack, overwrite))
            is_regression = self._validation is not None and not self._validation.classification
            score = self._validate() if is_regression and self._outer.done == 0 else None
            for listener in listeners:
                stack.callback(listener.close)
                listener.began(self._outer.done, score)
            return self._loop(min(stop_at or self.settings.steps, self.settings.steps), signals, listeners)

    def _prepare_folder(self, stack: ExitStack, overwrite: bool) -> None:
        folder = self._folder
        stack.enter_context(folder.lock())
        if self._is_new:
            folder.check_unused(overwrite)
            self._checkpoint().write(folder.checkpoint)
            folder.clear()
        write_atomically(folder.settings, self.settings.to_text().encode())
        folder.rewind(self._outer.done)

    def _loop(self, last: int, signals: list[int], listeners: Sequence[Listener]) -> Outcome:
        outer, plan, world = self._outer, self._plan, self._world
        losses = torch.zeros(_LONGEST_WINDOW, device=world.device)
        slots = losses.unbind()
        score, stopping = None, False
        total, unlogged = 0.0, 0
        while outer.done < last and not stopping:
            # A window of steps in which the host never waits for the device.
            first, began = outer.done, time.perf_counter()
            end = min(last, first - first % plan.log_every + plan.log_every, first + _LONGEST_WINDOW)
            end = min([end, *(step for step in plan.snapshots if step > first)])
            while outer.done < end and not stopping:
                slot = slots[outer.done - first]
                slot.copy_(outer())
                for listener in listeners:
                    listener.stepped(outer.done)
                stopping = world.any(bool(signals))
            step = outer.done
            window = losses[: step - first].double().cpu()
            self._seconds += time.perf_counter() - began
            if not window.isfinite().all():
                raise self._diverged(
                    f"the loss is not finite at step {first + 1 + int(window.isfinite().int().argmin())}"
                )
            total, unlogged = total + float(window.sum()), unlogged + len(window)

            is_final, is_snapshot = stopping or step == last, step in plan.snapshots
            score = self._validate() if is_snapshot else None
            if is_final or is_snapshot or step % plan.log_every == 0:
                self._log(total / unlogged, score, listeners)
                total, unlogged = 0.0, 0
            if is_final or is_snapshot or world.any(time.monotonic() - self._saved_at >= self.settings.save_seconds):
                self._save(is_snapshot, is_good=is_final or score is None or score.non_finite < score.episodes)
        return Outcome(outer.done, self._seconds, score, (*signals, signal.SIGTERM)[0] if stopping else None)

    def _validate(self) -> Score | None:
        if self._validation is None:
            return None
        torch.manual_seed(0)
        return evaluate(self.learner, self._validation, self._plan.val_episodes, world=self._world)

    def _log(self, loss: float, score: Score | None, listeners: Sequence[Listener]) -> None:
        step, settings = self._outer.done, self.settings
        lr = settings.optimizer.lr * settings.schedule.factor(step - 1, settings.steps)
        record = {"step": step, "loss": loss, "seconds": self._seconds, "lr": lr}
        if score:
            record |= {f"val_{score.metric}": score.mean, "val_ci95": score.ci95}
            record |= {"val_episodes": score.episodes, "val_non_finite": score.non_finite}
        if self._world.is_writer:
            self._folder.log(record)
        for listener in listeners:
            listener.logged(record, score)

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(
            self._outer.done,
            self._seconds,
            self.settings.values(),
            self._data_memory,
            self.learner.state_dict(),
            self._outer.optimizer.state(),
        )

    def _save(self, is_snapshot: bool, is_good: bool) -> None:
        """The checkpoint comes last: a resumed run discards whatever is newer than it."""
        checkpoint = self._checkpoint()
        if not checkpoint.is_finite():
            raise self._diverged(f"the weights or their gradients are not finite at step {checkpoint.step}")
        if is_snapshot:
            snapshot = replace(checkpoint, optimizer={})
            self._world.on_writer(lambda: snapshot.write(self._folder.snapshot(snapshot.step)))
        if is_good:
            self._world.on_writer(lambda: checkpoint.write(self._folder.checkpoint))
            self._saved_step = checkpoint.step
        self._saved_at = time.monotonic()

    def _diverged(self, what: str) -> FloatingPointError:
        rates = "--lr or --inner-lr" if self.settings.learner.method in GRADIENT_METHODS else "--lr"
        return FloatingPointError(
            f"{what}: try a lower {rates}, or --set optimizer.clip_norm=1. "
            f"The checkpoint of step {self._saved_step} is kept in {self._folder.path}"
        )


def _check(settings: Settings, world: World) -> None:
    if settings.tasks < settings.chunks * world.size:
        ranks = f" in each of {world.size} processes" if world.size > 1 else ""
        raise ValueError(f"{settings.tasks} tasks are too few for {settings.chunks} chunks{ranks}")
    if settings.data.name == "sinusoid" and settings.learner.method not in GRADIENT_METHODS:
        raise ValueError(f"{settings.learner.method} only classifies: for the sinusoid use --method dcn or maml")
    if settings.data.train_ways not in (None, settings.data.ways) and settings.learner.method in GRADIENT_METHODS:
        raise ValueError(
            f"{settings.learner.method} has an output for each class, so --train-ways {settings.data.train_ways} "
            f"cannot differ from --ways {settings.data.ways}; it can with lgm, proto or matching"
        )
    if max(settings.ensemble_steps, default=0) > settings.steps:
        raise ValueError(f"ensemble_steps has step {max(settings.ensemble_steps)}, but the run has {settings.steps}")
