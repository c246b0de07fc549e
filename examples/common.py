"""What the examples share: training by the clock, a baseline's tuning, and a race against plain PyTorch.

Times are CPU seconds on one thread, so other programs on the machine change them little.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

import dcn_meta

Batch = tuple[Tensor, Tensor, Tensor, Tensor]
"""Support inputs and targets, then query inputs and targets, each `[tasks, samples, ...]`."""
Loss = Callable[[Tensor, Tensor], Tensor]


def train(learner: dcn_meta.Learner, batches: Iterable[Batch], seconds: float, lr: float, rate_lr: float) -> int:
    """Meta-trains for `seconds`, and returns the number of steps. With `lr=0` only the inner rates are learned."""
    rates = set(learner.rate_parameters())
    weights = [p for p in learner.parameters() if p.requires_grad and p not in rates]
    optimizer = torch.optim.Adam([{"params": weights}, {"params": list(rates)}], fused=True)
    learner.train()
    start, steps = time.process_time(), 0
    for batch in batches:
        done = (time.process_time() - start) / seconds
        if done >= 1:
            break
        for group, peak in zip(optimizer.param_groups, (lr, rate_lr), strict=True):
            group["lr"] = peak * min((steps + 1) / 10, 1 - done)  # warm up, then decay to zero
        optimizer.zero_grad()
        learner.meta_loss(*batch).backward()
        nn.utils.clip_grad_norm_(learner.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        steps += 1
    return steps


def tuned(
    net: nn.Module, steps: int, grid: dict[str, Sequence[float]], score: Callable[[dcn_meta.MAML], Tensor]
) -> dict[str, Any]:
    """The `optimizer` and `lr` in `grid` with which ordinary fine-tuning of `net` scores best."""

    def merit(setting: dict[str, Any]) -> float:
        return score(dcn_meta.MAML(net, steps, **setting)).mean().nan_to_num(-torch.inf).item()

    return max(({"optimizer": optimizer, "lr": lr} for optimizer, rates in grid.items() for lr in rates), key=merit)


def interval(scores: Tensor) -> str:
    """The mean and its 95% interval."""
    return f"{scores.mean():.1f} ± {1.96 * scores.std() / len(scores) ** 0.5:.1f}"


def plain_backward(net: nn.Module, batch: Batch, steps: int, lr: float, loss: Loss) -> None:
    """Adds the second-order MAML gradient to `net`, in plain PyTorch."""
    for support_x, support_y, query_x, query_y in zip(*batch, strict=True):
        weights = {name: p for name, p in net.named_parameters() if p.requires_grad}
        for _ in range(steps):
            inner = loss(functional_call(net, weights, support_x), support_y)
            grads = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            weights = {name: w.add(g, alpha=-lr) for (name, w), g in zip(weights.items(), grads, strict=True)}
        (loss(functional_call(net, weights, query_x), query_y) / len(batch[0])).backward()


def race(net: nn.Module, batch: Batch, steps: int, lr: float, loss: Loss, repeats: int) -> str:
    """Times one meta-gradient here and in plain PyTorch, taking turns. Raises if the gradients differ."""
    learner = dcn_meta.MAML(net, steps, lr, loss=loss).train()

    def run(backward: Callable[[], object]) -> tuple[float, Tensor]:
        net.zero_grad()
        start = time.process_time()
        backward()
        elapsed = time.process_time() - start
        return 1000 * elapsed, torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None])

    ours, plain = [], []
    for _ in range(3 + repeats):
        our_time, our_gradient = run(lambda: learner.meta_loss(*batch).backward())
        plain_time, plain_gradient = run(lambda: plain_backward(net, batch, steps, lr, loss))
        ours.append(our_time)
        plain.append(plain_time)
    error = (our_gradient - plain_gradient).norm() / plain_gradient.norm()
    if not error < 1e-3:
        raise RuntimeError(f"the meta-gradient differs from plain PyTorch's by {error:.1e} of its norm")

    def summary(times: list[float]) -> str:
        return f"{statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})"

    ours, plain = ours[3:], plain[3:]  # the first calls warm up
    return f"One meta-gradient: {summary(ours)}; plain PyTorch {summary(plain)}; relative difference {error:.0e}"
