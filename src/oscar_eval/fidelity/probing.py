"""What each cache predicts at the probes: those of the haystack, and the look-ups."""

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_eval.fidelity.figures import compare, require_finite
from oscar_eval.fidelity.haystack import Probe
from oscar_eval.fidelity.lookups import Entries
from oscar_eval.fidelity.passages import Haystack
from oscar_eval.tasks.runners.decoder import PREFILL_CHUNK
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
    kl: Tensor  # from the exact cache; 0 for look-ups, whose exact logits are too many to keep


class ProbeRunner:
    """Runs the haystack's probes through each cache. All start from one exact prefill, so only rounding differs."""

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
            self.exact[probe], logits = _read(model, cache, probe, self._offset, "the exact cache")
            self._exact_logits[probe] = logits.cpu()

    def packed(self, cache: Any, method: str) -> dict[Probe, Predictions]:
        """Runs the probes through an empty cache, in order of their starts so that each token is quantized once."""
        predictions = {}
        for probe in track(self._probes, f"Asking, {method}"):
            cache.fill(self._prefixes[probe.start])
            own, exact = cache if probe is self._probes[-1] else copy.deepcopy(cache), self._exact_logits[probe]
            predictions[probe] = _read(self._model, own, probe, self._offset, repr(method), exact)[0]
        return predictions


def look_up(model: Any, entries: Entries, context: int, cache: Any, name: str) -> dict[Probe, Predictions]:
    """Asks an empty cache the questions. As in a server, each chunk of the prefix reads the earlier ones from it."""
    offset = _offset(model.config, context)
    logits_at(model, cache, torch.tensor(entries.ids), torch.tensor([0]), offset, PREFILL_CHUNK)
    return {probe: _read(model, copy.deepcopy(cache), probe, offset, name)[0] for probe in entries.questions}


def _read(
    model: Any, cache: Any, probe: Probe, offset: int, name: str, exact: Tensor | None = None
) -> tuple[Predictions, Tensor]:
    """What the cache predicts at the probe's n scored tokens, and its logits [n, vocabulary], like those of `exact`."""
    ids, scored = torch.tensor(probe.ids), torch.tensor(probe.scored)
    logits = logits_at(model, cache, ids, scored - 1, probe.start + offset, _CHUNK)
    kl, _, loss, _ = compare(logits if exact is None else exact.to(logits.device), logits, ids[scored]).T
    loss = loss.nan_to_num(torch.nan, _IMPOSSIBLE)
    require_finite(kl + loss, name, model.dtype)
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
    """About the most that the caches hold: a native one in float32, with its copy."""
    shapes = map(ModelIdentity.from_config(config).shape, attention_layers(config))
    return 8 * len(haystack.ids) * sum(shape.kv_heads * (shape.key_dim + shape.value_dim) for shape in shapes)


def _offset(config: Any, length: int) -> int:
    """LongRoPE changes its frequencies at one position. A pass that would cross it starts there instead."""
    kind, change = rope_switch(config) or (None, 0)
    return change if kind == "longrope" and length > change else 0
