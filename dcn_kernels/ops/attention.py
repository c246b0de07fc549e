from __future__ import annotations

import math

import torch
from torch import Tensor

from dcn_kernels import internals
from dcn_kernels.backends.reference import attention as reference
from dcn_kernels.ops.checks import broadcasts_to, check_shape, check_tensor
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.dropout_mask import draw_seeds
from dcn_kernels.ops.op import Op, Shape


def _shape(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Shape:
    return *query.shape[:3], value.shape[3]


def _saved_shape(query: Tensor, *_: object) -> Shape:
    return tuple(query.shape[:3])


OP = Op(
    reference.attention,
    (True,) * 5,
    _shape,
    examples=[([(1, 4, 37, 32), (1, 2, 45, 32), (1, 2, 45, 32), (1, 1, 1, 45), (1, 4)], (0.3, 1, 0.2))],
    saved_shape=_saved_shape,
    couples=((0, 1, 2), (0, 1, 2), (0, 1), (), ()),
    constant_inputs=(3, 4),
    low_precision=True,
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with a second derivative, in memory linear in the length.

    With a mask that needs a gradient it is torch's math backend, which stores the scores.

    Args:
        query: `[..., H, L, E]`. The leading axes of all four tensors broadcast, and may be absent.
        key: `[..., H, S, E]`.
        value: `[..., H, S, F]`.
        attn_mask: Broadcasts to `[..., H, L, S]`. True where a query may see a key, or numbers to add to the scores.
        dropout_p: The probability of dropping an attention weight. A seed drops other weights than in torch.
        is_causal: Whether query i sees only the keys up to i. It may go with a mask.
        scale: The factor on the scores, by default `1 / sqrt(E)`.
        enable_gqa: Let keys and values have fewer heads, each shared by a run of query heads.

    Returns:
        `[..., H, L, F]`. A query that sees no key gets zeros.

    Example:
        >>> y = attention(q, k, v, is_causal=True)
        >>> (dq,) = torch.autograd.grad(y.square().sum(), q, create_graph=True)
        >>> dq.square().sum().backward()
    """
    named = {"query": query, "key": key, "value": value}
    for name, x in (*named.items(), *([] if attn_mask is None else [("attn_mask", attn_mask)])):
        check_tensor(name, x)
        if x.dim() < 2 and name != "attn_mask":
            raise ValueError(f"{name} must have shape [..., length, width], got {list(x.shape)}")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    rank = max(x.dim() for x in named.values())
    query, key, value = (x[(None,) * (3 - x.dim())] if x.dim() < 3 else x for x in named.values())
    batch = _broadcast(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    counts = key.shape[-3], value.shape[-3]
    if enable_gqa and 0 not in counts and not (query.shape[-3] % counts[0] or query.shape[-3] % counts[1]):
        heads, groups = query.shape[-3], math.lcm(*counts)
        key, value = (
            x if x.shape[-3] == groups else x.repeat_interleave(groups // x.shape[-3], -3) for x in (key, value)
        )
    else:
        (groups,) = _broadcast(counts[:1], counts[1:])
        (heads,) = _broadcast(query.shape[-3:-2], (groups,))
    query, key, value = _folded(query, batch, heads), _folded(key, batch, groups), _folded(value, batch, groups)
    if 0 in (query.shape[2], key.shape[2]):
        return (query @ key[:, :1].mT @ value[:, :1]).reshape((*batch, heads, query.shape[2], value.shape[3])[-rank:])
    sizes: dict[str, int] = {}
    for name, x, axes in (("query", query, "T H L E"), ("key", key, "T G S E"), ("value", value, "T G S F")):
        check_shape(name, x, axes, sizes)
    mask = None if attn_mask is None else _additive(attn_mask, query, (*batch, heads, sizes["L"], sizes["S"]))
    options = float(sizes["E"] ** -0.5 if scale is None else scale), int(is_causal), float(dropout_p)
    if dropout_p == 1 or (dropout_p and (internals.transforms_active() or (mask is not None and mask.requires_grad))):
        y = reference.attention(query, key, value, mask, None, *options)
    else:
        seeds = draw_seeds(query) if dropout_p else None
        y = run(OP, options, query=query, key=key, value=value, attn_mask=mask, seeds=seeds)[0]
    return y if rank == 4 else y.reshape((*batch, *y.shape[1:])[-rank:])


def _broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    aligned = ((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    columns = [[size for size in sizes if size != 1] or [1] for sizes in zip(*aligned, strict=True)]
    if any(size != sizes[0] for sizes in columns for size in sizes):
        raise ValueError(
            f"the batch and head axes of query, key and value do not broadcast: {[list(s) for s in shapes]}; "
            "for keys and values with fewer heads, pass enable_gqa=True"
        )
    return tuple(sizes[0] for sizes in columns)


def _folded(x: Tensor, batch: Shape, heads: int) -> Tensor:
    """`[..., H, L, E] -> [B, heads, L, E]`"""
    shape = (*batch, heads, *x.shape[-2:])
    x = x if x.shape == shape else x.expand(shape)
    return x if len(batch) == 1 else x.reshape(math.prod(batch), *shape[-3:])


def _additive(mask: Tensor, query: Tensor, scores: Shape) -> Tensor:
    """The mask as numbers `[B, H or 1, L or 1, S]`."""
    mask = internals.as_plain_mask(mask, query.device)
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(f"attn_mask must broadcast to the scores, {list(scores)}, got {list(mask.shape)}")
    if mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
    elif not mask.is_floating_point():
        raise TypeError(f"attn_mask must be boolean or floating point, not {mask.dtype}")
    elif mask.dtype != query.dtype:  # the lowest float32, a usual way to mask, stays finite in half precision
        lowest = torch.finfo(query.dtype).min
        mask = torch.where(mask.isinf(), mask, mask.clamp_min(max(lowest, torch.finfo(mask.dtype).min))).to(query.dtype)
    mask = mask[(None,) * max(0, 3 - mask.dim())]
    return _folded(mask.expand(*mask.shape[:-1], scores[-1]), scores[:-3], mask.shape[-3])
