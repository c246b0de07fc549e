"""Time MAML's meta-gradient on ordinary networks, in a user's own loop, beside the best of PyTorch and JAX."""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import os
import pkgutil
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import dcn_meta
from bench import memory, networks
from bench.case import CALLS_TO_REPLAY, WrongAnswer, full_precision
from bench.report import units

JAX_WORKLOADS = ("mlp", "conv4", "resnet12", "siren", "transformer", "transformer-long")
_RIVALS = {"task loop": "A loop over tasks", "torch.func": "torch.func", "jax": "JAX", "graph": "torch.func, graphed"}
_TOLERANCE = 0.2  # in float32, ReLU and max-pool kinks alone move a ResNet's meta-gradient by a tenth
_TURNS = 7
_FAR_BEHIND = 2.0  # a rival this many times slower than another has only two turns
_PAUSE = 0.05  # seconds, in which the last side's threads stop spinning

Step = Callable[[], Sequence[Any]]
"""Gives the meta-gradient, an array for each parameter."""


class Measurement(NamedTuple):
    milliseconds: float
    megabytes: float
    sketch: list[float]
    """Random projections of the meta-gradient."""


def make_step(name: str, side: str, device: str = "cpu") -> Step:
    torch.manual_seed(0)
    work = networks.WORKLOADS[name]
    net, batch = work.net().to(device), tuple(x.to(device) for x in work.batch())
    if side.startswith("jax"):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or it takes most of a GPU
        import jax

        from bench import jax_networks

        jax.config.update("jax_platforms", device)
        jax.config.update("jax_default_matmul_precision", "float32")
        looped, parameters = side == "jax scan", dict(net.named_parameters())
        conv = jax_networks.native_conv if side != "jax" else jax_networks.conv
        function = jax_networks.maml(name, work.steps, work.lr, conv, looped)
        arguments = jax.tree.map(lambda x: jax.numpy.asarray(x.detach().cpu().numpy()), (parameters, batch))
        return lambda: list(map(jax.block_until_ready(function(*arguments))[1].get, parameters))
    learner = dcn_meta.MAML(net, work.steps, work.lr, transductive=True)

    def step() -> list[Any]:
        net.zero_grad()
        if side == "ours":
            learner.meta_loss(*batch).backward()
        else:
            networks.plain_maml(net, batch, work.steps, work.lr, looped=side == "task loop")
        return [parameter.grad for parameter in net.parameters()]

    return step if device == "cpu" else _waiting(_as_graph(step) if side == "graph" else step)


def _as_graph(step: Step) -> Step:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        grads = step()

    def replay(_owner: Step = step) -> Sequence[Any]:  # the graph reads the network and batch that `step` holds
        graph.replay()
        return grads

    return replay


def _waiting(step: Step) -> Step:
    def finished() -> Sequence[Any]:
        grads = step()
        torch.cuda.synchronize()
        return grads

    return finished


def flattened(grads: Sequence[Any]) -> Tensor:
    return torch.cat([(x.cpu() if isinstance(x, Tensor) else torch.tensor(np.asarray(x))).flatten() for x in grads])


_steps: list[Step] = []
"""In a side's own process, its step."""


@full_precision()
def _start(name: str, side: str, device: str) -> tuple[float, list[float]]:
    """Makes the step, and gives its peak memory under the stock allocator and its sketch."""
    importlib.import_module("torch._dynamo")  # torch.func imports it on first use, which is no part of a step's memory
    step, on_gpu = make_step(name, side, device), device == "cuda"
    idle = 0 if on_gpu else memory.status("VmRSS")
    for _ in range(CALLS_TO_REPLAY if side == "ours" else 1):
        grads = step()
    peak, grads = _peak(side, on_gpu) - idle, flattened(grads)
    memory.keep_heap()
    _steps.append(step)
    return peak / 1e6, [float(torch.randn_like(grads) @ grads) for _ in range(16)]


def _peak(side: str, on_gpu: bool) -> int:
    if on_gpu and side.startswith("jax"):
        return importlib.import_module("jax").devices()[0].memory_stats()["peak_bytes_in_use"]
    return torch.cuda.max_memory_allocated() if on_gpu else memory.status("VmHWM")


