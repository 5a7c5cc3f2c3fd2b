"""The checks and defaults that go with `--kv-cache-dtype int2`, at three points of vLLM's handling of its flags."""

import contextlib
import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from oscar_kv.attention import PAGE, Windows
from oscar_kv.engines.vllm import support, upstream
from oscar_kv.engines.vllm.upstream import EngineArgs, ModelConfig, VllmConfig, current_platform, envs
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers, is_latent, quantization_of, readers
from oscar_kv.serving import checks, fixed_rows, plan, start
from oscar_kv.serving.settings import DTYPE, read_settings

_CPU_REQUESTS = 16


def check_flags(arguments: EngineArgs) -> None:
    support.require_features(arguments)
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


def choose_format(arguments: EngineArgs) -> None:
    """Mistral's repositories have the model twice. vLLM prefers their own layout, and a profile fits transformers'."""
    if arguments.config_format == "mistral":
        raise OscarError("The 2-bit cache needs the model in transformers' layout. Start with --config-format hf.")
    with contextlib.suppress(Exception):  # vLLM asks the same next, and explains a model that cannot be found
        name, revision = arguments.model, arguments.revision
        if upstream.is_mistral_model_repo(name, revision) and upstream.file_or_path_exists(
            name, "config.json", revision
        ):
            for flag in ("config_format", "load_format"):
                if getattr(arguments, flag) == "auto":
                    setattr(arguments, flag, "hf")


def check_model(arguments: EngineArgs, model: ModelConfig) -> None:
    """Refuse a model before vLLM's own rules run, whose complaints about an unknown dtype would mislead."""
    checks.require_model(model.hf_config)
    support.require_model(model, arguments.data_parallel_size)
    if is_latent(model.hf_config):
        support.require_latent(model, arguments.enable_lora)
    if readers(model.hf_config):
        raise OscarError(
            "In vLLM the 2-bit cache does not support layers that share keys. Use another --kv-cache-dtype."
        )


def require_gpus(parallel: upstream.ParallelConfig) -> list[int]:
    """Check the GPUs that this machine's workers will take, and return their indices in CUDA_VISIBLE_DEVICES.

    It asks vLLM, which asks NVML. PyTorch would initialize CUDA, and vLLM could then no longer fork its engine.
    """
    if not current_platform.is_cuda():
        return []
    gpus = list(range(current_platform.device_count()))
    if chosen := parallel.assigned_physical_gpu_ids:  # from --device-ids
        visible = {current_platform.visible_device_id_to_physical_device_id(gpu): gpu for gpu in gpus}
        gpus = [visible[physical] for physical in chosen if physical in visible]
    if not (gpus := gpus[: parallel.local_world_size * max(1, parallel.data_parallel_size_local)]):
        raise OscarError("vLLM has no GPU to use. Check CUDA_VISIBLE_DEVICES and --device-ids.")
    for gpu in gpus:
        if not current_platform.has_device_capability(80, gpu):
            name = current_platform.get_device_name(gpu)
            raise OscarError(f"The 2-bit cache needs NVIDIA GPUs from Ampere on, and GPU {gpu} is {name}. Use another.")
    return gpus


def most_requests(arguments: EngineArgs, model: ModelConfig, gpus: list[int]) -> int:
    """The default of --max-num-seqs. Each request slot has exact windows, and vLLM's own default has too many."""
    if not gpus:
        return _CPU_REQUESTS
    settings, ranks = read_settings(), arguments.tensor_parallel_size
    if not (memory := arguments.kv_cache_memory_bytes):
        smallest = min(map(current_platform.get_device_total_memory, gpus))
        memory = smallest * (arguments.gpu_memory_utilization or fixed_rows.FRACTION)
        config = copy.deepcopy(model.hf_config)
        if arguments.quantization and not quantization_of(config):  # vLLM will quantize it, to 8 bits or fewer
            config.quantization_config = {"quant_method": arguments.quantization, "load_in_8bit": True}
        try:
            weights = plan.weight_bytes(config) / ranks
        except (OscarError, ValueError, AttributeError):  # a config of vLLM's own, which transformers cannot build
            weights = memory
        # Weights that do not fit as they are will be quantized or offloaded, and what that leaves is a guess.
        memory -= weights if weights < memory else memory / 2
    windows = Windows(settings.sink, settings.recent)
    return fixed_rows.default_requests(model.hf_config, windows, int(memory), ranks, model.max_model_len)


