"""`dcn export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from dcn_meta.cli.classifier import Backbone, Examples, open_classifier
from dcn_meta.cli.options import Backend, Device, Snapshot
from dcn_meta.cli.terminal import say


def export(
    support: Examples,
    out: Annotated[Path, typer.Option(help="The file to write: FILE.pt2 for torch, or FILE.onnx.")],
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="The folder that `dcn train --out` wrote.")
    ] = None,
    backbone: Backbone = None,
    snapshot: Snapshot = None,
    device: Device = "auto",
    backend: Backend = "auto",
) -> None:
    """Learn new classes from a few examples, and write a classifier that runs without this package."""
    from dcn_meta import prediction

    out = out.expanduser()
    prediction.check_export(out)
    with open_classifier(run, backbone, support, snapshot, device, backend) as classifier:
        prediction.export(classifier, out)
    say(f"Wrote {out}: {len(classifier.names)} classes, {out.stat().st_size / 1e6:.1f} MB")
