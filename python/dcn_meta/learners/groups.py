"""A mean over tasks whose gradient is finished a few tasks at a time, so that one group's graph is alive at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels import internals
from dcn_kernels.tasks import trees
from dcn_kernels.tasks.snapshots import Circumstances

Objective = Callable[..., Tensor]


def mean_in_groups(objective: Objective, learner: nn.Module, batch: tuple[Any, ...], tasks: int, size: float) -> Tensor:
    """`objective(*batch)`, which is a mean over the tasks, from groups of at most `size`."""
    unit = max(1, min(int(size), torch.get_num_threads()))  # so that each thread has as many tasks as the others
    units = math.ceil(tasks / unit)
    count = math.ceil(units / (size // unit))
    ends = [min(tasks, unit * (units * index // count)) for index in range(count + 1)]
    groups = [slice(*pair) for pair in pairwise(ends)]

    def shares(batch: tuple[Any, ...]) -> Iterator[Tensor]:
        for group in groups:
            yield objective(*trees.select(batch, group)) * ((group.stop - group.start) / tasks)

    parameters = [each for each in learner.parameters() if each.requires_grad]
    device = trees.tensors(batch)[0].device
    if not can_finish_early(parameters, device):
        return torch.stack(list(shares(batch))).sum()
    inputs = [x for x in trees.tensors(batch) if x.requires_grad]
    detached = trees.map_tensors(lambda x: x.detach().requires_grad_() if x.requires_grad else x, batch)
    leaves = [*parameters, *(x for x in trees.tensors(detached) if x.requires_grad)]
    circumstances = Circumstances(learner, device)

    totals: list[Tensor | None] = [None] * len(leaves)
    values, unfinished, first_node = [], [], internals.next_node_number()
    for share in shares(detached):
        reached, is_older = reach(share, first_node)
        if not reached or not reached <= set(leaves):  # the loss uses some other tensor that needs a gradient
            unfinished.append(share)
            continue
        for index, grad in enumerate(outer_gradients(share, leaves, retain_graph=is_older)):
            total = totals[index]
            totals[index] = total if grad is None else grad if total is None else total + grad
        values.append(share.detach())
        del share
    if unfinished and (values or inputs):
        with circumstances.again():
            return torch.stack(list(shares(batch))).sum()
    if unfinished:
        return torch.stack(unfinished).sum()

    def with_graph() -> list[Tensor | None]:
        own = trees.map_tensors(lambda x: x.view_as(x) if x.requires_grad else x, batch)
        with circumstances.again():
            total = torch.stack(list(shares(own))).sum()
        wanted = [*parameters, *(x for x in trees.tensors(own) if x.requires_grad)]
        return outer_gradients(total, wanted, create_graph=True)

    return Finished.apply(torch.stack(values).sum(), totals, with_graph, *parameters, *inputs)


def outer_gradients(loss: Tensor, leaves: list[Any], **options: Any) -> list[Tensor | None]:
    """What a backward pass would give that came after the caller's autocast block, as torch asks."""
    with torch.autocast(loss.device.type, enabled=False):
        return list(torch.autograd.grad(loss, leaves, allow_unused=True, **options))


def can_finish_early(parameters: list[nn.Parameter], device: torch.device) -> bool:
    """Whether these gradients may be taken before the backward pass. In float16 they need its scaled loss."""
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16:
        return False
    return all(p.is_leaf and p.dtype != torch.float16 and not internals.has_gradient_hooks(p) for p in parameters)


def reach(x: Tensor, first_node: int) -> tuple[set[Tensor], bool]:
    """The tensors that `x.backward()` would give a gradient, and whether its graph began before `first_node`."""
    waiting: list[Any] = [x.grad_fn] if x.grad_fn else []
    seen, leaves = set(waiting), set()
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            leaves.add(node.variable)
        fresh = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= fresh
        waiting += fresh
    return leaves, any(internals.node_number(node) < first_node for node in seen)


class Finished(torch.autograd.Function):
    """A scalar whose gradients are already known. If they are to be differentiated, `with_graph` finds them again."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor | None], with_graph: Any, *_: Tensor) -> Tensor:
        ctx.with_graph = with_graph
        ctx.save_for_backward(*grads)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.with_graph() if torch.is_grad_enabled() else internals.take_saved(ctx)
        for index, each in enumerate(grads):  # each is freed as its product is made
            grads[index] = None if each is None else each * grad
        return None, None, None, *grads
