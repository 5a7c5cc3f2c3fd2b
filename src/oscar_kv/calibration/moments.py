"""Running sums over one layer's activations. Their size does not depend on the number of tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from oscar_kv.calibration.capture import Activations, concat_heads
from oscar_kv.calibration.refined import VectorStats
from oscar_kv.calibration.replay import fitting_windows, grouped_product, late_replays
from oscar_kv.calibration.rope import Rope
from oscar_kv.codec import SIDES
from oscar_kv.models.latent import Expansion

_SAMPLE = 256  # vectors kept of each KV head
_TINY = 1e-30


class Moment:
    """The weighted mean and second moment of vectors, for each head, in float64 on the CPU."""

    def __init__(self) -> None:
        self.weight = self._first = self._second = torch.zeros((), dtype=torch.float64)

    def add(self, vectors: Tensor, weights: Tensor | None = None) -> None:
        """Add vectors [heads, n, D] with weights [heads, n]. `mean` is then [heads, D], and `second` [heads, D, D]."""
        vectors = (vectors.cpu() if vectors.is_mps else vectors).double()  # Apple's GPUs have no float64
        weights = torch.ones_like(vectors[..., :1]) if weights is None else weights[..., None].to(vectors)
        weighted = vectors * weights
        self.weight = self.weight + weights.sum(1).cpu()
        self._first = self._first + weighted.sum(1).cpu()
        self._second = self._second + (weighted.mT @ vectors).cpu()

    @property
    def mean(self) -> Tensor:
        return self._first / self.weight.clamp_min(_TINY)

    @property
    def second(self) -> Tensor:
        return self._second / self.weight.clamp_min(_TINY)[..., None]


class Sample:
    """Keys and values drawn evenly from all those past the sink: `vectors` is [KV heads, n, D] by side."""

    def __init__(self, seed: int) -> None:
        self.vectors = dict.fromkeys(SIDES, torch.empty(0))
        self._priorities, self._generator = torch.empty(0), torch.Generator().manual_seed(seed)

    def add(self, seen: Activations) -> None:
        sink = fitting_windows(count := seen.keys.shape[1]).sink
        priorities = torch.cat([self._priorities, torch.rand(count - sink, generator=self._generator)])
        self._priorities, kept = priorities.topk(min(_SAMPLE, len(priorities)))
        for side, new in zip(SIDES, seen.cached, strict=True):
            self.vectors[side] = torch.cat([self.vectors[side], new[:, sink:].cpu()], 1)[:, kept]


class PaperMoments:
    """The paper's covariances. It weighs each value by k·C·kᵀ, so values must wait until the queries' C is complete."""

    def __init__(self) -> None:
        self.queries, self.values = Moment(), Moment()

    def add_queries(self, seen: Activations) -> None:
        self.queries.add(seen.queries.reshape(len(seen.keys), -1, seen.keys.shape[2]))

    def add_values(self, seen: Activations) -> None:
        self.values.add(seen.values, (seen.keys @ self.queries.second.to(seen.keys) * seen.keys).sum(-1))


class RefinedMoments:
    """Moments weighted by the attention that packed tokens really get.

    With attention weights p, an error e in key j moves the output o by p·(q·e)·(v_j − o), and one in value j by p·e.
    Plain moments mislead: the most read values are far smaller than the average, and few queries look far back.
    """

    def __init__(self) -> None:
        self.queries, self.keys, self.values = Moment(), Moment(), Moment()
        self._reads = self._outputs = self._gated = torch.zeros(())  # for each query head
        self._grams: Tensor | None = None
        self._expansion: Expansion | None = None
        self._scale = 1.0

    def add(self, seen: Activations) -> None:
        heads, count, size = seen.keys.shape
        windows, attended = fitting_windows(count), seen.keys.new_zeros(heads, count)
        if self._grams is None:
            self._grams, self._expansion, self._scale = _grams_of(seen), seen.expansion, seen.scoring.scale
        head_gains = self._grams.diagonal(0, 1, 2).mean(-1).view(heads, -1, 1).to(seen.keys)
        queries, sensitivities = [], []
        for tile in late_replays(seen, windows):
            squares, values, output = tile.weights.square_().mul_(tile.packed), tile.values, tile.output
            reads = squares.sum(-1)
            distances = (
                grouped_product(squares, values.square().sum(-1, keepdim=True))[..., 0]
                - 2 * (grouped_product(squares, values) * output).sum(-1)
                + reads * output.square().sum(-1)
            )
            queries.append(tile.queries)
            sensitivities.append(distances.clamp_min(0) * head_gains)
            attended[:, : values.shape[1]] += (squares.sum(2) * head_gains).sum(1)
            self._reads = self._reads + reads.sum(-1).flatten().cpu()
        if not queries:
            return
        self.queries.add(torch.cat(queries, 2).view(heads, -1, size), _smoothed(torch.cat(sensitivities, 2).flatten(1)))
        packed = slice(windows.sink, count - windows.ring)
        keys, values = (side[:, packed] for side in seen.cached)
        attended = attended.unflatten(0, (len(keys), -1)).sum(1)  # all heads read a latent
        weights = _smoothed(attended[:, packed].sqrt())  # the root keeps a few tokens from deciding everything
        self.keys.add(keys, weights)
        self.values.add(values, weights)
        if seen.output is not None and seen.gated is not None:
            self._outputs = self._outputs + seen.output[0].float().square().sum(0).cpu()
            self._gated = self._gated + seen.gated[0].float().square().sum(0).cpu()

    def key_stats(self, rope: Rope) -> VectorStats:
        mean, second = rope.spread_mean(self.keys.mean), rope.spread_moment(self.keys.second)
        cost = self.queries.second
        if self._expansion is not None:
            cost = self._summed(self._query_costs()[:, -rope.head_dim :, -rope.head_dim :])
        return VectorStats(mean, second - mean[..., None] * mean[:, None], rope.spread_moment(cost))

    def output_costs(self) -> Tensor:
        """C [query heads, D, D]: an error e in a head's output has the energy e·C·eᵀ after the output projection."""
        assert self._grams is not None
        gates = ((self._gated + _TINY) / (self._outputs + _TINY)).sqrt().expand(self._grams.shape[:2])
        return self._grams * gates[..., None] * gates[:, None]

    def value_stats(self) -> VectorStats:
        mean, costs = self.values.mean, self.output_costs().double() * self._reads[:, None, None]
        covariance = self.values.second - mean[..., None] * mean[:, None]
        if self._expansion is None:
            return VectorStats(mean, covariance, self._summed(costs))
        # An MLA latent serves as both key and value, so its cost is the sum of both errors in the output.
        keys, values = (up.cpu().double() for up in (self._expansion.keys, self._expansion.values))
        as_key = keys.mT @ self._query_costs()[:, : keys.shape[1], : keys.shape[1]] @ keys * self._scale**2
        return VectorStats(mean, covariance, self._summed(as_key + values.mT @ costs @ values))

    @property
    def is_latent(self) -> bool:
        return self._expansion is not None

    def _query_costs(self) -> Tensor:
        """The queries' second moments [heads, D, D], each scaled by its head's sensitivity to errors in keys."""
        return self.queries.second * self.queries.weight[..., None]

    def _summed(self, costs: Tensor) -> Tensor:
        """Sum costs [heads, D, D] over the heads that read each cached head, to [cached heads, D, D]."""
        return costs.unflatten(0, (len(self.values.mean), -1)).sum(1)


