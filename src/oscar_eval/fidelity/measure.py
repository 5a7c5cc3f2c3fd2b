"""Run passages and probes through the exact cache and through packed ones, and gather the report."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from oscar_eval.fidelity.candidates import Candidate, Sizes, sizes_of
from oscar_eval.fidelity.figures import Figures, compare, require_finite, summarize
from oscar_eval.fidelity.layers import LayerError, layer_errors
from oscar_eval.fidelity.lengths import AtLength, at_length
from oscar_eval.fidelity.passages import Haystack, Passage
from oscar_eval.fidelity.probing import ProbeRunner
from oscar_kv.attention import Windows
from oscar_kv.calibration.progress import track
from oscar_kv.calibration.rope import model_rope
from oscar_kv.models import attention_layers, cache_argument, evaluating, input_device
from oscar_kv.printing import printable

FAR = 100_000  # added to every position: RoPE is relative, so only the cache notices
_CHUNK = 2048


@dataclass(frozen=True)
class Result:
    method: str
    profile: str | None
    bits_per_element: float  # of the pool of packed pages
    bits_per_element_with_windows: float  # of all that the packed layers hold, at the report's `context`
    attention: str
    sink: int
    recent: int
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
        """Each result under its method's name, and its file's where that tells two apart."""
        methods = [result.method for result in self.results]
        names = [PurePath(result.profile or "cached").name.removesuffix(".safetensors") for result in self.results]
        if len(set(zip(methods, names, strict=True))) < len(names):
            names = [result.profile or "cached" for result in self.results]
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

    Every scored position sees the packed cache as it would in decode. A haystack needs the tokenizer, for examples.
    """
    has_rope = len(model_rope(model.config, attention_layers(model.config)[0]).frequencies) > 0
    offsets = [0, FAR] if passages and far and has_rope else [0]
    with evaluating(model):
        figures, sizes = _passages(model, passages, candidates, windows, offsets, attention)
        lengths, probed = _lengths(model, tokenizer, haystack, candidates, windows, attention)
    errors = _layers(model, passages, candidates, windows)
    results = [
        Result(
            candidate.profile.method,
            candidate.source,
            *(sizes or probed)[candidate],
            candidate.windows(windows).sink,
            candidate.windows(windows).recent,
            figures.get((candidate, 0)),
            figures.get((candidate, FAR)),
            errors.get(candidate, []),
            lengths.get(candidate, []),
        )
        for candidate in candidates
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
    ids, logits = passage.ids[None].to(input_device(model)), []
    for first in range(0, ids.shape[1], _CHUNK):
        stop = min(first + _CHUNK, ids.shape[1])
        wanted = stop - max(first, ids.shape[1] - passage.scored)
        output = model(
            input_ids=ids[:, first:stop],
            position_ids=torch.arange(first + offset, stop + offset, device=ids.device)[None],
            use_cache=True,
            logits_to_keep=max(wanted, 1),
            **cache_argument(model, cache),
        )
        if wanted > 0:
            logits.append(output.logits[0, -wanted:])
    return torch.cat(logits)


def _passages(
    model: Any,
    passages: Sequence[Passage],
    candidates: Sequence[Candidate],
    windows: Windows,
    offsets: Sequence[int],
    attention: str,
) -> tuple[dict[tuple[Candidate, int], Figures], dict[Candidate, Sizes]]:
    if not passages:
        return {}, {}
    longest = max(passages, key=lambda passage: len(passage.ids))
    rows: dict[tuple[Candidate, int], list[tuple[str, Tensor]]] = collections.defaultdict(list)
    sizes = {}
    for passage, offset, candidate in track(
        list(itertools.product(passages, offsets, [None, *candidates])), "Checking"
    ):
        if candidate is None:
            reference = predict(model, passage, DynamicCache(config=model.config), offset)
            continue
        cache = candidate.cache(model, windows, attention)
        following = passage.ids[len(passage.ids) - passage.scored + 1 :]
        compared = compare(reference, predict(model, passage, cache, offset), following)
        require_finite(compared[:, 0], repr(candidate.profile.method), model.dtype)
        rows[candidate, offset].append((passage.text, compared))
        if passage is longest:
            sizes[candidate] = sizes_of(cache)
    return {run: summarize(found) for run, found in rows.items()}, sizes


def _lengths(
    model: Any,
    tokenizer: Any,
    haystack: Haystack | None,
    candidates: Sequence[Candidate],
    windows: Windows,
    attention: str,
) -> tuple[dict[Candidate, list[AtLength]], dict[Candidate, Sizes]]:
    if haystack is None:
        return {}, {}
    runner, predictions, lengths, sizes = ProbeRunner(model, haystack), {}, {}, {}
    for candidate in candidates:
        predictions[candidate], sizes[candidate] = runner.packed(candidate, runner.probes, windows, attention)
        first = None if candidate is candidates[0] else predictions[candidates[0]]
        lengths[candidate] = [
            at_length(probes, runner.exact, predictions[candidate], first, tokenizer) for probes in haystack.lengths
        ]
    return lengths, sizes


def _layers(
    model: Any, passages: Sequence[Passage], candidates: Sequence[Candidate], windows: Windows
) -> dict[Candidate, list[LayerError]]:
    starts = list({passage.text: passage.ids for passage in reversed(passages)}.values())
    errors: dict[Candidate, list[LayerError]] = {}
    for own in {candidate.windows(windows) for candidate in candidates}:
        alike = [candidate for candidate in candidates if candidate.windows(windows) == own]
        errors |= zip(alike, layer_errors(model, starts, [candidate.profile for candidate in alike], own), strict=True)
    return errors
