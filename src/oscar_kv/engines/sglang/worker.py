"""What a scheduler process does once it knows that the cache is 2-bit. It serves one model, so it has one `Serving`."""

import functools
import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.model_executor.pool_configurator import MemoryPoolConfig
from sglang.srt.runtime_context import get_memory, get_model, get_observability, get_parallel, get_schedule, get_serving

from oscar_kv.attention import Span, Windows
from oscar_kv.cache import budget
from oscar_kv.cache.drift import DriftSampler
from oscar_kv.codec import LayerCodec
from oscar_kv.engines.sglang import admission, cpu, gpus, model, support
from oscar_kv.engines.sglang.backend import Backend
from oscar_kv.engines.sglang.metrics import Metrics
from oscar_kv.engines.sglang.pool import Pool
from oscar_kv.engines.sglang.profiles import find_profile
from oscar_kv.engines.sglang.settings import read_settings
from oscar_kv.errors import OscarError
from oscar_kv.profile import Profile

log = logging.getLogger("sglang.oscar_kv")


@dataclass
class Serving:
    profile: Profile
    codecs: dict[int, LayerCodec]  # of this rank's heads, before any folding
    blocks: dict[int, Any]
    pool: Pool
    metrics: Metrics | None = None
    drift: DriftSampler | None = None


serving: Serving | None = None


