"""Run passages and probes through the exact cache and through packed ones, and gather the report."""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from oscar_eval.fidelity.candidates import Candidate
from oscar_eval.fidelity.figures import Figures, compare, require_finite, summarize
from oscar_eval.fidelity.haystack import Probe
from oscar_eval.fidelity.layers import LayerError, layer_errors
from oscar_eval.fidelity.lengths import AtLength, at_length
from oscar_eval.fidelity.passages import Haystack, Passage
from oscar_eval.fidelity.probing import Predictions, ProbeRunner, logits_at, look_up
from oscar_kv.attention import Windows
from oscar_kv.calibration.progress import track
from oscar_kv.calibration.rope import model_rope
from oscar_kv.engines.transformers import Footprint, OscarCache
from oscar_kv.models import attention_layers, evaluating
from oscar_kv.printing import printable

FAR = 100_000  # added to every position: RoPE is relative, so only the cache notices
_CHUNK = 2048

_Caches = Mapping[Candidate, Callable[..., OscarCache]]  # each makes an empty one, stepwise unless it is given a class


@dataclass(frozen=True)
class Result:
    method: str
    profile: str | None
    budget: float | None  # as given to --bits
    bits_per_element: float  # of the pool of packed pages
    bits_per_element_with_windows: float  # of all that the packed layers hold, at the report's `context`
    attention: str
    sink: int
    recent: int
    window_bits: int  # 16 is the model's dtype
    near: Figures | None  # None without passages
    far: Figures | None
    layers: list[LayerError]
    lengths: list[AtLength]

    @property
    def distances(self) -> dict[str, Figures]:
        return {where: figures for where, figures in (("near", self.near), ("far", self.far)) if figures}


@dataclass(frozen=True)
class Report:
    model: str
    dtype: str
    device: str
    sink: int
    recent: int
    far_offset: int | None
    context: int  # of the longest passage, or without passages of the haystack
    scored_tokens: int  # of the passages
    results: list[Result]
    filler_repeats: bool  # in the haystack
    lengths_left_out: str | None = None  # why there is no haystack

    def labelled(self) -> list[tuple[str, Result]]:
        """Each result under its method's name, and its file's or its budget where that tells two apart."""
        methods = [result.method for result in self.results]
        sources = [result.profile or (f"{result.budget:g}" if result.budget else "cached") for result in self.results]
        names = [PurePath(source).name.removesuffix(".safetensors") for source in sources]
        if len(set(zip(methods, names, strict=True))) < len(names):
            names = sources
        return [
            (printable(result.method if methods.count(result.method) == 1 else f"{result.method} ({name})"), result)
            for result, name in zip(self.results, names, strict=True)
        ]


def measure(
    model: Any,
    passages: Sequence[Passage],
    candidates: Sequence[Candidate],
    windows: Windows,
    *,
    far: bool = True,
    attention: str = "auto",
    haystack: Haystack | None = None,
    tokenizer: Any = None,
) -> Report:
    """Compares each candidate's predictions with the exact cache's, on the passages and on the haystack's probes.

    Text sees the packed cache as it would in decode. A haystack needs the tokenizer, for examples.
    """
    has_rope = len(model_rope(model.config, attention_layers(model.config)[0]).frequencies) > 0
    offsets = [0, FAR] if passages and far and has_rope else [0]
    caches = {candidate: functools.partial(candidate.cache, model, windows, attention) for candidate in candidates}
    with evaluating(model):
        figures, footprints = _passages(model, passages, caches, offsets) if passages else ({}, {})
        lengths, probed = _lengths(model, tokenizer, haystack, caches) if haystack else ({}, {})
    errors = _layers(model, passages, candidates, windows)
    results = [
        Result(
            candidate.profile.method,
            candidate.source,
            candidate.bits,
            held.history_bits_per_element,
            held.bits_per_element,
            held.attention,
            candidate.windows(windows).sink,
            candidate.windows(windows).recent,
            candidate.windows(windows).bits,
            figures.get((candidate, 0)),
            figures.get((candidate, FAR)),
            errors.get(candidate, []),
            lengths.get(candidate, []),
        )
        for candidate, held in (footprints or probed).items()
    ]
    return Report(
        model.config.name_or_path,
        str(model.dtype).removeprefix("torch."),
        torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type,
        windows.sink,
        windows.recent,
        FAR if FAR in offsets else None,
        max(len(passage.ids) for passage in passages) if passages else results[0].lengths[-1].context,
        sum(passage.scored for passage in passages),
        results,
        haystack is not None and haystack.repeats,
    )


