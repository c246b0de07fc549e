"""`dcn plot`."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from dcn_meta.cli.options import Backend, MovedData, Run, backend_option, settings_of
from dcn_meta.cli.terminal import say


def plot(
    run: Run,
    out: Annotated[Path | None, typer.Option(help="The folder for the pictures; by default RUN/plots.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the tasks that are drawn.", min=0)] = 0,
    data: MovedData = None,
    backend: Backend = "auto",
) -> None:
    """Draw a run's learning curves, and what its learner does on test tasks."""
    if find_spec("matplotlib") is None:
        raise ImportError("plots need matplotlib: install dcn-kernels with its `plot` extra")
    from dcn_meta.cli.figures import curves, figures
    from dcn_meta.training.folder import RunFolder
    from dcn_meta.training.saved import SavedRun
    from dcn_meta.training.world import pick_device

    folder = RunFolder(run)
    if folder.read_checkpoint().is_built_in:
        # The queries are a grid here, whose statistics mean nothing.
        saved = SavedRun(run, pick_device("cpu"), {**settings_of({"data": data}), "learner.transductive": False})
        pictures = figures(saved, seed)
    else:
        pictures = iter([("curves", curves(folder.read_metrics(), str(folder.path)))])
    out = out or folder.plots
    with backend_option(backend):
        for name, figure in pictures:
            out.mkdir(parents=True, exist_ok=True)
            figure.savefig(out / f"{name}.png", dpi=120)
            say(out / f"{name}.png")
