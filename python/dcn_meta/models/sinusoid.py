"""The sinusoid regressors."""

from __future__ import annotations

from torch import nn

from dcn_kernels.nn import DCNLinear, Decoder


def _regressor(first: nn.Module, second: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(1, 40), nn.ReLU(), first, nn.ReLU(), second, nn.ReLU(), nn.Linear(35, 1))


def dcn_regressor(choice: bool = True) -> nn.Module:
    """The DCN paper's network of 2,020 parameters."""
    decoder = Decoder(tile=40, states=2 if choice else 0, latent=(10, 10), hidden=(40, 8))
    return _regressor(DCNLinear(40, 40, bias=False, decoder=decoder), DCNLinear(40, 35, bias=False, decoder=decoder))


def plain_regressor() -> nn.Module:
    """The same network with ordinary layers: 3,116 parameters."""
    return _regressor(nn.Linear(40, 40, bias=False), nn.Linear(40, 35, bias=False))
