"""Describes SGLang's loaded model and its settings to `oscar_kv.serving`."""

import logging
from typing import Any

import torch
from sglang.srt import runtime_context as context
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from torch import Tensor

from oscar_kv.attention import Scoring
from oscar_kv.engines.sglang.backend import Backend, Pool
from oscar_kv.errors import OscarError
from oscar_kv.profile import ModelIdentity
from oscar_kv.serving import start, weights
from oscar_kv.serving.cache import ServerCache


def open_cache(sizer: Any, memory: int) -> ServerCache:
    """`sizer` is SGLang's `KVCacheConfigurator`."""
    schedule, parallel, loading = context.get_schedule(), context.get_parallel(), context.get_model()
    config, length = sizer.model_config.hf_config, sizer.model_config.context_len
    blocks = [block for block in sizer.model.modules() if isinstance(getattr(block, "attn", None), RadixAttention)]
    layers = {block.attn.layer_id: _attention(block) for block in blocks}
    identity = ModelIdentity.from_config(config)
    if not (parallel.tp_rank or loading.load_format == "dummy" or loading.is_startup_weight_load_overlap):
        identity = weights.identify(config, _weight(sizer.model.model.embed_tokens), layers)
    drafts, draft_token_bytes = context.get_spec().speculative_num_draft_tokens, 0
    if (draft := sizer.spec_aux_config.draft_model_config) is not None:
        heads = sizer.spec_aux_config.draft_kv_num_layers * draft.get_num_kv_heads(parallel.attn_tp_size)
        draft_token_bytes = heads * (draft.head_dim + draft.v_head_dim) * sizer.model_dtype.itemsize
    worker = start.Worker(
        model=loading.model_path,
        config=config,
        identity=identity,
        layers=layers,
        why_not_foldable=_why_not_foldable(),
        dtype=sizer.model_dtype,
        device=torch.device("cuda", sizer.gpu_id) if sizer.device == "cuda" else torch.device("cpu"),
        rank=parallel.attn_tp_rank,
        ranks=parallel.attn_tp_size,
        gather=parallel.tp_group.all_gather_object,
        memory=memory,
        context=length,
        chunk=schedule.chunked_prefill_size if schedule.chunked_prefill_size > 0 else length,
        page_size=schedule.page_size,
        max_tokens=schedule.max_total_tokens,
        max_requests=schedule.max_running_requests,
        caches_prefixes=not context.get_memory().disable_radix_cache,
        drafts=1 if sizer.spec_algorithm.is_none() else drafts,
        draft_token_bytes=draft_token_bytes,
    )
    cache, line = start.open_cache(worker)
    if parallel.tp_rank == 0:
        logging.getLogger("sglang.oscar_kv").info(line)
    return cache


def create_backend(runner: Any) -> Backend:
    pool, table = runner.token_to_kv_pool, runner.req_to_token_pool.req_to_token
    if not isinstance(pool, Pool) or len(table) != pool.cache.budget.requests + 1:
        raise OscarError("SGLang built its own cache in place of the 2-bit one. Start without other SGLang plugins.")
    labels, parallel, observing = None, context.get_parallel(), context.get_observability()
    if observing.enable_metrics:
        labels = {"model_name": context.get_serving().served_model_name, "tp_rank": parallel.tp_rank}
        labels |= {"dp_rank": parallel.dp_rank or 0, **(observing.extra_metric_labels or {})}
    pool.cache.connect(table[:, :: pool.page_size], labels)
    return Backend(pool, runner.req_to_token_pool)


def _attention(block: Any) -> weights.Attention:
    layer = block.attn
    causal = layer.attn_type == AttentionType.DECODER and not layer.is_cross_attention
    if not causal or layer.sliding_window_size > 0 or layer.v_head_dim != layer.head_dim:
        raise OscarError(
            f"Layer {layer.layer_id} is not plain causal attention, as the 2-bit cache needs in SGLang. "
            "Use another --kv-cache-dtype."
        )
    rows, keys, values, bias = layer.tp_k_head_num * layer.head_dim, None, None, None
    if (qkv := _weight(block.qkv_proj)) is not None:
        keys, values, bias = qkv[-2 * rows : -rows], qkv[-rows:], _without_lora(block.qkv_proj).bias
        bias = None if bias is None else bias.data[-rows:]
    scoring = Scoring(layer.scaling, layer.logit_cap or None)
    return weights.Attention(layer.tp_q_head_num, scoring, keys, values, bias, _weight(block.o_proj))


def _without_lora(module: Any) -> Any:
    return getattr(module, "base_layer", module)


def _weight(module: Any) -> Tensor | None:
    """Of a projection or an embedding, unless it is quantized or packed."""
    module = _without_lora(module)
    plain = hasattr(module, "num_embeddings") or type(module.quant_method) is UnquantizedLinearMethod
    usable = plain and hasattr(module, "weight") and not getattr(module, "use_intel_amx_backend", False)
    return module.weight.data if usable else None


def _why_not_foldable() -> str | None:
    """Folding rewrites the value and output projections in place, so they must be this process's own."""
    offload, loading = context.get_exec().offload, context.get_model()
    if context.get_lora().enable_lora:
        return "LoRA adapters add to the projections"
    if offload.cpu_offload_gb > 0 or offload.offload_group_size > 0:
        return "weights are offloaded"
    if loading.is_startup_weight_load_overlap or loading.weight_cache_mode != "off":
        return "weights are loaded late or shared"
    return None
