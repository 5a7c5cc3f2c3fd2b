"""Calibration from end to end, of a model or of the original's activation dumps."""

import collections
import dataclasses
import itertools
import math
import os
import random
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from oscar_kv import defaults
from oscar_kv.attention import Scoring
from oscar_kv.calibration import stretch
from oscar_kv.calibration.budget import divergences
from oscar_kv.calibration.capture import Activations, Observer
from oscar_kv.calibration.dumps import read_dumps
from oscar_kv.calibration.fit import FittedCodecs, fit
from oscar_kv.calibration.lookups import with_lookups
from oscar_kv.calibration.observed import ObservedModel, TransformersModel
from oscar_kv.calibration.progress import track
from oscar_kv.calibration.replay import fitting_windows
from oscar_kv.calibration.rope import Rope, layer_rope, model_rope
from oscar_kv.calibration.sequences import as_texts, default_texts, pieces, sequences
from oscar_kv.calibration.settings import MIN_TOKENS, Settings
from oscar_kv.codec import LayerCodec
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers, is_latent
from oscar_kv.models.attention_check import require_plain_attention
from oscar_kv.models.state import is_folded
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.profile.profile import spans
from oscar_kv.texts.chat import Document

_PROBE_TOKENS, _PROBE_SHIFT = 8, 5
_GAIN_TOKENS = 64  # read once more for every layer
_RANKING_TOKENS = 4096  # layers differ by orders of magnitude, and gradients are slow


def calibrate(
    model: Any,
    tokenizer: Any,
    texts: Iterable[Document] | None = None,
    *,
    method: str = defaults.METHOD,
    tokens: int = defaults.TOKENS,
    group_size: int = defaults.GROUP_SIZE,
    bits: float | None = None,
    key_clip: float | None = None,
    value_clip: float | None = None,
    fit_clips: bool = False,
    seed: int = 0,
) -> Profile:
    """Fit a profile to a transformers model, which is left as it was.

    Args:
        texts: documents, each a string or a list of chat messages. The default is the package's own text.
        method: "refined", or "paper" for OSCAR as published.
        tokens: the most tokens to read. Memory does not depend on it.
        group_size: how many channels share a scale: 32, 64 or 128.
        bits: a budget in bits an element, scales included, spent where they help most. "refined" takes 2.25.
        key_clip, value_clip: for "paper", the quantiles at which vectors are clipped (0.96 and 0.92).
        fit_clips: for "paper", choose the clips that are not given for each layer.
        seed: decides which parts of the texts are read.
    """
    settings = Settings(method, tokens, group_size, bits, key_clip, value_clip, fit_clips, seed)
    if not hasattr(model, "get_input_embeddings"):
        raise OscarError(f"Expected a transformers model, not a {type(model).__name__}. Pass the loaded model.")
    if is_folded(model):
        raise OscarError("A profile's values are folded into this model's weights. Load the model again.")
    bits = code_bits(model.config, settings)
    require_plain_attention(model)
    observed, data = TransformersModel(model), CalibrationText(model.config, tokenizer, texts, settings)
    result = _fit_to(observed, data, settings)
    if not settings.traits.by_head:
        shape = observed.identity.shape
        sizes = {at: shape(at[0]).kv_heads * codec.head_dim for at, codec in result.codecs.items()}
        layer_sides, left = list(sizes), sum(sizes.values()) * (bits - 2) / 2 + 1e-6  # elements that may have 4 bits
        if min(sizes.values()) <= left < sum(sizes.values()):
            kl = divergences(model, data.read("Ranking layers", _RANKING_TOKENS), result.codecs, seed)
            layer_sides.sort(key=lambda at: -kl[at] / sizes[at])
        for at in layer_sides:
            if sizes[at] <= left:  # at 4 bits a clip costs more than it saves
                result.codecs[at], left = dataclasses.replace(result.codecs[at], bits=4, clip=1.0), left - sizes[at]
    text = "default" if texts is None else "given"
    return _profile(result, observed.identity, settings, text=text, tokens=data.tokens)


def calibrate_served(observed: ObservedModel, tokenizer: Any, settings: Settings) -> Profile:
    """Calibrate a server's model on the built-in text. A server has no gradients, so `paper` stays at 2 bits."""
    code_bits(observed.config, settings)
    data = CalibrationText(observed.config, tokenizer, None, settings)
    return _profile(_fit_to(observed, data, settings), observed.identity, settings, text="default", tokens=data.tokens)


def calibrate_dumps(folder: str | os.PathLike[str], config: Any, settings: Settings) -> Profile:
    """Fit a profile to all the activations in a dump. The config gives the RoPE, and no weights are needed."""
    if settings.bits is not None and not settings.traits.by_head:
        raise OscarError("A bit budget for `paper` needs gradients, which a dump lacks. Leave out one of the two.")
    layers, identity = attention_layers(config), ModelIdentity.from_config(config)
    if is_latent(config):
        raise OscarError("A dump of keys and values does not hold a model's latent. Calibrate without --from-dump.")
    counts = collections.Counter[int]()
    _require_two_bits(config, settings, "a dump has no model to tell which heads can bear them")
    length = settings.traits.sequence

    def stream(task: str, observer: Observer, tokens: float = math.inf, look_alikes: bool = True) -> None:
        counts.clear()
        for index, *chunk in track(read_dumps(folder), task):
            geometry = list(identity.shape(index)[:3])
            if (found := [chunk[0].shape[1], *chunk[1].shape[1:]]) != geometry:
                raise OscarError(
                    f"The dump's query heads, KV heads and head size are {found}, and the model's {geometry}. "
                    "Name the model that was dumped, and dump it without tensor parallelism."
                )
            wanted, counts[index] = counts[index] < tokens, counts[index] + len(chunk[0])
            for queries, keys, values in zip(*(part.transpose(0, 1).split(length, 1) for part in chunk), strict=True):
                if wanted and index in layers:
                    observer(Activations(index, queries, keys, values, Scoring(keys.shape[2] ** -0.5)))
        if sorted(counts) != layers:
            raise OscarError(
                f"The dump has layers {spans(counts)}, and the model's full-attention layers are {spans(layers)}. "
                "Name the model that was dumped."
            )
        _require_tokens(min(counts.values()), "dump")

    result = fit(stream, {index: layer_rope(config, index) for index in layers}, settings, {}, {})
    return _profile(result, identity, settings, text="dump", tokens=min(counts.values()))