@gpus.with_a_servers_fix()
def _size_cache(_: Any, sizer: Any, memory_before_weights: float) -> tuple[MemoryPoolConfig, None]:
    """Divide the memory and allocate the pool, in place of SGLang's arithmetic for a cache without windows."""
    global serving
    settings, schedule, parallel, config = read_settings(), get_schedule(), get_parallel(), sizer.model_config
    if (profile := find_profile(get_model(), config.hf_config, settings)) is None:
        raise OscarError("The model's cached profile has gone since the launcher saw it. Start again.")
    blocks = model.attention_blocks(sizer.model)
    profile.require_layers(list(blocks))
    profile.require_model(model.identify(sizer.model, config.hf_config, blocks))
    first, heads = budget.rank_heads(config.get_total_num_kv_heads(), parallel.attn_tp_size, parallel.attn_tp_rank)
    codecs = {index: profile.layers[index].for_heads(first, heads) for index in blocks}
    windows, memory = Windows(settings.sink, settings.recent), sizer._profile_available_bytes(memory_before_weights)
    cost = budget.costs(
        budget.widest_rank(profile.layers.values(), config.get_total_num_kv_heads(), parallel.attn_tp_size),
        windows,
        kv_heads=heads,
        query_heads=blocks[0].attn.tp_q_head_num,
        context=config.context_len,
        chunk=schedule.chunked_prefill_size if schedule.chunked_prefill_size > 0 else config.context_len,
        itemsize=sizer.model_dtype.itemsize,
    )
    divide = functools.partial(
        budget.divide,
        memory,
        cost,
        windows,
        page_size=schedule.page_size,
        requests=schedule.max_running_requests,
        sinks=0 if get_memory().disable_radix_cache else settings.sink_entries,
    )
    plan = divide(max_tokens=schedule.max_total_tokens)
    if parallel.tp_size > 1:
        caches = [""] * parallel.tp_size
        own = f"{profile.method}, {profile.bits_per_element:.3f} bits, {windows}, {plan}"
        torch.distributed.all_gather_object(caches, own, group=parallel.tp_group.cpu_group)
        support.require_agreement(caches)
    unfolded = model.why_not_foldable(blocks) if settings.fold_values else "turned off"
    pool = Pool(
        codecs if unfolded else {index: model.fold(blocks[index], codec) for index, codec in codecs.items()},
        plan,
        windows=windows,
        kv_heads=heads,
        page_size=schedule.page_size,
        dtype=sizer.model_dtype,
        device=torch.device("cuda", sizer.gpu_id) if sizer.device == "cuda" else torch.device("cpu"),
    )
    model.forbid_weight_updates(sizer.model)
    if sizer.device == "cpu":
        cpu.mend_sampler()
    serving = Serving(profile, codecs, blocks, pool)
    if parallel.tp_rank == 0:
        room, plain = divide().tokens, max(memory // cost.plain_token, 1)
        log.info(
            f"oscar-kv: {profile.method} cache at {profile.bits_per_element:.2f} bits an element: {room:,} tokens fit "
            f"in {memory / budget.GIB:.1f} GiB, {room / plain:.2f}x BF16's {plain:,}"
            + (f" (--max-total-tokens keeps {plan.tokens:,})" if schedule.max_total_tokens else "")
            + f"; {plan.requests} running requests with {windows.sink} + {windows.recent} exact tokens; "
            f"{plan.sinks} shared sinks; {pool.stores[0].path} attention; "
            + (f"values not folded ({unfolded})" if unfolded else "values folded")
        )
    return MemoryPoolConfig(plan.tokens, plan.requests, mem_fraction_static=schedule.mem_fraction_static), None


def _hand_over_pool(_: Any, sizer: Any, **arguments: Any) -> Pool:
    return _serving().pool


def _cap_prefix(original: Callable[..., int], request: Any, input_len: int) -> int:
    return min(original(request, input_len), _serving().pool.rows.longest_prefix(request, input_len))


def _forget_sinks(original: Callable[..., None], request_pool: Any) -> None:
    original(request_pool)
    if (sinks := _serving().pool.sinks) is not None:
        sinks.clear()


def _begin_step(original: Callable[..., Any], batch: Any, *arguments: Any, **keywords: Any) -> Any:
    """Runs just before each forward pass, on its stream, and is the last place that sees whole requests."""
    state = _serving()
    rows, drift, ends = state.pool.rows, state.drift, batch.seq_lens_cpu.tolist()
    if batch.forward_mode.is_decode():
        rows.before_decode(batch.reqs, ends)
        if drift is not None:
            drift.before_decode(batch.req_pool_indices_cpu, ends)
    elif batch.forward_mode.is_extend():
        generations = batch.req_to_token_pool.req_generation[batch.req_pool_indices_cpu].tolist()
        rows.before_prefill(batch.reqs, batch.prefix_lens, ends, generations)
        if state.metrics is not None and drift is not None:
            state.metrics.report_sinks(rows)
            drift.before_prefill(
                list(map(Span, batch.req_pool_indices_cpu.tolist(), batch.prefix_lens, batch.extend_lens))
            )
    return original(batch, *arguments, **keywords)


_HOOKS: dict[str, Callable[..., Any]] = {
    "mem_cache.kv_cache_configurator:KVCacheConfigurator._resolve_memory_pool_config": _size_cache,
    "mem_cache.kv_cache_configurator:KVCacheConfigurator._build_token_to_kv_pool": _hand_over_pool,
    "mem_cache.memory_pool:ReqToTokenPool.clear": _forget_sinks,
    "managers.req:Req._compute_max_prefix_len": _cap_prefix,
    "managers.tp_worker.get_request_length_limits": admission.length_limits,
    "managers.scheduler_components.prefill_admission:PrefillAdder._exact_length": admission.is_projected,
    "model_executor.forward_batch_info:ForwardBatch.init_new": _begin_step,
}


def missing_targets() -> list[str]:
    missing = []
    for target in _HOOKS:
        try:
            pkgutil.resolve_name(f"sglang.srt.{target}")
        except (ImportError, AttributeError):
            missing.append(f"sglang.srt.{target}")
    return missing


@functools.cache
def install() -> None:
    """Not through SGLang's hook registry, which only logs a failure and skips a target that is already hooked."""

    def around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments, **keywords: hook(original, *arguments, **keywords)

    for target, hook in _HOOKS.items():
        path, name = f"sglang.srt.{target}".rsplit(".", 1)
        owner = pkgutil.resolve_name(path)
        wrapped = around(getattr(owner, name), hook)
        setattr(owner, name, staticmethod(wrapped) if isinstance(vars(owner)[name], classmethod) else wrapped)


def create_backend(runner: Any) -> Backend:
    state, parallel = _serving(), get_parallel()
    if runner.token_to_kv_pool is not state.pool or len(runner.req_to_token_pool.req_to_token) != len(state.pool.rows):
        raise OscarError("SGLang built its own cache in place of the 2-bit one. Start without other SGLang plugins.")
    backend = Backend(state.pool, runner.req_to_token_pool, [block.attn for block in state.blocks.values()])
    if get_observability().enable_metrics and state.metrics is None:
        labels = {"model_name": get_serving().served_model_name, "tp_rank": parallel.tp_rank}
        labels |= {"dp_rank": parallel.dp_rank or 0, **(get_observability().extra_metric_labels or {})}
        state.metrics = Metrics(state.profile, labels)
        state.drift = DriftSampler(state.pool.stores, state.codecs, backend.table, state.metrics.report_errors)
    return backend


def _serving() -> Serving:
    if serving is None:
        raise OscarError("SGLang did not let the 2-bit cache size its pool. Start without other SGLang plugins.")
    return serving
