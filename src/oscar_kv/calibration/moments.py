"""Running sums over one layer's activations. Their size does not depend on the number of tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from oscar_kv.calibration.capture import Activations

SAMPLE = 256  # rows kept of each KV head
_SINK = 4  # the first tokens of a sequence are unlike the rest, and are never read from codes


class Moment:
    """The weighted mean and second moment of rows, for each head."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def add(self, rows: Tensor, weights: Tensor | None = None) -> None:
        """Rows [heads, n, D] with weights [heads, n]."""
        rows = rows.cpu().double() if rows.device.type == "mps" else rows.double()
        weights = torch.ones_like(rows[..., :1]) if weights is None else weights[..., None].to(rows)
        sums = [weights.sum(1), (rows * weights).sum(1), (rows * weights).mT @ rows]
        self._sums = [old + new.cpu() for old, new in zip(self._sums or [0, 0, 0], sums, strict=True)]

    @property
    def mean(self) -> Tensor:
        return self._sums[1] / self._sums[0].clamp_min(1e-300)

    @property
    def second(self) -> Tensor:
        return self._sums[2] / self._sums[0].clamp_min(1e-300)[..., None]


class LayerMoments:
    def __init__(self, seed: int) -> None:
        self.tokens = 0
        self.queries, self.keys, self.values, self.paper_values = Moment(), Moment(), Moment(), Moment()
        self.output_cost: Tensor | None = None
        self.sample = torch.empty(0)  # [2, KV heads, at most SAMPLE, D]: keys and values, drawn evenly
        self._lots, self._generator = torch.empty(0), torch.Generator().manual_seed(seed)

    def add(self, seen: Activations) -> None:
        heads, count, size = seen.keys.shape
        self.tokens += count
        self.queries.add(seen.queries.reshape(heads, -1, size))
        rows = torch.stack([seen.keys, seen.values])[:, :, min(_SINK, count - 1) :]
        self.keys.add(rows[0])
        self.values.add(rows[1])
        lots = torch.cat([self._lots, torch.rand(rows.shape[2], generator=self._generator)])
        self._lots, kept = lots.topk(min(SAMPLE, len(lots)))
        self.sample = torch.cat([self.sample, rows.cpu()], 2)[:, :, kept]
        if self.output_cost is None and seen.module is not None:
            linear = getattr(seen.module, "o_proj", None) or seen.module.dense
            eye = torch.eye(len(seen.queries) * size, device=seen.keys.device, dtype=linear.weight.dtype)
            weight = (linear(eye) - linear(0 * eye[:1])).float().view(-1, size, linear.out_features)
            self.output_cost = (weight @ weight.mT).view(heads, -1, size, size).sum(1).cpu().double()

    def add_paper_values(self, seen: Activations) -> None:
        """The paper weighs each value by k·C·kᵀ, so this must wait until the query covariance C is complete."""
        self.paper_values.add(seen.values, (seen.keys @ self.queries.second.to(seen.keys) * seen.keys).sum(-1))
