"""Recompute one layer's attention, a tile of queries at a time, to measure how rounding errors move its output."""

from collections.abc import Iterator

import torch
from torch import Tensor

from oscar_kv.attention import Windows
from oscar_kv.attention.partial import chosen_mask
from oscar_kv.calibration.capture import Activations
from oscar_kv.codec import Codec

_SCORES = 2**22  # the most scores of a tile
_NEGLIGIBLE = 1e-13  # weights stop here: their squares would be subnormal, which is very slow on a CPU


class AttentionTile:
    """Exact attention for the queries at `positions` [n].

    `queries` and `output` are [KV heads, GQA group, n, D], and `weights` is [KV heads, GQA group, n, tokens].
    `packed` [n, tokens] marks the tokens that a query reads from outside the exact windows.
    """

    def __init__(self, seen: Activations, windows: Windows, positions: Tensor) -> None:
        end = int(positions[-1]) + 1
        self.positions, self._scoring = positions, seen.scoring
        self.queries = seen.queries[:, positions].unflatten(0, (len(seen.keys), -1))
        self.values = seen.values[:, :end]
        tokens = torch.arange(end, device=positions.device)
        self.packed = (tokens >= windows.sink) & (tokens <= positions[:, None] - windows.ring)
        hidden = tokens > positions[:, None]
        if seen.chosen is not None:
            hidden |= ~chosen_mask(seen.chosen[positions], end)
        self._mask = torch.where(hidden, -torch.inf, 0.0)
        self._products = grouped_product(self.queries, seen.keys[:, :end].mT)
        self.weights = self._softmax(self._products)
        self.output = grouped_product(self.weights, self.values)

    def output_error(self, key_errors: Tensor | None = None, value_errors: Tensor | None = None) -> Tensor:
        """How the output moves when the packed keys, values or both are off by errors [KV heads, tokens, D]."""
        end, weights, moved = self.values.shape[1], self.weights, torch.zeros_like(self.output)
        if key_errors is not None:
            shifts = grouped_product(self.queries, key_errors[:, :end].mT)
            weights = self._softmax(self._products.addcmul(shifts, self.packed))
            moved = grouped_product(weights, self.values) - self.output
        if value_errors is not None:
            moved += grouped_product(weights * self.packed, value_errors[:, :end])
        return moved

    def _softmax(self, products: Tensor) -> Tensor:
        scores, cap, sinks = products * self._scoring.scale, self._scoring.softcap, self._scoring.sink_logits
        if cap is not None:
            scores.div_(cap).tanh_().mul_(cap)
        weights = scores.add_(self._mask).softmax(-1)
        if sinks is not None:
            gap = scores.logsumexp(-1, keepdim=True) - sinks.detach().to(scores).view(len(scores), -1, 1, 1)
            weights *= gap.sigmoid()
        return weights.clamp_min_(_NEGLIGIBLE)


def replays(seen: Activations, windows: Windows, *, most: int | None = None) -> Iterator[AttentionTile]:
    """Tiles of the queries that read any packed token, or of `most` evenly spaced ones among them."""
    if (count := seen.queries.shape[1]) > windows.size:
        stride = 1 if most is None else -(-(count - windows.size) // most)
        yield from _tiles(seen, windows, list(range(windows.size, count, stride)))


def late_replays(seen: Activations, windows: Windows, *, thinning: int = 1) -> Iterator[AttentionTile]:
    """Tiles of the last sixth of the queries, where the look-ups are, and of every fourth one before."""
    if (count := seen.queries.shape[1]) > windows.size:
        late = max(windows.size, count - count // 6)
        yield from _tiles(seen, windows, [*range(windows.size, late, 4), *range(late, count)][::thinning])


def _tiles(seen: Activations, windows: Windows, positions: list[int]) -> Iterator[AttentionTile]:
    heads, count, _ = seen.queries.shape
    tiles = torch.tensor(positions, device=seen.queries.device).split(max(8, min(128, _SCORES // (heads * count))))
    return (AttentionTile(seen, windows, tile) for tile in tiles)


def fitting_windows(count: int) -> Windows:
    """The default windows, or smaller ones where they would leave little of a short sequence packed."""
    default = Windows()
    return Windows(min(default.sink, count // 8), min(default.recent, count // 4))


def rounding_errors(codec: Codec, vectors: Tensor) -> Tensor:
    """Rounded minus exact, for vectors [KV heads, tokens, D]."""
    codec = codec.to(vectors.device)
    return codec.decode(*codec.encode(vectors)) - vectors


def grouped_product(grouped: Tensor, shared: Tensor) -> Tensor:
    """[KV heads, group, n, a] times [KV heads, a, b], without a copy of `shared` for each query head."""
    return (grouped.flatten(1, 2) @ shared).unflatten(1, grouped.shape[1:3])
