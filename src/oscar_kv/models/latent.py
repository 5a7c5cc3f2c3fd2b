"""Multi-head latent attention (MLA). A layer caches one latent and one small rotary key for all its heads.

The cache keeps the rotary key as its keys and the latent as its values. Each head's keys and values are linear in the
latent, so their matrices can apply to the queries and the outputs instead, and the history is never expanded.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from oscar_kv.profile.identity import is_plain


@dataclass(frozen=True, eq=False)
class Expansion:
    """From a latent to each head's values, and to the part of its keys that does not turn."""

    keys: Tensor  # [heads, D, latent size]
    values: Tensor

    @classmethod
    def of(cls, attention: Any, values: Tensor, latent: Tensor) -> Expansion:
        """For a module that makes values [..., heads, tokens, D] from a latent [..., size]."""
        projection, (heads, _, size), rank = attention.kv_b_proj, values.shape[-3:], latent.shape[-1]
        if type(projection) is nn.Linear and is_plain(projection.weight) and not projection.weight.is_meta:
            weight = projection.weight.detach()
        else:  # quantized, adapted or offloaded; this is less work than the native model's on a long history
            weight = projection(torch.eye(rank, dtype=values.dtype, device=values.device)[None])[0].detach().T
        return cls.from_weight(weight, heads, size)

    @classmethod
    def from_weight(cls, weight: Tensor, heads: int, size: int) -> Expansion:
        """`weight` is that of `kv_b_proj`, and `size` that of a head's values."""
        by_head = weight.unflatten(0, (heads, -1))
        return cls(by_head[:, :-size], by_head[:, -size:])

    def float(self) -> Expansion:
        return Expansion(self.keys.float(), self.values.float())

    def expand(self, rotary: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Every head's keys and values [heads, tokens, D], from the cached ones [KV heads, tokens, n]."""
        keys, values = (
            (latent[:, None] @ up.to(latent).unflatten(0, (len(latent), -1)).mT).flatten(0, 1)
            for up in (self.keys, self.values)
        )
        return torch.cat([keys, rotary.repeat_interleave(len(keys) // len(rotary), 0)], 2), values

    def absorb(self, queries: Tensor) -> Tensor:
        """Queries [batch, heads, tokens, D] for the latent, followed by those for the rotary key."""
        size = self.keys.shape[1]
        absorbed = torch.einsum("bhtd,hdr->bhtr", queries[..., :size], self.keys.to(queries))
        return torch.cat([absorbed, queries[..., size:]], 3)

    def restore(self, mixed: Tensor) -> Tensor:
        """Attention's output [batch, tokens, heads, D], from each head's mixture of latents."""
        return torch.einsum("bthr,hdr->bthd", mixed, self.values.to(mixed))