def _smoothed(weights: Tensor) -> Tensor:
    """Add a tenth of their mean to weights [heads, n], since other text may read tokens that this one ignores."""
    return weights + 0.1 * weights.mean(-1, keepdim=True) + 1e-20


def _grams_of(seen: Activations) -> Tensor:
    """The layer's `projection_grams` [query heads, D, D], or identity matrices if its projection is unknown."""
    if seen.parts:
        return concat_heads([_grams_of(part) for part in seen.parts], len(seen.keys))
    if seen.grams is not None:
        return seen.grams
    if (projection := seen.projection) is None or seen.gated is None:
        return torch.eye(seen.values.shape[2]).expand(len(seen.queries), -1, -1)
    return projection_grams(lambda probe: projection(probe[None])[0], seen.gated[0]).cpu()


def projection_grams(project: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """W·Wᵀ [query heads, D, D] of each head's part of an output projection, whose inputs are like [n, heads, D].

    The weights are read by calling it, which also works where they are quantized, adapted or offloaded.
    """
    _, heads, size = like.shape
    outputs = project(torch.eye(heads * size + 1, heads * size, dtype=like.dtype, device=like.device)).float()
    weights = (outputs[:-1] - outputs[-1]).unflatten(0, (heads, size))  # the last one is the bias
    return weights @ weights.mT