def check_outcome(arguments: EngineArgs, config: VllmConfig) -> None:
    """vLLM derives some settings from others, so check what came out. Then find or calibrate the profile."""
    model, cache, drafts = config.model_config, config.cache_config, config.speculative_config
    if drafts is not None:
        support.require_drafts(drafts)
        if drafts.kv_cache_dtype == DTYPE:
            raise OscarError("A draft model keeps a stock cache. Leave kv_cache_dtype out of --speculative-config.")
        drafts.kv_cache_dtype = drafts.kv_cache_dtype or "auto"
    if config.scheduler_config.disable_hybrid_kv_cache_manager or config.kernel_config.monokernel:
        raise OscarError("vLLM chose a single cache group or whole-model kernels for these flags. Start with fewer.")
    # With fewer, a prefix hit's first chunk could be one token, and run in a decode graph that also writes its history.
    least = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens) + 1
    if config.compilation_config.cudagraph_mode.has_full_cudagraphs() and _step_tokens(config) < least:
        raise OscarError(f"The 2-bit cache needs --max-num-batched-tokens of at least {least}. Raise it.")

    others = len(attention_layers(model.hf_config)) < model.hf_text_config.num_hidden_layers
    if cache.kv_offloading_size is not None:
        _offload(config, others)
    # A draft model's layers and linear states share our blocks. Sliding layers fit them better with small ones.
    if not cache.user_specified_block_size and (model.is_hybrid or drafts is not None or not others):
        cache.block_size, cache.user_specified_block_size = PAGE, True
    if others and cache.prefix_cache_retention_interval == 0:
        cache.prefix_cache_retention_interval = None  # vLLM would keep only the ends of prompts, where no hit can stop

    where = {"revision": arguments.revision, "download_dir": arguments.download_dir}
    cards = ",".join(map(str, config.parallel_config.assigned_physical_gpu_ids or ()))  # from --device-ids
    with upstream.set_env_var("CUDA_VISIBLE_DEVICES", cards) if cards else contextlib.nullcontext():
        on_gpu = current_platform.is_cuda()
        fork_safely(start.prepare, model.model, model.hf_config, model.dtype, on_gpu=on_gpu, **where)


def fork_safely(function: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    """Run tensor code in a thread of its own, so that vLLM can still fork its engine from this one.

    OpenMP's workers belong to the thread that started them, and a child forked from that thread hangs waiting for
    them. `torch.set_num_threads(1)` is no way out: after any call of it, a child can die with "Invalid thread pool".
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function, *arguments, **keywords).result()


def _offload(config: VllmConfig, has_stock_layers: bool) -> None:
    if envs.VLLM_USE_SIMPLE_KV_OFFLOAD:
        raise OscarError("The 2-bit cache offloads through vLLM's usual connector. Unset VLLM_USE_SIMPLE_KV_OFFLOAD.")
    if has_stock_layers or not config.cache_config.enable_prefix_caching:
        raise OscarError(
            "The 2-bit cache is offloaded only with prefix caching, and full attention in every layer. "
            "Leave out --kv-offloading-size."
        )
    config.kv_transfer_config.kv_connector_module_path = "oscar_kv.engines.vllm.offload"


def _step_tokens(config: VllmConfig) -> int:
    return config.scheduler_config.max_num_scheduled_tokens or config.scheduler_config.max_num_batched_tokens
