"""What the plugin can serve. Everything else stops the start, before any weights are loaded."""

import os
from collections.abc import Iterable
from typing import Any

from oscar_kv.errors import OscarError
from oscar_kv.serving.refusals import Features, refuse_features, turned_on

SGLANG_VERSION = "1.0.1"
BACKEND = "oscar"  # the value of --attention-backend
BACKEND_ARGUMENTS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
_DRAFTERS = ("NGRAM", "EAGLE", "EAGLE3", "NEXTN")

_UNSUPPORTED: Features = {
    "speculative_adaptive": ("adaptive speculation", None),
    "enable_multi_layer_eagle": ("multi-layer drafts", None),
    "enable_hisparse": ("sparse attention", None),
    "enable_lmcache": ("an external KV cache", None),
    "enable_flexkv": ("an external KV cache", None),
    "enable_unified_cache_external_linker": ("an external KV cache", None),
    "radix_cache_backend": ("another prefix cache", None),
    "enable_unified_memory": ("unified memory", None),
    "enable_page_major_kv_layout": ("another KV layout", None),
    "enable_memory_saver": ("releasing the cache's memory", None),
    "enable_streaming_session": ("streaming sessions", None),
    "enable_two_batch_overlap": ("two-batch overlap", None),
    "attn_cp_size": ("context parallelism", 1),
    "dcp_size": ("context parallelism", 1),
    "enable_prefill_cp": ("context parallelism", None),
    "enable_kv_cache_sharding": ("a cache sharded by pages", None),
    "enable_cp_decode_attn_tp": ("context parallelism", None),
    "enable_dsa_cache_layer_split": ("context parallelism", None),
    "dwdp_size": ("weights that ranks fetch from each other", 1),
    "dense_dwdp_size": ("weights that ranks fetch from each other", 1),
    "shared_experts_dwdp_size": ("weights that ranks fetch from each other", 1),
    "moe_dp_size": ("data-parallel experts", 1),
    "enable_layernorm_sp": ("sequence parallelism", None),
    "enable_attn_tp_input_scattered": ("sequence parallelism", None),
    "decoupled_spec_role": ("drafts from another server", "null"),
    "inkling2_loop_share_cache": ("looped layers", None),
    "enable_linear_replayssm_spec": ("replayed recurrent states", None),
    "elastic_ep_backend": ("elastic expert parallelism", None),
    "dllm_algorithm": ("diffusion decoding", None),
    "training_free_loop": ("looped layers", None),
    "enable_mis": ("multi-item scoring", None),
    "prefill_only_disable_kv_cache": ("serving without a cache", None),
    "enable_deterministic_inference": ("deterministic inference", None),
    "rl_on_policy_target": ("deterministic inference", None),
    "enable_torch_compile": ("torch.compile", None),
    "enable_nvidia_megakernel": ("whole-model kernels", None),
    "enable_amd_monokernel": ("whole-model kernels", None),
    "cuda_graph_persistence": ("saved CUDA graphs", None),
    "kv_canary": ("KV canaries", "none"),
    "quantization_param_path": ("FP8 cache scales", None),
    "enable_int8_mamba_checkpoint": ("a second pool of recurrent states", None),
    "enable_linear_replayssm": ("replayed recurrent states", None),
    "use_ray": ("Ray workers", None),
    "enable_pd_role_switch": ("changing between prefill and decode", None),
    "disaggregation_decode_enable_radix_cache": ("a decode server's own prefix cache", None),
    "disaggregation_decode_enable_offload_kvcache": ("offloading from a decode server", None),
    "disaggregation_decode_allocation_policy": ("late allocation in a decode server", "early"),
    "disaggregation_decode_retraction_backup": ("other backups of retracted requests", "cpu_tensor"),
    "disaggregation_enable_kv_checksum": ("checksums of transfers", None),
    "optimistic_prefill_attempts": ("optimistic prefill", None),
    "hicache_host_memory_mode": ("host memory as a mere buffer", "cache"),
    "hicache_storage_key_scheme": ("stored pages that other parallel sizes can read", "rank-suffix"),
}
# The ways to distribute a cache beyond one tensor-parallel group's GPUs.
_DISTRIBUTION: Features = {
    "enable_hierarchical_cache": ("the hierarchical cache", False),
    "pp_size": ("pipeline parallelism", 1),
    "attn_dp_size": ("data-parallel attention", 1),
    "disaggregation_mode": ("disaggregation", "null"),
}
_COMBINABLE = [{"enable_hierarchical_cache", other} for other in ("attn_dp_size", "disaggregation_mode")]
_UNDISTRIBUTED_ONLY: Features = {
    "enable_lora": ("LoRA adapters", None),  # nothing tells an adapter from one that was trained again
    "lora_paths": ("LoRA adapters", None),
    "enable_dynamic_chunking": ("chunks of changing size", None),
    "moe_a2a_backend": ("all-to-all expert backends", "none"),
}
# With these, some weights are not in the model when `identity.model_digest` reads it.
_UNHASHED_WEIGHTS: Features = {
    "startup_weight_load_mode": ("weights that load late", "serial"),
    "offload_group_size": ("offloaded layers", -1),
    "enable_paged_experts": ("paged experts", None),
    "kt_weight_path": ("experts on the CPU", None),
    "enable_hi_engram": ("external embedding tables", None),
}


