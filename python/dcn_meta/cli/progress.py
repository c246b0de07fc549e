"""What `dcn train` shows: a bar on a terminal, and a line for each validation anywhere."""

from __future__ import annotations

import time
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dcn_meta.cli.terminal import note, say
from dcn_meta.learners.base import Learner
from dcn_meta.training.evaluation import Score
from dcn_meta.training.listeners import Listener
from dcn_meta.training.settings import Settings
from dcn_meta.training.trainer import Outcome
from dcn_meta.training.world import World

_REDRAW_SECONDS = 0.25


class ProgressReport(Listener):
    def __init__(self, settings: Settings, learner: Learner, world: World) -> None:
        data, spec = settings.data, settings.learner
        task = f"{data.shots}-shot" if data.name == "sinusoid" else f"{data.ways}-way {data.shots}-shot"
        self._title = (
            f"Training {spec.method} ({spec.network}, {sum(p.numel() for p in learner.parameters()):,} parameters) "
            f"on {task} {data.name}: {settings.steps:,} steps of {settings.tasks} tasks"
            + (f" of {data.train_ways} ways" if data.train_ways else "")
            + f" on {world.device}"
            + (f", in {world.size} processes" if world.size > 1 else "")
        )
        self._steps = settings.steps
        self._before: Score | None = None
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

    def began(self, step: int, score: Score | None) -> None:
        note(self._title + (f", from step {step:,}" if step else ""))
        self._before = score
        self._task = self._bar.add_task("", total=self._steps, completed=step)
        self._bar.start()

    def stepped(self, step: int) -> None:
        if (now := time.monotonic()) > self._due:
            self._due = now + _REDRAW_SECONDS
            self._bar.update(self._task, completed=step, refresh=True)

    def logged(self, record: dict[str, Any], score: Score | None) -> None:
        self._bar.update(self._task, description=f"loss {record['loss']:.4g}")
        if score:
            note(f"step {record['step']:>{len(str(self._steps))}}  loss {record['loss']:<9.4g}  validation {score}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def summarise(self, outcome: Outcome) -> None:
        if self._before:
            say(f"Before training: validation {self._before}")
        score = f": validation {outcome.score}" if outcome.score else ""
        say(f"After {outcome.step:,} steps ({outcome.seconds:.1f} s){score}")
