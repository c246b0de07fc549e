from __future__ import annotations

import math

import torch
import torch.nn.functional as fn
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dcn_kernels.backends.reference.dropout_mask import mask_rows


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    scale: float,
    causal: int,
    dropout: float,
) -> Tensor:
    """query [B, H, L, E], key [B, G, S, E], value [B, G, S, F], mask [B, H or 1, L or 1, S] -> [B, H, L, F].

    It is torch's math backend, the only one that has a second derivative. The mask is added to the scores. With seeds
    `[B, 4]`, dropout's mask is made from them, with a row for each head and query. The fused backends save each row's
    log-sum-exp `[B, H, L]`, which is +inf for a row that is all masked.
    """
    if causal and (mask is not None or seeds is not None):
        future = query.new_full((query.shape[2], key.shape[2]), -math.inf).triu(1)
        mask, causal = future if mask is None else mask + future, False
    if seeds is not None:
        return _with_seeds(query, key, value, mask, seeds, scale, dropout)
    with sdpa_kernel(SDPBackend.MATH):
        return fn.scaled_dot_product_attention(
            query, key, value, mask, dropout, bool(causal), scale=scale, enable_gqa=key.shape[1] != query.shape[1]
        )


def _with_seeds(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seeds: Tensor, scale: float, dropout: float
) -> Tensor:
    (_, heads, length, _), dtype = query.shape, torch.promote_types(query.dtype, torch.float32)
    key, value = (x.to(dtype).repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    scores = query.to(dtype) * scale @ key.mT + (0 if mask is None else mask)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1) * ~sees_nothing
    kept = mask_rows(seeds.to(dtype), heads * length, key.shape[2], dropout).view(weights.shape)
    return (weights * kept @ value).to(query.dtype)
