"""The Triton backend: one module per op, each with a `passes(call)`. Triton itself is imported on first use."""

from __future__ import annotations

import functools
import importlib
import os
import shutil
import sysconfig
from types import ModuleType
from typing import Any

import torch

from dcn_kernels.backends.call import Call

_OLDEST = (8, 0)  # Triton's own limit


@functools.cache
def interpreted() -> bool:
    """Whether Triton's interpreter runs the kernels. Triton settles that when it is imported, so this does too."""
    return bool(importlib.import_module("triton").knobs.runtime.interpret)


@functools.cache
def unavailable() -> str | None:
    no_gpu = "torch sees no CUDA device (TRITON_INTERPRET=1 runs the kernels slowly on the CPU)"
    if not torch.cuda.is_available() and not os.environ.get("TRITON_INTERPRET"):
        return no_gpu
    try:
        if interpreted():
            return None
    except (ImportError, AttributeError) as error:
        return f"Triton, which comes with torch's CUDA builds for Linux, is absent or too old: {error}"
    return _unfit_for_gpu() if torch.cuda.is_available() else no_gpu


def _unfit_for_gpu() -> str | None:
    if torch.version.hip:
        return "the kernels are for NVIDIA GPUs, and this torch is built for ROCm"
    if min(map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))) < _OLDEST:
        return "Triton needs compute capability 8.0 (Ampere) or later; hide older GPUs with CUDA_VISIBLE_DEVICES"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install GCC or Clang"
    if not os.path.exists(os.path.join(sysconfig.get_paths("posix_prefix")["include"], "Python.h")):
        return "Triton needs Python's C headers; install them (python3-dev on Debian and Ubuntu)"
    return None


def refuses(device_type: str, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "its kernels compute in float32, and these are float64"
    if device_type != "cuda" and not (device_type == "cpu" and interpreted()):
        return f"they are on {device_type}, not on a CUDA device"
    return None


def describe() -> str:
    where = "in its interpreter" if interpreted() else f"on {torch.cuda.get_device_name()}"
    return f"Triton {importlib.import_module('triton').__version__} {where}"


@functools.cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def shared_launches() -> Any:
    """A context in which the passes of different ops share launches. `merging.py` says what may run in it."""
    return _module("merging").Merging()


def launch(call: Call) -> None:
    waiting = _module("merging").current_schedule()
    schedule = waiting or _module("schedule").Schedule()
    for each in _module(call.op).passes(call):
        schedule.add(each)
    if not waiting:
        schedule.finish()
