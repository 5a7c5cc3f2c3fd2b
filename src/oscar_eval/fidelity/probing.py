"""One exact pass over the haystack, and the probes that go on from it through each cache."""

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_eval.fidelity.figures import compare, require_finite
from oscar_eval.fidelity.haystack import Probe
from oscar_eval.fidelity.passages import Haystack
from oscar_kv.calibration.progress import track
from oscar_kv.engines.transformers.exact import ExactCache
from oscar_kv.engines.transformers.generation import rope_switch
from oscar_kv.models import attention_layers, cache_argument, input_device
from oscar_kv.profile import ModelIdentity

_CHUNK = 1024  # tokens a forward pass; it bounds the activations and the logits
_IMPOSSIBLE = 100.0  # nats for a token that the model rules out, so that means stay finite


@dataclass(frozen=True, eq=False)
class Predictions:
    """What a cache predicts at a probe's n scored tokens: the top token [n], the loss [n] and the KL [n]."""

    top: Tensor
    loss: Tensor
    kl: Tensor  # from the exact cache; 0 for facts, whose exact logits are too many to keep


class ProbeRunner:
    """Runs the probes through each cache. All start from one exact prefill, so only their rounding differs."""

    def __init__(self, model: Any, haystack: Haystack) -> None:
        self._model, self._offset = model, _offset(model.config, len(haystack.ids))
        self._probes = sorted((probe for each in haystack.lengths for probe in each.all), key=lambda probe: probe.start)
        starts, ids = {probe.start for probe in self._probes}, torch.tensor(haystack.ids)
        cache, self._prefixes = ExactCache(model, max(starts)), {}
        cuts = sorted({*range(0, max(starts), _CHUNK), *starts})
        for first, stop in track(list(itertools.pairwise(cuts)), "Reading the haystack"):
            logits_at(model, cache, ids[first:stop], torch.tensor([0]), first + self._offset, _CHUNK)
            if stop in starts:
                self._prefixes[stop] = cache.prefix()
        self.exact: dict[Probe, Predictions] = {}
        self._exact_logits: dict[Probe, Tensor] = {}
        for probe in track(self._probes, "Asking, exact"):
            cache = ExactCache.after(model, self._prefixes[probe.start])
            self.exact[probe], logits = self._read(cache, probe, "the exact cache")
            if all(probe is not each.facts for each in haystack.lengths):
                self._exact_logits[probe] = logits.cpu()

    def packed(self, cache: Any, method: str) -> dict[Probe, Predictions]:
        """Runs the probes through an empty cache, in order of their starts so that each token is quantized once."""
        predictions = {}
        for probe in track(self._probes, f"Asking, {method}"):
            cache.fill(self._prefixes[probe.start])
            is_last = probe is self._probes[-1]
            predictions[probe] = self._read(cache if is_last else copy.deepcopy(cache), probe, repr(method))[0]
        return predictions

    def _read(self, cache: Any, probe: Probe, name: str) -> tuple[Predictions, Tensor]:
        """What the cache predicts at the probe's n scored tokens, and its logits [n, vocabulary]."""
        ids, scored = torch.tensor(probe.ids), torch.tensor(probe.scored)
        logits = logits_at(self._model, cache, ids, scored - 1, probe.start + self._offset, _CHUNK)
        kl, _, loss, _ = compare(self._exact_logits.get(probe, logits).to(logits.device), logits, ids[scored]).T
        loss = loss.nan_to_num(torch.nan, _IMPOSSIBLE)
        require_finite(kl + loss, name, self._model.dtype)
        return Predictions(logits.argmax(-1).cpu(), loss, kl), logits


def logits_at(model: Any, cache: Any, ids: Tensor, wanted: Tensor, start: int, chunk: int) -> Tensor:
    """Feeds `ids` [tokens] from position `start` on. Returns the logits [n, vocabulary] at the indices `wanted` [n]."""
    ids, wanted, logits = ids.to(input_device(model)), wanted.to(input_device(model)), []
    for indices in torch.arange(len(ids), device=ids.device).split(chunk):
        kept = torch.isin(indices, wanted).nonzero()[:, 0]
        output = model(
            input_ids=ids[None, indices],
            position_ids=indices[None] + start,
            use_cache=True,
            logits_to_keep=kept if len(kept) else 1,
            **cache_argument(model, cache),
        )
        logits.append(output.logits[0, : len(kept)])
    return torch.cat(logits)


def working_bytes(config: Any, haystack: Haystack) -> int:
    """About the most that a ProbeRunner's caches hold: the 16-bit prefix, and an 8-bit cache with its copy."""
    shapes = map(ModelIdentity.from_config(config).shape, attention_layers(config))
    return 4 * len(haystack.ids) * sum(shape.kv_heads * (shape.key_dim + shape.value_dim) for shape in shapes)


def _offset(config: Any, length: int) -> int:
    """LongRoPE changes its frequencies at one position. A pass that would cross it starts there instead."""
    kind, change = rope_switch(config) or (None, 0)
    return change if kind == "longrope" and length > change else 0
