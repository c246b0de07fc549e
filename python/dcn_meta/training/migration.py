"""Settings that an earlier release stored, as this one names them. Files and checkpoints both pass through here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

FORMAT = 3

_OFF_IN_FORMAT_1: dict[str, Any] = {
    "data.train_ways": None,
    "data.train_queries": None,
    "data.mirror": False,
    "data.alphabet_share": 0.0,
    "learner.last_conv_lr": None,
}


def migrate(stored: Mapping[str, Any], stored_format: int, method: object = None) -> dict[str, Any]:
    """The same experiment in the present format. `method` is the one that will run, if it is not the stored one.

    A setting that is newer than the format is turned off here, or a recipe would fill it in.
    """
    values = dict(stored)
    if stored_format < 2:
        values = _OFF_IN_FORMAT_1 | values
    if stored_format < 3:
        values.setdefault("learner.codes_only", False)
        if "data.shift" in values:
            values = {"data.distort": 0.0, "data.resolution": 28} | values
        if "optimizer.weight_decay" in values:
            values.setdefault("optimizer.decoupled", False)
        old = {name: values.pop(name) for name in ("learner.last_latent_lr", "learner.last_conv_lr") if name in values}
        is_maml = (method or values.get("learner.method")) == "maml"
        if (own := "learner.last_conv_lr" if is_maml else "learner.last_latent_lr") in old:
            values.setdefault("learner.last_lr", old[own])
    return values
