"""Capacity from a model's config alone, by the server's own arithmetic."""

import bisect
import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from oscar_kv.attention import LayerSpec, Windows
from oscar_kv.cache import budget
from oscar_kv.cache.budget import GIB
from oscar_kv.cache.spec import CacheSpec, rank_heads
from oscar_kv.calibration.settings import Settings
from oscar_kv.codec.synthetic import random_layer_codec
from oscar_kv.errors import OscarError
from oscar_kv.profile import ModelIdentity
from oscar_kv.serving import cards, checks

_CONTEXT = 32768
_LARGEST_GIB = 10**6


@dataclass(frozen=True)
class Capacity:
    cache: str
    bits_per_element: float
    tokens: int
    requests: int


@dataclass(frozen=True)
class Plan:
    context: int
    weight_gib: float  # of one GPU, like cache_gib
    cache_gib: float
    caches: list[Capacity]
    most_requests: int  # in the 2-bit cache, with the cap on running requests set to this
    mem_fraction_static: float
    chunked_prefill_size: int


def make_plan(
    config: Any,
    *,
    gpu_gib: float,
    fraction: float | None = None,
    context: int | None = None,
    tp_size: int = 1,
    bits: float | None = None,
    windows: Windows | None = None,
    max_requests: int | None = None,
) -> Plan:
    """What is None is as in a server that was started without it."""
    if not 0 < gpu_gib < _LARGEST_GIB or not (fraction is None or 0 < fraction <= 1):
        raise OscarError(
            f"--gpu-memory must be above 0 and below {_LARGEST_GIB:,} GiB, and --mem-fraction-static above 0 and at "
            "most 1. Correct them."
        )
    checks.require_model(config)
    windows, context = windows or Windows(), context or min(_CONTEXT, config.max_position_embeddings)
    chunk, weights = cards.prefill_chunk(gpu_gib), weight_bytes(config) / tp_size
    cost = _costs(config, windows, bits, tp_size, max(context, config.max_position_embeddings), chunk)

    def share(requests: int | None) -> float:
        return fraction or cards.static_fraction(gpu_gib, tp_size, requests)

    def memory_with(requests: int | None) -> int:
        return int(gpu_gib * GIB * share(requests) - weights)

    def too_many(requests: int) -> bool:
        try:
            return budget.divide(memory_with(requests), cost, windows, requests=requests).running(context) < requests
        except OscarError:  # their tables alone do not fit
            return True

    if (memory := memory_with(max_requests)) <= 0:
        raise OscarError(
            f"The weights need {weights / GIB:.1f} GiB on each GPU, of the {gpu_gib * share(max_requests):.1f} GiB for "
            "weights and cache. Raise --tp or --gpu-memory."
        )
    ours = budget.divide(memory, cost, windows, requests=max_requests)
    running = ours.running(context)
    plain = {"BF16": (16, memory // cost.plain_token), "FP8": (8, 2 * memory // cost.plain_token)}
    caches = [Capacity(name, width, tokens, tokens // context) for name, (width, tokens) in plain.items()]
    caches.append(Capacity("2-bit", 16 * cost.token / cost.plain_token, ours.tokens, running))
    most = bisect.bisect_left(range(1, int(gpu_gib * GIB) // cost.row), True, key=too_many)
    return Plan(context, weights / GIB, memory / GIB, caches, max(most, running), share(max_requests), chunk)


def _costs(config: Any, windows: Windows, bits: float | None, tp_size: int, context: int, chunk: int) -> budget.Costs:
    """Of a `refined` profile that spends all of its budget."""
    shape = ModelIdentity.from_config(config)
    assert shape.layer_count and shape.query_heads and shape.kv_heads and shape.head_dim
    if shape.query_heads % tp_size:
        raise OscarError(
            f"{shape.query_heads} query heads cannot be divided among {tp_size} GPUs. Choose another --tp."
        )
    _, kv_heads = rank_heads(shape.kv_heads, tp_size)
    extra_bits = math.floor(2 * shape.layer_count * (Settings(bits=bits).code_bits(shape.head_dim) - 2) + 1e-6)
    if shape.head_dim % 32:  # no 1-bit codes, so widths grow in twos
        extra_bits -= extra_bits % 2
    codecs = dict.fromkeys(range(shape.layer_count), random_layer_codec(shape.head_dim, 1))
    layers = {index: LayerSpec(codec, kv_heads, windows, torch.bfloat16) for index, codec in codecs.items()}
    spec = CacheSpec(layers, codecs)
    cost = budget.costs(spec, query_heads=shape.query_heads // tp_size, context=context, chunk=chunk)
    return dataclasses.replace(cost, token=cost.token + kv_heads * extra_bits * shape.head_dim // 8)


def longest_context(config: Any) -> int:
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or budget.TYPICAL_CONTEXT


def weight_bytes(config: Any) -> float:
    """Quantized checkpoints are counted as is usual for them: the layers' matrices narrow, the rest at 16 bits."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    bits = _weight_bits(getattr(config, "quantization_config", None))
    return sum(p.numel() * (bits if ".layers." in name and p.ndim > 1 else 16) / 8 for name, p in parameters.items())


def _weight_bits(quantization: Any) -> float:
    if not quantization:
        return 16
    fields = quantization if isinstance(quantization, dict) else quantization.to_dict()
    groups = [group.get("weights") or {} for group in (fields.get("config_groups") or {}).values()]
    name = f"{fields.get('quant_method')} {fields.get('quant_algo', '')}".lower()
    bits = fields.get("bits") or max((group.get("num_bits", 0) for group in groups), default=0)
    bits = bits or (4 if "fp4" in name or fields.get("load_in_4bit") else 0)
    bits = bits or (8 if "fp8" in name or "int8" in name or fields.get("load_in_8bit") else 0)
    if not bits:
        raise OscarError(f"The size of {name.strip()!r} weights is not known. Plan with the unquantized model.")
    return bits if bits >= 8 else bits + 0.25  # narrow formats have a scale and an offset for each group
