"""From a support set to the codes of generated layers: what LGM-Net and LEO share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels.nn import GeneratedLayer, Weights
from dcn_meta.learners.inputs import Tasks


def generated_layers(net: nn.Module) -> dict[str, GeneratedLayer]:
    """The network's generated layers by name. Raises if it has none."""
    layers = {name: module for name, module in net.named_modules() if isinstance(module, GeneratedLayer)}
    if not layers:
        raise ValueError("the network has no GeneratedLinear or GeneratedConv2d layer")
    return layers


def lent(generated: Mapping[str, Weights]) -> dict[str, Any]:
    """Generated layers' weights, under the names by which the layers take them."""
    return {
        f"{name}.{slot}": x for name, each in generated.items() for slot, x in zip(("tiles", "bias"), each, strict=True)
    }


def gaussian(encoded: Tasks, code_size: int) -> tuple[Tensor, Tensor]:
    """The two halves `[T, code_size]` of an encoder's output, averaged over each task's samples."""
    first = encoded[0] if isinstance(encoded, Tensor | list) else encoded
    if not isinstance(first, Tensor) or first.shape[1:] != (2 * code_size,):
        got = list(first.shape) if isinstance(first, Tensor) else type(first).__name__
        raise ValueError(
            f"an encoder must return [samples, {2 * code_size}] for codes of {code_size} values, got {got}"
        )
    means = encoded.mean(1) if isinstance(encoded, Tensor) else torch.stack([rows.mean(0) for rows in encoded])
    mean, spread = means.chunk(2, 1)
    return mean, spread
