"""Which backend runs an op.

`reference` is plain PyTorch, differentiated by autograd. `cpu` and `triton` are fused: each has an
`unavailable() -> str | None` and a `launch(call: Call)`.
"""

from __future__ import annotations

import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor

from dcn_kernels import internals

NAMES = ("auto", "reference", "cpu", "triton")


class _Selection(threading.local):
    def __init__(self) -> None:
        self.name = "auto"
        self.hooks: object = None
        """The hooks on saved tensors that were there when `name` was chosen."""


_selection = _Selection()


@functools.cache
def fused(name: str) -> ModuleType:
    """The fused backend called `name`."""
    return importlib.import_module(f"{__name__}.{name}")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on `auto`, `reference`, `cpu` or `triton`. Their derivatives follow, whenever taken."""
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}, not {name!r}")
    if name in ("cpu", "triton") and (reason := fused(name).unavailable()):
        raise RuntimeError(f"the {name} backend is not available: {reason}")
    previous = _selection.name, _selection.hooks
    _selection.name, _selection.hooks = name, None if torch.compiler.is_compiling() else internals.saved_tensor_hooks()
    try:
        yield
    finally:
        _selection.name, _selection.hooks = previous


def follow_into_recomputation() -> None:
    """Inside torch's `checkpoint`, has its recomputation use this selection, on whatever thread and at whatever time.

    One that was made inside the checkpointed code is made again by that code.
    """
    hooks = internals.saved_tensor_hooks()
    frame = internals.checkpoint_frame(hooks) if hooks and hooks != _selection.hooks else None
    if frame is not None and not hasattr(frame, "dcn_backend"):
        frame.dcn_backend = _selection.name
        frame.recompute_fn = use_backend(_selection.name)(frame.recompute_fn)


def selected() -> str:
    """The name that this thread last gave `use_backend`."""
    return _selection.name


def choose(x: Tensor) -> str:
    """The name of the backend for an op whose first input is `x`."""
    return _choose(_selection.name, x.device.type, x.dtype)


def _choose(selected: str, device: str, dtype: torch.dtype) -> str:
    if selected == "auto":
        return _automatic(device, dtype)
    if selected == "cpu" and device != "cpu":
        raise ValueError(f"the cpu backend cannot take tensors on {device}")
    if selected == "triton" and (reason := fused("triton").refuses(device, dtype)):
        raise ValueError(f"the triton backend cannot take these tensors: {reason}")
    return selected


# What `torch.compiler.assume_constant_result` does, without the second that it takes to import the compiler.
_choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _automatic(device: str, dtype: torch.dtype) -> str:
    if device == "cpu":
        return _if_available("cpu")
    return _if_available("triton") if device == "cuda" and dtype != torch.float64 else "reference"


@functools.cache
def _if_available(name: str) -> str:
    if reason := fused(name).unavailable():
        warnings.warn(f"dcn_kernels is using its slow reference backend: {reason}", RuntimeWarning, stacklevel=2)
        return "reference"
    return name


def backend_info() -> dict[str, str]:
    """For each backend, what it runs on or why it is missing."""
    info = {"reference": "available"}
    for name in ("cpu", "triton"):
        reason = fused(name).unavailable()
        info[name] = f"missing: {reason}" if reason else f"available: {fused(name).describe()}"
    return info
