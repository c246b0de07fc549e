"""What `dcn predict` and `dcn export` share: the classifier that their options describe."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dcn_meta.cli.options import backend_option

if TYPE_CHECKING:
    from dcn_meta.prediction import Classifier

Examples = Annotated[Path, typer.Option(help="A folder for each class, each with one example or more.")]
Backbone = Annotated[
    str | None, typer.Option(help="A pretrained timm model, such as resnet18.a1_in1k, in place of RUN.")
]


@contextmanager
def open_classifier(
    run: Path | None, backbone: str | None, support: Path, snapshot: str | None, device: str, backend: str
) -> Iterator[Classifier]:
    """The classifier, under its backend."""
    if run is None and not backbone:
        raise ValueError("name a RUN, or a pretrained model as in --backbone resnet18.a1_in1k")
    if run is not None and backbone:
        raise ValueError(f"give a RUN or --backbone, not both ({run} is taken as a run)")
    if run is None and snapshot is not None:
        raise ValueError("--snapshot chooses a run's weights, so it cannot go with --backbone")
    try:
        with backend_option(backend):
            yield _classifier(run, backbone, support, snapshot, device)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        raise ValueError("out of memory: use a smaller backbone, fewer classes or another --device") from error


def _classifier(run: Path | None, backbone: str | None, support: Path, snapshot: str | None, device: str) -> Classifier:
    import torch

    from dcn_meta.data import Preprocess
    from dcn_meta.data.support import stored_support
    from dcn_meta.prediction import Classifier
    from dcn_meta.training.saved import SavedRun
    from dcn_meta.training.world import pick_device

    where = pick_device(device)
    if run is None:
        frozen = Preprocess.for_photos(backbone=backbone)
        return Classifier(stored_support(support, frozen, where), frozen, device=where)
    # An image's answer must not depend on which others are named with it, however the run was trained.
    saved = SavedRun(run, where, {"learner.transductive": False})
    if (preprocess := saved.preprocess) is None:
        raise ValueError(f"{run} was trained on {saved.settings.data.name}, not on images")
    learner = saved.learner(saved.find_snapshot(snapshot))
    examples = stored_support(support, preprocess, where)
    saved.check_ways(learner, len(examples.names))
    torch.manual_seed(0)
    return Classifier(examples, preprocess, learner, where)
