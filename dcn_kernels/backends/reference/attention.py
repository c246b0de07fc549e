from __future__ import annotations

import torch.nn.functional as fn
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: int, dropout: float = 0.0
) -> Tensor:
    """query [B, H, L, E], key [B, G, S, E], value [B, G, S, F], mask [B, H or 1, L or 1, S] -> [B, H, L, F].

    It is torch's math backend, the only one that has a second derivative. The mask is added to the scores. The fused
    backends save each row's log-sum-exp `[B, H, L]`, which is +inf for a row that is all masked.
    """
    if causal and mask is not None:
        mask, causal = mask + query.new_full((query.shape[2], key.shape[2]), -float("inf")).triu(1), False
    with sdpa_kernel(SDPBackend.MATH):
        return fn.scaled_dot_product_attention(
            query, key, value, mask, dropout, bool(causal), scale=scale, enable_gqa=key.shape[1] != query.shape[1]
        )
