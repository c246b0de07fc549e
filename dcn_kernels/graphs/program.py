"""From a recording's steps to the few calls that repeat them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby

import torch

from dcn_kernels import internals
from dcn_kernels.backends import fused
from dcn_kernels.graphs import arena
from dcn_kernels.graphs.loops import add_loop
from dcn_kernels.graphs.steps import Buffer, Launch, Loop, Operator, Step, as_tensors
from dcn_kernels.graphs.stretches import stretches


class Program:
    """Leaves out the steps that change nothing, and places the temporaries: the buffers that have no storage."""

    def __init__(self, steps: list[Step]) -> None:
        once, self._steps = _constants_apart(_without_unused(steps))
        for each in _buffers(once):
            each.storage = arena.allocate(each.size) if each.storage is None else each.storage
        _run(list(_bind(once)))
        buffers = _buffers(self._steps)
        arena.place(self._steps, {each for each in buffers if each.storage is None})
        self._storages = list({each.storage for each in buffers if not each.is_constant})
        self._addresses: list[int] | None = None
        self._calls: list[Callable[[], object]] = []

    def run(self) -> None:
        with arena.lock:
            addresses = [storage.data_ptr() for storage in self._storages]  # `share_memory_` moves one, for instance
            if addresses != self._addresses:
                with torch.inference_mode(False):
                    self._calls, self._addresses = list(_bind(self._steps)), addresses
            _run(self._calls)


def _run(calls: list[Callable[[], object]]) -> None:
    with internals.below_autograd():
        for call in calls:
            call()


def _buffers(steps: list[Step]) -> set[Buffer]:
    return {x.buffer for step in steps for x in step.writes + step.reads}


def _without_unused(steps: list[Step]) -> list[Step]:
    read, kept = set[Buffer](), []
    for step in reversed(steps):
        if not step.is_pure or any(x.buffer.storage is not None or x.buffer in read for x in step.writes):
            read.update(x.buffer for x in step.reads)
            kept.append(step)
    return kept[::-1]


def _constants_apart(steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """The steps that always write the same few values, and the others."""
    once, always = [], []
    for step in steps:
        written = [x.buffer for x in step.writes]
        is_sole = all(each.storage is None and each.writes == 1 and each.size < arena.LARGE for each in written)
        if step.is_pure and is_sole and all(x.buffer.is_constant for x in step.reads):
            for each in written:
                each.is_constant = True
            once.append(step)
        else:
            always.append(step)
    return once, always


def _bind(steps: list[Step]) -> Iterator[Callable[[], object]]:
    cpu, threads = fused("cpu"), torch.get_num_threads()
    sizes = Counter(step.call.inputs[0].shape[0] for step in steps if isinstance(step, Launch))
    tasks = max(sizes.keys() - {1}, key=sizes.__getitem__, default=1)
    for is_torch, run in groupby(steps, lambda step: isinstance(step, Operator)):
        if is_torch:
            yield from (step.bind(*as_tensors(step.arguments)) for step in run if isinstance(step, Operator))
            continue
        for stretch, is_split in stretches(list(run), tasks, threads):
            program = cpu.native.Program(tasks if is_split else 0, threads)
            for step in stretch:
                if isinstance(step, Loop):
                    add_loop(program, step)
                elif isinstance(step, Launch):
                    program.add_launch(cpu.bind(as_tensors(step.call)), step.per_task)
            yield program.run
