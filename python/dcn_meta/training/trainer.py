"""The training loop."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from dcn_meta.data import Source, TaskSet
from dcn_meta.learners import Learner
from dcn_meta.training import datasets
from dcn_meta.training.checkpoint import Checkpoint, DamagedError
from dcn_meta.training.evaluation import Score, evaluate
from dcn_meta.training.files import write_atomically
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.interrupts import deferred_interrupts
from dcn_meta.training.listeners import Listener
from dcn_meta.training.plan import Plan
from dcn_meta.training.preflight import check_settings, try_out
from dcn_meta.training.resume import split_digest
from dcn_meta.training.saved import load_weights
from dcn_meta.training.seeds import seed_torch
from dcn_meta.training.settings import FitSettings, Settings
from dcn_meta.training.settings_file import to_text
from dcn_meta.training.step import OuterStep
from dcn_meta.training.world import World

_log = logging.getLogger(__name__)

_LONGEST_WINDOW = 1000
"""The most steps that pass without a look at the loss."""


@dataclass(frozen=True)
class Outcome:
    """Where a run stands when `fit` returns."""

    step: int
    seconds: float
    """Of training, over the whole run."""
    score: Score | None
    """On validation tasks, if the last step was validated."""
    initial_score: Score | None
    """The same before the first step, for regression."""


class Interrupted(SystemExit):
    """A signal stopped the run, which has been saved. Uncaught, it ends the process with the usual status."""

    def __init__(self, number: int, outcome: Outcome) -> None:
        super().__init__(128 + number)
        self.status, self.outcome = 128 + number, outcome


class Trainer:
    """A run, new or from the checkpoint `start`. Making one finds what is wrong with it; only `run` writes files."""

    def __init__(
        self,
        learner: Learner,
        task_set: TaskSet,
        settings: FitSettings,
        folder: RunFolder,
        world: World,
        start: Checkpoint | None,
    ) -> None:
        check_settings(settings, learner, world)
        self.learner, self.settings = learner, settings
        self._folder, self._world, self._start = folder, world, start
        self._plan, self._data_memory = Plan.of(settings), datasets.remember(task_set)
        if not isinstance(settings, Settings):  # the command opens its data from the memory, but a caller may not
            self._data_memory["split"] = split_digest(task_set)
            if start and start.data["split"] != self._data_memory["split"]:
                raise ValueError(f"{folder.path} was trained on another split of classes or tasks than this one")
        data, device = settings.data, world.device
        self._source = datasets.episodes(
            task_set, data, "trainval" if data.with_val else "train", device, settings.seed
        )
        self._validation: Source | None = None
        if settings.validates:
            self._validation = datasets.episodes(task_set, data, "val", device)
        learner.to(device)
        if not learner.training:
            learner.train()
        try_out(learner, self._source, self._validation, min(2, settings.tasks // (settings.chunks * world.size)))
        if start:
            load_weights(learner, start, folder)
        world.copy_from_writer_([*learner.parameters(), *learner.buffers()])
        self._began_finite = {name for name, tensor in learner.state_dict().items() if tensor.isfinite().all()}
        self._seconds, self._saved_step = (start.seconds, start.step) if start else (0.0, 0)
        self._saved_at = time.monotonic()

    def run(self, listeners: Sequence[Listener], overwrite: bool, stop_at: int | None) -> Outcome:
        """Train to the last step, to `stop_at` or to a signal, and save. A loss that is not finite raises."""
        world, start = self._world, self._start
        self._outer = OuterStep(self.learner, self._source, self.settings, world, self._saved_step)
        with ExitStack() as stack:
            stack.callback(self._outer.optimizer.release)
            if start:
                self._restore_optimizer(start)
            signals = stack.enter_context(deferred_interrupts())
            world.on_writer(lambda: self._prepare_folder(stack, overwrite))
            if start and self._validation is not None:
                self._validate_snapshots_again(start)
            is_regression = self._validation is not None and not self._validation.classification
            initial_score = self._validate() if is_regression and self._outer.done == 0 else None
            for listener in listeners:
                stack.callback(listener.close)
                listener.began(self._outer.done)
            score, stopped = self._loop(min(stop_at or self.settings.steps, self.settings.steps), signals, listeners)
        outcome = Outcome(self._outer.done, self._seconds, score, initial_score)
        if stopped:
            raise Interrupted(signals[0] if signals else signal.SIGTERM, outcome)  # another rank may have had it
        return outcome

    def _restore_optimizer(self, start: Checkpoint) -> None:
        state = self._outer.optimizer.state()
        if not start.optimizer:
            _log.warning(
                f"warning: {self._folder.checkpoint} is damaged or missing, so the run goes on from the snapshot of "
                f"step {start.step:,}, with a new optimiser"
            )
        elif differing := state.keys() ^ start.optimizer.keys():
            name = min(differing).partition("/")[2]
            raise ValueError(f"{self._folder.path} trained other parameters than are trainable now, such as {name!r}")
        for name, tensor in start.optimizer.items():
            state[name].copy_(tensor)

    def _prepare_folder(self, stack: ExitStack, overwrite: bool) -> None:
        folder = self._folder
        stack.enter_context(folder.lock())
        if not self._start:
            folder.check_unused(overwrite)
            folder.begin(self._checkpoint())
        write_atomically(folder.settings, to_text(self.settings).encode())
        folder.rewind(self._outer.done)

    def _validate_snapshots_again(self, start: Checkpoint) -> None:
        """A longer run validates on more tasks. Its earlier snapshots must be scored on those too, to be compared."""
        folder, episodes = self._folder, self._plan.val_episodes
        records = folder.read_metrics()
        if not (stale := [record for record in records if record.get("val_episodes", episodes) != episodes]):
            return
        for record in stale:
            with suppress(DamagedError, FileNotFoundError):  # its old score then keeps it out of the comparison
                load_weights(self.learner, Checkpoint.read(folder.snapshot(record["step"])), folder)
                record.update(_fields(self._validate()))
        load_weights(self.learner, start, folder)
        self._world.on_writer(lambda: folder.write_metrics(records))

    def _loop(self, last: int, signals: list[int], listeners: Sequence[Listener]) -> tuple[Score | None, bool]:
        """The last step's score, and whether a signal stopped the loop."""
        outer, plan, world = self._outer, self._plan, self._world
        losses = torch.zeros(_LONGEST_WINDOW, device=world.device)
        slots = losses.unbind()
        score, stopping = self._validate() if outer.done >= last else None, False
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
            window = losses[: step - first].cpu().double()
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
        return score, stopping

    def _validate(self) -> Score | None:
        if self._validation is None:
            return None
        seed_torch(self._world.device, 0)
        return evaluate(self.learner, self._validation, self._plan.val_episodes, world=self._world)

    def _log(self, loss: float, score: Score | None, listeners: Sequence[Listener]) -> None:
        step, settings = self._outer.done, self.settings
        lr = settings.optimizer.lr * settings.schedule.factor(step - 1, settings.steps)
        record = {"step": step, "loss": loss, "seconds": self._seconds, "lr": lr, **_fields(score)}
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
        if not self._is_finite(checkpoint):
            raise self._diverged(f"the weights or their gradients are not finite at step {checkpoint.step}")
        if is_snapshot:
            snapshot = replace(checkpoint, optimizer={})
            self._world.on_writer(lambda: snapshot.write(self._folder.snapshot(snapshot.step)))
        if is_good:
            self._world.on_writer(lambda: checkpoint.write(self._folder.checkpoint))
            self._saved_step = checkpoint.step
        self._saved_at = time.monotonic()

    def _is_finite(self, checkpoint: Checkpoint) -> bool:
        """A buffer may hold infinities on purpose, as an attention mask does."""
        tensors = [*self._outer.optimizer.parameters, *checkpoint.optimizer.values()]
        tensors += [tensor for name, tensor in checkpoint.learner.items() if name in self._began_finite]
        return all(tensor.isfinite().all() for tensor in tensors)

    def _diverged(self, what: str) -> FloatingPointError:
        return FloatingPointError(
            f"{what}: try a lower --lr or inner learning rate, or set optimizer.clip_norm=1. "
            f"The checkpoint of step {self._saved_step} is kept in {self._folder.path}"
        )


def _fields(score: Score | None) -> dict[str, Any]:
    """What a validation adds to a line of metrics."""
    if score is None:
        return {}
    return {
        f"val_{score.metric}": score.mean,
        "val_ci95": score.ci95,
        "val_episodes": score.episodes,
        "val_non_finite": score.non_finite,
    }
