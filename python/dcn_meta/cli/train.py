"""The options of `dcn train`. Each defaults to None, which leaves the setting to the recipe."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer


def _panel(title: str) -> Any:
    return lambda text, *names, **more: typer.Option(*names, help=text, rich_help_panel=title, **more)


_data, _learner, _training, _run = map(_panel, ("Episodes", "Learner", "Training", "Run"))


def train(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder for the run.")],
    dataset: Annotated[
        str | None, typer.Argument(help="sinusoid, omniglot, miniimagenet, folder, blobs, lines, spirals or circles.")
    ] = None,
    recipe: Annotated[str | None, typer.Option(help="default, or paper for the published settings.")] = None,
    config: Annotated[Path | None, typer.Option(help="A settings file, such as a run's settings.json.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Any setting, as in optimizer.eps=1e-6.")
    ] = None,
    data: Annotated[Path | None, _data("Where the images are. Omniglot is downloaded without it.")] = None,
    ways: Annotated[int | None, _data("Classes in a task.")] = None,
    shots: Annotated[int | None, _data("Support samples of each class.")] = None,
    queries: Annotated[int | None, _data("Queries of each class.")] = None,
    train_ways: Annotated[int | None, _data("Classes in a training task, for lgm, proto and matching.")] = None,
    train_queries: Annotated[int | None, _data("Queries of each class in a training task.")] = None,
    split: Annotated[str | None, _data("Omniglot: vinyals, random or lake.")] = None,
    turn_test: Annotated[bool | None, _data("Omniglot: rotate test characters too.", "--turn-test/--upright")] = None,
    shift: Annotated[int | None, _data("Omniglot: move training images by up to this many pixels.")] = None,
    distort: Annotated[float | None, _data("Omniglot: turn, stretch and bend them by up to this share.")] = None,
    mirror: Annotated[bool | None, _data("Omniglot: train on mirror images too, as new classes.")] = None,
    backbone: Annotated[str | None, _data("Folder: learn on the features of this frozen timm model.")] = None,
    size: Annotated[int | None, _data("Folder: the side of the images, without a backbone.")] = None,
    augment: Annotated[bool | None, _data("Photographs: augment them in training.")] = None,
    rotate: Annotated[bool | None, _data("Folder: train on quarter turns too, as new classes.")] = None,
    method: Annotated[str | None, _learner("Such as dcn, maml, leo, lgm, proto or matching.")] = None,
    model: Annotated[
        str | None, _learner("dcn4, dcn6, leo4, leo6, conv4, conv5, conv6, wide, densenet, mlp or sinusoid.")
    ] = None,
    inner_steps: Annotated[int | None, _learner("Inner steps in training.")] = None,
    eval_steps: Annotated[int | None, _learner("Inner steps in evaluation.")] = None,
    inner_lr: Annotated[float | None, _learner("The inner learning rate, or where a learned one starts.")] = None,
    rates: Annotated[str | None, _learner("Inner learning rates: fixed, learned or log.")] = None,
    first_order: Annotated[bool | None, _learner("Drop second derivatives.", "--first-order/--second-order")] = None,
    transductive: Annotated[bool | None, _learner("Normalise queries together, as the papers do.")] = None,
    choice: Annotated[bool | None, _learner("DCN: route among decoder heads.")] = None,
    context_encoder: Annotated[bool | None, _learner("LGM-Net: generate weights from the support set.")] = None,
    intertask_norm: Annotated[bool | None, _learner("LGM-Net: normalise across a batch's tasks.")] = None,
    steps: Annotated[int | None, _training("Outer steps. The schedule scales with them.")] = None,
    tasks: Annotated[int | None, _training("Tasks in a step, over all processes.")] = None,
    chunks: Annotated[int | None, _training("Take a step's tasks in this many parts, to save memory.")] = None,
    lr: Annotated[float | None, _training("The outer learning rate.")] = None,
    seed: Annotated[int | None, _training("For the weights and the training episodes.")] = None,
    bfloat16: Annotated[bool | None, _training("Train under autocast.", "--bfloat16/--float32")] = None,
    init: Annotated[
        Path | None, _training("Start from RUN's weights, as for other shots, ways or data.", metavar="RUN")
    ] = None,
    with_val: Annotated[
        Path | None, _training("Repeat RUN on training plus validation classes, with its ensemble.", metavar="RUN")
    ] = None,
    device: Annotated[str | None, _run("auto, cpu, mps, cuda or cuda:N.")] = None,
    backend: Annotated[str | None, _run("auto, reference, cpu or triton.")] = None,
    capture: Annotated[bool | None, _run("Record the step once and replay it; a CUDA graph on a GPU.")] = None,
    log_every: Annotated[int | None, _run("Steps between lines of metrics.jsonl.")] = None,
    snapshots: Annotated[int | None, _run("How many times to validate and keep the weights.")] = None,
    tensorboard: Annotated[bool | None, _run("Write TensorBoard events too.")] = None,
    stop_at: Annotated[int | None, _run("Save and stop after this step, to resume later.", min=1)] = None,
    resume: Annotated[bool, _run("Go on with the run in --out.", "--resume")] = False,
    overwrite: Annotated[bool, _run("Replace the run in --out.", "--overwrite")] = False,
) -> None:
    """Meta-train a learner. What the options leave open comes from the recipe."""
    from dcn_meta.cli.launch import launch

    launch(context.params)
