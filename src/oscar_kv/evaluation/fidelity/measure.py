"""Run passages through the stock cache and through packed ones, and compare the predictions."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from oscar_kv.attention import PAGE, Windows
from oscar_kv.calibration.capture import evaluating
from oscar_kv.calibration.progress import track
from oscar_kv.calibration.rope import model_rope
from oscar_kv.engines.transformers import StepwiseCache
from oscar_kv.engines.transformers.answer import Footprint
from oscar_kv.errors import OscarError
from oscar_kv.evaluation.fidelity.candidates import Candidate
from oscar_kv.evaluation.fidelity.figures import Figures, compare, summarize
from oscar_kv.evaluation.fidelity.layers import LayerError, layer_errors
from oscar_kv.evaluation.fidelity.passages import Passage
from oscar_kv.models import cache_argument

FAR = 100_000  # added to every position: RoPE is relative, so only the cache notices
_CHUNK = 2048


@dataclass(frozen=True)
class Result:
    method: str
    profile: str | None
    bits_per_element: float  # of the pool of packed pages
    bits_per_element_with_windows: float  # of all that the packed layers hold, after the longest passage
    attention: str
    near: Figures
    far: Figures | None
    layers: list[LayerError]

    @property
    def distances(self) -> dict[str, Figures]:
        return {"near": self.near} | ({"far": self.far} if self.far else {})


@dataclass(frozen=True)
class Report:
    model: str
    dtype: str
    device: str
    sink: int
    recent: int
    far_offset: int | None
    context: int
    scored_tokens: int
    results: list[Result]


def measure(
    model: Any,
    passages: Sequence[Passage],
    candidates: Sequence[Candidate],
    windows: Windows,
    *,
    far: bool = True,
    attention: str = "auto",
) -> Report:
    """Every position sees the packed cache as it would while decoding token by token."""
    offsets = [0, FAR] if far and len(model_rope(model.config).frequencies) else [0]
    longest = max(passages, key=lambda passage: len(passage.ids))
    rows: dict[tuple[Candidate, int], list[tuple[str, Tensor]]] = collections.defaultdict(list)
    sizes: dict[Candidate, tuple[float, float, str]] = {}
    steps = list(itertools.product(passages, offsets, [None, *candidates]))
    with evaluating(model):
        for passage, offset, candidate in track(steps, "Checking"):
            if candidate is None:
                reference = predict(model, passage, DynamicCache(config=model.config), offset)
                continue
            # The fused kernels have no 3-bit codes. The report names the path that was used.
            plain = attention == "auto" and any(codec.bits == 3 for *_, codec in candidate.profile.codecs())
            cache = StepwiseCache(
                model,
                candidate.profile,
                sink=windows.sink,
                recent=windows.recent,
                attention="torch" if plain else attention,
            )
            following = passage.ids[len(passage.ids) - passage.scored + 1 :]
            compared = compare(reference, predict(model, passage, cache, offset), following)
            if not compared[:, 0].isfinite().all():
                raise OscarError(
                    f"The predictions with {candidate.profile.method!r} are not finite in {model.dtype}. "
                    "Use --dtype bfloat16 or float32."
                )
            rows[candidate, offset].append((passage.text, compared))
            if passage is longest:
                sizes[candidate] = _sizes(cache)
    starts = list({passage.text: passage.ids for passage in reversed(passages)}.values())
    errors = layer_errors(model, starts, [candidate.profile for candidate in candidates], windows)
    results = [
        Result(
            candidate.profile.method,
            candidate.source,
            *sizes[candidate],
            summarize(rows[candidate, 0]),
            summarize(rows[candidate, FAR]) if FAR in offsets else None,
            layers,
        )
        for candidate, layers in zip(candidates, errors, strict=True)
    ]
    return Report(
        model.config.name_or_path,
        str(model.dtype).removeprefix("torch."),
        torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type,
        windows.sink,
        windows.recent,
        FAR if FAR in offsets else None,
        len(longest.ids),
        sum(passage.scored for passage in passages),
        results,
    )


def predict(model: Any, passage: Passage, cache: Any, offset: int) -> Tensor:
    """The logits [scored, vocabulary] at the passage's scored positions."""
    ids, logits = passage.ids[None].to(model.device), []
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


def _sizes(cache: StepwiseCache) -> tuple[float, float, str]:
    """Bits an element from the bytes that the cache really holds, and its attention path."""
    stores = [store for layer in cache.layers if (store := getattr(layer, "store", None)) is not None]
    elements = sum(len(store.pool) * PAGE * 2 * store.kv_heads * store.head_dim for store in stores)
    whole = Footprint.of(cache)
    return 8 * sum(store.pool.nbytes for store in stores) / elements, whole.bits_per_element, whole.attention