def code_bits(config: Any, settings: Settings) -> float:
    """The mean width of a model's codes. It refuses a head size or a budget before any weights are loaded."""
    identity = ModelIdentity.from_config(config)
    if not settings.traits.by_head and is_latent(config):
        raise OscarError(f"The method {settings.method!r} is not defined for latent attention. Use `refined`.")
    return settings.code_bits(*(size for index in attention_layers(config) for size in identity.shape(index)[2:]))


class CalibrationText:
    """The text as sequences of ids [tokens]. It is tokenized anew for each pass, so that memory stays constant."""

    def __init__(self, config: Any, tokenizer: Any, texts: Iterable[Document] | None, settings: Settings) -> None:
        length = settings.traits.sequence
        limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or length
        self._tokenizer, self._settings, self._length = tokenizer, settings, min(length, limit)
        self._texts = default_texts() if texts is None else as_texts(texts)
        self.tokens = sum(len(ids) for ids in self)
        _require_tokens(self.tokens, "text")

    def __iter__(self) -> Iterator[Tensor]:
        return self._sequences(look_alikes=True)

    def _sequences(self, look_alikes: bool) -> Iterator[Tensor]:
        shuffled = pieces(self._tokenizer, self._texts, self._settings.seed)
        draw = random.Random(self._settings.seed)
        for ids in sequences(self._tokenizer, shuffled, self._length, self._settings.tokens):
            planted = self._settings.traits.lookups
            yield with_lookups(ids, self._tokenizer, draw, fitting_windows(len(ids)), look_alikes) if planted else ids

    def read(self, task: str, tokens: float = math.inf, look_alikes: bool = True) -> Iterator[Tensor]:
        count = math.ceil(min(tokens, self.tokens) / self._length)
        return track(itertools.islice(self._sequences(look_alikes), count), task, count)


def _require_tokens(count: int, source: str) -> None:
    if count < MIN_TOKENS:
        raise OscarError(
            f"The {source} has {count} tokens, and calibration needs at least {MIN_TOKENS}. "
            f"Give a longer {source}, of about {defaults.TOKENS:,} tokens."
        )


def _fit_to(observed: ObservedModel, data: CalibrationText, settings: Settings) -> FittedCodecs:
    def stream(task: str, observer: Observer, tokens: float = math.inf, look_alikes: bool = True) -> None:
        for ids in data.read(task, tokens, look_alikes):
            observed.watch(ids, observer)

    first = next(iter(data))
    ropes = _measured_ropes(observed, first)
    gains = observed.gains(first[:_GAIN_TOKENS]) if settings.traits.by_head else {}
    if not gains:
        _require_two_bits(observed.config, settings, "this model's logits or output projections are out of reach")
    shifts = _measured_shifts(observed, first[: stretch.TOKENS], ropes) if settings.traits.by_head else {}
    return fit(stream, ropes, settings, gains, shifts)


def _require_two_bits(config: Any, settings: Settings, cause: str) -> None:
    if code_bits(config, settings) < 2 - 1e-9:
        raise OscarError(f"A budget of {settings.bits:g} bits needs 1-bit codes, and {cause}. Ask for more bits.")


def _measured_ropes(observed: ObservedModel, ids: Tensor) -> dict[int, Rope]:
    """Each layer's RoPE, from its keys at two offsets. Configs do not say how channels pair up or which skip it."""
    keys = collections.defaultdict[int, list[Tensor]](list)
    for offset in (0, _PROBE_SHIFT):
        observed.watch(ids[:_PROBE_TOKENS], lambda seen: keys[seen.layer].append(seen.cached[0].cpu()), offset=offset)
    return {index: model_rope(observed.config, index).matching(keys[index], _PROBE_SHIFT) for index in sorted(keys)}


def _measured_shifts(observed: ObservedModel, ids: Tensor, ropes: dict[int, Rope]) -> dict[int, tuple[Tensor, Tensor]]:
    """Each layer's `shift_moments`, up to the model's limit."""
    shifts = {}

    def add(seen: Activations) -> None:
        shifts[seen.layer] = stretch.shift_moments(*seen.cached, ropes[seen.layer])

    if found := stretch.Stretch.of(observed.config, ropes, len(ids)):
        observed.watch(ids, add, stretch=found)
    return shifts


def _profile(result: FittedCodecs, identity: ModelIdentity, settings: Settings, **facts: Any) -> Profile:
    layers = {index: LayerCodec(result.codecs[index, "key"], result.codecs[index, "value"]) for index in result.samples}
    asked = {
        name: value for name, value in dataclasses.asdict(settings).items() if name in ("bits", "fit_clips") and value
    }
    origin = {"recipe": settings.traits.recipe, "seed": settings.seed, **facts, **asked}
    return Profile(settings.method, identity, layers, origin, result.statistics | result.errors())
