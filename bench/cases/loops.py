"""A learner's step, in each of the ways that it can be run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from bench.case import Answer, Run
from bench.cases.workloads import Workload

_SEED = 2  # of the weights that LEO and LGM-Net sample


def _answer(loss: Tensor, gradients: Iterable[Tensor]) -> Answer:
    return {"loss": loss.detach().clone(), "meta-gradient": torch.cat([each.flatten() for each in gradients])}


def adam_loop(model: nn.Module, differentiate: Callable[[], Tensor]) -> Run:
    """The usual training loop. `differentiate` returns the loss and leaves the gradients in `model`."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def call() -> Tensor:
        optimizer.zero_grad()
        loss = differentiate()
        optimizer.step()
        return loss

    def answer() -> Answer:
        torch.manual_seed(_SEED)
        return _answer(call(), (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()))

    return Run(call, answer)


def own_loop(method: str, workload: Workload, device: torch.device) -> Run:
    learner, batch = workload.learner(method, device), workload.batch(device)

    def differentiate() -> Tensor:
        loss = learner.meta_loss(*batch)
        loss.backward()
        return loss

    return adam_loop(learner, differentiate)


def compiled(method: str, workload: Workload, device: torch.device) -> Run:
    """`torch.compile` cannot differentiate twice, so it is given the whole meta-gradient as one flat graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    learner, batch = workload.learner(method, device), workload.batch(device)
    parameters, buffers = list(learner.parameters()), list(learner.buffers())

    def meta_gradient(parameters: list[Tensor], buffers: list[Tensor], batch: tuple[Tensor, ...]) -> Any:
        loss = learner.meta_loss(*batch)  # the tracer knows the learner's tensors among its arguments by identity
        return loss.detach(), torch.autograd.grad(loss, parameters, materialize_grads=True)

    graph = make_fx(meta_gradient)(parameters, buffers, batch)
    mode = "reduce-overhead" if device.type == "cuda" else None
    torch.compiler.reset()
    fast = torch.compile(graph, fullgraph=True, dynamic=False, mode=mode)
    for tensor in (*buffers, *batch):
        torch._dynamo.mark_static_address(tensor)  # or CUDA graphs are given up, since the buffers change
    gradients = [torch.zeros_like(parameter) for parameter in parameters]

    @torch.no_grad()
    def differentiate() -> Tensor:
        loss, results = fast(parameters, buffers, batch)
        torch._foreach_copy_(gradients, results)  # the fused optimiser needs each in its parameter's layout
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss.clone()

    for _ in range(3):
        differentiate()
    return adam_loop(learner, differentiate)


def trainer(method: str, workload: Workload, device: torch.device) -> Run:
    """The step of `dcn train`: drawing the episodes, the meta-gradient and the optimiser, captured."""
    from dcn_meta.data import ClassArrays, Episodes, Sinusoid
    from dcn_meta.training.recipes import resolve
    from dcn_meta.training.step import OuterStep
    from dcn_meta.training.world import World

    learner, fixed = workload.learner(method, device), Episodes(*workload.batch(device))
    if workload.ways:
        labels = torch.arange(2 * workload.ways).repeat_interleave(2 * workload.shots)
        noise = torch.randint(256, (len(labels), 1, workload.side, workload.side), dtype=torch.uint8)
        data: Any = ClassArrays(noise, labels, {"train": range(2 * workload.ways), "val": (), "test": ()})
    else:
        data = Sinusoid()
    source = data.episodes("train", ways=workload.ways or 5, shots=workload.shots, queries=workload.shots).to(device)
    queued: list[Episodes] = []

    def stream(*arguments: int) -> Iterator[Episodes]:
        drawn = source.stream(*arguments)
        while True:
            if queued:
                torch.manual_seed(_SEED)
            yield queued.pop() if queued else next(drawn)

    chosen = {"recipe": "paper", "data.name": "omniglot" if workload.ways else "sinusoid", "learner.method": method}
    settings = resolve({**chosen, "tasks": len(fixed), "optimizer.clamp": 1e30})  # the clamp's work, without its effect
    step = OuterStep(learner, SimpleNamespace(stream=stream), settings, World(device))  # type: ignore[arg-type]

    def answer() -> Answer:
        """From the captured step itself, put back to its first weights."""
        start = {name: value.clone() for name, value in learner.state_dict().items()}
        for _ in range(4):
            step()
        learner.load_state_dict(start)
        queued.append(fixed)
        loss, optimizer = step(), step.optimizer
        gradients = dict(zip(optimizer.parameters, optimizer.layout.views(optimizer.gradient), strict=True))
        return _answer(loss, (gradients[parameter] for parameter in learner.parameters()))

    return Run(step, answer)


def evaluation(method: str, workload: Workload, device: torch.device) -> Run:
    learner, batch = workload.learner(method, device).eval(), workload.batch(device)

    @torch.no_grad()
    def call() -> Answer:
        return {"output": learner(*batch[:3])}

    return Run(call, call)
