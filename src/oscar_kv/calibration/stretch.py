"""How far keys and values move as the context grows, from a short text that attends as a long one would.

Attention spreads over more tokens as they come, which shifts every later layer's mean key. It goes in a few
directions in which a short text hardly varies, so whitening magnifies it, and with it each vector's scale and error.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention import Scoring
from oscar_kv.attention.partial import attend
from oscar_kv.calibration.rope import Rope
from oscar_kv.models import readers
from oscar_kv.profile.identity import is_sparse

TOKENS = 512
_SINK, _NEAR = 4, 64  # the first tokens and the latest, which stand only for themselves
_BINS = 8


@dataclass(frozen=True, eq=False)
class Stretch:
    """In the layers of `ropes`, each far token stands for `stride` of them, and lies `stride` times as far back.

    The model keeps its own positions, so sliding and linear layers see the ordinary text that they always would.
    """

    ropes: Mapping[int, Rope]
    stride: float

    @classmethod
    def of(cls, config: Any, ropes: dict[int, Rope], tokens: int) -> "Stretch | None":
        """What takes `tokens` to the model's limit. Sparse attention has none, as it never reads more tokens."""
        text = config.get_text_config(decoder=True)
        limit = getattr(text, "max_position_embeddings", None) or max(rope.context for rope in ropes.values())
        if is_sparse(text) or not 2 * _NEAR <= tokens < limit:
            return None
        shared = {reader: ropes[source] for reader, source in readers(config).items()}
        return cls(ropes | shared, (limit - _NEAR) / (tokens - _NEAR))

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """Causal attention [tokens, query heads, Dv] in float32, from [heads, tokens, D] as `attend` takes them."""
        rope, tokens = self.ropes[layer], torch.arange(keys.shape[1], device=keys.device)

        def moved(vectors: Tensor, steps: Tensor) -> Tensor:
            """With MLA, only the last channels turn."""
            still, turning = vectors.float().tensor_split([-rope.head_dim], 2)
            return torch.cat([still, rope.turn(turning, steps.cpu().double() * (self.stride - 1))], 2)

        distances = tokens[:, None] - tokens
        is_far = (distances > _NEAR) & (tokens >= _SINK)
        near = attend(queries, keys, values, scoring, visible=(distances >= 0) & ~is_far)
        far = attend(moved(queries, tokens - _NEAR), moved(keys, tokens), values, scoring, visible=is_far)
        far.lse += math.log(self.stride)
        near.absorb(far)
        return near.finish(scoring)


def shift_moments(keys: Tensor, values: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
    """The covariances [heads, D, D] of the mean key and value along a stretched text's [heads, tokens, D]."""

    def moment(vectors: Tensor) -> Tensor:
        means = torch.stack([part.mean(1) for part in vectors[:, _NEAR:].tensor_split(_BINS, 1)], 1)
        centred = means - means.mean(1, keepdim=True)
        return centred.mT @ centred / _BINS

    at_start = rope.turn(keys.cpu().double(), -torch.arange(keys.shape[1]))
    return rope.spread_moment(moment(at_start)), moment(values.cpu().double())
