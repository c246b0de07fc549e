"""Triton's kernels prove themselves: each op's are checked against its reference before they first run.

A verdict holds for one kind of GPU, dtype, Triton version and kernel source, and is remembered on disk.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dcn_kernels.ops import autograd
from dcn_kernels.ops.op import OPS, Op

PASSED = "passed"

# Of a result's norm. The first allows for TF32, and none lets a wrong term or a missed block through.
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}

_known: dict[tuple[str, torch.device, torch.dtype], bool] = {}


class KernelWarning(RuntimeWarning):
    """An op's kernels failed their check, so its reference runs."""


def trusted(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the Triton kernels of this op may run."""
    key = name, device, dtype
    if key not in _known:
        path = _folder(device) / f"{name} {str(dtype).removeprefix('torch.')}"
        if (verdict := _read(path)) is None:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return False
            with ThreadPoolExecutor(1) as thread:  # a new thread has none of the caller's modes or transforms
                verdict, is_lasting = thread.submit(_check, OPS[name], device, dtype).result()
            if is_lasting:
                _write(path, verdict)
        _known[key] = verdict == PASSED
        if verdict != PASSED:
            warnings.warn(f"{name} runs in plain PyTorch for {dtype}: its Triton kernels {verdict}", KernelWarning, 2)
    return _known[key]


trusted._dynamo_marked_constant = True  # type: ignore[attr-defined]


def remembered(device: torch.device) -> dict[str, str]:
    """The verdicts on disk for this kind of device, by op and dtype."""
    return {path.name: verdict for path in sorted(_folder(device).glob("* *")) if (verdict := _read(path))}


def _check(op: Op, device: torch.device, dtype: torch.dtype) -> tuple[str, bool]:
    """The verdict, and whether it is worth remembering. An error may have a cause that passes, such as a full GPU."""
    for shapes, options in op.examples:
        generator = torch.Generator().manual_seed(0)
        inputs = [None if shape is None else _noise(shape, generator) for shape in shapes]
        expected = _orders(op, inputs, options, torch.device("cpu"), torch.float64)
        try:
            actual = _orders(op, inputs, options, device, dtype)
        except Exception as error:
            return f"raised {type(error).__name__}: {str(error).strip().splitlines()[-1:]}", False
        for (order, got), (_, want) in zip(actual, expected, strict=True):
            if not (got - want).norm() <= _TOLERANCES[dtype] * max(want.norm(), 1):
                return f"differ from it in the {order}", True
    return PASSED, True


def _noise(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Exact in every dtype, so that both sides fall on the same side of a kink."""
    return (torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu") / 2).bfloat16().half().double()


def _orders(
    op: Op, inputs: list[Any], options: Any, device: torch.device, dtype: torch.dtype
) -> list[tuple[str, Tensor]]:
    """The op's results in all its orders: from the reference in float64, and otherwise from the kernels."""
    inputs = [None if x is None else x.to(device, dtype, copy=True) for x in inputs]
    leaves = [x.requires_grad_() for i, x in enumerate(inputs) if x is not None and i not in op.constant_inputs]
    if dtype == torch.float64:
        result = op.reference(*inputs, *options)
    else:
        result = autograd.apply(autograd.Forward, autograd.Plan(op, "triton", options), *inputs)
    output, generator = result[0] if isinstance(result, tuple) else result, torch.Generator().manual_seed(1)
    found = [("forward", output)]
    if leaves:
        grad = _noise(output.shape, generator).to(output).requires_grad_()
        first = torch.autograd.grad(output, leaves, grad, create_graph=True)
        tangents = [_noise(x.shape, generator).to(x) for x in first]
        second = torch.autograd.grad(first, [*leaves, grad], tangents, materialize_grads=True)
        found += [*(("backward", x) for x in first), *(("double backward", x) for x in second)]
    return [(order, x.detach().to("cpu", torch.float64)) for order, x in found]


def _folder(device: torch.device) -> Path:
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    cache = os.environ.get("DCN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dcn-kernels")
    return Path(cache).expanduser() / "verdicts" / f"{kind.replace('/', ' ')} {_software()}"


@functools.cache
def _software() -> str:
    sources = sorted((Path(__file__).parents[1] / "backends" / "triton").glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    return f"triton-{importlib.import_module('triton').__version__} {digest}"


def _read(path: Path) -> str | None:
    """None also for a verdict that another process is still writing."""
    with contextlib.suppress(OSError):
        if (text := path.read_text(errors="replace")).endswith("\n"):
            return text.strip()
    return None


def _write(path: Path, verdict: str) -> None:
    with contextlib.suppress(OSError):  # then the next process checks again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{verdict}\n")
