"""What the plugin can serve. Everything else stops the start, before any weights are loaded."""

import importlib
from typing import Any

from oscar_kv.attention import MAX_DECODE_LEN, PAGE
from oscar_kv.engines.vllm import connectors
from oscar_kv.engines.vllm.upstream import EngineArgs, ModelConfig, VllmConfig, current_platform, envs
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers, is_latent, readers
from oscar_kv.serving import checks
from oscar_kv.serving.refusals import Features, refuse_features
from oscar_kv.serving.settings import DTYPE, read_settings

_DRAFTERS = ("ngram", "ngram_gpu", "eagle", "eagle3", "mtp")
_OTHER = "or with another --kv-cache-dtype."
_UNSUPPORTED: Features = {
    "pipeline_parallel_size": ("pipeline parallelism", 1),
    "prefill_context_parallel_size": ("context parallelism", 1),
    "decode_context_parallel_size": ("context parallelism", 1),
    "enable_elastic_ep": ("elastic expert parallelism", None),
    "enable_dbo": ("microbatches", None),
    "ubatch_size": ("microbatches", 1),
    "kv_cache_dtype_skip_layers": ("skipped layers", None),
    "kv_sharing_fast_prefill": ("shared keys and values", None),
    "disable_hybrid_kv_cache_manager": ("a single cache group", None),
    "disable_sliding_window": ("sliding layers without their window", None),
    "prefix_match_unit": ("hits inside a block", None),
    "enable_sleep_mode": ("sleep mode", None),
    "weight_transfer_config": ("new weights", None),
    "diffusion_config": ("diffusion decoding", None),
    "monokernel": ("whole-model kernels", None),
}


def require_flags(arguments: EngineArgs) -> None:
    refuse_features(arguments, _UNSUPPORTED)
    if "ray" in (arguments.distributed_executor_backend, arguments.data_parallel_backend):
        raise OscarError(f"The 2-bit cache does not support Ray workers. Start with the `mp` backend, {_OTHER}")
    connectors.require_known(arguments.kv_transfer_config, current_platform.is_cuda())
    if "lmcache" in connectors.kinds(arguments.kv_transfer_config) or (
        arguments.kv_offloading_size and arguments.kv_offloading_backend == "lmcache"
    ):
        _require_lmcache()
    read_settings()
    if envs.VLLM_BATCH_INVARIANT:
        raise OscarError("The 2-bit cache is not batch-invariant. Unset VLLM_BATCH_INVARIANT.")
    if envs.VLLM_KV_CACHE_LAYOUT not in (None, "BLHNC", "BLNHC"):
        raise OscarError("The 2-bit cache keeps all layers of a block together. Unset VLLM_KV_CACHE_LAYOUT.")
    if arguments.block_size is not None and arguments.block_size % PAGE:
        raise OscarError(f"The 2-bit cache cannot use --block-size {arguments.block_size}. Use a multiple of {PAGE}.")
    on_cpu = current_platform.is_cpu() and not current_platform.uses_standalone_cpu_model_runner()
    if not (current_platform.is_cuda() or on_cpu):
        raise OscarError("In vLLM the 2-bit cache needs an NVIDIA GPU. Check the driver, or use --engine sglang.")


def require_model(arguments: EngineArgs, model: ModelConfig) -> None:
    """Refuse a model before vLLM's own rules run, whose complaints about an unknown dtype would mislead."""
    checks.require_model(model.hf_config)
    if model.runner_type != "generate":
        raise OscarError(f"The 2-bit cache serves only models that generate. Start with --runner generate, {_OTHER}")
    # MiMo-V2 names a chunk size, and has no chunks.
    slides = getattr(model.hf_text_config, "hybrid_layer_pattern", None)
    if model.attention_chunk_size and not slides:
        raise OscarError("In vLLM the 2-bit cache does not support chunked attention. Use another --kv-cache-dtype.")
    if model.is_moe and arguments.data_parallel_size > 1:
        raise OscarError("The 2-bit cache does not support --data-parallel-size with experts. Start separate servers.")
    if model.supports_multimodal_inputs:
        raise OscarError(f"In vLLM the 2-bit cache serves text only. Start with --language-model-only, {_OTHER}")
    if is_latent(model.hf_config) and (not model.use_mla or model.using_transformers_backend()):
        raise OscarError(
            "The 2-bit cache packs MLA only in vLLM's own MLA layers. "
            "Start without VLLM_MLA_DISABLE and --model-impl transformers."
        )
    if is_latent(model.hf_config) and arguments.enable_lora:
        raise OscarError(f"In vLLM the 2-bit cache has no LoRA for MLA. Start without --enable-lora, {_OTHER}")
    if readers(model.hf_config):
        raise OscarError("In vLLM the 2-bit cache does not support KV sharing. Use another --kv-cache-dtype.")


