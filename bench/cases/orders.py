"""A function of tensors, run up to its first or second derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bench.case import Answer, Run, Side, reference_backend

ORDERS = ("forward", "backward", "double")
"""Each includes those before it."""

KINKED = 5e-3
"""The tolerance where rounding can put a value on the other side of a ReLU, a softshrink or a maximum."""


class Problem(NamedTuple):
    function: Callable[[], Tensor]
    leaves: Sequence[Tensor]
    """What it is differentiated by."""


def leaf(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.randn(shape).mul_(scale).requires_grad_()


def images(*shape: int) -> Tensor:
    """`[..., C, H, W]`, channels last, as the layers pass them on."""
    *leading, channels, height, width = shape
    return torch.randn(*leading, height, width, channels).movedim(-1, -3).requires_grad_()


@functools.lru_cache(maxsize=1)
def _made(make: Callable[[], Problem], device: torch.device) -> Problem:
    torch.manual_seed(0)
    with device:
        return make()


def _noise(shape: Sequence[int], seed: int, device: torch.device) -> Tensor:
    return torch.rand(shape, device=device, generator=torch.Generator(device).manual_seed(seed)).sub_(0.5)


def build(make: Callable[[], Problem], order: str, device: torch.device) -> Run:
    return _run(_made(make, device), order, lambda shape, seed: _noise(shape, seed, device))


def in_parts(make: Callable[[], Problem], order: str, tasks: int, device: torch.device) -> Answer:
    """The answer of `build` for an op, `tasks` at a time. No shared input may have a first axis of that length."""
    op, leaves = _made(make, device)
    assert isinstance(op, functools.partial)
    total, answers = len(leaves[0]), []
    for start in range(0, total, tasks):
        part = slice(start, start + tasks)

        def noise(shape: Sequence[int], seed: int, part: slice = part) -> Tensor:
            return _noise((total, *shape[1:]), seed, device)[part] if shape[0] == tasks else _noise(shape, seed, device)

        own = [x[part] if len(x) == total else x for x in leaves]
        answers.append(_run(Problem(functools.partial(op.func, *own, **op.keywords), own), order, noise).answer())
    columns = {name: [answer[name] for answer in answers] for name in answers[0]}
    return {name: torch.cat(xs) if len(xs[0]) == tasks else torch.stack(xs).sum(0) for name, xs in columns.items()}


def _run(problem: Problem, order: str, noise: Callable[[Sequence[int], int], Tensor]) -> Run:
    function, leaves = problem

    def noise_like(x: Tensor, seed: int) -> Tensor:
        """The same values on every side, in the layout that the side itself chose."""
        return torch.empty_like(x).copy_(noise(x.shape, seed))

    incoming: list[Tensor] = []
    tangents: list[Tensor] = []

    def call() -> Sequence[Sequence[Tensor | None]]:
        if order == "forward":
            with torch.no_grad():
                return [[function()]]
        output = function()
        if not incoming:
            incoming.append(noise_like(output, 1).requires_grad_(order == "double"))
        first = torch.autograd.grad(output, leaves, incoming, create_graph=order == "double")
        if order == "backward":
            return [output], first
        if not tangents:
            tangents.extend(noise_like(grad, 2 + index) for index, grad in enumerate(first))
        return [output], first, torch.autograd.grad(first, [*leaves, *incoming], tangents, allow_unused=True)

    def answer() -> Answer:
        return {
            f"{name} {index}": torch.zeros_like(leaves[index]) if tensor is None else tensor.detach()
            for name, tensors in zip(("output", "gradient", "second gradient"), call(), strict=False)
            for index, tensor in enumerate(tensors)
        }

    return Run(call, answer)


def both_backends(make: Callable[[], Problem], order: str) -> dict[str, Side]:
    run = functools.partial(build, make, order)
    return {"reference": Side(run, reference_backend), "fused": Side(run)}
