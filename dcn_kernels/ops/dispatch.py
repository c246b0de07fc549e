"""From a public function's checked arguments to a backend: devices, dtypes, autocast and layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dcn_kernels import backends, internals
from dcn_kernels.backends.call import Options
from dcn_kernels.ops import autograd, compiled, verdicts
from dcn_kernels.ops.op import Op, laid_out

_HALF = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, torch.float64, *_HALF)


def run(op: Op, options: Options, **named: Tensor | None) -> tuple[Tensor, Any]:
    """The output of `op` and what it saved. Errors call the inputs by their keywords."""
    inputs: list[Any] = list(named.values())
    first = inputs[0]
    device = first.device.type
    autocast = first.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device)
    _check_alike(named, autocast)
    if not autocast:
        return _run(op, options, inputs)
    if op.low_precision:
        inputs = _cast(inputs, torch.get_autocast_dtype(device))
    with torch.autocast(device, enabled=False):
        return _run(op, options, inputs)


def _run(op: Op, options: Options, inputs: list[Any]) -> tuple[Tensor, Any]:
    first = inputs[0]
    backend, compiling = backends.choose(first), torch.compiler.is_compiling()
    if not compiling:
        backends.follow_into_recomputation()
    if _needs_reference(op, inputs, compiling):
        backend = "reference"
    if backend == "triton" and not verdicts.trusted(op.name, first.device, first.dtype):
        backend = "reference"
    if first.shape[0] == 0:
        output, saved = op.allocate(inputs, options)
        return output + sum(x.sum() for x in inputs if x is not None), saved
    takes_half = backend == "triton" or (backend == "reference" and op.low_precision)
    if not takes_half and [x for x in inputs if x is not None and x.dtype in _HALF]:
        output, saved = _run(op, options, _cast(inputs, torch.float32))
        return output.to(first.dtype), saved
    if backend == "reference":
        result = op.reference(*inputs, *options)
        return result if isinstance(result, tuple) else (result, None)
    if compiling:
        return compiled.run(op, backend, options, inputs)
    if not autograd.recording(inputs):
        return op.forward(backend, options, inputs)
    if not internals.transforms_active():  # under `vmap`, the layout shows once the batch is folded in
        inputs = list(map(laid_out, inputs, op.per_task))
    return autograd.apply(autograd.Forward, autograd.Plan(op, backend, options), *inputs)


def _needs_reference(op: Op, inputs: list[Any], compiling: bool) -> bool:
    """Whether something is asked of the op that its kernels cannot give."""
    for x in (inputs[index] for index in op.constant_inputs):
        if x is not None and (internals.transforms_active() or (x.requires_grad and torch.is_grad_enabled())):
            return True
    if compiling:  # a custom op would fail under a transform, and tie an exported program to this package
        return internals.transformed() or torch.compiler.is_exporting()
    return internals.forward_mode() or internals.traced()


def _cast(inputs: list[Any], dtype: torch.dtype) -> list[Any]:
    return [None if x is None else x.to(dtype) for x in inputs]


def _check_alike(named: dict[str, Any], autocast: bool) -> None:
    first_name = next(iter(named))
    device, dtype = named[first_name].device, named[first_name].dtype
    if dtype not in _FLOATS:
        raise TypeError(f"{first_name} must be float32, float64, bfloat16 or float16, not {dtype}")
    for name, x in named.items():
        if x is None:
            continue
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}, but {first_name} is on {device}")
        if x.dtype != dtype and not (autocast and x.dtype in (torch.float32, *_HALF)):
            raise TypeError(f"{name} is {x.dtype}, but {first_name} is {dtype}")
