"""Sliding and chunked layers, which keep SGLang's 16-bit pool. On a GPU they also keep its kernels."""

import copy
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention import Scoring
from oscar_kv.attention.partial import attend
from oscar_kv.engines.sglang.support import chunk_size
from oscar_kv.engines.sglang.upstream import (
    ATTENTION_BACKENDS,
    TRITON_BACKEND,
    AttentionBackend,
    ModelRunner,
    RadixAttention,
    overrides,
    resolve,
)
from oscar_kv.errors import OscarError

_BAND = 512  # queries that share one mask


def create_backend(runner: ModelRunner) -> AttentionBackend:
    if runner.device == "cpu":
        return Backend(runner)
    runner = copy.copy(runner)  # or FlashAttention would cast its queries to the packed pool's type
    runner.kv_cache_dtype_str, runner.kv_cache_dtype = "auto", runner.dtype
    if not chunk_size(runner.model_config):
        return triton_backend(runner)
    if torch.cuda.get_device_capability(runner.gpu_id)[0] > 9:  # and Triton's backend ignores chunks
        raise OscarError(
            "Beside the 2-bit cache, chunked layers need FlashAttention 3, which does not run on this GPU. "
            "Use an Ampere, Ada or Hopper card, or another --kv-cache-dtype."
        )
    return ATTENTION_BACKENDS["fa3"](runner)


def triton_backend(runner: ModelRunner) -> AttentionBackend:
    base: Any = resolve(TRITON_BACKEND)

    @overrides(base)
    class Sliding(base):
        def _window_lengths(self, model_runner: ModelRunner) -> dict[str, int]:
            """Add one: its decode counts the query's own token, unlike its prefill and FlashAttention."""
            return {name: length + 1 for name, length in super()._window_lengths(model_runner).items()}

        def _value_widths(self, model_runner: ModelRunner) -> tuple[int, tuple[int, ...]]:
            """SGLang would look at the first layer's values, which may be packed."""
            return model_runner.token_to_kv_pool.swa_kv_pool.v_head_dim, ()

    return Sliding(runner)


def scoring_of(layer: RadixAttention, sinks: Tensor | None) -> Scoring:
    return Scoring(layer.scaling, layer.logit_cap or None, None if sinks is None else sinks.data)


def first_visible(layer: RadixAttention, chunk: int | None, positions: Tensor) -> Tensor:
    """The first key [tokens] that each of `positions` [tokens] sees. SGLang's window leaves out the query's own."""
    if layer.sliding_window_size > 0:
        return (positions - layer.sliding_window_size).clamp(min=0)
    return positions // chunk * chunk if layer.use_irope and chunk else torch.zeros_like(positions)


def attend_exactly(queries: Tensor, keys: Tensor, values: Tensor, firsts: Tensor, scoring: Scoring) -> Tensor:
    """Attend from the last tokens, each to the keys from its entry of `firsts` [queries] on.

    Queries, keys and values are [tokens, heads, D], and the result is [queries, heads·D].
    """
    bands, end = [], len(keys) - len(queries)
    for band, first in zip(queries.split(_BAND), firsts.split(_BAND), strict=True):
        start, end = int(first[0]), end + len(band)
        seen = torch.arange(start, end, device=keys.device)
        visible = (seen >= first[:, None]) & (seen <= seen[-len(band) :, None])
        q, k, v = (tensor.transpose(0, 1) for tensor in (band, keys[start:end], values[start:end]))
        bands.append(attend(q, k, v, scoring, visible=visible).finish(scoring))
    return torch.cat(bands).flatten(1).to(queries.dtype)


@overrides(AttentionBackend, own=("__init__", "_attend"))
class Backend(AttentionBackend):
    """For a CPU, where SGLang's own lacks chunks, soft caps and learned sinks, and reads the whole context."""

    def __init__(self, runner: ModelRunner) -> None:
        self.token_to_kv_pool, self._table = runner.token_to_kv_pool, runner.req_to_token_pool.req_to_token
        self._chunk = runner.model_config.attention_chunk_size

    def _attend(
        self,
        q: Tensor,
        k: Any,
        v: Any,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **extra: Any,
    ) -> Tensor:
        batch, slots_of = forward_batch, self.token_to_kv_pool.translate_loc_from_full_to_swa
        keys, values = self.token_to_kv_pool.get_kv_buffer(layer.layer_id)
        if save_kv_cache:
            new = slots_of(batch.out_cache_loc)
            keys[new], values[new] = k.to(keys.dtype), v.to(values.dtype)
        counts = [1] * len(q) if batch.forward_mode.is_decode() else batch.extend_seq_lens_cpu
        parts, outputs = q.reshape(len(q), layer.tp_q_head_num, -1).split(counts), []
        for queries, req_slot, end in zip(parts, batch.req_pool_indices, batch.seq_lens.tolist(), strict=True):
            firsts = first_visible(layer, self._chunk, torch.arange(end - len(queries), end))
            slots, scoring = slots_of(self._table[req_slot, firsts[0] : end]), scoring_of(layer, extra.get("sinks"))
            outputs.append(attend_exactly(queries, keys[slots], values[slots], firsts - firsts[0], scoring))
        return torch.cat(outputs)

    forward_decode = forward_extend = _attend
