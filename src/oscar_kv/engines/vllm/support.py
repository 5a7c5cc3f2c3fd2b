"""What the plugin can serve. Everything else stops the start, before any weights are loaded."""

from typing import Any

from oscar_kv.errors import OscarError

VLLM_VERSION = "0.35.0"
RELEASE = f"vLLM {VLLM_VERSION}"
DRAFTERS = ("ngram", "ngram_gpu", "eagle", "eagle3", "mtp")

_OTHER = "or with another --kv-cache-dtype."
# Argument: the feature, and the value that leaves it off if that is not a false one.
_FEATURES: dict[str, tuple[str, Any]] = {
    "pipeline_parallel_size": ("pipeline parallelism", 1),
    "prefill_context_parallel_size": ("context parallelism", 1),
    "decode_context_parallel_size": ("context parallelism", 1),
    "enable_elastic_ep": ("elastic expert parallelism", None),
    "enable_dbo": ("microbatches", None),
    "ubatch_size": ("microbatches", 1),
    "kv_transfer_config": ("KV connectors", None),
    "kv_offloading_backend": ("an external KV cache", "native"),
    "kv_events_config": ("cache events", None),
    "kv_cache_dtype_skip_layers": ("skipped layers", None),
    "kv_sharing_fast_prefill": ("shared keys and values", None),
    "disable_hybrid_kv_cache_manager": ("a single cache group", None),
    "disable_sliding_window": ("sliding layers without their window", None),
    "prefix_match_unit": ("hits inside a block", None),
    "enable_sleep_mode": ("sleep mode", None),
    "weight_transfer_config": ("new weights", None),
    "diffusion_config": ("diffusion decoding", None),
    "monokernel": ("whole-model kernels", None),
    # It may take back a request whose blocks, the sink's among them, it has just offered to others as computed.
    "scheduling_policy": ("priority scheduling", "fcfs"),
}


def require_version(version: str) -> None:
    if version.split("+")[0].split(".post")[0] != VLLM_VERSION:
        raise OscarError(
            f"The 2-bit cache hooks into the internals of {RELEASE}, and this is {version}. "
            f"Run `pip install vllm=={VLLM_VERSION}`."
        )


def require_features(arguments: Any) -> None:
    """`arguments` are vLLM's `EngineArgs`."""
    for name, (feature, off) in _FEATURES.items():
        if (value := getattr(arguments, name)) and value != off:
            flag = name.replace("_", "-")
            raise OscarError(f"The 2-bit cache does not support {feature}. Start without --{flag}, {_OTHER}")
    if "ray" in (arguments.distributed_executor_backend, arguments.data_parallel_backend):
        raise OscarError(f"The 2-bit cache does not support Ray workers. Start with the `mp` backend, {_OTHER}")


def require_model(model: Any, replicas: int) -> None:
    """`model` is vLLM's `ModelConfig`."""
    if model.runner_type != "generate":
        raise OscarError(f"The 2-bit cache serves only models that generate. Start with --runner generate, {_OTHER}")
    # MiMo-V2 names a chunk size, and has no chunks.
    slides = getattr(model.hf_text_config, "hybrid_layer_pattern", None)
    if model.attention_chunk_size and not slides:
        raise OscarError("In vLLM the 2-bit cache does not support chunked attention. Use another --kv-cache-dtype.")
    if model.is_moe and replicas > 1:
        raise OscarError("The 2-bit cache does not support --data-parallel-size with experts. Start separate servers.")
    if model.supports_multimodal_inputs:
        raise OscarError(f"In vLLM the 2-bit cache serves text only. Start with --language-model-only, {_OTHER}")


def require_latent(model: Any, has_adapters: bool) -> None:
    if not model.use_mla or model.using_transformers_backend():
        raise OscarError(
            "The 2-bit cache packs a latent only in vLLM's own latent attention. "
            "Start without VLLM_MLA_DISABLE and --model-impl transformers."
        )
    if has_adapters:
        raise OscarError(
            f"In vLLM the 2-bit cache has no LoRA for latent attention. Start without --enable-lora, {_OTHER}"
        )


def require_drafts(drafts: Any) -> None:
    """`drafts` is vLLM's `SpeculativeConfig`."""
    from oscar_kv.attention import MAX_DECODE_LEN  # every start of vLLM reads this module

    if (method := drafts.custom_method or drafts.method) not in DRAFTERS:
        raise OscarError(f"The 2-bit cache does not support {method} speculation. Use one of: {', '.join(DRAFTERS)}.")
    if drafts.num_speculative_tokens >= MAX_DECODE_LEN:
        raise OscarError(
            f"The 2-bit cache verifies at most {MAX_DECODE_LEN - 1} drafts a step, "
            f"not {drafts.num_speculative_tokens}. Lower num_speculative_tokens."
        )
    for name in ("enable_adaptive_verification", "parallel_drafting", "num_speculative_tokens_per_batch_size"):
        if getattr(drafts, name):
            raise OscarError(f"The 2-bit cache does not support {name}. Leave it out of --speculative-config.")
