"""What a run shows on standard error: a bar on a terminal, and a line for each validation anywhere."""

from __future__ import annotations

import sys
import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dcn_meta.data import TaskSet
from dcn_meta.learners.base import Learner
from dcn_meta.training.evaluation import Score
from dcn_meta.training.listeners import Listener
from dcn_meta.training.settings import FitSettings, Settings
from dcn_meta.training.world import World

_REDRAW_SECONDS = 0.25


class ProgressReport(Listener):
    def __init__(self, settings: FitSettings, learner: Learner, task_set: TaskSet, world: World) -> None:
        method, size = type(learner).__name__, f"{sum(p.numel() for p in learner.parameters()):,} parameters"
        data, name = settings.data, type(task_set).__name__
        if isinstance(settings, Settings):
            method, size, name = settings.learner.method, f"{settings.learner.network}, {size}", settings.data.name
        task = f"{data.ways}-way {data.shots}-shot" if task_set.classification else f"{data.shots}-shot"
        self._title = (
            f"Training {method} ({size}) on {task} {name}: {settings.steps:,} steps of {settings.tasks} tasks"
            + (f" of {data.train_ways} ways" if data.train_ways else "")
            + f" on {world.device}"
            + (f", in {world.size} processes" if world.size > 1 else "")
        )
        self._steps = settings.steps
        self._due = 0.0
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            TimeRemainingColumn(),
            console=console,
            auto_refresh=False,  # a drawing thread would contend with the step for the interpreter
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        )

    def began(self, step: int) -> None:
        _note(self._title + (f", from step {step:,}" if step else ""))
        self._task = self._bar.add_task("", total=self._steps, completed=step)
        self._bar.start()

    def stepped(self, step: int) -> None:
        if (now := time.monotonic()) > self._due:
            self._due = now + _REDRAW_SECONDS
            self._bar.update(self._task, completed=step, refresh=True)

    def logged(self, record: dict[str, Any], score: Score | None) -> None:
        self._bar.update(self._task, description=f"loss {record['loss']:.4g}")
        if score:
            _note(f"step {record['step']:>{len(str(self._steps))}}  loss {record['loss']:<9.4g}  validation {score}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def _note(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
