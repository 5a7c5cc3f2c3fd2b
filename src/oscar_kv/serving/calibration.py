"""Calibration on the weights as a server has loaded them: once in memory, in any format, over any number of ranks.

The first rank calibrates as it would a whole model. It broadcasts each pass, and the others run it too and send
their heads.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from oscar_kv.attention import Scoring
from oscar_kv.calibration.capture import Activations, Observer, require_finite, with_readers
from oscar_kv.calibration.gains import disturbance, gain
from oscar_kv.calibration.moments import projection_grams
from oscar_kv.calibration.progress import track
from oscar_kv.calibration.stretch import Stretch
from oscar_kv.models import attention_layers, readers
from oscar_kv.models.latent import Expansion
from oscar_kv.serving import profiles
from oscar_kv.serving.settings import read_settings
from oscar_kv.serving.start import Loaded


class Heads(NamedTuple):
    """One rank's part of a layer's attention. The tensors are [tokens, heads, D]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    output: Tensor
    scoring: Scoring
    expansion: Expansion | None = None  # with it, the keys are the rotary key and the values the latent


class Engine(Protocol):
    """One rank of a loaded model. All ranks call `run` and `join` together."""

    def run(
        self, ids: list[int], offset: int, stretch: Stretch | None, watch: Callable[[int, Heads], None], logits: bool
    ) -> Tensor | None:
        """An exact prefill from position `offset` on. On request, every token's logits over the whole vocabulary.

        Padding may follow the tokens, in all that a watcher or a hook sees.
        """

    def projection(self, layer: int) -> nn.Module | None:
        """The module that takes a layer's attention output."""

    def project(self, projection: nn.Module, inputs: Tensor) -> Tensor:
        """This rank's share [n, hidden] of the projection of `inputs` [n, heads·D], without bias or all-reduce."""

    def join(self, part: Tensor) -> Tensor:
        """All-gather `part` along its first axis."""


def calibrate(loaded: Loaded, engine: Engine, tokenizer: profiles.TokenizerLoader) -> None:
    """Make and save the profile, unless it exists. Every rank calls this."""
    served, request = _Served(loaded, engine), profiles.request_of(loaded.model, read_settings(), loaded.revision)
    if loaded.rank:
        while job := loaded.gather(None)[0]:
            served.run(*job)
    else:
        try:
            profiles.make_profile(request, served, tokenizer)
        finally:
            if not served.running:  # or the others are in the middle of a pass, and end with this process
                loaded.gather(None)
    if loaded.device.type == "cuda":
        torch.cuda.empty_cache()
    if loaded.ranks > 1:
        profiles.hand_round(request, loaded.rank, loaded.gather)


class _Served:
    def __init__(self, loaded: Loaded, engine: Engine) -> None:
        self.config, self.identity, self.running = loaded.config, loaded.identity, False
        self._loaded, self._engine, self._layers = loaded, engine, attention_layers(loaded.config)
        self._sources = {index: index for index in self._layers} | readers(loaded.config)
        self._grams: dict[int, Tensor] = {}

    def watch(self, ids: Tensor, observer: Observer, *, offset: int = 0, stretch: Stretch | None = None) -> None:
        self._lead("watch", ids.tolist(), (offset, stretch), observer=with_readers(observer, self.config))

    def gains(self, ids: Tensor) -> dict[int, float]:
        if any(self._engine.projection(index) is None for index in self._layers):
            return {}
        if (exact := self._lead("disturb", ids.tolist(), None)[0]) is None:
            return {}
        layers = track(self._layers, "Weighing layers")
        return {index: gain(exact, *self._lead("disturb", ids.tolist(), index)) for index in layers}

    @torch.no_grad()
    def run(self, task: str, ids: list[int], argument: Any, observer: Observer = lambda seen: None) -> Any:
        return self._watch(ids, observer, *argument) if task == "watch" else self._disturb(ids, argument)

    def _lead(self, *job: Any, **own: Any) -> Any:
        self._loaded.gather(job)
        self.running = True
        result = self.run(*job, **own)
        self.running = False
        return result

    def _watch(self, ids: list[int], observer: Observer, offset: int, stretch: Stretch | None) -> None:
        def watch(layer: int, heads: Heads) -> None:
            if layer not in self._sources:
                return None
            seen, projection = self._whole(layer, heads, len(ids)), self._engine.projection(layer)
            if projection is None:
                return observer(seen)

            def deliver(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
                gated = self._join(inputs[0].reshape(-1, *heads.output.shape[1:])[: len(ids)]).transpose(0, 1)[None]
                if layer not in self._grams:
                    project = functools.partial(self._engine.project, projection)
                    self._grams[layer] = self._engine.join(projection_grams(project, heads.output[: len(ids)])).cpu()
                observer(dataclasses.replace(seen, gated=gated, grams=self._grams[layer]))

            hooks.enter_context(projection.register_forward_pre_hook(deliver))

        with contextlib.ExitStack() as hooks:
            self._engine.run(ids, offset, stretch, watch, False)

    def _whole(self, layer: int, heads: Heads, count: int) -> Activations:
        """Gather all ranks' heads of the first `count` tokens. The rest are padding."""
        index, scoring = self._sources[layer], heads.scoring
        queries, keys, values, output = (self._join(part[:count]) for part in heads[:4])
        copies = len(keys) // self.identity.shape(index).kv_heads  # with few KV heads, neighbouring ranks share one
        if scoring.sink_logits is not None:
            scoring = dataclasses.replace(scoring, sink_logits=self._engine.join(scoring.sink_logits))
        cached = keys[::copies], values[::copies]
        seen = Activations(index, queries, *cached, scoring, output.transpose(0, 1)[None])
        if (own := heads.expansion) is not None:
            expansion = Expansion(*(self._engine.join(up.contiguous()) for up in (own.keys, own.values))).float()
            keys, values = expansion.expand(*cached)
            seen = dataclasses.replace(seen, keys=keys, values=values, latent=cached, expansion=expansion)
        require_finite(seen, heads.keys.dtype)
        return seen

    def _join(self, part: Tensor) -> Tensor:
        """Gather `part` [tokens, this rank's heads, D] into [all heads, tokens, D]."""
        return self._engine.join(part.transpose(0, 1).contiguous()).float()

    def _disturb(self, ids: list[int], layer: int | None) -> tuple[Tensor | None, float]:
        """The logits [tokens, vocabulary] with noise on one layer's output, and that noise's squared norm.

        The noise goes in before the output projection: after it, a rank may hold a partial sum or the whole.
        """
        count, energies = len(ids), list[float]()

        def disturb(projection: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            outputs = inputs[0].reshape(-1, inputs[0].shape[-1])
            error = nn.functional.pad(disturbance(outputs[:count]), (0, 0, 0, len(outputs) - count))
            projected = self._engine.join(self._engine.project(projection, error)[None]).float().sum(0)
            energies.append(float(projected.square().sum()))
            return inputs[0] + error.view(inputs[0].shape), *inputs[1:]

        projection = None if layer is None else self._engine.projection(layer)
        with contextlib.nullcontext() if projection is None else projection.register_forward_pre_hook(disturb):
            logits = self._engine.run(ids, 0, None, lambda layer, heads: None, True)
        return None if logits is None else logits[:count], sum(energies)
