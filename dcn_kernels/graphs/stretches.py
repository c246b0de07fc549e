"""Which of a replay's steps each thread can take its own tasks through, without waiting for the others."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from dcn_kernels.graphs.steps import Launch, Step

LEAST_SPLIT = 1 << 15
"""The elements written by a stretch below which waking the threads costs more than they save."""
_MOST_UNEVEN = 1.15  # the busiest thread's tasks, over the mean

Span = tuple[int, int]
"""A buffer's first address, and the one after its last."""


@dataclass
class _Stretch:
    """Tasks stay apart if, in all memory that is written, every step keeps each task to the same part."""

    is_split: bool = True
    steps: list[Step] = field(default_factory=list)
    parts: dict[Span, set[int | None]] = field(default_factory=lambda: defaultdict(set))
    written: set[Span] = field(default_factory=set)

    def join(self, other: _Stretch) -> bool:
        """Takes the steps of `other`, if the tasks stay apart."""
        if not (self.is_split and other.is_split):
            return False
        for span, parts in other.parts.items():
            is_written = span in self.written or span in other.written
            parts = parts | self.parts.get(span, set())
            if is_written and (len(parts) > 1 or None in parts):
                return False
            near = self.parts if span in other.written else self.written
            if any(start < span[1] and span[0] < end and (start, end) != span for start, end in near):
                return False
        self.steps += other.steps
        self.written |= other.written
        for span, parts in other.parts.items():
            self.parts[span] |= parts
        return True


def stretches(steps: list[Step], tasks: int, threads: int) -> list[tuple[list[Step], bool]]:
    """The steps in runs, and whether to split each run's tasks among the threads."""
    if threads == 1 or math.ceil(tasks / threads) * threads > _MOST_UNEVEN * tasks or tasks < threads:
        return [(steps, False)]
    runs: list[_Stretch] = []
    for step in steps:
        own = _alone(step, tasks)
        if not (runs and runs[-1].join(own)):
            own.is_split = _Stretch().join(own)
            runs.append(own)
    found: list[tuple[list[Step], bool]] = []
    for run in runs:
        is_split = run.is_split and sum(math.prod(x.shape) for step in run.steps for x in step.writes) >= LEAST_SPLIT
        if found and not (is_split or found[-1][1]):
            found[-1][0].extend(run.steps)
        else:
            found.append((run.steps, is_split))
    return found


def _alone(step: Step, tasks: int) -> _Stretch:
    """A part is the n such that task t keeps to the bytes from `t * n` to `(t + 1) * n`, or None if there is none."""
    stretch, shared = _Stretch(steps=[step]), step.shared() if isinstance(step, Launch) else []
    for x in step.writes + step.reads:
        start = x.buffer.storage.data_ptr() + x.buffer.start
        span = start, start + x.buffer.size
        rows, rest = divmod(x.shape[0], tasks) if x not in shared else (0, 1)
        size = rows * x.strides[0]
        end = x.offset + sum((n - 1) * stride for n, stride in zip((rows, *x.shape[1:]), x.strides, strict=True))
        stretch.parts[span].add(size * x.dtype.itemsize if not rest and end < size else None)
        if x in step.writes:
            stretch.written.add(span)
    return stretch
