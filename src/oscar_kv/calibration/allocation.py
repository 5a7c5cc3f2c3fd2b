"""How many bits the keys and the values of each KV head get.

A few heads fetch facts from far back and many hardly read history, so equal rounding errors do a thousand times more
damage in some than in others.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from oscar_kv.calibration.capture import Activations
from oscar_kv.calibration.replay import fitting_windows, late_replays, rounding_errors
from oscar_kv.codec import Codec

# On other text, an output error from keys causes twice the KL of an equal one from values. And 1-bit codes suffer
# most on text that calibration has not seen.
_SIDE_WEIGHTS = (2.0, 1.0)
_WIDTH_WEIGHTS = {1: 2.0, 2: 1.0, 4: 1.0}


class WidthCosts:
    """Sums the error that each candidate codec causes in a layer's output, as `total` [sides, KV heads, widths]."""

    def __init__(self, codecs: list[list[Codec]], costs: Tensor) -> None:
        """`codecs` is by side, then by width. An error e in head h costs e·costs[h]·eᵀ, for costs [heads, D, D]."""
        self.codecs, self._costs = codecs, costs
        weights = [
            [side * _WIDTH_WEIGHTS[codec.widths()[0]] for codec in own]
            for side, own in zip(_SIDE_WEIGHTS, codecs, strict=True)
        ]
        self._weights = torch.tensor(weights)[:, None]
        self.total = torch.zeros(2, codecs[0][0].heads, len(codecs[0]), dtype=torch.float64)

    def add(self, seen: Activations) -> None:
        costs = self._costs.to(seen.keys).unflatten(0, (len(seen.keys), -1))
        total = seen.keys.new_zeros(self.total.shape)
        keys, values = (
            [rounding_errors(codec, vectors) for codec in codecs]
            for codecs, vectors in zip(self.codecs, seen.cached, strict=True)
        )
        errors = [
            (seen.expanded(key, None), seen.expanded(None, value)) for key, value in zip(keys, values, strict=True)
        ]
        for tile in late_replays(seen, fitting_windows(seen.keys.shape[1]), thinning=3):
            for width, sides in enumerate(errors):
                for side, moved in enumerate(tile.output_error(*own) for own in sides):
                    total[side, :, width] += (moved @ costs * moved).sum((1, 2, 3)).view(total.shape[1], -1).sum(1)
        self.total += total.cpu() * self._weights


def allocate(errors: Tensor, widths: Sequence[int], mean_bits: float, sizes: Sequence[int]) -> Tensor:
    """Choose indices of `widths` [sides, KV heads] from `errors` [sides, KV heads, widths], over all layers' sides.

    `sizes` are those sides' head sizes. Each KV head has the same budget over all layers, so that tensor-parallel
    ranks need the same memory. Within it, the next bits always go where they remove the most error.
    """
    prices = torch.tensor(sizes).double()[:, None] * torch.tensor([*widths, math.inf]).diff()
    worth = -errors.diff(append=errors[..., -1:]) / prices[:, None]
    chosen = torch.zeros(errors.shape[:2], dtype=torch.int64)
    for own, offers in zip(chosen.T, worth.transpose(0, 1), strict=True):
        left = sum(sizes) * (mean_bits - widths[0]) + 1e-6
        while (affordable := (costs := prices.gather(1, own[:, None])[:, 0]) <= left).any():
            best = offers.gather(1, own[:, None])[:, 0].masked_fill(~affordable, -math.inf).argmax()
            left -= float(costs[best])
            own[best] += 1
    return chosen
