"""`dcn predict`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from dcn_meta.cli.classifier import Backbone, Examples, open_classifier
from dcn_meta.cli.options import Backend, Device, Json, Snapshot
from dcn_meta.cli.terminal import say

_SHOWN = 5


def predict(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="[RUN] IMAGE...", help="A run's folder unless --backbone is given, then the images."),
    ],
    support: Examples,
    backbone: Backbone = None,
    snapshot: Snapshot = None,
    device: Device = "auto",
    backend: Backend = "auto",
    as_json: Json = False,
) -> None:
    """Learn new classes from a few examples, and name images."""
    has_run = paths[0].is_dir() if backbone else not paths[0].is_file()
    run, images = (paths[0], paths[1:]) if has_run else (None, paths)
    if not images and not backbone:
        raise ValueError("name the images after RUN, or give --backbone in its place")
    for image in images:
        if not image.expanduser().exists():
            raise FileNotFoundError(f"{image} does not exist")
    with open_classifier(run, backbone, support, snapshot, device, backend) as classifier:
        probabilities, known = classifier.classify(images)

    answers = []
    for image, row, is_known in zip(images, probabilities.tolist(), known.tolist(), strict=True):
        ranked = sorted(zip(classifier.names, row, strict=True), key=lambda pair: -pair[1])
        answers.append({"file": str(image), "label": ranked[0][0], "known": is_known, "probabilities": dict(ranked)})
        if not as_json:
            likeliest = ", ".join(f"{name} {probability:.1%}" for name, probability in ranked[:_SHOWN])
            say(f"{image}: {likeliest}" if is_known else f"{image}: none of these (nearest: {likeliest})")
    if as_json:
        print(json.dumps(answers, indent=2))
