"""Capacity from a model's config alone, by the server's own arithmetic."""

import bisect
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from oscar_kv.attention import PAGE, LayerSpec, Windows
from oscar_kv.cache import budget
from oscar_kv.cache.budget import GIB
from oscar_kv.cache.host import STAGING_BYTES
from oscar_kv.cache.spec import CacheSpec, rank_heads
from oscar_kv.calibration.settings import Settings
from oscar_kv.codec import LayerCodec
from oscar_kv.codec.synthetic import random_codec
from oscar_kv.errors import OscarError
from oscar_kv.methods import REFINED
from oscar_kv.models import attention_layers, indexed_layers, is_latent, is_sparse, model_class
from oscar_kv.profile import ModelIdentity
from oscar_kv.serving import cards, checks, native, tiers
from oscar_kv.serving.weight_size import stored_bytes

_LARGEST_GIB = 10**6


@dataclass(frozen=True)
class Capacity:
    cache: str
    bits_per_element: float
    tokens: int
    requests: int
    transfer_bytes: int | None = None  # as in `tiers.Tier`, unless some layers keep their native state
    host_prefixes: int | None = None


@dataclass(frozen=True)
class Plan:
    context: int
    weight_gib: float  # of one GPU, like cache_gib
    cache_gib: float
    caches: list[Capacity]
    most_requests: int  # in the 2-bit cache, with the cap on running requests set to this
    mem_fraction_static: float
    chunked_prefill_size: int
    stock_gib: float = 0.0  # of cache_gib, for the layers that keep their native state beside the 2-bit cache
    host_flags: str | None = None  # that give the server the host's memory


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
    for_vllm: bool = False,
    host_gib: float | None = None,
) -> Plan:
    """Divide a GPU's memory as a server would. An argument that is None takes the server's default."""
    if not 0 < gpu_gib < _LARGEST_GIB or not (fraction is None or 0 < fraction <= 1):
        raise OscarError(
            f"--gpu-memory must be above 0 and below {_LARGEST_GIB:,} GiB, and --mem-fraction-static above 0 and at "
            "most 1. Correct them."
        )
    if not (host_gib is None or 0 < host_gib < _LARGEST_GIB):
        raise OscarError(f"--host-memory must be above 0 and below {_LARGEST_GIB:,} GiB. Correct it.")
    checks.require_model(config, "vLLM" if for_vllm else "SGLang")
    fraction = fraction or (1.0 if for_vllm else None)
    model, longest = _skeleton(config), longest_context(config)
    windows, context = windows or Windows(bits=REFINED.window_bits), context or min(budget.TYPICAL_CONTEXT, longest)
    chunk, weights = cards.prefill_chunk(gpu_gib), stored_bytes(model, config) / tp_size
    cost = _costs(config, windows, bits, tp_size, max(context, longest), chunk)
    cost = dataclasses.replace(cost, native=native.of_model(model, tp_size, max(context, longest), chunk))
    cost = dataclasses.replace(cost, unpacked_token=_index_bytes(model), fixed=cost.fixed + _bases(model) // tp_size)
    plain = _plain_bytes(config, cost)
    if host_gib and cost.native.request:
        raise OscarError("Only a model with full attention in every layer is offloaded. Leave out --host-memory.")
    staging = STAGING_BYTES if host_gib else 0
    divide = functools.partial(budget.divide, cost=dataclasses.replace(cost, fixed=cost.fixed + staging))

    def share(requests: int | None) -> float:
        return fraction or round(cards.static_fraction(gpu_gib, tp_size, requests) * cards.vision_factor(config), 3)

    def memory_with(requests: int | None) -> int:
        return int((gpu_gib * share(requests) - for_vllm * cards.VLLM_OWN_GIB) * GIB - weights)

    def too_many(requests: int) -> bool:
        try:
            return divide(memory_with(requests), requests=requests).running(context) < requests
        except OscarError:  # their tables alone do not fit
            return True

    if (memory := memory_with(max_requests)) <= 0:
        raise OscarError(
            f"The weights need {weights / GIB:.1f} GiB on each GPU, of the {(weights + memory) / GIB:.1f} GiB for "
            "weights and cache. Raise --tp or --gpu-memory."
        )
    if for_vllm:
        tokens, most = _in_vllm(memory, cost, context, max(context, longest))
        running, native_bytes = min(most, max_requests or cards.vllm_requests(gpu_gib)), 0
    else:
        ours = divide(memory, requests=max_requests)
        tokens, running, native_bytes = ours.tokens, ours.running(context), ours.native_bytes
        most = bisect.bisect_left(range(1, int(gpu_gib * GIB) // cost.windows), True, key=too_many)
    caches = [_plain(*own, memory, cost, context) for own in zip(("BF16", "FP8"), (16, 8), plain, strict=True)]
    caches.append(Capacity("2-bit", 16 * cost.token / cost.bf16_token, tokens, running))
    sizes, flags = (weights / GIB, memory / GIB), None
    if not cost.native.request:
        copies = 1 if for_vllm and is_latent(config) else tp_size  # vLLM knows that its ranks hold the same
        moved = [tiers.plain(token, context, tp_size, copies, host_gib) for token in plain]
        packed = functools.partial(tiers.in_vllm, copies=copies) if for_vllm else tiers.in_sglang
        moved.append(packed(cost, context, tp_size, host_gib))
        caches = [dataclasses.replace(cache, **vars(tier)) for cache, tier in zip(caches, moved, strict=True)]
    if host_gib and for_vllm:
        flags = f"--kv-offloading-size {host_gib:g}"
    elif host_gib:
        flags = f"--enable-hierarchical-cache --hicache-size {tiers.hicache_size(cost, tp_size, host_gib)}"
    return Plan(context, *sizes, caches, max(most, running), share(max_requests), chunk, native_bytes / GIB, flags)


def _in_vllm(memory: int, cost: budget.Costs, context: int, longest: int) -> tuple[int, int]:
    """The tokens that vLLM's log gives, which are those of `longest` requests, and how many of `context` fit."""
    if cost.native.request:
        raise OscarError("For vLLM, plan knows only models with full attention in every layer. Its log has the rest.")
    blocks = max(1, (memory - cost.fixed) // (PAGE * (cost.token + cost.unpacked_token)))
    windows = cost.windows // (PAGE * cost.token)
    return blocks * longest // (-(-longest // PAGE) + windows), (blocks - 1) // (-(-context // PAGE) + windows)


def _index_bytes(model: Any) -> int:
    """A token's index keys in a server, under any cache: FP8, with a float32 scale for every 128 channels."""
    size = getattr(model.config.get_text_config(decoder=True), "index_head_dim", 0)
    return sum(size + size // 128 * 4 for _ in indexed_layers(model))


def _bases(model: Any) -> int:
    """The bytes with which `expanded.py` stands in for dense MLA's matrices."""
    matrices = (weight for name, weight in model.named_parameters() if name.endswith("kv_b_proj.weight"))
    return 0 if is_sparse(model.config) else 2 * sum(map(torch.numel, matrices))


def _plain_bytes(config: Any, cost: budget.Costs) -> tuple[int, int]:
    """A token in BF16 and in FP8. Sparse attention's FP8 has scales as the index keys do, and a 16-bit rotary key."""
    fp8 = cost.bf16_token // 2
    if is_sparse(config):
        *_, rotary, latent = ModelIdentity.from_config(config).shape(0)
        fp8 += len(attention_layers(config)) * (rotary + latent // 128 * 4)
    return cost.bf16_token + cost.unpacked_token, fp8 + cost.unpacked_token


def _plain(name: str, bits: int, token: int, memory: int, cost: budget.Costs, context: int) -> Capacity:
    """The capacity of a BF16 or FP8 cache, beside 16-bit sliding or recurrent states for the requests that fit."""
    requests = max(0, memory - cost.native.fixed) // (context * token + cost.native.request)
    return Capacity(name, bits, max(0, memory - cost.native.size(requests)) // token, requests)


def _costs(config: Any, windows: Windows, bits: float | None, tp_size: int, context: int, chunk: int) -> budget.Costs:
    """The memory costs of a `refined` profile that spends all of its budget."""
    identity = ModelIdentity.from_config(config)
    shapes = {index: identity.shape(index) for index in attention_layers(config)}
    if heads := next((shape.query_heads for shape in shapes.values() if shape.query_heads % tp_size), 0):
        raise OscarError(f"{heads} query heads cannot be divided among {tp_size} GPUs. Choose another --tp.")
    sizes = [size for shape in shapes.values() for size in shape[2:]]
    spare, codec = Settings(bits=bits).code_bits(*sizes) - 2, functools.cache(random_codec)
    codecs = {index: LayerCodec(codec(shape.key_dim, 1), codec(shape.value_dim, 1)) for index, shape in shapes.items()}
    layers = {
        index: LayerSpec(codecs[index], rank_heads(shape.kv_heads, tp_size)[1], windows, torch.bfloat16)
        for index, shape in shapes.items()
    }
    spec, query_heads = CacheSpec(layers, codecs), max(shape.query_heads for shape in shapes.values()) // tp_size
    # A head spends its spare bits on whole vectors. Without 1-bit codes, widths grow in twos.
    step = math.gcd(*(size * (2 if size % 32 else 1) for size in sizes))
    spent = math.floor(spare * sum(sizes) / step + 1e-6) * step
    page_bytes = spec.page_bytes + PAGE * (spent * spec.elements // sum(sizes) // 8)
    return budget.costs(spec.paged(page_bytes), page_bytes, query_heads=query_heads, context=context, chunk=chunk)


def longest_context(config: Any) -> int:
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or budget.TYPICAL_CONTEXT


def weight_bytes(config: Any) -> float:
    return stored_bytes(_skeleton(config), config)


def _skeleton(config: Any) -> Any:
    """The model without its weights. A server also loads a wrapper's vision tower."""
    import transformers

    has_tower = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    try:
        with torch.device("meta"):
            return (transformers.AutoModelForImageTextToText if has_tower else model_class(config)).from_config(config)
    except ImportError as error:
        raise OscarError(f"{str(error).strip().split('. ')[0]}. Install it.") from None
