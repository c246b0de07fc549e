"""One piece of work, the sides that compete on it, and the check that they agree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import dcn_kernels as dk
from dcn_kernels.backends import cpu

Answer = dict[str, Tensor]

CALLS_TO_REPLAY = 6
"""After this many, a learner has recorded its call and replayed it."""


class Unavailable(Exception):
    """This machine cannot run a side."""


class WrongAnswer(Exception):
    """A side disagrees with the reference."""


class Run(NamedTuple):
    call: Callable[[], object]
    """What is timed."""
    answer: Callable[[], Answer]
    """Does the work of `call` from a fixed starting point. It comes first, so it is also the warm-up."""


def fused_backend(device: torch.device) -> AbstractContextManager[None]:
    """By name, since `auto` would fall back to the reference."""
    return dk.use_backend("cpu" if device.type == "cpu" else "triton")


def reference_backend(device: torch.device) -> AbstractContextManager[None]:
    return dk.use_backend("reference")


@contextmanager
def full_precision() -> Iterator[None]:
    """For checking and timing alike. TF32 convolutions move a meta-gradient by more than a check could allow."""
    previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous


@contextmanager
def one_thread(device: torch.device) -> Iterator[None]:
    threads = torch.get_num_threads()
    if threads == 1:
        raise Unavailable("torch has only one thread")
    torch.set_num_threads(1)
    try:
        with fused_backend(device):
            yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def avx2(device: torch.device) -> Iterator[None]:
    best = cpu.native.instruction_set()
    if best != "avx512":
        raise Unavailable(f"the processor's best instruction set is {best}")
    cpu.native.select_instruction_set("avx2")
    try:
        with fused_backend(device):
            yield
    finally:
        cpu.native.select_instruction_set(best)


class Side(NamedTuple):
    build: Callable[[torch.device], Run]
    setting: Callable[[torch.device], AbstractContextManager[None]] = fused_backend
    """Holds while the side is built, checked and timed."""


def processor_sides(build: Callable[[torch.device], Run]) -> dict[str, Side]:
    return {"one_thread": Side(build, one_thread), "avx2": Side(build, avx2)}


@dataclass(frozen=True, eq=False)
class Case:
    part: str
    """`peak`, `op`, `layer`, `train` or `eval`."""
    name: str
    size: str
    sides: Mapping[str, Side]
    order: str = ""
    tolerance: float = 1e-3
    expected: Callable[[torch.device], Answer] | None = None
    """The right answer, where there is no reference side to give it."""
    flops: float | None = None
    memory: tuple[str, ...] = ()
    """The sides whose peak memory is measured."""
    quick: bool = False

    @property
    def id(self) -> str:
        return "-".join(filter(None, (self.part, self.name, self.size, self.order)))


def reference_answer(case: Case, device: torch.device) -> Answer:
    with reference_backend(device):
        return case.expected(device) if case.expected else case.sides["reference"].build(device).answer()


def check(answer: Answer, expected: Answer, tolerance: float) -> float:
    """The largest relative error, by norm, among the tensors. Raises if it is past `tolerance`."""
    norms = {name: float(want.norm()) for name, want in expected.items()}
    floor = 1e-4 * max(norms.values())  # a derivative that is exactly zero comes out as rounding noise
    worst = 0.0
    for name, want in expected.items():
        if answer[name].shape != want.shape:
            raise WrongAnswer(f"{name} has shape {list(answer[name].shape)}, not {list(want.shape)}")
        error = float((answer[name] - want).norm()) / max(norms[name], floor)
        if not error <= tolerance:
            raise WrongAnswer(f"{name} is off by {error:.2g} of its norm; the limit is {tolerance:g}")
        worst = max(worst, error)
    return worst
