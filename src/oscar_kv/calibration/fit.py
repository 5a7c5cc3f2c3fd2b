"""From a stream of activations to codecs. The stream may come from a model or from the original's dumps."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from oscar_kv.calibration.allocation import WidthCosts, allocate
from oscar_kv.calibration.baselines import rotated_codec
from oscar_kv.calibration.capture import Activations, Observer
from oscar_kv.calibration.moments import PaperMoments, RefinedMoments, Sample
from oscar_kv.calibration.progress import track
from oscar_kv.calibration.refined import WIDTHS, key_codec, value_codec
from oscar_kv.calibration.replay import fitting_windows, replays, rounding_errors
from oscar_kv.calibration.rope import Rope
from oscar_kv.calibration.settings import Settings
from oscar_kv.codec import SIDES, Codec, fit_group_size, join_heads
from oscar_kv.codec.error import relative_error
from oscar_kv.codec.rotation import paper_rotation
from oscar_kv.defaults import KEY_CLIP, VALUE_CLIP
from oscar_kv.threads import one_thread

LayerSide = tuple[int, str]  # a layer's index and a side
Shifts = Mapping[int, tuple[Tensor, Tensor]]  # by layer, what a long context adds to each side's covariance

_CLIPS = (0.8, 0.86, 0.92, 0.96, 0.98, 1.0)
_WIDTH_TOKENS = 4096  # heads differ by orders of magnitude, so this is enough to rank them


class Stream(Protocol):
    def __call__(self, task: str, observer: Observer, tokens: float = math.inf, look_alikes: bool = True) -> None:
        """Show `observer` the activations, or at least their first `tokens`. Equal calls show the same ones."""


@dataclass(eq=False)
class FittedCodecs:
    """Each layer's codecs, with the statistics and the sampled vectors that calibration saw."""

    codecs: dict[LayerSide, Codec] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    samples: dict[int, Sample] = field(default_factory=dict)

    def errors(self) -> dict[str, Tensor]:
        """Each codec's relative error on the sampled vectors. A server compares its live error with it."""
        found = {}
        with one_thread():
            for (index, side), codec in self.codecs.items():
                vectors = self.samples[index].vectors[side]
                found[f"layers.{index}.{side}.error"] = relative_error(vectors, codec.decode(*codec.encode(vectors)))
        return found


def fit(
    stream: Stream, ropes: dict[int, Rope], settings: Settings, gains: Mapping[int, float], shifts: Shifts
) -> FittedCodecs:
    """Fit codecs to the layers in `ropes`. `gains` weighs each layer's error; if it is empty, all count alike."""
    result = FittedCodecs(samples={index: Sample(settings.seed) for index in ropes})
    if settings.traits.by_head:
        _fit_refined(result, stream, ropes, gains, shifts, settings)
    else:
        _fit_paper(result, stream, settings)
    return result


def _fit_refined(
    result: FittedCodecs,
    stream: Stream,
    ropes: dict[int, Rope],
    gains: Mapping[int, float],
    shifts: Shifts,
    settings: Settings,
) -> None:
    """Design every head at every width, measure what each would cost, and keep the best that the budget allows."""
    moments = {index: RefinedMoments() for index in ropes}

    def add(seen: Activations) -> None:
        moments[seen.layer].add(seen)
        result.samples[seen.layer].add(seen)

    stream("Calibrating", add)
    sizes = {(index, side): result.samples[index].vectors[side].shape[2] for index in ropes for side in SIDES}
    groups = {at: fit_group_size(settings.group_size, size) for at, size in sizes.items()}
    # 1-bit codes need `gains` to tell which heads are idle.
    widths, costs = WIDTHS if gains and settings.has_one_bit(*sizes.values()) else WIDTHS[1:], {}
    with one_thread():
        for index, rope in track(ropes.items(), "Fitting rotations"):
            layer = moments.pop(index)
            second = key_codec if layer.is_latent else value_codec  # a latent's errors count most in the scores
            stats = [layer.key_stats(rope), layer.value_stats()]
            for n, shift in enumerate(shifts.get(index, ())):
                stats[n] = dataclasses.replace(stats[n], covariance=stats[n].covariance + shift)
            codecs = [
                [design(own, bits=width, group_size=groups[index, side]) for width in widths]
                for side, design, own in zip(SIDES, (key_codec, second), stats, strict=True)
            ]
            costs[index] = WidthCosts(codecs, layer.output_costs() * gains.get(index, 1.0))
    # Look-alikes would take bits from the heads that read ordinary text, for no gain: the main look-up heads have 4.
    stream("Choosing widths", lambda seen: costs[seen.layer].add(seen), _WIDTH_TOKENS, look_alikes=False)
    for heads in {cost.total.shape[1] for cost in costs.values()}:  # layers with as many KV heads share a budget
        layers = [index for index, cost in costs.items() if cost.total.shape[1] == heads]
        layer_sides = list(itertools.product(layers, SIDES))
        own, total = [sizes[at] for at in layer_sides], torch.cat([costs[index].total for index in layers])
        chosen = allocate(total, widths, settings.code_bits(*own), own)
        for (index, side), picks in zip(layer_sides, chosen, strict=True):
            result.codecs[index, side] = join_heads([costs[index].codecs[SIDES.index(side)][pick] for pick in picks])


def _fit_paper(result: FittedCodecs, stream: Stream, settings: Settings) -> None:
    moments = {index: PaperMoments() for index in result.samples}

    def add(seen: Activations) -> None:
        moments[seen.layer].add_values(seen)
        result.samples[seen.layer].add(seen)

    stream("Calibrating keys", lambda seen: moments[seen.layer].add_queries(seen))
    stream("Calibrating values", add)
    given = {"key": settings.key_clip, "value": settings.value_clip}
    with one_thread():
        for index, layer in track(moments.items(), "Fitting rotations"):
            for side, moment, clip in zip(SIDES, (layer.queries, layer.values), (KEY_CLIP, VALUE_CLIP), strict=True):
                rotation, eigenvalues = paper_rotation(moment.second.mean(0))
                group_size = fit_group_size(settings.group_size, len(rotation))
                result.statistics[f"layers.{index}.{side}.eigenvalues"] = eigenvalues.float()
                result.codecs[index, side] = rotated_codec(rotation, 2, group_size, "minmax", given[side] or clip)
    if settings.fit_clips:
        _fit_clips(result, stream, [side for side in SIDES if given[side] is None])


def _fit_clips(result: FittedCodecs, stream: Stream, sides: list[str]) -> None:
    """Give each layer the clips that move its attention's output least."""
    losses: dict[LayerSide, Tensor] = defaultdict(lambda: torch.zeros(len(_CLIPS)))

    def add(seen: Activations) -> None:
        tiles = list(replays(seen, fitting_windows(seen.keys.shape[1]), most=128))
        for side in sides:
            codec, vectors = result.codecs[seen.layer, side], seen.keys if side == "key" else seen.values
            for choice, clip in enumerate(_CLIPS):
                errors = {f"{side}_errors": rounding_errors(dataclasses.replace(codec, clip=clip), vectors)}
                losses[seen.layer, side][choice] += sum(float(t.output_error(**errors).square().sum()) for t in tiles)

    stream("Fitting clips", add)
    for at, loss in losses.items():
        result.codecs[at] = dataclasses.replace(result.codecs[at], clip=_CLIPS[int(loss.argmin())])
