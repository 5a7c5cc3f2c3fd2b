"""Each layer's own error, on the activations of the exact model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention import Windows
from oscar_kv.calibration.capture import Activations, watch
from oscar_kv.calibration.replay import replays, rounding_errors
from oscar_kv.codec import SIDES
from oscar_kv.codec.error import relative_error
from oscar_kv.profile import Profile

_PACKED_TOKENS = 704  # beside the windows; with the default ones that makes 1,024
_QUERIES = 128


@dataclass(frozen=True)
class LayerError:
    """Squared errors relative to the exact quantity. Those of keys and values are the figure that a server exports."""

    layer: int
    key_bits: float  # the mean over KV heads
    value_bits: float
    key_error: float
    value_error: float
    attention_error: float
    calibrated_key_error: float | None
    calibrated_value_error: float | None


def layer_errors(
    model: Any, sequences: Sequence[Tensor], profiles: Sequence[Profile], windows: Windows
) -> list[list[LayerError]]:
    """Each profile's error in each layer, averaged over the first tokens of the sequences [n]."""
    totals: list[dict[int, Tensor]] = [{} for _ in profiles]

    def add(seen: Activations) -> None:
        tiles = list(replays(seen, windows, most=_QUERIES))
        energy = sum(float(tile.output.square().sum()) for tile in tiles) or 1.0
        for profile, total in zip(profiles, totals, strict=True):
            layer, sink = profile.layers[seen.layer], windows.sink
            sides = list(zip((layer.key, layer.value), seen.cached, strict=True))
            errors = [rounding_errors(codec, vectors) for codec, vectors in sides]
            found = [
                float(relative_error(vectors[:, sink:], (vectors + error)[:, sink:]))
                for (_, vectors), error in zip(sides, errors, strict=True)
            ]
            expanded = seen.expanded(*errors)
            found.append(sum(float(tile.output_error(*expanded).square().sum()) for tile in tiles) / energy)
            total[seen.layer] = torch.tensor(found) / len(sequences) + total.get(seen.layer, 0)

    for ids in sequences:
        watch(model, ids[: windows.size + _PACKED_TOKENS], add)
    return [
        [_layer_error(profile, index, *found.tolist()) for index, found in sorted(total.items())]
        for profile, total in zip(profiles, totals, strict=True)
    ]


def _layer_error(profile: Profile, index: int, key: float, value: float, attention: float) -> LayerError:
    layer, recorded = profile.layers[index], (profile.statistics.get(f"layers.{index}.{side}.error") for side in SIDES)
    calibrated = (None if figure is None else float(figure) for figure in recorded)
    return LayerError(index, layer.key.mean_bits, layer.value.mean_bits, key, value, attention, *calibrated)
