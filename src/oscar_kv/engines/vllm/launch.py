"""What the launcher does for `--kv-cache-dtype int2`: it sets the defaults of other flags, and sees to the profile."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

from oscar_kv.attention import PAGE
from oscar_kv.engines.vllm import connectors, support, upstream
from oscar_kv.engines.vllm.upstream import EngineArgs, VllmConfig, current_platform
from oscar_kv.errors import OscarError
from oscar_kv.serving import cards, start


def choose_format(arguments: EngineArgs) -> None:
    """Mistral's repositories have the model twice. vLLM prefers their own layout, and a profile fits transformers'."""
    if arguments.config_format == "mistral":
        raise OscarError("The 2-bit cache needs the model in transformers' layout. Start with --config-format hf.")
    with contextlib.suppress(Exception):  # vLLM asks the same next, and explains a model that cannot be found
        name, at = arguments.model, arguments.revision
        if upstream.is_mistral_model_repo(name, at) and upstream.file_or_path_exists(name, "config.json", at):
            for flag in ("config_format", "load_format"):
                if getattr(arguments, flag) == "auto":
                    setattr(arguments, flag, "hf")


def require_gpus(parallel: upstream.ParallelConfig) -> None:
    """Check the GPUs that this machine's workers will take.

    It asks vLLM, which asks NVML. PyTorch would initialize CUDA, and vLLM could then no longer fork its engine.
    """
    if not current_platform.is_cuda():
        return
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


def set_defaults(config: VllmConfig, chose_max_num_seqs: bool) -> None:
    cache, drafts, has_native = config.cache_config, config.speculative_config, support.has_native_layers(config)
    for name, value in cards.VLLM_VARIABLES.items():
        os.environ.setdefault(name, value)
    if not chose_max_num_seqs:  # vLLM's default, unless small steps would make `support` refuse it
        scheduler = config.scheduler_config
        scheduler.max_num_seqs = max(1, min(scheduler.max_num_seqs, support.most_requests(config)))
    if drafts is not None:
        drafts.kv_cache_dtype = drafts.kv_cache_dtype or "auto"
    connectors.use_our_subclasses(config.kv_transfer_config)
    # A draft model's layers and linear states share our blocks. Sliding layers fit them better with small ones.
    if not cache.user_specified_block_size and (config.model_config.is_hybrid or drafts is not None or not has_native):
        cache.block_size, cache.user_specified_block_size = PAGE, True
    if has_native and cache.prefix_cache_retention_interval == 0:
        cache.prefix_cache_retention_interval = None  # vLLM would keep only the ends of prompts, where no hit can stop


def choose_executor(arguments: EngineArgs, parallel: upstream.ParallelConfig) -> None:
    """Give a lone worker its own process. With hundreds of requests, the GPU would wait for a thread that does both
    its work and the scheduler's. An engine in the caller's process keeps its worker there, for the caller to reach."""
    is_lone = parallel.distributed_executor_backend == "uni" and arguments.distributed_executor_backend is None
    if is_lone and upstream.envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        parallel.distributed_executor_backend = "mp"


def prepare_profile(arguments: EngineArgs, config: VllmConfig) -> None:
    """Find or calibrate the profile in a thread of its own, so that vLLM can still fork its engine from this one.

    OpenMP's workers belong to the thread that started them, and a child forked from that thread hangs waiting for
    them. `torch.set_num_threads(1)` is no way out: after any call of it, a child can die with "Invalid thread pool".
    """
    model, on_gpu = config.model_config, current_platform.is_cuda()
    where = {"revision": arguments.revision, "download_dir": arguments.download_dir}
    gpus = ",".join(map(str, config.parallel_config.assigned_physical_gpu_ids or ()))  # from --device-ids
    visible = upstream.set_env_var("CUDA_VISIBLE_DEVICES", gpus) if gpus else contextlib.nullcontext()
    with visible, ThreadPoolExecutor(1) as thread:
        thread.submit(start.prepare, model.model, model.hf_config, model.dtype, on_gpu=on_gpu, **where).result()