def require_config(config: VllmConfig) -> None:
    """vLLM derives some settings from others, so check what came out."""
    scheduler, cache = config.scheduler_config, config.cache_config
    if config.speculative_config is not None:
        _require_speculation(config.speculative_config)
    if scheduler.disable_hybrid_kv_cache_manager or config.kernel_config.monokernel:
        raise OscarError("vLLM chose a single cache group or whole-model kernels for these flags. Start with fewer.")
    if scheduler.max_num_seqs > most_requests(config):
        least = scheduler.max_num_seqs * (1 + config.num_speculative_tokens) + 1
        raise OscarError(f"The 2-bit cache needs --max-num-batched-tokens of at least {least}. Raise it.")
    if cache.kv_offloading_size is not None and envs.VLLM_USE_SIMPLE_KV_OFFLOAD:
        raise OscarError("The 2-bit cache offloads through vLLM's usual connector. Unset VLLM_USE_SIMPLE_KV_OFFLOAD.")
    connectors.require_known(config.kv_transfer_config, current_platform.is_cuda())
    kinds = connectors.kinds(config.kv_transfer_config)
    if kinds - {"nixl"} and (has_native_layers(config) or not cache.enable_prefix_caching):
        raise OscarError(
            "The 2-bit cache is offloaded only with prefix caching, and full attention in every layer. "
            "Leave out --kv-offloading-size, or the connector."
        )
    if kinds & {"files", "lmcache"} and config.lora_config is not None:
        raise OscarError(
            "vLLM names an adapter's blocks by its path, so stored ones could outlive its weights. "
            "Start without --enable-lora, or offload to host memory only."
        )


def most_requests(config: VllmConfig) -> int:
    """How many running requests leave a step room for a prefix hit's first two tokens.

    With one token the hit would run in a full decode graph, which may also be writing its history.
    """
    scheduler = config.scheduler_config
    if not config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        return scheduler.max_num_seqs
    step_tokens = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    return (step_tokens - 1) // (1 + config.num_speculative_tokens)


def has_native_layers(config: VllmConfig) -> bool:
    """Whether sliding or recurrent layers keep vLLM's own cache."""
    return len(attention_layers(config.model_config.hf_config)) < config.model_config.hf_text_config.num_hidden_layers


def _require_lmcache() -> None:
    try:
        importlib.import_module("lmcache.integration.vllm.lmcache_mp_connector")
    except ImportError as error:
        raise OscarError(f"LMCache does not load beside this vLLM ({error}). Install LMCache 0.5.8 or later.") from None


def _require_speculation(given: Any) -> None:
    """`given` is vLLM's `SpeculativeConfig`."""
    if (method := given.custom_method or given.method) not in _DRAFTERS:
        raise OscarError(f"The 2-bit cache does not support {method} speculation. Use one of: {', '.join(_DRAFTERS)}.")
    if given.num_speculative_tokens >= MAX_DECODE_LEN:
        raise OscarError(
            f"The 2-bit cache verifies at most {MAX_DECODE_LEN - 1} speculative tokens a step, "
            f"not {given.num_speculative_tokens}. Lower num_speculative_tokens."
        )
    for name in ("enable_adaptive_verification", "parallel_drafting", "num_speculative_tokens_per_batch_size"):
        if getattr(given, name):
            raise OscarError(f"The 2-bit cache does not support {name}. Leave it out of --speculative-config.")
    if given.kv_cache_dtype == DTYPE:
        raise OscarError("A draft model keeps a 16-bit cache. Leave kv_cache_dtype out of --speculative-config.")
