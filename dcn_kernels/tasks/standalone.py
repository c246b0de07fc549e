"""One task's network as an ordinary module."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels import internals
from dcn_kernels.nn import BatchNorm, DCNLayer, GeneratedLayer
from dcn_kernels.tasks import trees
from dcn_kernels.tasks.axis import TaskAxis
from dcn_kernels.tasks.norms import NORMS, NormLedger, Norms, Source
from dcn_kernels.tasks.router import Router
from dcn_kernels.tasks.snapshots import exclusive
from dcn_kernels.tasks.weights import Assigned, find_places


def standalone(net: nn.Module, weights: Mapping[str, Tensor | None], norms: Norms) -> nn.Module:
    """A copy of `net` that computes, in evaluation mode, what `run` does for one task.

    `weights` and the statistics that `norms` is given are that task's, without the task axis. Layers that make their
    own weights become stock layers, and the statistics become the norms' running ones.
    """
    modules, statistics = dict(net.named_modules()), norms.given or {}
    sources = {name: norms.source(module) for name, module in modules.items() if isinstance(module, NORMS)}
    with exclusive:
        places = find_places(net, modules, weights)
        own: dict[str, Any] = {
            name: x if x is None else x.detach().clone(memory_format=torch.contiguous_format)
            for name, x in weights.items()
        }
        for (table, key), name in places:
            if isinstance(table.get(key), nn.Parameter):
                own[name] = nn.Parameter(own[name], table[key].requires_grad)
        with Assigned((place, own[name]) for place, name in places):
            other = _copy(net)
    copies = dict(other.named_modules())
    for name in (name for name, source in sources.items() if source is Source.TASK):
        _fix(copies[name], statistics.get(name))
    for module in copies.values():
        module.training = False
    return other if statistics.keys() <= sources.keys() else _StatisticsByCall(other, statistics)


def _copy(net: nn.Module) -> nn.Module:
    copies: dict[int, Any] = {}
    for module in net.modules():
        if isinstance(module, DCNLayer | GeneratedLayer) and module.tiles is not None:
            copies[id(module)] = module.form.module(module.tiles, module.bias)
        for value in vars(module).values():  # `deepcopy` refuses what a forward pass left with a graph
            if isinstance(value, Tensor | list | tuple):
                copies |= {id(x): x.detach().clone() for x in trees.tensors(value) if not x.is_leaf}
    return copy.deepcopy(net, copies)


def _fix(norm: Any, moments: Tensor | None) -> None:
    """Makes `moments` the running statistics. Without any, the norm uses those of each batch."""
    if moments is not None:
        known = [x for table in internals.tensor_tables(norm) for x in table.values() if x is not None]
        dtype = next((x.dtype for x in known if x.is_floating_point()), moments.dtype)
        moments = moments.detach().to(dtype, copy=True)
    if isinstance(norm, BatchNorm):
        norm.running = moments
    else:
        norm.running_mean, norm.running_var = (None, None) if moments is None else (x.clone() for x in moments)


class _StatisticsByCall(nn.Module):
    """For a network that calls a norm twice, or calls `batch_norm` itself: each call has its own statistics."""

    def __init__(self, net: nn.Module, statistics: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.net, self.keys, self.training = net, list(statistics), False
        for index, moments in enumerate(statistics.values()):
            self.register_buffer(f"moments{index}", moments.detach().clone())
        for name, module in net.named_modules():
            if name in statistics:
                _fix(module, None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ledger = NormLedger(Norms("support", track=False), dict(self.net.named_modules()))
        ledger.begin({key: getattr(self, f"moments{index}") for index, key in enumerate(self.keys)})
        with exclusive, Assigned(ledger.overrides()), Router(TaskAxis(), ledger, False, [], [], list):
            return self.net(*args, **kwargs)
