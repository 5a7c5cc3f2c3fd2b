"""An exact cache for one long sequence in little memory, from whose prefixes other caches go on."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from oscar_kv.attention import Scoring
from oscar_kv.attention.partial import Partial, attend, chosen_mask
from oscar_kv.engines.transformers.layer import RoutedLayer
from oscar_kv.engines.transformers.patches import attach
from oscar_kv.engines.transformers.routing import RoutedCache
from oscar_kv.engines.transformers.states import copied
from oscar_kv.models import attention_layers, is_latent, is_widened

_BLOCK = 4096  # tokens that are widened to float32 at once

Pair = Sequence[Tensor]  # keys and values [KV heads, tokens, D]


@dataclass(frozen=True, eq=False)
class Prefix:
    """What a model remembers of a sequence's first `length` tokens. Caches that go on from it leave it as it is."""

    length: int
    keys_values: Mapping[int, Pair]  # by full-attention layer
    others: Mapping[int, Any]  # the sliding and linear layers of a native cache
    dtype: torch.dtype  # in which the model made `keys_values`
    index_keys: Mapping[int, Tensor]  # with sparse attention


class ExactLayer(RoutedLayer):
    """Its first `capacity` tokens go into one buffer of `kept` dtype, and any later ones stay as they come."""

    def __init__(self, capacity: int, kept: torch.dtype | None, latent: bool) -> None:
        super().__init__(latent)
        self.buffers: Pair = ()
        self.length, self._capacity, self._kept = 0, capacity, kept
        self._later: list[Pair] = []
        self._past: list[Pair] = []  # what came before the newest tokens

    @property
    def held(self) -> Pair:
        return [side[:, : self.length] for side in self.buffers]

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        sides = key_states[0], value_states[0]
        self.buffers = [side.new_empty(len(side), self._capacity, side.shape[2], dtype=self._kept) for side in sides]
        self.is_initialized, self.dtype = True, value_states.dtype

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        result = super().update(key_states, value_states)
        if self._latent:
            key_states, value_states = value_states, key_states
        blocks = zip(*(side.split(_BLOCK, 1) for side in self.held), strict=True) if self.length else ()
        self._past, new = [*blocks, *self._later], (key_states[0].detach(), value_states[0].detach())
        if (stop := self.get_seq_length() + key_states.shape[2]) > self._capacity:
            self._later.append(new)
        else:
            if not self.is_initialized:
                self.lazy_initialization(key_states, value_states)
            for side, own in zip(self.buffers, new, strict=True):
                side[:, self.length : stop] = own
            self.length = stop
        return result

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, chosen: Tensor | None) -> Tensor:
        own = queries[0].to(keys.device, torch.float32)
        sizes = [*(block[0].shape[1] for block in self._past), keys.shape[2]]
        masks: Sequence[Tensor | None] = [None] * len(sizes)
        if chosen is not None:
            masks = chosen_mask(chosen[0].to(own.device), sum(sizes)).split(sizes, 1)
        result = attend(own, keys[0], values[0], scoring, causal=True, visible=masks[-1])
        # Where no mask tells one query of the past from another, a KV head's query heads are simply more queries.
        grouped = own.reshape(keys.shape[1], -1, own.shape[-1]) if chosen is None else own
        for block, visible in zip(self._past, masks, strict=False):
            part = attend(grouped, block[0], block[1], scoring, visible=visible)
            result.absorb(Partial(part.output.reshape(result.output.shape), part.lse.reshape(own.shape[:2])))
        return result.finish(scoring).to(queries.device, values.dtype).contiguous()[None]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_seq_length(self) -> int:
        return self.length + sum(block[0].shape[1] for block in self._later)


class ExactCache(RoutedCache):
    """For one unpadded sequence. It can give each of its prefixes of up to `capacity` tokens as it passes them."""

    def __init__(self, model: Any, capacity: int) -> None:
        attach(model)
        kept, latent = torch.bfloat16 if is_widened(model) else None, is_latent(model.config)
        self._exact = {index: ExactLayer(capacity, kept, latent) for index in attention_layers(model.config)}
        native, self._index_keys = DynamicCache(config=model.config).layers, {}
        super().__init__(layers=[self._exact.get(index, layer) for index, layer in enumerate(native)])

    @classmethod
    def after(cls, model: Any, prefix: Prefix) -> ExactCache:
        """It shares the prefix's keys and values."""
        cache = cls(model, 0)
        cache._index_keys.update(prefix.index_keys)
        for index, layer in cache._exact.items():
            layer.buffers, layer.length = prefix.keys_values[index], prefix.length
        for index, other in prefix.others.items():
            cache.layers[index] = copy.deepcopy(other)
        return cache

    def prefix(self) -> Prefix:
        """The tokens so far."""
        keys_values = {index: layer.held for index, layer in self._exact.items()}
        others = {index: copied(layer) for index, layer in enumerate(self.layers) if index not in keys_values}
        first = next(iter(self._exact.values()))
        index_keys = {index: keys[:, : first.length] for index, keys in self._index_keys.items()}
        return Prefix(first.length, keys_values, others, first.dtype, index_keys)
