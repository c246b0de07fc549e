"""A run's settings. A setting's name is its path, as in `optimizer.lr`."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from dcn_meta.models.methods.base import Values
from dcn_meta.models.spec import LearnerSpec, find_method, option_names
from dcn_meta.training.schedule import Fraction, Schedule

Count = Annotated[int, Field(ge=1, le=10**9)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings:
    """Which episodes to draw from a task set."""

    ways: Annotated[int, Field(ge=2, le=10_000)] = 5
    """Classes in a task. Regression ignores it."""
    shots: Annotated[int, Field(ge=1, le=100_000)] = 1
    """Support samples of each class."""
    queries: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Per class; None is the data set's own number."""
    train_ways: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """Those of training tasks, if not `ways`. The learner must take any number."""
    train_queries: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """Those of training tasks, if not `queries`."""
    with_val: bool = False
    """Train on the validation classes too, and so do not validate."""


@dataclass(frozen=True)
class DataSettings(EpisodeSettings):
    """Which episodes to draw and, for `dcn train`, how to open the data. A data set ignores the others' fields."""

    name: Literal["sinusoid", "omniglot", "miniimagenet", "folder", "blobs", "lines", "spirals", "circles"]
    path: str | None = None
    """Where the images are."""

    split: Literal["vinyals", "random", "lake"] = "vinyals"
    """Omniglot: `vinyals`, `random` or `lake`."""
    turn_test: bool = False
    """Omniglot: rotate test characters too."""
    within_alphabet: bool | None = None
    """Omniglot: draw each task from one alphabet. None does so on the `lake` split."""
    resolution: int = 28
    """Omniglot: the side of the images."""
    shift: int = 0
    """Omniglot: move training images by up to this many pixels."""
    distort: float = 0.0
    """Omniglot: turn, shear, stretch and bend training images by up to this share of their size."""
    mirror: bool = False
    """Omniglot: train on mirror images too, as new classes."""
    alphabet_share: Fraction = 0.0
    """Omniglot: the share of training tasks that stay inside one alphabet."""

    augment: bool = False
    """Photographs: augment them in training."""
    rotate: bool = False
    """Folder: train on quarter turns too, as new classes."""
    size: int = 84
    """Folder: the side of the images, without a backbone."""
    backbone: str | None = None
    """Folder: learn on the features of this frozen timm model."""


