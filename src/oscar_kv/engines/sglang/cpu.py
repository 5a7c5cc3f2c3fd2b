"""Serving without a GPU. SGLang's usual build assumes one, in its defaults and in its sampler."""

from collections.abc import Iterable
from typing import Any

import psutil
import torch
from torch import Tensor

from oscar_kv.cache.budget import SPARE_PAGES
from oscar_kv.models import quantization_of
from oscar_kv.serving.plan import longest_context, weight_bytes

_CHUNK = 1024  # SGLang's watchdog ends a server whose step takes five minutes
_TOKENS, _REQUESTS = 32768, 16
_FRACTION = 0.9  # SGLang's own would set gigabytes aside for a GPU's activations
_WORD = 0xFFFFFFFF


def defaults(given: Any, config: Any) -> dict[str, Any]:
    """Values for the arguments that were left out."""
    chosen: dict[str, Any] = {"sleep_on_idle": True}
    if given.dtype == "auto" and not given.quantization and _suits_float32(config):
        chosen["dtype"] = "float32"
    if given.chunked_prefill_size is None:
        chosen["chunked_prefill_size"] = max(_CHUNK, given.page_size)
    if given.mem_fraction_static is None:
        chosen["mem_fraction_static"] = _FRACTION
        if given.max_total_tokens is None:  # the pool would otherwise take all free memory
            longest = max(_TOKENS, given.context_length or longest_context(config))
            chosen["max_total_tokens"] = (-(-longest // given.page_size) + SPARE_PAGES) * given.page_size
            chosen["max_running_requests"] = given.max_running_requests or _REQUESTS
    return chosen


def _suits_float32(config: Any) -> bool:
    """Whether float32 weights fit. Most CPUs only emulate 16-bit arithmetic, many times more slowly."""
    if quantization_of(config) or not type(config).__module__.startswith("transformers."):
        return False
    return 3 * weight_bytes(config) < psutil.virtual_memory().available


def token_hashes(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """Hash `seeds` and `positions` [requests] with `tokens` [vocabulary] into [requests, vocabulary], as a GPU does."""
    seeds = seeds.view(torch.int64)[:, None]
    return murmur3([seeds, seeds >> 32, positions.long()[:, None], tokens.long()])


def murmur3(words: Iterable[Tensor]) -> Tensor:
    """Austin Appleby's 32-bit MurmurHash3 with seed 0, over the low 32 bits of int64 tensors that broadcast."""

    def turn(value: Tensor, bits: int) -> Tensor:
        value = value & _WORD
        return (value << bits | value >> 32 - bits) & _WORD

    state, length = torch.tensor(0), 0
    for word in words:
        state = turn(state ^ turn(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
        length += 4
    state = state & _WORD ^ length
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & _WORD
    return state