def require_features(arguments: Any) -> None:
    refuse_features(arguments, _UNSUPPORTED)
    _require_distribution(arguments)
    if arguments.device and arguments.device.split(":")[0] not in ("cuda", "cpu"):
        raise OscarError(f"The 2-bit cache does not run on --device {arguments.device}. Use an NVIDIA GPU or the CPU.")
    if arguments.enable_paged_experts and arguments.paged_experts_num_resident in (None, "auto"):
        raise OscarError(
            "The 2-bit cache is sized before SGLang chooses how many experts stay on the GPU. "
            "Give --paged-experts-num-resident a number."
        )
    if arguments.model_impl not in ("auto", "sglang", "transformers"):
        raise OscarError(
            f"The 2-bit cache cannot hook into these models. Start without --model-impl {arguments.model_impl}."
        )


def _require_distribution(arguments: Any) -> None:
    for name in (used := turned_on(arguments, _DISTRIBUTION)):
        others = [other for other in used if other != name and {name, other} not in _COMBINABLE]
        refuse_distribution(arguments, _DISTRIBUTION[name][0], others)
    if (algorithm := (arguments.speculative_algorithm or "").upper()) == "NGRAM":
        refuse_distribution(arguments, "speculation", [name for name in used if name != "enable_hierarchical_cache"])
    elif algorithm:
        refuse_distribution(arguments, "a draft model")
    for name in turned_on(arguments, _UNDISTRIBUTED_ONLY):
        refuse_distribution(arguments, _UNDISTRIBUTED_ONLY[name][0])
    if arguments.enable_hierarchical_cache and arguments.hicache_storage_backend:
        require_storage(arguments.hicache_storage_backend)
    if exports_pages(arguments):
        refuse_features(arguments, _UNHASHED_WEIGHTS, "pages in files or transfers")
    if "attn_dp_size" in used:
        require_gpu(arguments, "data-parallel attention needs GPUs. Leave out --attn-dp-size.")
    if arguments.disaggregation_mode == "decode":
        refuse_distribution(arguments, "a decode server", ["enable_hierarchical_cache"])
    if "disaggregation_mode" in used:
        if (backend := arguments.disaggregation_transfer_backend) not in ("mooncake", "mooncake_tcp"):
            raise OscarError(
                f"The 2-bit cache cannot be sent through {backend}. Use --disaggregation-transfer-backend mooncake."
            )
        for name in ("SGLANG_DISAGG_STAGING_BUFFER", "SGLANG_MOONCAKE_CUSTOM_MEM_POOL"):
            refuse_variable(name, "sends whole pages, from memory of its own")
        if arguments.disaggregation_decode_host_receive_threshold < 1:
            raise OscarError(
                "The 2-bit cache receives pages on the device only. "
                "Start without --disaggregation-decode-host-receive-threshold."
            )


