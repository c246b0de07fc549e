"""Activation checkpointing for code that lends a module weights, and takes gradients of its own."""

from __future__ import annotations

import ctypes
import platform
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from dcn_kernels import internals
from dcn_kernels.tasks.snapshots import Circumstances


def recomputed[Result](
    function: Callable[[], tuple[Result, Tensor]], module: nn.Module, device: torch.device
) -> tuple[Result, Tensor]:
    """`function()`, with a graph that keeps no tensor. The backward pass calls it again to get them.

    That call sees `module`, the random generators, autocast and the backend as the first did, and changes none of them.
    `function` returns a result and a loss, by which the two calls are checked to agree.
    """
    segment = _Segment(function, Circumstances(module, device))
    with saved_tensors_hooks(segment.pack, segment.unpack):
        result, loss = function()
    segment.forget(loss)
    _heap.note_freed(segment.cpu_bytes)
    return result, loss


class _Heap:
    """A graph's small nodes outlive the tensors between them, and glibc cannot fit the next tensors into the gaps.

    So the heap grows with every segment, unless its free pages are given back now and then.
    """

    PERIOD = 128 << 20

    def __init__(self) -> None:
        self._freed = 0

    def note_freed(self, size: int) -> None:
        self._freed += size
        if self._freed >= self.PERIOD and platform.libc_ver()[0] == "glibc":
            self._freed = 0
            ctypes.CDLL(None).malloc_trim(0)


_heap = _Heap()


class _Saved:
    """One tensor that the graph needs. It lives as long as the node that saved it."""

    __slots__ = ("__weakref__", "shape", "tensor", "version")

    def __init__(self, x: Tensor) -> None:
        self.shape = x.shape
        self.keep(x)

    def keep(self, x: Tensor) -> None:
        self.tensor: Tensor | None = x.detach()
        self.version = internals.version(x)


class _Segment:
    def __init__(self, function: Callable[[], Any], circumstances: Circumstances) -> None:
        self._function, self._circumstances = function, circumstances
        self._saved: list[weakref.ref[_Saved]] = []
        self._running, self.cpu_bytes = True, 0

    def pack(self, x: Tensor) -> _Saved:
        self._saved.append(weakref.ref(saved := _Saved(x)))
        self.cpu_bytes += x.nbytes if x.is_cpu and x.layout == torch.strided else 0
        return saved

    def unpack(self, saved: _Saved) -> Tensor:
        if saved.tensor is None:
            self._recompute()
        x = saved.tensor
        assert x is not None
        if internals.version(x) != saved.version:
            raise RuntimeError("a tensor that a gradient needs has been modified by an in-place operation")
        if not self._running:
            saved.tensor = None
        return x

    def forget(self, loss: Tensor) -> None:
        self._running, self._loss = False, loss.detach().clone()
        for reference in self._saved:
            if saved := reference():
                saved.tensor = None

    def _recompute(self) -> None:
        _heap.note_freed(self.cpu_bytes)
        remaining = iter(self._saved)
        differs: list[torch.Size] = []

        def pack(x: Tensor) -> Tensor:
            reference = next(remaining, None)
            saved = reference() if reference else None
            if reference is None or (saved and saved.shape != x.shape):
                differs.append(x.shape)
            elif saved:
                saved.keep(x)
            return x.detach()

        with self._circumstances.again(), torch.enable_grad(), saved_tensors_hooks(pack, lambda x: x):
            _, loss = self._function()
        if differs or next(remaining, None) is not None or not loss.allclose(self._loss, 1e-5, 0, equal_nan=True):
            raise RuntimeError(
                "an inner step gave another loss when it was recomputed for the backward pass; "
                "call backward() before changing anything that the network or the loss reads"
            )
