"""A run's settings, and the file that holds them. A setting's name is its path, as in `optimizer.lr`."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from dcn_meta.models.spec import LearnerSpec
from dcn_meta.training.schedule import Fraction, Schedule

FORMAT = 2
_NEW_IN_FORMAT_2: dict[str, Any] = {
    **dict.fromkeys(("data.train_ways", "data.train_queries", "learner.last_conv_lr")),
    "data.mirror": False,
    "data.alphabet_share": 0.0,
}
"""Each with the value that turns it off."""

Count = Annotated[int, Field(ge=1, le=10**9)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Values = dict[str, Any]
"""Settings by their dotted names."""


@dataclass(frozen=True)
class DataSettings:
    """Which episodes to draw. A data set ignores the fields of the others."""

    name: Literal["sinusoid", "omniglot", "miniimagenet", "folder", "blobs", "lines", "spirals", "circles"]
    path: str | None = None
    ways: Annotated[int, Field(ge=2, le=10_000)] = 5
    shots: Annotated[int, Field(ge=1, le=100_000)] = 1
    queries: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Per class; None is the data set's own number."""
    train_ways: Annotated[int, Field(ge=2, le=10_000)] | None = None
    train_queries: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Those of training episodes, if they are not `ways` and `queries`."""
    with_val: bool = False
    """Train on the validation classes too, and so do not validate."""

    # Omniglot
    split: Literal["vinyals", "random", "lake"] = "vinyals"
    turn_test: bool = False
    within_alphabet: bool | None = None
    shift: int = 0
    mirror: bool = False
    alphabet_share: Fraction = 0.0

    # miniImageNet and folders
    augment: bool = False
    size: int = 84
    backbone: str | None = None


@dataclass(frozen=True)
class OptimizerSettings:
    """Adam, and what happens to the meta-gradient before it: first `clamp`, then `clip_norm`."""

    lr: Positive = 1e-3
    rate_scale: NotNegative = 1.0
    """Learned inner rates and decays train at this multiple of `lr`, with no weight decay."""
    amsgrad: bool = False
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    eps: Positive = 1e-8
    weight_decay: NotNegative = 0.0
    clamp: Positive | None = None
    clip_norm: Positive | None = None


@dataclass(frozen=True)
class Settings:
    """All that decides a run. `dcn_meta.training.recipes.resolve` makes one from a recipe and changes to it."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)

    data: DataSettings
    learner: LearnerSpec
    """Its `input_shape` and `outputs` come from the data, and are filled in once that is open."""
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: Schedule = field(default_factory=Schedule)
    recipe: Literal["default", "paper"] = "default"
    steps: Count = 1000
    tasks: Annotated[int, Field(ge=1, le=100_000)] = 32
    chunks: Count = 1
    """Each process takes its tasks of a step in this many parts."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    bfloat16: bool = False

    snapshots: Count = 10
    """How many times to validate and keep the weights, evenly spaced."""
    val_episodes: Count | None = None
    """None takes as many as cost about a tenth of the run."""
    weights: Literal["last", "best"] = "last"
    """Which weights the run stands for: the latest, or the snapshot that validated best."""
    ensemble_steps: tuple[Count, ...] = ()
    """The snapshots of the ensemble, where another run has chosen them."""
    log_every: Count | None = None
    save_seconds: NotNegative = 60.0
    tensorboard: bool = False

    device: str = "auto"
    backend: Literal["auto", "reference", "cpu", "triton"] = "auto"
    capture: bool = True

    def values(self) -> Values:
        return _flatten(dataclasses.asdict(self))

    def replace(self, changes: Mapping[str, Any]) -> Settings:
        return from_values({**self.values(), **changes})

    def to_text(self) -> str:
        """The settings file. It leaves out what follows from the data."""
        values = {name: value for name, value in self.values().items() if name not in DERIVED}
        return json.dumps({"format": FORMAT, **_nest(values)}, indent=2) + "\n"


DERIVED: Values = {"learner.input_shape": (), "learner.outputs": 0}
"""The settings that follow from the data, with the values that they have until it is open."""

_ADAPTER = TypeAdapter(Settings)


def _flatten(nested: Mapping[str, Any], prefix: str = "") -> Values:
    values = {}
    for name, value in nested.items():
        values.update(_flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return values


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in values.items():
        group, _, leaf = name.rpartition(".")
        (nested.setdefault(group, {}) if group else nested)[leaf] = value
    return nested


_NAMES = list(Settings(DataSettings("sinusoid"), LearnerSpec("dcn", "sinusoid", (), 0)).values())


def from_values(values: Mapping[str, Any]) -> Settings:
    """Raises ValueError, in one line, for the first name or value that is wrong."""
    for name in values:
        if name not in _NAMES:
            close = [known for known in _NAMES if known.endswith(f".{name}")] or difflib.get_close_matches(name, _NAMES)
            raise ValueError(f"there is no setting {name!r}" + (f": did you mean {close[0]}?" if close else ""))
    try:
        return _ADAPTER.validate_json(json.dumps(_nest({**DERIVED, **values}), default=os.fspath), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise ValueError(f"the setting {name} is missing") from None
        message = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
        value = f", not {json.dumps(first['input'])}" if name in values else ""
        raise ValueError(f"{name} {message}{value}") from None


def read_values(path: Path) -> Values:
    """The settings that a file names, which need not be all of them."""
    try:
        nested = json.loads(path.read_bytes(), object_pairs_hook=_unique)
    except ValueError as error:
        raise ValueError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(nested, dict):
        raise ValueError(f"{path} must hold one JSON object, as a run's settings.json does")
    if (found := nested.pop("format", FORMAT)) not in range(1, FORMAT + 1):
        raise ValueError(f"{path} has format {found!r}, but this release needs a whole number up to {FORMAT}")
    # The recipe must not fill in what did not exist when the file was written, or it would be another experiment.
    return (_NEW_IN_FORMAT_2 if found == 1 else {}) | _flatten(nested)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"{name!r} is given twice")
        members[name] = value
    return members
