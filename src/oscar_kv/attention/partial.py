"""Attention over a part of the keys in PyTorch, as a partial output and LSE that combine with other parts."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from oscar_kv.attention.batch import Scoring

_SCORES = 2**24  # the most scores held at once, which bounds memory
_MASKED = -1e30  # finite, so that a fully masked query gives no NaN


@dataclass
class Partial:
    """float32: the normalized output [query heads, queries, D], and its log-sum-exp [query heads, queries]."""

    output: Tensor
    lse: Tensor

    def absorb(self, other: Partial, first: int = 0) -> None:
        """Combine another partial into this one, in place. `other` has only the queries from `first` on."""
        output, lse = self.output[:, first:], self.lse[:, first:]
        gap = (other.lse - lse)[..., None]
        output.mul_(torch.sigmoid(-gap)).addcmul_(other.output, torch.sigmoid(gap))
        lse.copy_(torch.logaddexp(lse, other.lse))

    def finish(self, scoring: Scoring) -> Tensor:
        """Apply the attention sinks in place, and return the output as [queries, query heads, D]."""
        if scoring.sink_logits is not None:
            self.output.mul_(torch.sigmoid(self.lse - scoring.sink_logits.float()[:, None])[..., None])
        return self.output.transpose(0, 1)


def chosen_mask(chosen: Tensor, length: int) -> Tensor:
    """Positions [..., k] as bool [..., length]. Those out of range are dropped."""
    mask = chosen.new_zeros(*chosen.shape[:-1], length + 2, dtype=torch.bool)
    return mask.scatter_(-1, chosen.long().clamp(-1, length) + 1, True)[..., 1:-1]


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scoring: Scoring,
    *,
    causal: bool = False,
    visible: Tensor | None = None,
    bias: Tensor | None = None,
) -> Partial:
    """Attend from queries [query heads, n, D] over keys [KV heads, m, D] and values [KV heads, m, Dv], in float32.

    With `causal`, query i sees keys 0 to i; `visible`, bool [n, m], is any other mask. `bias` [query heads, n] adds to
    every q·k of a query. MLA queries are [query heads, n, Dv + D]: their first channels multiply the values.
    """
    queries, keys, values = queries.float(), keys.float(), values.float()
    if queries.shape[2] > keys.shape[2]:
        keys = torch.cat([values, keys], 2)
    heads, count, size = queries.shape
    width = values.shape[2]
    if queries.device.type == "cpu" and scoring.softcap is None and visible is None and count >= 16 and width <= size:
        if width < size:  # the operator needs equal head sizes
            values = torch.nn.functional.pad(values, (0, size - width))
        # With one KV head, as in MLA, this expands without a copy.
        keys, values = (
            side[:, None].expand(-1, heads // len(side), -1, -1).flatten(0, 1)[None] for side in (keys, values)
        )
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries.contiguous()[None], keys, values, is_causal=causal, scale=scoring.scale
        )
        return Partial(output[0, ..., :width], lse[0] if bias is None else lse[0] + bias * scoring.scale)

    result = Partial(queries.new_empty(heads, count, width), queries.new_empty(heads, count))
    tile = max(1, _SCORES // (heads * keys.shape[1]))
    for first in range(0, count, tile):
        part = slice(first, min(first + tile, count))
        seen = part.stop if causal else keys.shape[1]
        scores = (queries[:, part].reshape(len(keys), -1, size) @ keys[:, :seen].mT).view(heads, -1, seen)
        if bias is not None:
            scores += bias[:, part, None]
        scores *= scoring.scale
        if scoring.softcap is not None:
            scores.div_(scoring.softcap).tanh_().mul_(scoring.softcap)
        if causal:
            scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu_(first + 1), _MASKED)
        if visible is not None:
            scores.masked_fill_(~visible[part, :seen], _MASKED)
        row_max = scores.amax(-1, keepdim=True)
        row_sum = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
        result.output[:, part] = (scores.view(len(keys), -1, seen) @ values[:, :seen]).view(heads, -1, width) / row_sum
        result.lse[:, part] = (row_max + row_sum.log())[..., 0]
    return result