def predict(model: Any, passage: Passage, cache: Any, offset: int) -> Tensor:
    """The logits [scored, vocabulary] at the passage's scored positions."""
    scored = torch.arange(len(passage.ids))[-passage.scored :]
    return logits_at(model, cache, passage.ids, scored, offset, _CHUNK)


def _passages(
    model: Any, passages: Sequence[Passage], caches: _Caches, offsets: Sequence[int]
) -> tuple[dict[tuple[Candidate, int], Figures], dict[Candidate, Footprint]]:
    longest, rows, footprints = max(passages, key=lambda passage: len(passage.ids)), collections.defaultdict(list), {}
    for passage, offset, candidate in track(list(itertools.product(passages, offsets, [None, *caches])), "Checking"):
        if candidate is None:
            reference = predict(model, passage, DynamicCache(config=model.config), offset)
            continue
        cache, following = caches[candidate](), passage.ids[len(passage.ids) - passage.scored + 1 :]
        compared = compare(reference, predict(model, passage, cache, offset), following)
        require_finite(compared[:, 0], repr(candidate.profile.method), model.dtype)
        rows[candidate, offset].append((passage.text, compared))
        if passage is longest:
            footprints[candidate] = Footprint.of(cache)
    return {run: summarize(found) for run, found in rows.items()}, footprints


def _lengths(
    model: Any, tokenizer: Any, haystack: Haystack, caches: _Caches
) -> tuple[dict[Candidate, list[AtLength]], dict[Candidate, Footprint]]:
    answers = _lookups(model, haystack, caches)
    runner, first, lengths, footprints = ProbeRunner(model, haystack), None, {}, {}
    exact = runner.exact | answers[None]
    for candidate, empty_cache in caches.items():
        own = runner.packed(cache := empty_cache(), candidate.profile.method) | answers[candidate]
        lengths[candidate] = [
            at_length(probes, lookups, exact, own, first, tokenizer)
            for probes, lookups in zip(haystack.lengths, haystack.lookups, strict=True)
        ]
        footprints[candidate], first = Footprint.of(cache), first or own
    return lengths, footprints


def _lookups(model: Any, haystack: Haystack, caches: _Caches) -> dict[Candidate | None, dict[Probe, Predictions]]:
    """None stands for the exact cache."""
    answers = collections.defaultdict[Candidate | None, dict[Probe, Predictions]](dict)
    for probes, lookups in zip(haystack.lengths, haystack.lookups, strict=True):
        task = f"{sum(len(entries.questions) for entries in lookups):,} look-ups at {probes.context:,} tokens"
        for entries in track(lookups, task):
            ask = functools.partial(look_up, model, entries, probes.context)
            answers[None] |= ask(DynamicCache(config=model.config), "the exact cache")
            for candidate, empty_cache in caches.items():
                answers[candidate] |= ask(empty_cache(OscarCache), repr(candidate.profile.method))
    return answers


def _layers(
    model: Any, passages: Sequence[Passage], candidates: Sequence[Candidate], windows: Windows
) -> dict[Candidate, list[LayerError]]:
    starts = list({passage.text: passage.ids for passage in reversed(passages)}.values())
    errors: dict[Candidate, list[LayerError]] = {}
    for own in {candidate.windows(windows) for candidate in candidates}:
        alike = [candidate for candidate in candidates if candidate.windows(windows) == own]
        errors |= zip(alike, layer_errors(model, starts, [candidate.profile for candidate in alike], own), strict=True)
    return errors
