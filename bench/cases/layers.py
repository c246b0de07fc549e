"""Every layer over a batch of tasks, through all three orders. The derivatives are by what an inner loop adapts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from bench.case import Case
from bench.cases.orders import KINKED, Problem, both_backends, images, leaf
from dcn_kernels import decoder_mix
from dcn_kernels import nn as layers
from dcn_kernels.tasks import run

SIZES = {"small": (2, 2, 8), "dcn4": (32, 5, 64)}
"""s, samples in each, and channels."""


def _per_task(parameter: Tensor, tasks: int) -> Tensor:
    values = parameter.detach() + 0.01 * torch.randn(tasks, *parameter.shape)
    if values.dim() == 5:  # the layout in which the inner loop keeps filters
        values = values.permute(0, 3, 4, 1, 2).contiguous().permute(0, 3, 4, 1, 2)
    return values.requires_grad_()


def _adapted(layer: nn.Module, tasks: int, x: Tensor) -> Problem:
    values = {name: _per_task(parameter, tasks) for name, parameter in layer.named_parameters()}
    inputs = [each for each in (x, *values.values()) if each.requires_grad]
    return Problem(lambda: run(layer, values, x.unflatten(0, (tasks, -1))), inputs)


def _decoded(layer: layers.DCNLayer, tasks: int, x: Tensor) -> Problem:
    latent = _per_task(layer.latent, tasks)

    def function() -> Tensor:
        (hidden,), _ = layer.decoder.hidden([latent])
        return run(layer, {"hidden": hidden, "choice": None}, x.unflatten(0, (tasks, -1)))

    return Problem(function, [x, latent])


def _generated(layer: layers.GeneratedLayer, tasks: int, x: Tensor) -> Problem:
    code = leaf(tasks, layer.code_size)
    return Problem(lambda: layer(x, code), [x, code])


def _decoder(width: int) -> layers.Decoder:
    return layers.Decoder(width, 4, (width // 2, width // 2), (width, width // 4))


def _tiles(tasks: int, width: int) -> Problem:
    decoder = _decoder(width)
    latent, choice = leaf(tasks, 9, *decoder.latent), leaf(tasks, 9, 2**decoder.states)
    heads = decoder.heads_weight, decoder.heads_bias
    return Problem(lambda: decoder_mix(decoder.hidden([latent])[0][0], *heads, choice), [latent, choice])


def _block(width: int) -> nn.Module:
    norm = layers.BatchNorm(width, per_task=True, activation="relu", pool="mean")
    return layers.ConvBlock(nn.Conv2d(1, width, 3, padding=1, bias=False), norm)


# From the number of tasks, of samples in all of them, and of channels.
LAYERS: dict[str, Callable[[int, int, int], Problem]] = {
    "DCNConv2d": lambda t, n, c: _decoded(
        layers.DCNConv2d(c, c, 3, padding=1, bias=False, decoder=_decoder(c)), t, images(n, c, 7, 7)
    ),
    "DCNLinear": lambda t, n, c: _decoded(layers.DCNLinear(c, c, bias=False, decoder=_decoder(c)), t, leaf(n, c)),
    "Decoder": lambda t, n, c: _tiles(t, c),
    "GeneratedConv2d": lambda t, n, c: _generated(layers.GeneratedConv2d(c, c, 3, padding=1), t, images(n, c, 7, 7)),
    "GeneratedLinear": lambda t, n, c: _generated(layers.GeneratedLinear(c, c), t, leaf(n, c)),
    "Conv2d": lambda t, n, c: _adapted(nn.Conv2d(c, c, 3, padding=1), t, images(n, c, 7, 7)),
    "Conv1d": lambda t, n, c: _adapted(nn.Conv1d(c, c, 3, padding=1), t, leaf(n, c, 49)),
    "Linear": lambda t, n, c: _adapted(nn.Linear(c, c), t, leaf(n, c)),
    "BatchNorm": lambda t, n, c: _adapted(
        layers.BatchNorm(c, per_task=True, activation="relu", pool="mean"), t, images(n, c, 14, 14)
    ),
    "ConvBlock": lambda t, n, c: _adapted(_block(c), t, torch.rand(n, 1, 28, 28)),
}


def cases(device_type: str) -> Iterator[Case]:
    for name, make in LAYERS.items():
        for size, (tasks, samples, width) in SIZES.items():
            sides = both_backends(partial(make, tasks, tasks * samples, width), "double")
            yield Case("layer", name, size, sides, "double", KINKED, quick=size == "dcn4" and name.startswith("DCN"))