def exports_pages(arguments: Any) -> bool:
    """Whether pages leave the server, as files or in transfers."""
    stores = arguments.enable_hierarchical_cache and arguments.hicache_storage_backend
    return bool(stores) or arguments.disaggregation_mode != "null"


def require_storage(backend: str) -> None:
    if backend != "file":
        raise OscarError(f"The 2-bit cache cannot store its pages in {backend}. Use --hicache-storage-backend file.")


def refuse_distribution(arguments: Any, beside: str, names: Iterable[str] = _DISTRIBUTION) -> None:
    """Refuse the ways to distribute a cache that have never been run `beside` something else."""
    refuse_features(arguments, {name: _DISTRIBUTION[name] for name in names}, beside)


def refuse_variable(name: str, reason: str) -> None:
    if os.environ.get(name, "0").lower() not in ("0", "false", ""):
        raise OscarError(f"The 2-bit cache {reason}. Unset {name}.")


def require_gpu(arguments: Any, message: str) -> None:
    """For features whose operators SGLang's usual build lacks on a CPU."""
    if arguments.device == "cpu":
        raise OscarError(f"With the 2-bit cache, {message}")


def require_hybrid(arguments: Any, is_recurrent: bool) -> None:
    """Check the flags for a model with recurrent or sliding layers, which keep SGLang's own state."""
    refuse_distribution(arguments, "recurrent or sliding layers")
    if arguments.speculative_algorithm:
        raise OscarError(
            "The 2-bit cache does not support speculation beside recurrent or sliding layers. "
            "Leave out --speculative-algorithm."
        )
    if arguments.disable_hybrid_swa_memory and not is_recurrent:
        raise OscarError(
            "The 2-bit cache needs the sliding layers in a pool of their own. Leave out --disable-hybrid-swa-memory."
        )
    if is_recurrent:
        require_gpu(arguments, "SGLang's recurrent layers need a GPU. Use one, or `oscar-kv generate`.")


def require_chains(arguments: Any) -> None:
    """Refuse trees of speculative tokens: the recent window keeps one token for each position."""
    from oscar_kv.attention import MAX_DECODE_LEN  # the command line reads this module, and starts without torch

    if not (algorithm := arguments.speculative_algorithm):
        return
    if algorithm.upper() not in _DRAFTERS:
        names = ", ".join(_DRAFTERS)
        raise OscarError(f"The 2-bit cache does not support {algorithm} speculation. Use one of: {names}.")
    require_gpu(arguments, "speculative decoding needs a GPU. Leave out --speculative-algorithm.")
    width = "speculative_ngram_max_bfs_breadth" if algorithm.upper() == "NGRAM" else "speculative_eagle_topk"
    if getattr(arguments, width) != 1:
        raise OscarError(f"The 2-bit cache verifies chains, not trees. Use --{width.replace('_', '-')} 1.")
    if not 2 <= arguments.speculative_num_draft_tokens <= MAX_DECODE_LEN:
        raise OscarError(
            f"The 2-bit cache verifies 2 to {MAX_DECODE_LEN} tokens a step, "
            f"not {arguments.speculative_num_draft_tokens}. "
            "Change --speculative-num-draft-tokens, or --speculative-num-steps, which is one less."
        )


def chunk_size(model: Any) -> int:
    """The attention chunk of SGLang's `ModelConfig`, or 0. MiMo-V2's names a size, though its layers slide."""
    return model.attention_chunk_size if model.is_local_attention_model else 0
