"""Memory for the temporaries of replays. Two that are never needed at the same time lie in the same place."""

from __future__ import annotations

import bisect
import ctypes
import platform
import threading
import weakref
from collections import defaultdict
from typing import Any

import torch

from dcn_kernels.graphs.steps import Buffer, Loop, Step

LARGE = 1 << 18
"""The bytes from which a temporary takes any place that it fits. A smaller one takes only that of one of its own size,
so that each task's part stays with the same thread."""
LEAST_REUSED = 1 << 10
"""Sharing the place of a smaller one saves no cache, and can make threads wait for each other."""

_ALIGNMENT = 64

lock = threading.Lock()
"""Held by the replay that is using the arena."""
_arenas: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def allocate(size: int) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()


def place(steps: list[Step], temporaries: set[Buffer]) -> None:
    """Puts them in the one arena that all replays share, which lasts as long as any of those does."""
    last = {x.buffer: index for index, step in enumerate(steps) for x in step.writes + step.reads}
    spare: dict[int, list[int]] = defaultdict(list)  # by size; the latest is likeliest to be in the cache
    taken: list[tuple[int, int]] = []
    placed: set[Buffer] = set()
    small_bytes = 0
    for index, step in enumerate(steps):
        used = [each for each in dict.fromkeys(x.buffer for x in step.writes + step.reads) if each in temporaries]
        ending = [each for each in used if last[each] == index]
        for each in (each for each in used if each not in placed):
            if (source := _overwritable(step, each, ending)) in placed:
                each.start = source.start
                ending.remove(source)
            elif each.size >= LARGE:
                each.start = _first_gap(taken, each.size)
                bisect.insort(taken, (each.start, _end(each)))
            elif spare[each.size]:
                each.start = spare[each.size].pop()
            else:
                each.start = small_bytes
                small_bytes = _end(each)
            placed.add(each)
        for each in ending:
            if each.size >= LARGE:
                taken.remove((each.start, _end(each)))
            elif each.size >= LEAST_REUSED:
                spare[each.size].append(each.start)
    for each in placed:
        each.start += small_bytes if each.size >= LARGE else 0
    size = max(map(_end, placed), default=0)
    with lock:
        arena = next(iter(_arenas), None)
        _arenas.add(arena := allocate(0) if arena is None else arena)
        if arena.nbytes() < size:
            arena.resize_(0)  # or its contents would be copied
            _release_heap()
            arena.resize_(size)
    for each in placed:
        each.storage = arena


def _overwritable(step: Step, output: Buffer, ending: list[Buffer]) -> Any:
    """A buffer, among those that `step` is the last to use, whose elements it may replace by those of `output`."""
    if not isinstance(step, Loop) or step.writes[0].buffer is not output or output.size < LEAST_REUSED:
        return None
    layout = step.writes[0].offset, step.writes[0].strides
    for each in ending:
        if each.size == output.size and {(x.offset, x.strides) for x in step.reads if x.buffer is each} == {layout}:
            return each
    return None


def _release_heap() -> None:
    """glibc keeps much of what the recorded step has freed, which replays will not use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _end(buffer: Buffer) -> int:
    return buffer.start + -(-buffer.size // _ALIGNMENT) * _ALIGNMENT


def _first_gap(taken: list[tuple[int, int]], size: int) -> int:
    position = 0
    for start, end in taken:
        if start - position >= size:
            break
        position = max(position, end)
    return position
