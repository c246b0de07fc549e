"""Any `Op` under `torch.compile`, to first order: one pair of custom ops, which take the op's name."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from dcn_kernels.backends.call import Options
from dcn_kernels.ops.op import OPS, Op

_ARGUMENTS = "str op, str backend, Scalar[] options, bool[] given, Tensor[] tensors"
_FIRST_ORDER = "dcn_kernels ops have only a first derivative under torch.compile; for a second, do not compile them"

_library = torch.library.Library("dcn_kernels", "DEF")
_library.define(f"forward({_ARGUMENTS}) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag)
_library.define(
    f"backward({_ARGUMENTS}, bool[] needs, Tensor grad, Tensor? saved) -> Tensor[]", tags=torch.Tag.pt2_compliant_tag
)


def run(op: Op, backend: str, options: Options, inputs: list[Any]) -> tuple[Tensor, Any]:
    given = [x is not None for x in inputs]
    output, *saved = torch.ops.dcn_kernels.forward(op.name, backend, list(options), given, _present(inputs))
    return output, saved[0] if saved else None


def _present(items: Any) -> list[Tensor]:
    return [item for item in items if item is not None]


def _placed(given: list[bool], items: Any) -> list[Any]:
    """`items` where `given` is true, and None elsewhere."""
    remaining = iter(items)
    return [next(remaining) if each else None for each in given]


def _forward(op: str, backend: str, options: Options, given: list[bool], tensors: list[Tensor]) -> list[Tensor]:
    return _present(OPS[op].forward(backend, tuple(options), _placed(given, tensors)))


def _forward_shapes(op: str, backend: str, options: Options, given: list[bool], tensors: list[Tensor]) -> list[Tensor]:
    return _present(OPS[op].allocate(_placed(given, tensors), options))


def _backward(op: str, backend: str, options: Options, given: list[bool], tensors: Any, *rest: Any) -> list[Tensor]:
    needs, grad, saved = rest
    if torch.is_grad_enabled():  # `create_graph=True`, for which torch may return gradients that have no graph
        raise RuntimeError(_FIRST_ORDER)
    return _present(
        OPS[op].backward(backend, tuple(options), _placed(given, needs), _placed(given, tensors), saved, grad)
    )


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(*arguments[4:6], strict=True) if need]


def _keep(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    *ctx.settings, tensors = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*tensors, output[1] if len(output) > 1 else None)
    ctx.needs = [x.requires_grad for x in tensors]


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    *tensors, saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        raise RuntimeError(_FIRST_ORDER)
    results = torch.ops.dcn_kernels.backward(*ctx.settings, tensors, ctx.needs, grads[0], saved)
    no_options: Any = None if ctx.settings[2] else []  # torch takes an empty list for a list of tensors
    return None, None, no_options, None, _placed(ctx.needs, results)


for _name, _kernel, _shapes in (("forward", _forward, _forward_shapes), ("backward", _backward, _backward_shapes)):
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"dcn_kernels::{_name}", _shapes, lib=_library)
torch.library.register_autograd("dcn_kernels::forward", _differentiate, setup_context=_keep, lib=_library)
