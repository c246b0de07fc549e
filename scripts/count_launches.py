"""Count what one step of `dcn train` asks of a GPU, without one.

    python scripts/count_launches.py sinusoid
    python scripts/count_launches.py omniglot [FOLDER]

A launch is one call of a Triton kernel. An operator is any call that reaches torch's dispatcher, except a view or an
allocation. The step runs on CPU tensors, with launches counted in place of being run. The sampler runs on the meta
device, as it would on a GPU; it draws for several steps at a time, so its count is a mean.
"""

from __future__ import annotations

import importlib
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dcn_kernels as dk
from dcn_meta.models import build_learner
from dcn_meta.training import datasets
from dcn_meta.training.recipes import resolve
from dcn_meta.training.step import OuterStep
from dcn_meta.training.world import World

# The sizes for which the counts are stated. All else is the default recipe's.
SETTINGS: dict[str, dict[str, Any]] = {
    "omniglot": {"tasks": 16, "data.train_queries": 3, "learner.inner_steps": 1},
    "sinusoid": {"tasks": 25, "learner.inner_steps": 5},
}
SAMPLED_STEPS = 128

aten = torch.ops.aten
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view}


class Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func.overloadpacket in _FREE):
            self.seen[str(func)] += 1
        return func(*args, **(kwargs or {}))


@contextmanager
def triton_without_a_gpu(run: Callable[..., object]) -> Iterator[None]:
    """Sends CPU tensors to the Triton backend, and its launches to `run`. No result is checked."""
    backend = dk.backends.fused("triton")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(importlib.import_module("triton").JITFunction, "run", run))
        stack.enter_context(mock.patch.multiple(backend, unavailable=lambda: None, refuses=lambda *_: None))
        for check in ("dcn_kernels.ops.verdicts.trusted", "dcn_meta.training.merged.Merged._proves_itself"):
            with suppress(ImportError, AttributeError):  # the first release, which this also counts, has neither
                stack.enter_context(mock.patch(check, return_value=True))
        stack.enter_context(dk.use_backend("triton"))
        yield


def default_step(name: str, folder: str | None = None) -> tuple[OuterStep, Iterator[Any]]:
    """The trainer's step on one batch, and the stream of batches that it would draw on a GPU."""
    settings, cpu = resolve({"data.name": name, "data.path": folder, **SETTINGS[name]}), torch.device("cpu")
    source = datasets.episodes(datasets.open_data(settings.data, cpu), settings.data, "train", cpu)
    learner = build_learner(replace(settings.learner, input_shape=source.input_shape, outputs=source.outputs))
    batch = source.batch(0, settings.tasks)
    with dk.use_backend("reference"):  # for what a learner finds out at its first call
        learner.meta_loss(*batch.tensors())
    learner.replay = False
    repeated: Any = SimpleNamespace(stream=lambda *_: itertools.repeat(batch))
    with mock.patch.object(dk, "capture", lambda step: step):  # a CUDA graph holds the very calls that are counted
        return OuterStep(learner, repeated, settings, World(cpu)), source.to("meta").stream(settings.tasks)


def count(name: str, folder: str | None = None) -> dict[str, float]:
    (step, stream), launches = default_step(name, folder), []
    with triton_without_a_gpu(lambda kernel, *_, **__: launches.append(kernel)):
        step()
        launches.clear()
        with Operators() as operators:
            step()
    with Operators() as sampler:
        for _ in range(SAMPLED_STEPS):
            next(stream)
    return {
        "launches": len(launches),
        "operators": operators.seen.total(),
        "operators in the sampler": sampler.seen.total() / SAMPLED_STEPS,
    }


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3 or sys.argv[1] not in SETTINGS:
        sys.exit(__doc__)
    print(", ".join(f"{round(number, 1)} {kind}" for kind, number in count(*sys.argv[1:]).items()))
