"""Functions of torch's that it cannot batch, or cannot differentiate twice, in terms of those that it can."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as fn
from torch import Tensor

from dcn_kernels import internals

Hidden = Sequence[Tensor]
"""A recurrent cell's state. Its first tensor is the output."""


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    y = fn.relu6(input + 3) / 6
    return input.copy_(y) if inplace else y


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """torch's own holds the norm constant in its second derivative."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def layer_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """torch's own holds the statistics constant in its third derivative."""
    variance, mean = torch.var_mean(input, tuple(range(-len(normalized_shape), 0)), correction=0, keepdim=True)
    y = (input - mean) * torch.rsqrt(variance + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """Under `vmap`, torch's own has a wrong gradient."""
    if src.shape != input.select(dim, index).shape:
        raise RuntimeError(f"src has shape {list(src.shape)}, but its place has {list(input.select(dim, index).shape)}")
    index %= input.shape[dim]
    return input.slice_scatter(src.unsqueeze(dim), dim, index, index + 1)


def _lstm_step(gates: Tensor, hidden: Hidden, weight: Tensor, bias: Tensor | None, *projection: Tensor) -> Hidden:
    admit, forget, candidate, emit = (gates + fn.linear(hidden[0], weight, bias)).chunk(4, -1)
    cell = forget.sigmoid() * hidden[1] + admit.sigmoid() * candidate.tanh()
    output = emit.sigmoid() * cell.tanh()
    return fn.linear(output, *projection) if projection else output, cell


def _gru_step(gates: Tensor, hidden: Hidden, weight: Tensor, bias: Tensor | None) -> Hidden:
    reset, keep, candidate = gates.chunk(3, -1)
    own_reset, own_keep, own_candidate = fn.linear(hidden[0], weight, bias).chunk(3, -1)
    candidate = (candidate + (reset + own_reset).sigmoid() * own_candidate).tanh()
    return (candidate + (keep + own_keep).sigmoid() * (hidden[0] - candidate),)


def _elman_step(activation: Any, gates: Tensor, hidden: Hidden, weight: Tensor, bias: Tensor | None) -> Hidden:
    return (activation(gates + fn.linear(hidden[0], weight, bias)),)


def _cell(step: Callable[..., Hidden], x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Any:
    b_ih, b_hh = biases or (None, None)
    if isinstance(hx, Tensor):
        return step(fn.linear(x, w_ih, b_ih), (hx,), w_hh, b_hh)[0]
    return step(fn.linear(x, w_ih, b_ih), hx, w_hh, b_hh)


def _recurrent(step: Callable[..., Hidden], x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin, on padded or on packed sequences."""
    if packed := isinstance(arguments[2], list | tuple):
        batch_sizes, hx, weights, has_biases, layers, dropout, training, bidirectional = arguments
        sizes = batch_sizes.tolist()
    else:
        hx, weights, has_biases, layers, dropout, training, bidirectional, batch_first = arguments
        x = x.transpose(0, 1) if batch_first else x
        steps, sizes, x = x.shape[:2], [x.shape[1]] * len(x), x.flatten(0, 1)
    directions = 1 + bidirectional
    starts = list(zip(*(part.unbind() for part in ([hx] if isinstance(hx, Tensor) else hx)), strict=True))
    count, ends = len(weights) // len(starts), []
    for layer in range(layers):
        x, outputs = fn.dropout(x, dropout, training) if layer and dropout else x, []
        for index in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = weights[index * count : (index + 1) * count]
            b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
            gates = fn.linear(x, w_ih, b_ih).split(sizes)
            output, end = _scan(step, gates, starts[index], index % directions == 1, w_hh, b_hh, *projection)
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    if not packed:
        x = x.unflatten(0, steps).transpose(0, 1) if batch_first else x.unflatten(0, steps)
    return x, *map(torch.stack, zip(*ends, strict=True))


def _scan(
    step: Callable[..., Hidden], gates: Sequence[Tensor], hidden: Hidden, backward: bool, *weights: Any
) -> tuple[Tensor, Hidden]:
    """One direction of one layer. A time step with fewer rows leaves the other sequences' states as they are."""
    outputs = []
    for now in reversed(gates) if backward else gates:
        if (rows := len(now)) == len(hidden[0]):
            hidden = new = step(now, hidden, *weights)
        else:
            new = step(now, [part[:rows] for part in hidden], *weights)
            hidden = [torch.cat((part, old[rows:])) for part, old in zip(new, hidden, strict=True)]
        outputs.append(new[0])
    return torch.cat(outputs[::-1] if backward else outputs), hidden


def _project_apart(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    """Torch's one product is copied and then indexed, and the gradient of each index is as large as the whole."""
    return tuple(map(fn.linear, (q, k, v), weight.chunk(3), (None,) * 3 if bias is None else bias.chunk(3)))


def _body(function: Any) -> Callable[..., Any]:
    """A Python function of torch's without its offer to function modes, so that a mode sees the calls inside it."""
    scope = {**function.__globals__, "has_torch_function": lambda _: False, internals.PACKED_PROJECTION: _project_apart}
    body = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


_STEPS: dict[str, Callable[..., Hidden]] = {
    "lstm": _lstm_step,
    "gru": _gru_step,
    "rnn_tanh": partial(_elman_step, torch.tanh),
    "rnn_relu": partial(_elman_step, torch.relu),
}

WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    fn.hardsigmoid: hardsigmoid,
    fn.multi_head_attention_forward: _body(fn.multi_head_attention_forward),
    internals.weight_norm: weight_norm,
    **dict.fromkeys((torch.select_scatter, Tensor.select_scatter), select_scatter),
    **{getattr(torch, name): partial(_recurrent, step) for name, step in _STEPS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_cell, step) for name, step in _STEPS.items()},
}
