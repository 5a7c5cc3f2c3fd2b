"""One exact pass over the haystack, and the probes that go on from it through each cache."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_eval.fidelity.candidates import Candidate, Sizes, sizes_of
from oscar_eval.fidelity.figures import compare, require_finite
from oscar_eval.fidelity.haystack import Probe
from oscar_eval.fidelity.passages import Haystack
from oscar_kv.attention import Windows
from oscar_kv.calibration.progress import track
from oscar_kv.engines.transformers.exact import ExactCache, Prefix
from oscar_kv.models import attention_layers, cache_argument, input_device
from oscar_kv.profile import ModelIdentity

_CHUNK = 1024  # tokens a forward pass; it bounds the activations and the logits
_IMPOSSIBLE = 100.0  # nats for a token that the model rules out, so that means stay finite


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a cache predicts at a probe's n scored tokens: the top token [n], the loss [n] and the KL [n]."""

    top: Tensor
    loss: Tensor
    kl: Tensor  # from the exact cache; empty where that is not compared
    logits: list[Tensor]  # of each chunk; kept only where other caches are compared with them


class ProbeRunner:
    """Runs the probes through each cache. All start from one exact prefill, so only their rounding differs."""

    def __init__(self, model: Any, haystack: Haystack) -> None:
        self._model, self._offset = model, _offset(model.config, len(haystack.ids))
        self.probes = sorted((probe for each in haystack.lengths for probe in each.all), key=lambda probe: probe.start)
        self._prefixes = self.exact_pass(haystack.ids, sorted({probe.start for probe in self.probes}))
        facts = {each.facts for each in haystack.lengths}
        self.exact = {
            probe: self.reference(probe, keep=probe not in facts) for probe in track(self.probes, "Asking, exact")
        }

    def exact_pass(self, ids: list[int], stops: Sequence[int]) -> dict[int, Prefix]:
        """Prefills the exact cache in chunks, and returns its prefix at each of the ascending `stops`."""
        cache, prefixes = ExactCache(self._model, stops[-1]), {}
        cuts = sorted({*range(0, stops[-1], _CHUNK), *stops})
        for first, stop in track(list(itertools.pairwise(cuts)), "Reading the haystack"):
            self._forward(cache, ids[first:stop], first, 1)
            if stop in stops:
                prefixes[stop] = cache.prefix()
        return prefixes

    def reference(self, probe: Probe, *, keep: bool) -> Predictions:
        cache = ExactCache.after(self._model, self._prefixes[probe.start])
        return self._read(cache, probe, "the exact cache", [], keep)

    def packed(
        self, candidate: Candidate, probes: Sequence[Probe], windows: Windows, attention: str
    ) -> tuple[dict[Probe, Predictions], Sizes]:
        """Runs the probes through a packed cache, in order of their starts so that each token is quantized once."""
        filled, method, predictions = candidate.cache(self._model, windows, attention), candidate.profile.method, {}
        for probe in track(probes, f"Asking, {method}"):
            filled.fill(self._prefixes[probe.start])
            cache = filled if probe is probes[-1] else copy.deepcopy(filled)
            predictions[probe] = self._read(cache, probe, repr(method), self.exact[probe].logits, False)
            del cache  # before the next copy is made
        return predictions, sizes_of(filled)

    def _read(self, cache: Any, probe: Probe, name: str, reference: list[Tensor], keep: bool) -> Predictions:
        tops, losses, kls, kept = [], [], [torch.empty(0, dtype=torch.float64)], []
        for index, (logits, targets) in enumerate(self._chunks(cache, probe)):
            tops.append(logits.argmax(-1).cpu())
            loss = torch.nn.functional.cross_entropy(logits.float(), targets.to(logits.device), reduction="none")
            losses.append(loss.nan_to_num(torch.nan, _IMPOSSIBLE).cpu().double())
            if reference:
                kls.append(compare(reference[index].to(logits.device), logits, targets)[:, 0])
            if keep:
                kept.append(logits.cpu())
        require_finite(torch.cat(losses + kls), name, self._model.dtype)
        return Predictions(torch.cat(tops), torch.cat(losses), torch.cat(kls), kept)

    def _chunks(self, cache: Any, probe: Probe) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits [n, vocabulary] that predict scored tokens, and those tokens."""
        ids, predicting = torch.tensor(probe.ids), torch.tensor(probe.scored) - 1
        for first in range(0, len(ids), _CHUNK):
            own = predicting[(predicting >= first) & (predicting < first + _CHUNK)]
            wanted = (own - first).to(input_device(self._model)) if len(own) else 1
            logits = self._forward(cache, probe.ids[first : first + _CHUNK], probe.start + first, wanted)
            if len(own):
                yield logits, ids[own + 1]

    def _forward(self, cache: Any, ids: list[int], start: int, wanted: Tensor | int) -> Tensor:
        model, first = self._model, start + self._offset
        return model(
            input_ids=torch.tensor([ids], device=input_device(model)),
            position_ids=torch.arange(first, first + len(ids), device=input_device(model))[None],
            use_cache=True,
            logits_to_keep=wanted,
            **cache_argument(model, cache),
        ).logits[0]


def working_bytes(config: Any, haystack: Haystack) -> int:
    """About the most that a ProbeRunner's caches hold: the 16-bit prefix, and an 8-bit cache with its copy."""
    shapes = map(ModelIdentity.from_config(config).shape, attention_layers(config))
    return 4 * len(haystack.ids) * sum(shape.kv_heads * (shape.key_dim + shape.value_dim) for shape in shapes)


def _offset(config: Any, length: int) -> int:
    """LongRoPE changes its frequencies at one position. A pass that would cross it starts there instead."""
    text = config.get_text_config(decoder=True)
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return 0
    change = rope.get("original_max_position_embeddings") or text.original_max_position_embeddings
    return change if length > change else 0