@full_precision()
def _take_turn(seconds: float) -> list[float]:
    """The times of one call or more."""
    time.sleep(_PAUSE)
    times: list[float] = []
    while not times or sum(times) < seconds:
        began = time.perf_counter()
        _steps[0]()
        times.append(time.perf_counter() - began)
    return times


def _sides(name: str, device: str) -> list[str]:
    """JAX convolves by patches under `vmap`, and by XLA's own operator under `scan` on a CPU or `vmap` on a GPU."""
    has_jax = name in JAX_WORKLOADS and importlib.util.find_spec("jax") is not None
    if device == "cpu":
        return ["task loop", "torch.func", *["jax", "jax scan"] * has_jax, "ours"]
    has_jax = has_jax and any(each.name.startswith("jax_cuda") for each in pkgutil.iter_modules())
    convolves = has_jax and name in ("conv4", "resnet12")
    return ["task loop", "torch.func", "graph", *["jax"] * has_jax, *["jax native"] * convolves, "ours"]


def measure(name: str, seconds: float, device: str = "cpu") -> dict[str, Measurement]:
    """The sides take turns, so that a machine whose speed drifts treats them alike."""
    sides = _sides(name, device)
    times: dict[str, list[float]] = {side: [] for side in sides}
    with ExitStack() as stack:
        pools = {
            side: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for side in sides
        }
        started = {side: pool.submit(_start, name, side, device).result() for side, pool in pools.items()}
        for turn in range(_TURNS):
            for side, pool in pools.items():
                times[side] += pool.submit(_take_turn, seconds / _TURNS).result()
            if turn == 1:
                limit = _FAR_BEHIND * min(min(times[side]) for side in sides if side != "ours")
                pools = {side: pool for side, pool in pools.items() if side == "ours" or min(times[side]) < limit}
    return {side: Measurement(1e3 * statistics.median(times[side]), *started[side]) for side in sides}


def fastest_rival(found: dict[str, Measurement]) -> str:
    return min(found.keys() - {"ours"}, key=lambda side: found[side].milliseconds)


def draw(results: dict[str, dict[str, Measurement]], path: Path) -> None:
    from bench.report.chart import Bar, save

    bars = []
    for name, found in results.items():
        side, ours = fastest_rival(found), found["ours"].milliseconds
        rival = side.removesuffix(" scan").removesuffix(" native")
        bars.append(Bar(f"{name} ({units.seconds(ours / 1e3)})", rival, found[side].milliseconds / ours))
    title = "Speed-up over the fastest rival, with our time in brackets"
    save({"A second-order MAML gradient": bars}, _RIVALS, title, path)


def table_row(name: str, found: dict[str, Measurement]) -> str:
    expected = torch.tensor(found["task loop"].sketch)
    for side, each in found.items():
        if not (error := (torch.tensor(each.sketch) - expected).norm() / expected.norm()) <= _TOLERANCE:
            raise WrongAnswer(f"on {name}, the meta-gradient of {side} is off by {error:.0%}")
    ours, fastest = found["ours"], found[side := fastest_rival(found)]
    times = (f"{float(f'{each.milliseconds:.3g}'):,g} ms" for each in (ours, fastest))
    cells = f"`{name}`", next(times), f"{side}, {next(times)}", f"{fastest.milliseconds / ours.milliseconds:.1f}x"
    least = min(each.megabytes for side, each in found.items() if side != "ours")
    return f"| {' | '.join(cells)} | {ours.megabytes:,.0f} MB | {least:,.0f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.rivals", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="NAME", help=f"of {', '.join(networks.WORKLOADS)} (all)")
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing for each side (2)")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="also draw the speed-ups")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="(cpu)")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(networks.WORKLOADS):
        parser.error(f"there is no workload {min(unknown)!r}")
    print("| Network | Ours | Fastest rival | Speed-up | Our memory | Leanest rival's |\n|---|---|---|---|---|---|")
    results = {}
    for name in arguments.workloads or networks.WORKLOADS:
        results[name] = measure(name, arguments.seconds, arguments.device)
        print(table_row(name, results[name]), flush=True)
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
