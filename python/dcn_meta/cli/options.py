"""Options that several commands share, and the setting that each option stands for."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder that `dcn train --out` wrote.")]
Device = Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")]
Backend = Annotated[str, typer.Option(help="auto, reference, cpu or triton.")]
MovedData = Annotated[Path | None, typer.Option(help="Where the run's data is now, if it has moved.")]
Snapshot = Annotated[str | None, typer.Option(help="Which weights: a snapshot's step, best in validation, or last.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_SETTINGS = {
    "dataset": "data.name",
    "data": "data.path",
    "lr": "optimizer.lr",
    **{name: f"data.{name}" for name in ("ways", "shots", "queries", "split", "size", "backbone", "augment", "shift")},
    **{name: f"data.{name}" for name in ("turn_test", "within_alphabet", "mirror", "train_ways", "train_queries")},
    **{name: f"data.{name}" for name in ("distort", "rotate")},
    **{name: f"learner.{name}" for name in ("method", "inner_steps", "eval_steps", "inner_lr", "rates", "first_order")},
    **{name: f"learner.{name}" for name in ("transductive", "choice", "context_encoder", "intertask_norm")},
    "weight_samples": "learner.weight_samples",
    **{name: name for name in ("recipe", "steps", "tasks", "chunks", "seed", "bfloat16", "snapshots", "log_every")},
    **{name: name for name in ("tensorboard", "device", "backend", "capture", "init")},
}


def settings_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the given options name."""
    values = {_SETTINGS[name]: value for name, value in options.items() if name in _SETTINGS and value is not None}
    return with_absolute_paths(values)


def with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    """So that the run's settings hold in any working directory."""
    paths = {name: path for name in ("data.path", "init") if isinstance(path := values.get(name), str | Path)}
    return values | {name: os.path.abspath(os.path.expanduser(path)) for name, path in paths.items()}


@contextmanager
def backend_option(name: str) -> Iterator[None]:
    """`use_backend`, with a missing backend as a fault in the input."""
    import dcn_kernels as dk

    with ExitStack() as stack:
        try:
            stack.enter_context(dk.use_backend(name))
        except RuntimeError as error:
            raise ValueError(str(error)) from error
        yield
