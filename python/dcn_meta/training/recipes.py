"""The settings that each data set and method start from.

A recipe is the rows below whose conditions hold, each written over those before it. A condition sees the user's own
choices and what the earlier rows have set. What no row names has its default in `settings.py` or `LearnerSpec`.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from dcn_meta.data import SYNTHETIC
from dcn_meta.training.settings import Settings, Values, from_values

GRADIENT_METHODS = ("dcn", "maml", "leo")
_METRIC_METHODS = ("lgm", "proto", "matching")
_MAML_ON_PHOTOS = {"learner.inner_steps": 5, "learner.eval_steps": 10, "learner.inner_lr": 0.01}
_TUNED = {"recipe": "default", "data": "omniglot"}
_PHOTOS = ("miniimagenet", "folder")
_NOT_SINUSOID = ("omniglot", *_PHOTOS, *SYNTHETIC)
_CONDITIONS = {
    "recipe": "recipe",
    "data": "data.name",
    "method": "learner.method",
    "network": "learner.network",
    "ways": "data.ways",
    "shots": "data.shots",
    "queries": "data.queries",
    "within_alphabet": "data.within_alphabet",
}


def _from(least: int) -> range:
    return range(least, 2**63)


# fmt: off
_ROWS: list[tuple[Mapping[str, str | Container[Any]], Values]] = [
    # The task, the method and the network, under both recipes.
    ({}, {"recipe": "default", "learner.method": "dcn", "learner.network": "conv4", "data.ways": 5, "data.shots": 1}),
    ({"data": "sinusoid"}, {"learner.network": "sinusoid", "data.shots": 5, "tasks": 25, "learner.eval_steps": 10}),
    ({"data": "sinusoid", "shots": _from(6)}, {"learner.eval_steps": 20}),
    ({"data": "sinusoid", "shots": _from(11)}, {"learner.eval_steps": 30}),
    ({"data": _PHOTOS}, {"data.augment": True, "tasks": 4}),
    ({"data": "miniimagenet"}, {"tasks": 8}),
    ({"data": "miniimagenet", "method": "dcn"}, {"learner.network": "densenet"}),
    ({"data": "folder"}, {"learner.method": "proto"}),
    ({"data": "folder", "backbone": (True,)}, {"learner.network": "mlp", "data.augment": False, "tasks": 16}),
    ({"data": SYNTHETIC}, {"learner.method": "lgm", "learner.network": "mlp", "data.shots": 5}),

    # The published settings and protocols.
    ({"recipe": "paper"}, {"steps": 60_000, "optimizer.lr": 1e-3}),
    ({"recipe": "paper", "data": "omniglot"}, {"data.split": "random", "data.turn_test": True}),
    ({"recipe": "paper", "data": "omniglot", "ways": _from(20)}, {"tasks": 16}),
    ({"recipe": "paper", "data": _NOT_SINUSOID}, {"schedule.stages": 6}),
    ({"recipe": "paper", "method": GRADIENT_METHODS}, {"optimizer.amsgrad": True, "optimizer.clamp": 10.0}),
    ({"recipe": "paper", "data": "sinusoid"}, {"learner.inner_steps": 2, "learner.inner_lr": 0.01}),
    ({"recipe": "paper", "data": _NOT_SINUSOID, "method": GRADIENT_METHODS}, {
        "learner.inner_steps": 1, "learner.inner_lr": 0.4, "learner.transductive": True, "optimizer.rate_scale": 0.1,
    }),
    ({"recipe": "paper", "data": _NOT_SINUSOID, "method": ("dcn", "leo")}, {
        "learner.rates": "learned", "learner.inner_decay": 0.4,
    }),
    ({"recipe": "paper", "data": "miniimagenet", "method": GRADIENT_METHODS}, {
        "steps": 40_000, "snapshots": 20, "optimizer.weight_decay": 1.5e-4,
        "schedule.stages": 4, "schedule.cycles_from": 0.5, "schedule.cycles": 10,
    }),
    ({"recipe": "paper", "data": "miniimagenet", "method": ("dcn", "leo")}, {
        "learner.inner_steps": 3, "learner.inner_decay": 0.004, "learner.inner_clip": 1.0,
    }),
    ({"recipe": "paper", "method": _METRIC_METHODS}, {"learner.learned_temperature": False}),
    ({"recipe": "paper", "data": _PHOTOS, "method": "maml", "network": "conv4"}, _MAML_ON_PHOTOS),
    ({"recipe": "paper", "method": "lgm"}, {
        "steps": 120_000, "tasks": 32, "learner.norm_momentum": 0.01,
        "schedule.stages": 80, "schedule.decay": 0.9, "schedule.floor": 1e-3,
    }),

    # The defaults.
    ({"recipe": "default"}, {"steps": 5000, "optimizer.lr": 3e-3, "schedule.linear_from": 0.5}),
    ({"recipe": "default", "method": GRADIENT_METHODS}, {
        "learner.rates": "log", "learner.inner_steps": 1, "learner.inner_lr": 0.4, "optimizer.clip_norm": 1.0,
    }),
    ({"recipe": "default", "method": ("maml", *_METRIC_METHODS)}, {"optimizer.lr": 1e-3}),
    ({"recipe": "default", "network": "mlp"}, {"learner.inner_steps": 2}),
    ({"recipe": "default", "data": _PHOTOS, "method": "maml", "network": "conv4"}, _MAML_ON_PHOTOS),
    ({"recipe": "default", "data": "sinusoid"}, {
        "steps": 16_000, "optimizer.lr": 5e-3, "learner.inner_steps": 5, "learner.inner_lr": 0.003,
    }),
    ({"recipe": "default", "data": _PHOTOS}, {"optimizer.lr": 1e-3}),
    ({"recipe": "default", "data": "miniimagenet"}, {"steps": 40_000, "optimizer.weight_decay": 1.5e-4}),
    ({"recipe": "default", "network": "densenet"}, {
        "learner.inner_steps": 3, "learner.inner_lr": 0.1, "learner.inner_clip": 1.0,
    }),
    # A user's few dozen classes are soon overfitted, above all on a backbone's features.
    ({"recipe": "default", "data": "folder"}, {"steps": 1000, "weights": "best"}),
    ({"recipe": "default", "data": "folder", "backbone": (True,)}, {"steps": 300, "optimizer.lr": 3e-4}),
    ({"recipe": "default", "data": SYNTHETIC}, {"steps": 3000}),

    # The defaults on Omniglot. Easy tasks soon give no gradient, so every method trains on harder ones: an inner loop
    # on characters of one alphabet, and the others on more ways.
    (_TUNED, {"steps": 8700, "tasks": 8, "optimizer.lr": 3e-3, "data.shift": 2, "data.mirror": True}),
    ({**_TUNED, "shots": (1,), "queries": (None,)}, {"data.train_queries": 2}),
    ({**_TUNED, "method": GRADIENT_METHODS}, {"data.alphabet_share": 0.5, "optimizer.rate_scale": 3.0}),
    ({**_TUNED, "method": GRADIENT_METHODS, "ways": range(10), "shots": (1,)}, {"tasks": 16}),
    ({**_TUNED, "method": GRADIENT_METHODS, "ways": range(10), "shots": (1,), "queries": (None,)}, {
        "data.train_queries": 3,
    }),
    ({**_TUNED, "method": _METRIC_METHODS}, {"tasks": 4}),
    ({**_TUNED, "method": _METRIC_METHODS, "ways": range(20), "within_alphabet": (None, False)}, {
        "data.train_ways": 20,
    }),
    ({**_TUNED, "method": _METRIC_METHODS, "ways": range(60), "within_alphabet": (None, False), "shots": (1,)}, {
        "data.train_ways": 60,
    }),
    # DCN and MAML learn fastest when they adapt mostly their last convolution. The gradients of DCN's codes are small,
    # and shrink with the ways.
    ({**_TUNED, "method": "dcn"}, {"optimizer.lr": 7e-3, "learner.inner_lr": 0.2, "learner.last_latent_lr": 15.0}),
    ({**_TUNED, "method": "dcn", "ways": _from(10)}, {"learner.last_latent_lr": 40.0}),
    ({**_TUNED, "method": "maml"}, {"learner.inner_lr": 0.1, "learner.last_conv_lr": 4.0}),
    ({**_TUNED, "method": "leo"}, {"learner.inner_steps": 3, "learner.inner_decay": 0.4}),
    ({**_TUNED, "method": "lgm"}, {"optimizer.lr": 1e-3}),
]
# fmt: on


def resolve(chosen: Mapping[str, Any]) -> Settings:
    """The settings of `chosen["recipe"]` for `chosen["data.name"]`, with every chosen value in place of its own."""
    if "data.name" not in chosen:
        raise ValueError("name a data set, as in `dcn train sinusoid`, or give a settings file that has data.name")
    from_values({**_ROWS[0][1], **chosen})  # so that the conditions see only values of the right type
    values = dict(chosen)
    for conditions, row in _ROWS:
        facts = {fact: values.get(name) for fact, name in _CONDITIONS.items()}
        facts["backbone"] = bool(values.get("data.backbone"))
        if all(facts[fact] in ((want,) if isinstance(want, str) else want) for fact, want in conditions.items()):
            values |= {**row, **chosen}
    return from_values(values)