@dataclass(frozen=True)
class OptimizerSettings:
    """The arguments of `torch.optim.Adam`, and what happens to the meta-gradient first: `clamp`, then `clip_norm`."""

    lr: Positive = 1e-3
    rate_scale: NotNegative = 1.0
    """Learned inner learning rates and decays train at this multiple of `lr`, with no weight decay."""
    amsgrad: bool = False
    beta1: Beta = 0.9
    beta2: Beta = 0.999
    eps: Positive = 1e-8
    weight_decay: NotNegative = 0.0
    clamp: Positive | None = None
    """The limit on each element of the meta-gradient."""
    clip_norm: Positive | None = None
    """The limit on its norm."""
    decoupled: bool = False
    """Whether the weight decay is AdamW's, which shrinks the weights and leaves the gradient alone."""


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    """How any learner trains on any task set."""

    data: EpisodeSettings = field(default_factory=EpisodeSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: Schedule = field(default_factory=Schedule)
    steps: Count = 1000
    """Outer steps."""
    tasks: Annotated[int, Field(ge=1, le=100_000)] = 32
    """Tasks in a step, over all processes."""
    chunks: Count = 1
    """Each process takes its tasks of a step in this many parts."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """For the training episodes and dropout, and under `dcn train` the first weights."""
    bfloat16: bool = False
    """Train under autocast."""

    snapshots: Count = 10
    """How many times to validate and keep the weights, evenly spaced."""
    val_episodes: Annotated[int, Field(ge=0, le=10**9)] | None = None
    """None takes as many as cost about a tenth of the run, and 0 turns validation off."""
    weights: Literal["last", "best"] = "last"
    """Which weights the run stands for: the latest, or the snapshot that validated best."""
    ensemble_steps: tuple[Count, ...] = ()
    """The snapshots of the ensemble, where another run has chosen them."""
    log_every: Count | None = None
    """Steps between lines of metrics. None is a fiftieth of the run, and at most 100."""
    save_seconds: NotNegative = 60.0
    """The checkpoint is renewed at the first logged step after this long."""
    tensorboard: bool = False
    """Write TensorBoard events too."""

    device: str = "auto"
    """`cpu`, `mps`, `cuda` or `cuda:N`. `auto` is the GPU that the learner is on, or any CUDA one, or the CPU."""
    backend: Literal["auto", "reference", "cpu", "triton"] = "auto"
    """`auto`, `reference`, `cpu` or `triton`."""
    capture: bool = False
    """Replay the step without its Python code, which therefore must do the same every time."""

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Raises ValueError, in one line, for the first name or value that is wrong."""
        check_names(values, cls.names())
        return _build(cls, values)

    @classmethod
    def names(cls) -> list[str]:
        return _names(cls)

    @property
    def validates(self) -> bool:
        return not self.data.with_val and self.val_episodes != 0

    def values(self) -> Values:
        return {name.replace(".config.", "."): value for name, value in flatten(dataclasses.asdict(self)).items()}

    def replace(self, changes: Mapping[str, Any]) -> Self:
        return self.of({**self.values(), **changes})


@dataclass(frozen=True, kw_only=True)
class Settings(FitSettings):
    """Those of `dcn train`, which also say how to open the data and build the learner."""

    data: DataSettings
    capture: bool = True
    learner: LearnerSpec
    """Its `input_shape`, `outputs` and `classes` come from the data, and are filled in once that is open."""
    recipe: Literal["default", "paper"] = "default"
    init: str | None = None
    """The run whose weights this one starts from."""


DERIVED: Values = {"learner.input_shape": (), "learner.outputs": 0, "learner.classes": 0}
"""The settings that follow from the data, with the values that they have until it is open."""


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Values:
    values = {}
    for name, value in nested.items():
        values.update(flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return values


def check_names(names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            close = [each for each in known if each.endswith(f".{name}")] or difflib.get_close_matches(name, known)
            raise ValueError(f"there is no setting {name!r}" + (f": did you mean {close[0]}?" if close else ""))


@functools.cache
def _types(group: Any) -> dict[str, Any]:
    hints = get_type_hints(group, include_extras=True)
    return {each.name: hints[each.name] for each in dataclasses.fields(group)}


def _names(group: Any, prefix: str = "") -> list[str]:
    names = []
    for name, kind in _types(group).items():
        if name == "config":  # any method's, so that one command line serves them all
            names += [prefix + option for option in option_names()]
        elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
            names += _names(kind, f"{prefix}{name}.")
        else:
            names.append(prefix + name)
    return names


def _build(group: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    members: dict[str, Any] = {}
    for each in dataclasses.fields(group):
        name, kind = prefix + each.name, _types(group)[each.name]
        if each.name == "config":
            members[each.name] = _build(find_method(members["method"]), values, prefix)
        elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
            members[each.name] = _build(kind, values, f"{name}.")
        elif name in values or name in DERIVED:
            members[each.name] = _checked(name, values.get(name, DERIVED.get(name)), _adapter(group, each.name))
        elif each.default is each.default_factory is dataclasses.MISSING:
            raise ValueError(f"the setting {name} is missing")
    return group(**members)


@functools.cache
def _adapter(group: Any, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_types(group)[name], config=ConfigDict(allow_inf_nan=False))


def _checked(name: str, value: Any, adapter: TypeAdapter[Any]) -> Any:
    text = json.dumps(value, default=_plain)
    try:
        return adapter.validate_json(text, strict=True)
    except ValidationError as error:
        raise ValueError(f"{name} {error.errors()[0]['msg'].removeprefix('Input ')}, not {text}") from None


def _plain(value: Any) -> Any:
    """A NumPy or torch number as Python's, and a path or a device as text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
