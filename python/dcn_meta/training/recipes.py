"""The settings that a run starts from: its data set's, which are here, and over them its method's.

Each method has its recipes in its own file under `models/methods/`. What neither names has its default in
`settings.py` or in the method's config.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dcn_meta.data import SYNTHETIC
from dcn_meta.models.methods.base import Experiment, Values
from dcn_meta.models.spec import find_method, networks_of
from dcn_meta.training.settings import DataSettings, Settings

_BATCH_IMAGES, _MOST_EPOCHS = 120, 30
_LEAST_STEPS, _MOST_STEPS = 200, 3000
_ADAMW: Values = {
    "optimizer.lr": 3e-3,
    "optimizer.weight_decay": 0.05,
    "optimizer.decoupled": True,
    "schedule.warmup": 0.05,
    "schedule.linear_from": 0.1,
}


def resolve(chosen: Mapping[str, Any]) -> Settings:
    """The settings of `chosen["recipe"]` for `chosen["data.name"]`, with every chosen value in place of its own."""
    if "data.name" not in chosen:
        raise ValueError("name a data set, as in `dcn train sinusoid`, or give a settings file that has data.name")
    name = chosen["data.name"]
    kind: Any = "synthetic" if name in SYNTHETIC else name
    task = _task(kind, chosen)
    settings = Settings.of({**task, **chosen})  # so that the recipes see only values of the right type
    data, method = settings.data, find_method(settings.learner.method)
    network = chosen.get("learner.network", _usual_network(kind, settings))
    experiment = Experiment(kind, network, data.ways, data.shots, data.queries, bool(data.within_alphabet))
    if settings.recipe == "paper":
        recipe = _paper_recipe(data) | method.paper_recipe(experiment)
    else:
        recipe = _default_recipe(data) | method.default_recipe(experiment)
        if network == "wide":
            recipe |= _classifier_recipe(data)
        if (kind, network) == ("omniglot", "conv5"):
            recipe |= _within_alphabet_recipe(data)
    return Settings.of({**task, "learner.network": network, **recipe, **chosen})


def _task(kind: object, chosen: Mapping[str, Any]) -> Values:
    """The usual task, method and network."""
    is_lake = (chosen.get("data.split"), chosen.get("recipe", "default")) == ("lake", "default")
    match kind:
        case "sinusoid":
            return {"learner.method": "dcn", "learner.network": "sinusoid", "data.shots": 5, "tasks": 25}
        case "miniimagenet":
            return {"learner.method": "dcn", "learner.network": "conv4", "data.augment": True, "tasks": 8}
        case "folder" if chosen.get("data.backbone"):
            return {"learner.method": "proto", "learner.network": "mlp", "tasks": 16}
        case "folder":
            return {"learner.method": "proto", "learner.network": "conv4", "data.augment": True, "tasks": 4}
        case "synthetic":
            return {"learner.method": "lgm", "learner.network": "mlp", "data.shots": 5}
        case "omniglot" if is_lake and chosen.get("learner.network", "conv5") == "conv5":
            return {"learner.method": "proto", "learner.network": "conv4"}
        case _:
            return {"learner.method": "dcn", "learner.network": "conv4"}


def _usual_network(kind: str, settings: Settings) -> str:
    data, method = settings.data, find_method(settings.learner.method)
    if settings.recipe == "default":
        if kind == "folder" and not data.backbone and "wide" in networks_of(method):
            return "wide"
        if (kind, data.split) == ("omniglot", "lake") and "conv5" in method.networks:
            return "conv5"
    return method.own_networks.get(kind, settings.learner.network)


def _default_recipe(data: DataSettings) -> Values:
    values: Values
    match data.name:
        case "sinusoid":
            # Early steps on the noisy gradient of a few queries can kill most of a layer's ReLUs, for good.
            values = {"steps": 25_000, "optimizer.lr": 5e-3, "optimizer.beta2": 0.99, "schedule.warmup": 0.02}
            values["data.train_queries"] = None if data.queries else 40
        case "omniglot":
            values = {"steps": 8700, "tasks": 8, "optimizer.lr": 3e-3, "data.shift": 2, "data.mirror": True}
            if data.shots == 1 and data.queries is None:
                values["data.train_queries"] = 2
        case "miniimagenet":
            values = {"steps": 40_000, "optimizer.lr": 1e-3, "optimizer.weight_decay": 1.5e-4}
        # A user's few dozen classes are soon overfitted, above all on a backbone's features.
        case "folder" if data.backbone:
            values = {"steps": 300, "optimizer.lr": 3e-4, "weights": "best"}
        case "folder":
            values = {"steps": 1000, "optimizer.lr": 1e-3, "weights": "best"}
        case _:
            values = {"steps": 3000, "optimizer.lr": 1e-3}
    return values | {"schedule.linear_from": 0.5}


def _classifier_recipe(data: DataSettings) -> Values:
    """For the `wide` network, whose embedding learns best from many classes in a step, with few images of each."""
    tasks = max(2, round(_BATCH_IMAGES / (data.ways * (data.shots + 1))))
    values = {"steps": _MOST_STEPS, "tasks": tasks, "data.train_ways": None, "data.train_queries": 1, "weights": "last"}
    return values | _ADAMW | {"learner.eval_steps": 10}


def _within_alphabet_recipe(data: DataSettings) -> Values:
    """For the `conv5` network, which overfits Omniglot unless the drawings are distorted.

    It trains on all 30 background alphabets, as the published results do.
    """
    images = {"data.resolution": 56, "data.distort": 0.2, "data.shift": 0}
    tasks = {"tasks": 4, "data.train_ways": 20 if data.ways < 20 else None, "data.alphabet_share": 0.75}
    return {"steps": 20_000, "data.with_val": True, **tasks, **images, **_ADAMW}


def steps_for(settings: Settings, images: int) -> int:
    """The recipe's steps, or fewer where they would pass over a small folder's training images too often."""
    if (settings.recipe, settings.data.name, settings.learner.network) != ("default", "folder", "wide"):
        return settings.steps
    return min(settings.steps, max(_LEAST_STEPS, _MOST_EPOCHS * images // _BATCH_IMAGES))


def _paper_recipe(data: DataSettings) -> Values:
    """The DCN paper's run and protocols."""
    values: Values = {"steps": 60_000, "optimizer.lr": 1e-3, "schedule.stages": 1 if data.name == "sinusoid" else 6}
    if data.name == "omniglot":
        values |= {"data.split": "random", "data.turn_test": True, "tasks": 32 if data.ways < 20 else 16}
    return values
