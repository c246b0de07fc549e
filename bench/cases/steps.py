"""Which learners are timed on which workloads, and against what."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch

from bench.case import Answer, Case, Run, Side, processor_sides, reference_backend
from bench.cases import loops, rivals
from bench.cases.workloads import WORKLOADS, Workload

TOLERANCE = 0.02  # in float32, ReLU and softshrink kinks alone move a meta-gradient by 0.1% to 1.6% of its norm

_IMAGES = ("small", "5w1s", "20w1s", "5w1s_tenfold_tasks")
METHODS = {
    "dcn": tuple(WORKLOADS),
    "maml": ("sinusoid", *_IMAGES),
    "leo": _IMAGES,
    "lgm": _IMAGES,
    "proto": _IMAGES,
    "matching": _IMAGES,
}
_SAMPLES_WEIGHTS = "leo", "lgm"


def _one_copy(loop: Callable[..., Run], method: str, workload: Workload, device: torch.device) -> Answer:
    """The answer for repeated tasks, from the reference on one copy. On all it would need too much memory."""
    answer = loop(method, replace(workload, copies=1), device).answer()
    return {name: torch.cat([x] * workload.copies) if name == "output" else x for name, x in answer.items()}


def _weighed(method: str, size: str, sides: Iterable[str]) -> tuple[str, ...]:
    """The sides whose memory is measured. The stock allocator makes that slow, so only DCN has it at large sizes."""
    wanted = size in ("sinusoid", "5w1s") or (method == "dcn" and size != "small")
    return tuple(side for side in sides if wanted and side != "own_loop")


def _training(method: str, size: str, device_type: str) -> Case:
    workload, is_main = WORKLOADS[size], size in ("sinusoid", "5w1s")
    own, trainer = partial(loops.own_loop, method, workload), partial(loops.trainer, method, workload)
    sides = {} if workload.copies > 1 else {"reference": Side(own, reference_backend)}
    sides["fused"] = Side(trainer)
    if "tenfold" not in size:
        sides["own_loop"] = Side(own)
        if method == "maml":
            sides["higher"] = Side(partial(rivals.with_higher, workload), reference_backend)
            sides["func"] = Side(partial(rivals.with_func, workload), reference_backend)
    memory = _weighed(method, size, sides)
    if size == "sinusoid" or (size == "5w1s" and device_type == "cuda"):  # on a CPU, only small steps are captured
        sides["captured"] = Side(trainer, reference_backend)
    if method == "dcn" and is_main:
        sides["compiled"] = Side(partial(loops.compiled, method, workload), reference_backend)
    if (method, size, device_type) == ("dcn", "5w1s", "cpu"):
        sides |= processor_sides(trainer)
    expected = partial(_one_copy, loops.own_loop, method, workload) if workload.copies > 1 else None
    quick = is_main and method in ("dcn", "maml")
    return Case("train", method, size, sides, tolerance=TOLERANCE, expected=expected, memory=memory, quick=quick)


def _evaluation(method: str, size: str) -> Case:
    workload = WORKLOADS[size]
    build = partial(loops.evaluation, method, workload)
    sides = {} if workload.copies > 1 else {"reference": Side(build, reference_backend)}
    sides["fused"] = Side(build)
    expected = partial(_one_copy, loops.evaluation, method, workload) if workload.copies > 1 else None
    memory = _weighed(method, size, sides)
    quick = method == "dcn" and size in ("sinusoid", "5w1s")
    return Case("eval", method, size, sides, tolerance=TOLERANCE, expected=expected, memory=memory, quick=quick)


def cases(device_type: str) -> Iterator[Case]:
    for method, sizes in METHODS.items():
        for size in sizes:
            if WORKLOADS[size].copies == 1 or method not in _SAMPLES_WEIGHTS:  # copies would sample apart
                yield _training(method, size, device_type)
            yield _evaluation(method, size)
