"""Describes SGLang's loaded model and its settings to `oscar_kv.serving`."""

import dataclasses
import logging
from typing import Any

import torch
from msgspec.structs import replace

from oscar_kv.cache import host
from oscar_kv.cache.budget import NativeStates
from oscar_kv.engines.sglang import latent, local, support
from oscar_kv.engines.sglang.backend import Backend, SplitBackend, packed_pool
from oscar_kv.engines.sglang.calibration import Engine
from oscar_kv.engines.sglang.configs import plain_config, tokenizer_loader
from oscar_kv.engines.sglang.dummy_run import DummyRun
from oscar_kv.engines.sglang.identity import model_digest, namespace
from oscar_kv.engines.sglang.layers import Layers, examine, weight_of
from oscar_kv.engines.sglang.slots import Slots
from oscar_kv.engines.sglang.upstream import KVCacheConfigurator, MemoryPoolConfig, ModelRunner, RadixAttention, context
from oscar_kv.errors import OscarError
from oscar_kv.models import is_latent
from oscar_kv.profile import ModelIdentity
from oscar_kv.serving import calibration, native, start, weights
from oscar_kv.serving.settings import read_settings


def correct_layers(runner: ModelRunner) -> None:
    """Mend two settings of SGLang's attention layers that would make the 16-bit layers attend wrongly."""
    for layer in (module for module in runner.model.modules() if isinstance(module, RadixAttention)):
        # A checkpoint's scales are for an FP8 cache. Triton's backend would apply them to a 16-bit one on reading.
        if not runner.kv_cache_dtype_str.startswith("fp8"):
            layer.k_scale = layer.v_scale = layer.k_scale_float = layer.v_scale_float = None
    # SGLang's windows leave out the query's own token, but its transformers backend takes the config's as they are.
    layers = getattr(runner.model, "attention_instances", {}).values()
    sliding = [layer for layer in layers if layer.sliding_window_size > 1]
    for layer in sliding:
        layer.sliding_window_size -= 1
    if sliding:
        runner.sliding_window_size = sliding[0].sliding_window_size


