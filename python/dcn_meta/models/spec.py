"""Everything needed to build a learner again: the part of a run's settings that a checkpoint depends on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from dcn_meta.learners.update_rule import Rates

Method = Literal["dcn", "maml", "leo", "lgm", "proto", "matching"]
Network = Literal["sinusoid", "conv4", "conv6", "densenet", "mlp"]

NETWORKS: dict[Method, tuple[Network, ...]] = {
    "dcn": ("sinusoid", "conv4", "conv6", "densenet", "mlp"),
    "maml": ("sinusoid", "conv4", "mlp"),
    "leo": ("conv4", "conv6", "mlp"),
    "lgm": ("conv4", "mlp"),
    "proto": ("conv4", "mlp"),
    "matching": ("conv4", "mlp"),
}
"""The networks that each method has."""


@dataclass(frozen=True)
class LearnerSpec:
    """A method on a network. A method ignores the fields of the others."""

    method: Method
    network: Network
    """`conv4` is each method's own small convolutional network, `conv6` that of DCN6 and LEO6, and `densenet` the
    miniImageNet DCN. `mlp` takes vectors."""
    input_shape: tuple[int, ...]
    outputs: int
    """The number of ways, or of regression outputs."""

    # DCN, MAML and LEO
    inner_steps: int = 1
    eval_steps: int | None = None
    """Inner steps in evaluation; `inner_steps` if None."""
    inner_lr: float = 0.4
    inner_decay: float = 0.0
    rates: Rates = "fixed"
    """Whether the inner rate and decay are fixed, learned, or learned with the rate kept as a logarithm."""
    inner_clip: float | None = None
    first_order: bool = False
    transductive: bool = False
    """Whether per-task norms use the queries' own moments. It also applies to LGM-Net without `intertask_norm`."""

    # DCN
    choice: bool = True
    last_latent_lr: float | None = None
    """The inner rate of the last DCN layer's codes, if it is not `inner_lr`."""

    # MAML
    last_conv_lr: float | None = None
    """The inner rate of `conv4`'s last filters, if it is not `inner_lr`."""

    # LGM-Net, Matching Networks and Prototypical Networks
    learned_temperature: bool = True
    """If False, there is none, as in their papers."""

    # LGM-Net
    context_encoder: bool = True
    intertask_norm: bool = True
    norm_momentum: float = 0.1
    """How fast the intertask norms' running moments follow. The published 0.01 suits only long runs."""
    weight_samples: int = 0
    """How many sampled sets of weights evaluation averages over; 0 uses the Gaussian's mean."""
