"""Folding the values' matrices into a model's weights, so that no step has to apply them.

Attention is linear in the values: Σ p·(v·forward)·backward = Σ p·v. So `v_proj` may apply `forward` and `o_proj`
`backward`, unless a gate or a norm stands between them. The store then takes `LayerCodec.with_folded_values()`.
"""

import torch
from torch import Tensor

from oscar_kv.codec import Codec


@torch.no_grad()
def fold_value_projection(weight: Tensor, codec: Codec) -> Tensor:
    """`v_proj`'s weight [KV heads·D, hidden], or its bias [KV heads·D], with `forward` applied to each head."""
    if codec.forward is None:
        return weight
    heads = weight.float().reshape(len(weight) // codec.head_dim, codec.head_dim, -1)
    return (codec.forward.to(weight.device).mT @ heads).reshape(weight.shape).to(weight.dtype)


@torch.no_grad()
def fold_output_projection(weight: Tensor, codec: Codec) -> Tensor:
    """`o_proj`'s weight [hidden, query heads·D], with its KV head's `backward` applied to each query head."""
    if codec.backward is None:
        return weight
    groups = weight.float().reshape(len(weight), len(codec.backward), -1, codec.head_dim)
    folded = torch.einsum("ohgd,hed->ohge", groups, codec.backward.to(weight.device))
    return folded.reshape(weight.shape).to(weight.dtype)
