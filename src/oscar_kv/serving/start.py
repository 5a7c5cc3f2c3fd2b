"""A server's start: the launcher sees to the profile, and then each worker opens its cache."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from oscar_kv.attention import PAGE, Windows
from oscar_kv.cache import budget, host
from oscar_kv.cache.packed import PackedCache
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.methods import traits
from oscar_kv.models import attention_layers, readers
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.serving import checks, profiles
from oscar_kv.serving.cache import ServerCache
from oscar_kv.serving.latent import in_servers_order
from oscar_kv.serving.metrics import Metrics
from oscar_kv.serving.settings import read_settings
from oscar_kv.serving.weights import Attention

ALIGNMENT = 128  # bytes, of a page


def prepare(model: str, config: Any, dtype: torch.dtype, *, on_gpu: bool, **options: Any) -> None:
    """Refuse what can be refused now, and see to the profile. `options` are those of `profiles.prepare_profile`."""
    settings = read_settings()
    checks.require_model(config)
    Windows(settings.sink, settings.recent)
    if on_gpu:
        checks.require_gpu_dtype(dtype)
    profile = profiles.prepare_profile(model, config, settings, on_cpu=not on_gpu, **options)
    if on_gpu:
        checks.require_gpu_profile(profile, dtype)


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """What an engine knows once its model is loaded."""

    model: str
    revision: str | None
    config: Any
    identity: ModelIdentity
    layers: Mapping[int, Attention]
    why_not_foldable: str | None  # beside weights that are not plain
    dtype: torch.dtype
    device: torch.device
    rank: int
    ranks: int
    gather: Callable[[Any], list[Any]]  # every rank's value, through all stages of a pipeline
    decode_len: int  # tokens a request in one decode step, speculative ones included


@dataclass(frozen=True, kw_only=True)
class Worker(Loaded):
    """`Loaded`, and the limits by which `open_cache` divides the memory. vLLM divides it itself."""

    context: int
    chunk: int  # the most tokens of a prefill step
    page_size: int
    max_tokens: int | None
    max_requests: int | None
    draft_token_bytes: int
    native: budget.NativeStates = budget.NONE
    offloads: bool = False  # pages also go to host memory
    transfers: bool = False  # other processes read and write the windows, which they find by request slot


def rank_spec(worker: Loaded) -> tuple[Profile, CacheSpec]:
    """The profile, checked against the loaded model, and this tensor-parallel rank's spec."""
    settings = read_settings()
    profile = profiles.require_profile(profiles.request_of(worker.model, settings, worker.revision), worker.config)
    layers, shared = attention_layers(worker.config), readers(worker.config).values()
    bits = settings.window_bits or traits(profile.method).window_bits
    windows = Windows(settings.sink, settings.recent, spare=worker.decode_len - 1, bits=bits)
    ordered = in_servers_order(profile, worker.config)
    own = {"rank": worker.rank, "ranks": worker.ranks}
    spec = CacheSpec.of(ordered, worker.identity, layers, windows=windows, dtype=worker.dtype, shared=shared, **own)
    profiles.require_own_rotations(profile, spec, worker.identity, worker.layers, worker.gather)
    return profile, spec


def paged_spec(worker: Loaded) -> tuple[Profile, CacheSpec, int]:
    """The profile, this rank's spec with paged windows, and a page's bytes.

    An engine gives all ranks the same page numbers. So all have the page and the windows of the one that needs most.
    """
    profile, spec = rank_spec(worker)
    spec = spec.only(worker.layers)
    page_bytes = -(-max(worker.gather(spec.page_bytes)) // ALIGNMENT) * ALIGNMENT
    spec = spec.paged(page_bytes, min(worker.gather(spec.paged(page_bytes).windows.entry_size)))
    checks.require_agreement(worker.gather(f"{profile.method}, {profile.bits_per_element:.3f} bits, {spec.windows}"))
    return profile, spec, page_bytes


def fold(worker: Loaded, spec: CacheSpec) -> tuple[CacheSpec, str]:
    """Fold the values into the weights where that is safe. Also returns what the log should say of it."""
    reason = worker.why_not_foldable if read_settings().fold_values else "turned off"
    if not reason and not all(layer.is_plain for layer in worker.layers.values()):
        reason = "weights are quantized or packed"
    if reason:
        return spec, f"values not folded ({reason})"
    for index, layer in worker.layers.items():
        layer.fold(spec.layers[index])
    return spec.with_folded_values(), "values folded"


@checks.with_a_servers_fix()
def open_cache(worker: Worker, memory: int, labels: dict[str, str] | None) -> tuple[ServerCache, budget.Budget, str]:
    """Check the profile, divide `memory` bytes, the same on all ranks, and fold. Also returns a log line.

    The cache has no pool yet. `labels` turn its metrics on.
    """
    profile, spec, page_bytes = paged_spec(worker)
    cost = budget.costs(
        spec,
        page_bytes,
        query_heads=max(layer.query_heads for layer in worker.layers.values()),
        context=worker.context,
        chunk=worker.chunk,
        unpacked_token=worker.draft_token_bytes,
        native=worker.native,
    )
    cost = budget.largest(worker.gather(cost))  # so that all ranks count alike
    if worker.offloads:
        cost = dataclasses.replace(cost, fixed=cost.fixed + host.STAGING_BYTES)
    divide = functools.partial(
        budget.divide,
        memory,
        cost,
        page_size=worker.page_size,
        requests=worker.max_requests,
        fixed_windows=worker.transfers,
    )
    checks.require_agreement(worker.gather(str(plan := divide(max_tokens=worker.max_tokens))))

    spec, folding = fold(worker, spec)
    cache = ServerCache(
        spec,
        worker.layers,
        page_bytes=page_bytes,
        request_slots=plan.requests + 1,
        context=worker.context + PAGE,  # speculative tokens may pass its end
        device=worker.device,
        metrics=None if labels is None else Metrics(profile, spec.windows, labels),
    )

    uncapped = divide()
    notes = [f"each request's windows take {plan.window_tokens:,} of those tokens"] if plan.window_tokens else []
    notes += [f"--max-total-tokens keeps {plan.tokens:,}"] if worker.max_tokens else []
    notes += [f"{plan.native_bytes / budget.GIB:.2f} GiB of native states"] if plan.native_bytes else []
    left = memory - uncapped.native_bytes
    bf16_tokens = left // (cost.bf16_token + cost.unpacked_token)
    return cache, plan, startup_line(profile, cache, uncapped.tokens, left, bf16_tokens, plan.requests, notes, folding)


def startup_line(
    profile: Profile,
    cache: PackedCache,
    tokens: int,
    memory: int,
    bf16_tokens: int,
    requests: int,
    notes: list[str],
    folding: str,
) -> str:
    """The line that either server logs: the capacity of `memory` bytes, the engine's `notes`, and the path taken."""
    windows, paths = cache.spec.windows, " and ".join(sorted({store.path for store in cache.stores.values()}))
    return (
        f"oscar-kv: {profile.method} cache at {profile.bits_per_element:.2f} bits an element: {tokens:,} tokens fit "
        f"in {memory / budget.GIB:.1f} GiB, {tokens / max(bf16_tokens, 1):.2f}x BF16's {bf16_tokens:,}; "
        f"up to {requests} running requests with {windows.sink} + {windows.recent} exact tokens"
        f"{' at 8 bits' * (windows.bits == 8)}; "
    ) + "; ".join([*notes, f"{paths} attention", folding])
