"""The pictures of `dcn plot`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dcn_meta import models
from dcn_meta.cli.terminal import printable
from dcn_meta.data import SYNTHETIC, Episodes
from dcn_meta.learners.inner_loop import InnerLoopLearner
from dcn_meta.training.saved import SavedRun

_TASKS = 4
_CHOICE_TASKS = 24
_GRID = 120


def figures(saved: SavedRun, seed: int) -> Iterator[tuple[str, Figure]]:
    """Each picture that suits the run, by name."""
    name, spec = saved.settings.data.name, saved.settings.learner
    yield "curves", curves(saved.folder.read_metrics(), str(saved.folder.path))
    learner = saved.learner(saved.find_snapshot())
    torch.manual_seed(seed)
    if name == "sinusoid":
        yield "fits", fits(learner, saved.episodes("test", seed))
    if name in SYNTHETIC:
        trained = "generated weights" if spec.method == "lgm" else "meta-trained"
        learners = {"random weights": models.build_learner(spec).eval(), trained: learner}
        yield "boundaries", boundaries(learners, saved.episodes("test", seed).batch(0, _TASKS))
    if spec.method == "dcn" and spec.choice:
        yield "choices", choices(learner, saved.episodes("test", seed).batch(0, _CHOICE_TASKS))


def _panels(rows: int, columns: int, width: float, height: float, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **shared)


def curves(records: list[dict[str, Any]], title: str) -> Figure:
    """The training loss, and the validation score with its 95% interval."""

    def column(name: str, rows: list[dict[str, Any]]) -> np.ndarray:
        return np.array([row[name] for row in rows], dtype=float)

    validated = [record for record in records if "val_ci95" in record]
    figure, (axes,) = _panels(1, 1 + bool(validated), 5.5, 3.8, sharex=True)
    figure.suptitle(printable(title), parse_math=False, usetex=False)
    axes[0].plot(column("step", records), column("loss", records), marker="." if len(records) < 20 else "")
    axes[0].set(yscale="log", ylabel="training loss")
    if validated:
        key = "val_accuracy" if "val_accuracy" in validated[0] else "val_mse"
        axes[1].errorbar(
            *(column(name, validated) for name in ("step", key, "val_ci95")), fmt="o-", color="C1", capsize=3
        )
        if key == "val_accuracy":
            axes[1].set(ylabel="validation accuracy")
            axes[1].yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes[1].set(yscale="log", ylabel="validation mean squared error")
    for panel in axes:
        panel.set(xlabel="step")
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        panel.grid(alpha=0.3)
    return figure


@torch.no_grad()
def fits(learner: Any, source: Any) -> Figure:
    """Sine waves, and the learner's function before and after it adapts to a few points of each."""
    batch, x = source.batch(0, _TASKS), torch.linspace(-5, 5, 200)
    grid = x.repeat(_TASKS, 1)[..., None]
    before = None
    if isinstance(learner, InnerLoopLearner):
        before = learner.predict(learner.adapt(batch.support_x, batch.support_y, steps=0), grid)[..., 0]
    after = learner(batch.support_x, batch.support_y, grid)[..., 0]
    truth = source.curves(0, _TASKS, x)
    figure, (axes,) = _panels(1, _TASKS, 3.1, 3.2, sharey=True)
    for task, panel in enumerate(axes):
        panel.plot(x, truth[task], color="0.75", linewidth=4, label="true function")
        if before is not None:
            panel.plot(x, before[task], "--", color="C1", label="before adaptation")
        panel.plot(x, after[task], color="C0", label="after adaptation")
        panel.plot(batch.support_x[task, :, 0], batch.support_y[task, :, 0], "ko", markersize=5, label="support set")
        panel.set(ylim=(-5.5, 5.5), xlabel="x", title=f"error {(after[task] - truth[task]).square().mean():.2g}")
    axes[0].set(ylabel="y")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


@torch.no_grad()
def boundaries(learners: dict[str, Any], batch: Episodes) -> Figure:
    """The class that each learner gives to every point of the plane: a row for each learner, a column for each task."""
    reach = 1.05 * float(torch.cat((batch.support_x, batch.query_x), 1).abs().max())
    side = torch.linspace(-reach, reach, _GRID)
    grid = torch.cartesian_prod(side, side).repeat(len(batch), 1, 1)
    ways = int(batch.support_y.max()) + 1
    colours = mpl.colormaps["tab10"](range(ways)) if ways <= 10 else mpl.colormaps["turbo"](np.linspace(0, 1, ways))
    figure, axes = _panels(len(learners), len(batch), 2.9, 3.2)
    for row, (name, learner) in zip(axes, learners.items(), strict=True):
        state = learner.adapt(batch.support_x, batch.support_y)
        regions = torch.cat([learner.predict(state, part).argmax(-1) for part in grid.split(1024, 1)], 1)
        accuracy = (learner.predict(state, batch.query_x).argmax(-1) == batch.query_y).float().mean(1)
        for task, panel in enumerate(row):
            image = colours[regions[task].view(_GRID, _GRID).T.numpy()]
            panel.imshow(image, origin="lower", extent=(-reach, reach, -reach, reach), alpha=0.25)
            panel.scatter(*batch.query_x[task].numpy().T, c=colours[batch.query_y[task].numpy()], s=8)
            panel.scatter(
                *batch.support_x[task].numpy().T, c=colours[batch.support_y[task].numpy()], s=35, edgecolors="k"
            )
            panel.set(xticks=[], yticks=[], title=f"accuracy {accuracy[task]:.0%}")
        row[0].set(ylabel=name)
    figure.supxlabel("ringed points are the support set, small ones the queries", fontsize="medium")
    return figure


@torch.no_grad()
def choices(learner: Any, batch: Episodes) -> Figure:
    """For each DCN layer, the weight that each task gives to each decoder head."""
    states = [learner.adapt(batch[task].support_x, batch[task].support_y).choices for task in range(len(batch))]
    figure, (axes,) = _panels(1, len(states[0]), 5, 4.5, sharey=True)
    for panel, layer in zip(axes, states[0], strict=True):
        weights = torch.cat([state[layer] for state in states]).mean(1)
        figure.colorbar(
            panel.imshow(weights.numpy(), aspect="auto", cmap="viridis"), label="weight, mean over kernel positions"
        )
        panel.set(xlabel="decoder head")
        panel.set_title(f"layer {printable(layer)}", parse_math=False)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[0].set(ylabel="task")
    return figure
