"""Everything needed to build a learner again: the part of a run's settings that a checkpoint depends on."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any

from dcn_meta.learners import Learner
from dcn_meta.models import wide
from dcn_meta.models.methods import METHODS
from dcn_meta.models.methods.base import MethodConfig


def find_method(name: str) -> type[MethodConfig]:
    if name not in METHODS:
        raise ValueError(f"the method must be one of {', '.join(METHODS)}, not {name!r}")
    return METHODS[name]


def networks_of(method: type[MethodConfig]) -> tuple[str, ...]:
    return (*method.networks, "wide") if "mlp" in method.networks else method.networks


def option_names(*configs: type[MethodConfig]) -> list[str]:
    """The options of these methods, or of all."""
    return list(dict.fromkeys(field.name for config in configs or METHODS.values() for field in fields(config)))


@dataclass(frozen=True, init=False)
class LearnerSpec:
    """A method on one of its networks: what `build_learner` takes, and a run's `learner.*` settings.

    Args:
        method: A name in `dcn_meta.models.METHODS`.
        network: `conv4` is each method's own small convolutional network, `conv5` ProtoNet's for drawings, `conv6`
            that of DCN6 and LEO6, `densenet` the miniImageNet DCN, and `sinusoid` the DCN paper's regressor. `mlp`
            takes vectors, and `wide` is `mlp` behind an embedding that trains to classify all the training classes.
        input_shape: The shape of one sample.
        outputs: The number of ways, or of regression outputs.
        classes: The number of training classes, which only `wide` uses.
        config: The method's options, if they do not start from its defaults.
        options: Fields of the method's config, which can also be read from the spec. Those that only other methods
            have are ignored.
    """

    method: str
    network: str
    input_shape: tuple[int, ...]
    outputs: int
    classes: int
    config: MethodConfig

    def __init__(
        self,
        method: str,
        network: str,
        input_shape: tuple[int, ...],
        outputs: int,
        *,
        classes: int = 0,
        config: MethodConfig | None = None,
        **options: Any,
    ) -> None:
        kind = find_method(method)
        if unknown := options.keys() - option_names():
            raise TypeError(f"there is no option {min(unknown)!r}; {method} has {', '.join(option_names(kind))}")
        options = (asdict(config) if config else {}) | options
        config = kind(**{name: options[name] for name in option_names(kind) if name in options})
        vars(self).update(method=method, network=network, config=config)
        vars(self).update(input_shape=input_shape, outputs=outputs, classes=classes)

    def __getattr__(self, name: str) -> Any:
        if name == "config" or name.startswith("_"):  # asked of an empty instance while it is being copied
            raise AttributeError(name)
        return getattr(self.config, name)


def build_learner(spec: LearnerSpec) -> Learner:
    """A newly initialised learner on one of the built-in networks."""
    networks = networks_of(type(spec.config))
    if spec.network not in networks:
        raise ValueError(f"method {spec.method} has no {spec.network} network, only {', '.join(networks)}")
    if not isinstance(spec.outputs, int) or spec.outputs < 1:
        raise ValueError(f"outputs must be a positive int, got {spec.outputs!r}")
    if spec.network == "sinusoid" and (*spec.input_shape, spec.outputs) != (1, 1):
        raise ValueError("the sinusoid network has one input and one output; try mlp")
    if spec.network == "wide":
        if spec.classes < 2:
            raise ValueError(f"the wide network needs the number of training classes, at least 2; got {spec.classes}")
        return wide.behind_embedding(
            spec.config.build("mlp", (wide.FEATURES,), spec.outputs), spec.input_shape, spec.classes
        )
    return spec.config.build(spec.network, spec.input_shape, spec.outputs)
