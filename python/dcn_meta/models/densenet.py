"""The miniImageNet DCN: a DenseNet-BC embedding, then an adapted residual block."""

from __future__ import annotations

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dcn_kernels.nn import BatchNorm, DCNConv2d, Decoder
from dcn_meta.models.layers import ChannelsLast, PixelMean, image_shape

_STEM, _FEATURES, _WIDTH = 96, 744, 256


class Recomputed(nn.Module):
    """A dense layer that keeps no activation for the backward pass, then dropout.

    torchvision's own checkpointing counts each batch twice in the running moments, and copies the random state to the
    host, which a CUDA graph cannot capture.
    """

    def __init__(self, layer: nn.Module, dropout: float) -> None:
        super().__init__()
        self.layer, self.dropout = layer, nn.Dropout(dropout)

    def forward(self, features: list[Tensor]) -> Tensor:
        if not torch.is_grad_enabled():
            return self.dropout(self.layer(features))
        grown = checkpoint(
            lambda *inputs: self.layer(list(inputs)),
            *features,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), _FrozenMoments(self.layer)),
        )
        return self.dropout(grown)


class _FrozenMoments:
    """Stops a module's batch norms from moving their running moments. It is entered once for each backward pass."""

    def __init__(self, module: nn.Module) -> None:
        self._momenta = {norm: norm.momentum for norm in module.modules() if isinstance(norm, nn.BatchNorm2d)}

    def __enter__(self) -> None:
        for norm in self._momenta:
            norm.momentum = 0.0

    def __exit__(self, *_: object) -> None:
        for norm, momentum in self._momenta.items():
            norm.momentum = momentum


class Residual(nn.Sequential):
    """`relu(x + layers(x))`"""

    def forward(self, input: Tensor) -> Tensor:
        return (input + super().forward(input)).relu()


def embedding(shape: tuple[int, ...]) -> nn.Module:
    """84x84 images to 744x5x5."""
    channels, _, _ = image_shape(shape, "densenet", 20)
    try:
        from torchvision.models import DenseNet
    except ImportError as error:
        raise ImportError(
            "the densenet network needs torchvision: install dcn-kernels with its `vision` extra"
        ) from error
    features = DenseNet(growth_rate=16, block_config=(6, 12, 36, 24), num_init_features=_STEM, bn_size=4).features
    stages = [stage for name, stage in features.named_children() if name.startswith(("denseblock", "transition"))]
    for dense_block in stages[::2]:
        dense_block.update({name: Recomputed(layer, 0.1) for name, layer in dense_block.items()})
    net = nn.Sequential(
        ChannelsLast(),
        nn.Conv2d(channels, _STEM, 5, bias=False),
        BatchNorm(_STEM, per_task=False, activation="relu", pool="mean"),
        *stages,
        BatchNorm(_FEATURES, per_task=False, activation="relu"),
    )
    return net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def classifier(ways: int, choice: bool = True) -> nn.Module:
    decoder = Decoder(tile=96, states=4 if choice else 0, latent=(32, 32), hidden=(64, 64))
    return nn.Sequential(
        nn.Conv2d(_FEATURES, _WIDTH, 1, bias=False),
        BatchNorm(_WIDTH, per_task=True, activation="relu"),
        Residual(
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1, bias=False),
            BatchNorm(_WIDTH, per_task=True, activation="relu"),
            DCNConv2d(_WIDTH, _WIDTH, 3, padding=1, bias=False, decoder=decoder, normed=True),
            BatchNorm(_WIDTH, per_task=True),
        ),
        PixelMean(),
        nn.Linear(_WIDTH, ways),
    )