def open_cache(runner: ModelRunner) -> tuple[Slots, MemoryPoolConfig]:
    """Examine the model, calibrate if need be, and allocate the cache. Also returns the sizes for SGLang's pools."""
    schedule, parallel, loading = context.get_schedule(), context.get_parallel(), context.get_model()
    configurator, length = runner.kv_cache_configurator, runner.model_config.context_len
    config = plain_config(loading, runner.model_config.hf_config)
    if is_latent(config):
        latent.always_absorb(runner.model)
    dummy_run, world = DummyRun(runner), parallel.world_group
    layers = examine(dummy_run, runner, config, has_final_weights=not _why_not_foldable())
    chunk = schedule.chunked_prefill_size if schedule.chunked_prefill_size > 0 else length
    states, unit, max_requests = _native_states(configurator, layers, chunk)
    arriving = configurator._req_pool_pre_alloc_size()  # a decode server's slots for requests in transfer
    identity = ModelIdentity.from_config(config)
    if not (parallel.tp_rank or loading.load_format == "dummy" or loading.is_startup_weight_load_overlap):
        tables = (module for name, module in runner.model.named_modules() if name.endswith(".embed_tokens"))
        identity = weights.identify(config, weight_of(next(tables, None)), layers.packed)
    worker = start.Worker(
        model=loading.model_path,
        revision=loading.revision,
        config=config,
        identity=identity,
        layers=layers.packed,
        why_not_foldable=_why_not_foldable() or layers.why_not_foldable,
        dtype=configurator.model_dtype,
        device=torch.device("cuda", configurator.gpu_id) if configurator.device == "cuda" else torch.device("cpu"),
        rank=parallel.attn_tp_rank,
        ranks=parallel.attn_tp_size,
        gather=world.all_gather_object,
        context=length,
        chunk=chunk,
        page_size=schedule.page_size,
        max_tokens=schedule.max_total_tokens,
        max_requests=max_requests and max_requests + arriving,
        decode_len=1 if configurator.spec_algorithm.is_none() else context.get_spec().speculative_num_draft_tokens,
        draft_token_bytes=_draft_elements(configurator.spec_aux_config) * configurator.model_dtype.itemsize,
        native=states,
        offloads=context.get_memory().enable_hierarchical_cache,
        transfers=context.get_disagg().disaggregation_mode != "null",
    )
    digest = model_digest(runner) if support.exports_pages(context.get_server_args()) else None
    # One rank leads, however many groups attend side by side.
    everywhere = dataclasses.replace(worker, rank=world.rank_in_group, ranks=world.world_size)
    tokenizer = tokenizer_loader(context.get_serving().tokenizer_path, loading.trust_remote_code)
    calibration.calibrate(everywhere, Engine(dummy_run, runner.model, config), tokenizer)
    memory = configurator._profile_available_bytes(runner.pre_model_load_memory)
    cache, plan, line = start.open_cache(worker, memory, _labels())
    slots = Slots(cache, plan, not context.get_memory().disable_radix_cache, entries := read_settings().sink_entries)
    slots.namespace = digest and namespace(worker, slots, digest)
    if worker.transfers and slots.has_sinks and not worker.offloads:  # fixed windows cannot share pages
        entries = entries or host.sink_entries(slots.pages.nbytes // 4, slots.sink_bytes)
        slots.keep_sinks_in(torch.empty(entries, slots.sink_bytes, dtype=torch.uint8, pin_memory=cache.pool.is_cuda))
    if is_latent(config) and not all(layer.expanded for layer in layers.packed.values()):
        line += f"; long prefills not expanded ({_why_not_foldable() or 'weights are quantized or packed'})"
    if world.rank_in_group == 0:
        logging.getLogger("sglang.oscar_kv").info(line)
    if plan.requests <= arriving:
        raise OscarError(f"The cache has {plan.requests} request slots. Lower --disaggregation-decode-extra-slots.")
    sizes = MemoryPoolConfig(plan.tokens, plan.requests - arriving, mem_fraction_static=schedule.mem_fraction_static)
    if configurator.mambaish_config is not None:
        context.get_context().override("oscar_kv", max_mamba_cache_size=plan.native_bytes // unit - 1)
    elif configurator.is_hybrid_swa:
        sizes.full_max_total_num_tokens = plan.tokens
        sizes.swa_max_total_num_tokens = plan.native_bytes // unit - plan.page_size
        configurator.layer_info = replace(configurator.layer_info, swa_attention_layer_ids=sorted(layers.local))
    return slots, sizes


def _draft_elements(speculation: Any) -> int:
    """Count a token's elements on one rank in the draft model's cache, if there is such a model."""
    if (draft := speculation.draft_model_config) is None:
        return 0
    if draft.attention_arch.name == "MLA":
        return speculation.draft_kv_num_layers * (draft.kv_lora_rank + draft.qk_rope_head_dim)
    heads = draft.get_num_kv_heads(context.get_parallel().attn_tp_size)
    return speculation.draft_kv_num_layers * heads * (draft.head_dim + draft.v_head_dim)


def _native_states(
    configurator: KVCacheConfigurator, layers: Layers, chunk: int
) -> tuple[NativeStates, int, int | None]:
    """The other layers' memory, the bytes of one of their slots or tokens, and the cap on running requests."""
    schedule = context.get_schedule()
    requests, slots = schedule.max_running_requests, schedule.max_mamba_cache_size
    requests = requests and max(1, requests // context.get_parallel().attn_dp_size)
    if (recurrent := configurator.mambaish_config) is not None:
        if layers.local:
            raise OscarError(native.BOTH_KINDS)
        unit, each = recurrent.mamba2_cache_params.mamba_cache_per_req, configurator._calculate_mamba_ratio()
        if slots is None:
            return native.recurrent(unit, each), unit, requests
        if slots < each:
            raise OscarError(f"--max-mamba-cache-size {slots} leaves no room for a request. Use at least {each}.")
        return NativeStates(fixed=(slots + 1) * unit), unit, min(requests or slots, slots // each)
    if not layers.local:
        return NativeStates(), 0, requests
    unit = sum(layers.local.values()) * configurator.model_dtype.itemsize
    window, caches = min(configurator.sliding_window_size, configurator.model_config.context_len), context.get_memory()
    return native.sliding(unit, window, chunk, schedule.page_size, not caches.disable_radix_cache), unit, requests


def create_backend(runner: ModelRunner) -> Backend:
    pool, table = packed_pool(runner.token_to_kv_pool), runner.req_to_token_pool.req_to_token
    if len(table) != pool.slots.budget.requests + 1:
        raise OscarError("SGLang built its own cache in place of the 2-bit one. Start without other SGLang plugins.")
    return SplitBackend(runner, local.create_backend(runner)) if runner.is_hybrid_swa else Backend(runner)


def _labels() -> dict[str, str] | None:
    """The labels of this rank's metrics, if those are on."""
    parallel, observing = context.get_parallel(), context.get_observability()
    if not observing.enable_metrics:
        return None
    labels = {"model_name": context.get_serving().served_model_name, "tp_rank": parallel.tp_rank}
    labels |= {"dp_rank": parallel.dp_rank or 0, **(observing.extra_metric_labels or {})}
    return labels | ({"pp_rank": parallel.pp_rank} if parallel.pp_size > 1 else {})


def _why_not_foldable() -> str | None:
    """Why the value and output projections may not be rewritten in place, if they may not."""
    offload, loading = context.get_exec().offload, context.get_model()
    if context.get_lora().enable_lora:
        return "LoRA adapters add to the projections"
    if offload.cpu_offload_gb > 0 or offload.offload_group_size > 0:
        return "weights are offloaded"
    seeds = loading.remote_instance_weight_loader_start_seed_via_transfer_engine  # others read them from its memory
    shared = seeds or loading.load_format == "remote_instance" or loading.weight_cache_mode != "off"
    if loading.is_startup_weight_load_overlap or shared:
        return "weights are loaded late or shared"
    return None
