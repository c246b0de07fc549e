"""Turning chosen layers of an ordinary network into DCN layers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

from torch import fx, nn

from dcn_kernels.internals import has_hooks
from dcn_kernels.nn.dcn_layers import DCNConv2d, DCNLayer, DCNLinear
from dcn_kernels.nn.decoder import Decoder
from dcn_kernels.nn.norm import BatchNorm

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, BatchNorm)
_LARGEST_TILE = 128

Layer = nn.Linear | nn.Conv2d


def to_dcn(
    net: nn.Module, layers: str | Iterable[str], decoder: Decoder | None = None, normed: bool | None = None
) -> nn.Module:
    """A copy of `net` in which the chosen `Linear` and `Conv2d` layers are newly initialised DCN layers.

    Args:
        net: Any network. It is not changed, and shares nothing with the copy.
        layers: Names as `named_modules` gives them, or shell patterns such as `"layer*.conv2"`.
        decoder: The decoder that they share. By default, the one `net` already has, or one sized to the widest layer.
        normed: Whether a norm follows the layers, which sets their gain. By default it is found for each.
    """
    chosen = _choose(net, [layers] if isinstance(layers, str) else list(layers))
    copies: dict[int, Any] = {}
    if decoder is None:
        present = next((module for module in net.modules() if isinstance(module, Decoder)), None)
        decoder = _default_decoder(list(chosen)) if present is None else copy.deepcopy(present, copies)
    else:
        copies[id(decoder)] = decoder
    before_norm = _before_norms(net) if normed is None else set()
    for layer, name in chosen.items():
        copies[id(layer)] = _dcn_layer(layer, decoder, bool(normed) or name in before_norm).train(layer.training)
    return copy.deepcopy(net, copies)


def _choose(net: nn.Module, patterns: list[str]) -> dict[Layer, str]:
    """The layers that the patterns match, in the network's order, each with its first name."""
    candidates = {name: m for name, m in net.named_modules(remove_duplicate=False) if isinstance(m, Layer)}
    if not patterns:
        raise ValueError("layers must name at least one layer")
    matched: set[nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"layers must be names or patterns, such as '0' or 'conv*', not {type(pattern).__name__}")
        matches = {layer for name, layer in candidates.items() if fnmatchcase(name, pattern)}
        if not matches:
            raise ValueError(f"{pattern!r} matches no Linear or Conv2d layer; the network has {list(candidates)}")
        matched |= matches
    chosen = {layer: name for name, layer in net.named_modules() if layer in matched and isinstance(layer, Layer)}
    for layer, name in chosen.items():
        if reason := _obstacle(layer, dict(net.named_modules())):
            raise ValueError(f"{_label(name, layer)} cannot become a DCN layer: {reason}")
    return chosen


def _obstacle(layer: Layer, modules: Mapping[str, nn.Module]) -> str | None:
    if not _is_stock(layer):
        return "its own forward or parametrisation would be lost"
    if nn.parameter.is_lazy(layer.weight):
        return "it has no weights yet; run the network once on a sample first"
    if has_hooks(layer):
        return "its hooks would be lost; add them afterwards"
    own = set(layer.parameters())
    for name, module in modules.items():
        if isinstance(module, nn.MultiheadAttention) and module.out_proj is layer:
            return f"{_label(name, module)} reads its weight without calling it"
        if module is not layer and not own.isdisjoint(module.parameters(recurse=False)):
            return f"its parameters are tied to those of {_label(name, module)}"
    return None


def _is_stock(layer: Layer) -> bool:
    """Whether `layer` is torch's own, or of a subclass that computes the same thing from the same tensors."""
    stock = nn.Linear if isinstance(layer, nn.Linear) else nn.Conv2d
    members = "__call__", "forward", "_conv_forward", "weight", "bias"
    same = all(getattr(type(layer), name, None) is getattr(stock, name, None) for name in members)
    return same and "forward" not in vars(layer)


def _label(name: str, module: nn.Module) -> str:
    return f"{f'layer {name!r}' if name else 'the network'} ({type(module).__name__})"


def _default_decoder(layers: list[Layer]) -> Decoder:
    """The DCN paper's sinusoid decoder for narrow layers and its Omniglot decoder for others, with a tile to fit."""
    widest = max(max(layer.weight.shape[:2]) for layer in layers)
    tile = min(-(-widest // 8) * 8, _LARGEST_TILE)
    decoder = Decoder(tile) if tile > 40 else Decoder(tile, states=2, latent=(tile // 4, 10), hidden=(tile, 8))
    return decoder.to(layers[0].weight)


def _dcn_layer(layer: Any, decoder: Decoder, normed: bool) -> DCNLayer:
    options: dict[str, Any] = {"bias": layer.bias is not None, "decoder": decoder, "normed": normed}
    if isinstance(layer, nn.Linear):
        return DCNLinear(layer.in_features, layer.out_features, **options)
    names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
    return DCNConv2d(**{name: getattr(layer, name) for name in names}, **options)


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, DCNLayer) or (not module._modules and type(module) is not nn.Sequential)


class _LayerTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _is_layer(m)


def _scratch_copy(net: nn.Module) -> nn.Module:
    """A copy that tracing may write to. It shares the parameters."""
    return copy.deepcopy(net, {id(parameter): parameter for parameter in net.parameters()})


def _before_norms(net: nn.Module) -> set[str]:
    """The names of the layers whose output goes straight into a norm and nowhere else."""
    try:
        calls = [node for node in _LayerTracer().trace(_scratch_copy(net)).nodes if node.op == "call_module"]
    except Exception:  # a forward that branches on its tensors has no graph; the order of definition is the best guide
        layers = [(name, module) for name, module in net.named_modules() if _is_layer(module)]
        return {name for (name, _), (_, following) in pairwise(layers) if isinstance(following, _NORMS)}
    norms = {node for node in calls if isinstance(net.get_submodule(node.target), _NORMS)}
    unnormed = {node.target for node in calls if not node.users.keys() <= norms}
    return {node.target for node in calls} - unnormed
