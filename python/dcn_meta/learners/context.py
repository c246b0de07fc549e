"""From a support set to the codes of generated layers: what LGM-Net and LEO share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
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


class SampleMean(nn.Module):
    """`[N, ...] -> [1, ...]`. An encoder takes this mean before its last linear layer, which then runs once a task."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1).mean(0, keepdim=True).movedim(-1, 1)


def _through(x: Tensor, layer: nn.Module) -> Tensor:
    return layer(x)


def gaussian(run: Callable[..., Any], encoder: nn.Module, support: Tasks, code_size: int) -> tuple[Tensor, Tensor]:
    """The two halves `[T, code_size]` of an encoder's output, averaged over each task's samples.

    `run` is the learner's `_run_shared`. Norms may join the samples of all tasks, so a `SampleMean` runs after it.
    """
    kinds = list(map(type, encoder.children()))
    if isinstance(encoder, nn.Sequential) and SampleMean in kinds:
        count = kinds.index(SampleMean)
        encoded, _ = run(encoder[:count], support, then=lambda rows, _: reduce(_through, [*encoder][count:], rows))
    else:
        encoded, _ = run(encoder, support)
    first = encoded[0] if isinstance(encoded, Tensor | list) else encoded
    if not isinstance(first, Tensor) or first.shape[1:] != (2 * code_size,):
        got = list(first.shape) if isinstance(first, Tensor) else type(first).__name__
        raise ValueError(
            f"an encoder must return [samples, {2 * code_size}] for codes of {code_size} values, got {got}"
        )
    means = encoded.mean(1) if isinstance(encoded, Tensor) else torch.stack([rows.mean(0) for rows in encoded])
    mean, spread = means.chunk(2, 1)
    return mean, spread
