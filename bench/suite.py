"""The pytest-benchmark suite. `python -m bench` runs it under `session.Session`, which gives its parameters."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import torch

from bench import memory
from bench.case import CALLS_TO_REPLAY, Answer, Case, Run, Unavailable, check, full_precision, reference_answer

_SLOW = 0.25  # seconds a call, past which the call that sizes the rounds counts as one
_OURS = ("fused", "own_loop")  # only a rival may be left out for want of a package
_expected: dict[Case, Answer] = {}


@contextmanager
def _skipping(side: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        pytest.skip(str(error))
    except ModuleNotFoundError as error:
        if side in _OURS:
            raise
        pytest.skip(f"{error.name} is not installed")
    except RuntimeError as error:
        if side == "fused" or not ("can't allocate memory" in str(error) or isinstance(error, torch.OutOfMemoryError)):
            raise
        pytest.skip("it needs too much memory")


def _checked(case: Case, side: str, device: torch.device) -> tuple[Run, float]:
    """The side, warm and ready to time, and its error."""
    run = case.sides[side].build(device)
    if case.part == "peak":
        return run, 0.0
    answer = run.answer()
    if case not in _expected:
        _expected.clear()
        _expected[case] = answer if side == "reference" else reference_answer(case, device)
    return run, check(answer, _expected[case], case.tolerance)


def _waiting(call: Callable[[], object], device: torch.device) -> Callable[[], object]:
    return call if device.type == "cpu" else lambda: (call(), torch.cuda.synchronize(device))


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _least_rounds(once: float) -> int:
    """Many short calls, so that a stall of the machine cannot move their median, and few long ones."""
    return next((rounds for limit, rounds in ((0.01, 25), (0.1, 7), (_SLOW, 3), (1, 2), (3, 1)) if once <= limit), 0)


def _settled(call: Callable[[], object]) -> float:
    """The time of a call once the heap has grown to fit it. Until then, much of it is the system's."""
    for _ in range(8):
        system, once = os.times().system, _seconds(call)
        if os.times().system - system < 0.02 + 0.05 * once:
            return once
    raise Unavailable("page faults kept taking much of its time")


def _rounds(request: pytest.FixtureRequest, call: Callable[[], object], rounds: int) -> list[float]:
    if not request.config.pluginmanager.hasplugin("benchmark"):  # a machine on which nothing can be installed
        return [_seconds(call) for _ in range(rounds)]
    benchmark = request.getfixturevalue("benchmark")
    benchmark.pedantic(call, rounds=rounds)
    return benchmark.stats.stats.data


def test_time(request: Any, case: Case, side: str, device: torch.device, budget: float, result: dict) -> None:
    with _skipping(side), full_precision(), case.sides[side].setting(device):
        run, result["error"] = _checked(case, side, device)
        call = _waiting(run.call, device)
        if case.part in ("train", "eval") and side in ("fused", "own_loop", "one_thread", "avx2"):
            for _ in range(CALLS_TO_REPLAY):
                call()
        once = _settled(call)
        times = [once] if once > _SLOW else []
        if not times:
            once = min(once, _seconds(call))
        if rounds := _least_rounds(once):
            times += _rounds(request, call, max(rounds, int(budget / once)))
    result.update(seconds=statistics.median_low(times), best=min(times), rounds=len(times))


def test_memory(case: Case, side: str, device: torch.device, result: dict) -> None:
    _expected.clear()
    with _skipping(side):
        result["bytes"] = memory.peak_bytes(case, side, device)
