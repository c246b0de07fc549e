"""Everything needed to build a learner again: the part of a run's settings that a checkpoint depends on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from dcn_meta.learners.update_rule import Rates

Method = Literal["dcn", "maml", "leo", "lgm", "proto", "matching"]
Network = Literal["sinusoid", "conv4", "conv6", "densenet", "mlp"]


@dataclass(frozen=True)
class LearnerSpec:
    """A method on a network. A method ignores the fields of the others."""

    method: Method
    network: Network
    """`conv4` and `conv6` are DCN4 and DCN6, `densenet` is the miniImageNet model, `mlp` takes feature vectors."""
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

    # DCN
    choice: bool = True

    # LGM-Net
    context_encoder: bool = True
    intertask_norm: bool = True
    learned_temperature: bool = True
    weight_samples: int = 0
    """How many sampled sets of weights evaluation averages over; 0 uses the Gaussian's mean."""
