"""MAML without this project: stock layers under `higher`, and under `torch.func`."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as fn
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from bench.case import Run
from bench.cases.loops import adam_loop
from bench.cases.workloads import Workload


def _block(channels: int) -> list[nn.Module]:
    conv = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(64, track_running_stats=False), nn.ReLU(inplace=True), nn.MaxPool2d(2)]


def _network(workload: Workload, device: torch.device) -> tuple[nn.Module, Callable[..., Tensor]]:
    """Our MAML's network with the same weights, and its loss. Channels last would slow both rivals on a CPU."""
    if workload.ways:
        layers = [*_block(1), *_block(64), *_block(64), *_block(64), nn.Flatten(), nn.Linear(64, workload.ways)]
    else:
        hidden = nn.Linear(40, 40, bias=False), nn.ReLU(), nn.Linear(40, 35, bias=False), nn.ReLU()
        layers = [nn.Linear(1, 40), nn.ReLU(), *hidden, nn.Linear(35, 1)]
    net = nn.Sequential(*layers).to(device)
    with torch.no_grad():
        for own, ours in zip(net.parameters(), workload.learner("maml", device).parameters(), strict=True):
            own.copy_(ours)
    return net, fn.cross_entropy if workload.ways else fn.mse_loss


def with_higher(workload: Workload, device: torch.device) -> Run:
    """A task at a time, each with its own backward pass, so that only one task's graph is held."""
    import higher

    (net, loss), batch, spec = _network(workload, device), workload.batch(device), workload.spec("maml")
    inner = torch.optim.SGD(net.parameters(), spec.inner_lr)

    def differentiate() -> Tensor:
        losses = []
        for support_x, support_y, query_x, query_y in zip(*batch, strict=True):
            with higher.innerloop_ctx(net, inner, copy_initial_weights=False) as (adapted, descent):
                for _ in range(spec.inner_steps):
                    descent.step(loss(adapted(support_x), support_y))
                share = loss(adapted(query_x), query_y) / len(batch[0])
                share.backward()
                losses.append(share.detach())
        return torch.stack(losses).sum()

    return adam_loop(net, differentiate)


def with_func(workload: Workload, device: torch.device) -> Run:
    """All tasks at once: `vmap` over one task's inner loop, with ordinary autograd outside it."""
    (net, loss), batch, spec = _network(workload, device), workload.batch(device), workload.spec("maml")

    def loss_at(values: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return loss(functional_call(net, values, (x,)), y)

    def task(support_x: Tensor, support_y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        values: dict[str, Tensor] = dict(net.named_parameters())
        for _ in range(spec.inner_steps):
            grads = grad(loss_at)(values, support_x, support_y)
            values = {name: value.sub(grads[name], alpha=spec.inner_lr) for name, value in values.items()}
        return loss_at(values, query_x, query_y)

    def differentiate() -> Tensor:
        mean = vmap(task)(*batch).mean()
        mean.backward()
        return mean

    return adam_loop(net, differentiate)
