"""`dcn predict`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from dcn_meta.cli.options import Backend, Device, Json, Run, Snapshot, backend_option
from dcn_meta.cli.terminal import say

_BATCH = 64
_SHOWN = 5


def predict(
    run: Run,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="The images to name.")],
    support: Annotated[Path, typer.Option(help="A folder for each class, each with one example or more.")],
    snapshot: Snapshot = None,
    device: Device = "auto",
    backend: Backend = "auto",
    as_json: Json = False,
) -> None:
    """Learn new classes from a few examples, and name images."""
    import torch

    from dcn_meta import data
    from dcn_meta.training.saved import SavedRun
    from dcn_meta.training.world import pick_device

    # An image's answer must not depend on which others are named with it, however the run was trained.
    saved = SavedRun(run, pick_device(device), {"learner.transductive": False})
    if (preprocess := saved.preprocess) is None:
        raise ValueError(f"{run} was trained on {saved.settings.data.name}, not on images")
    learner = saved.learner(saved.find_snapshot(snapshot))
    examples = data.load_support(support, preprocess, saved.device)
    saved.check_ways(learner, len(examples.names))

    batches = []
    with backend_option(backend), torch.no_grad():
        torch.manual_seed(0)
        state = learner.adapt(examples.x[None], examples.y[None])
        for start in range(0, len(images), _BATCH):
            queries = data.load_images(images[start : start + _BATCH], preprocess, saved.device)
            batches.append(learner.predict(state, queries[None])[0].double().softmax(-1))
    probabilities = torch.cat(batches)
    if not probabilities.isfinite().all():
        raise FloatingPointError(f"adapting to {support} diverged: the outputs are not finite")

    answers = []
    for image, row in zip(images, probabilities.tolist(), strict=True):
        ranked = sorted(zip(examples.names, row, strict=True), key=lambda pair: -pair[1])
        answers.append({"file": str(image), "label": ranked[0][0], "probabilities": dict(ranked)})
        if not as_json:
            say(f"{image}: " + ", ".join(f"{name} {probability:.1%}" for name, probability in ranked[:_SHOWN]))
    if as_json:
        print(json.dumps(answers, indent=2))
