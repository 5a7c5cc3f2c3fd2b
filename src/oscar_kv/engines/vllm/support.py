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

_DRAFTERS = ("ngram", "ngram_gpu", "eagle", "eagle3", "mtp", "suffix", "draft_model", "dflash")
_OTHER = "or with another --kv-cache-dtype."
_UNSUPPORTED: Features = {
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
    "diffusion_config": ("diffusion decoding", None),
    "monokernel": ("whole-model kernels", None),
}


def require_flags(arguments: EngineArgs) -> None:
    refuse_features(arguments, _UNSUPPORTED)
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
    checks.require_model(model.hf_config, "vLLM")
    if model.runner_type != "generate":
        raise OscarError(f"The 2-bit cache serves only models that generate. Start with --runner generate, {_OTHER}")
    if model.is_mm_prefix_lm:
        raise OscarError(
            "This model's image tokens attend to later ones, and the 2-bit cache's kernels are causal. "
            f"Start with --language-model-only, {_OTHER}"
        )
    if is_latent(model.hf_config):
        _require_latent(arguments, model)


def _require_latent(arguments: EngineArgs, model: ModelConfig) -> None:
    text = model.hf_text_config
    if text.model_type == "mistral4":
        if not (model.use_mla and model.using_transformers_backend()):
            raise OscarError(
                "The 2-bit cache needs Mistral 4 in transformers' layout, which vLLM's own classes do not read. "
                "Start with --model-impl transformers, and without VLLM_MLA_DISABLE."
            )
    elif not model.use_mla or model.using_transformers_backend():
        raise OscarError(
            "The 2-bit cache packs MLA only in vLLM's own MLA layers. "
            "Start without VLLM_MLA_DISABLE and --model-impl transformers."
        )
    if getattr(text, "mla_use_output_gate", None) or getattr(text, "dsa_config", None):
        raise OscarError("The 2-bit cache does not take Kimi-K3's gated or sparse MLA. Use another --kv-cache-dtype.")
    if arguments.enable_lora:
        raise OscarError(f"In vLLM the 2-bit cache has no LoRA for MLA. Start without --enable-lora, {_OTHER}")


def require_config(config: VllmConfig) -> None:
    """vLLM derives some settings from others, so check what came out."""
    scheduler, cache = config.scheduler_config, config.cache_config
    if config.speculative_config is not None:
        _require_speculation(config.speculative_config)
    if scheduler.disable_hybrid_kv_cache_manager or config.kernel_config.monokernel:
        raise OscarError("vLLM chose a single cache group or whole-model kernels for these flags. Start with fewer.")
    if scheduler.max_num_seqs > most_requests(config):
        least = scheduler.max_num_seqs * _tokens_with_drafting(config) + 1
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
    if config.parallel_config.pipeline_parallel_size > 1 and "nixl" in kinds:
        raise OscarError("NIXL cannot split blocks that hold all layers. Start without --pipeline-parallel-size.")
    if config.parallel_config.pipeline_parallel_size > 1 and readers(config.model_config.hf_config):
        raise OscarError(
            "This model's last layers read an earlier one's cache. Start without --pipeline-parallel-size."
        )
    if config.weight_transfer_config is not None:
        require_replaceable_weights(config, is_folded=False)


def require_replaceable_weights(config: VllmConfig, is_folded: bool) -> None:
    if is_folded:
        raise OscarError(
            "These weights hold the 2-bit cache's value rotation, and new ones would not. "
            "Restart with the new ones, or with --enable-sleep-mode or --weight-transfer-config."
        )
    if config.model_config.use_mla:
        raise OscarError("With MLA the 2-bit cache keeps its own view of some weights. Restart with the new ones.")
    if connectors.kinds(config.kv_transfer_config) - {"offload"}:
        raise OscarError("Blocks leave this server under the name of its first weights. Restart with the new ones.")


def most_requests(config: VllmConfig) -> int:
    """How many running requests leave a step room for a prefix hit's first two tokens.

    With one token the hit would run in a full decode graph, which may also be writing its history.
    """
    scheduler = config.scheduler_config
    if not config.compilation_config.cudagraph_mode.has_full_cudagraphs():
        return scheduler.max_num_seqs
    step_tokens = scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens
    return min(
        (step_tokens - 1) // (1 + config.num_speculative_tokens),
        (scheduler.max_num_batched_tokens - 1) // _tokens_with_drafting(config),
    )


def _tokens_with_drafting(config: VllmConfig) -> int:
    """What one decoding request takes of --max-num-batched-tokens."""
    drafts = config.speculative_config
    return 1 + config.num_speculative_tokens + (drafts.max_num_new_slots_for_drafting if drafts else 0)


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
    if given.draft_model_config and given.draft_model_config.hf_config.model_type == "gemma4_mtp":
        raise OscarError("Gemma 4's assistant reads the model's own cache, which is packed. Use another method.")
    if given.kv_cache_dtype == DTYPE:
        raise OscarError("A draft model keeps a 16-bit cache. Leave kv_cache_dtype out of --speculative-config.")
