"""Every change that the plugin makes to vLLM. A start with the flag is refused if a signature is not as expected.

Without `--kv-cache-dtype int2`, the hooks in `_always` pass their calls on and the others are never applied. So our
own modules and `upstream` are imported inside the hooks.
"""

import atexit
import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import os
import shutil
import tempfile
from typing import TYPE_CHECKING, Any

import torch
import vllm

from oscar_kv.errors import OscarError
from oscar_kv.serving.patching import Hook, Patches
from oscar_kv.serving.refusals import (
    FOLDED,
    OLDEST_VLLM,
    VLLM_RELEASE,
    VLLM_VERSION,
    in_one_line,
    is_newer,
    require_version,
)
from oscar_kv.serving.settings import DTYPE

if TYPE_CHECKING:
    from oscar_kv.engines.vllm.upstream import (
        Attention,
        EngineArgs,
        EngineCore,
        ModelConfig,
        ParallelConfig,
        Request,
        VllmConfig,
    )

_always, _with_flag = Patches("vllm", VLLM_RELEASE), Patches("vllm", VLLM_RELEASE)
# By model type. Only a start with such a model imports its code.
_for_model = {kind: Patches("vllm", VLLM_RELEASE) for kind in ("kimi_linear", "minicpm3", "mistral4")}
_prometheus = Patches("prometheus_client", "prometheus-client")


class _Dtype:
    name = DTYPE

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> Any:
        """With any other answer, FlashAttention would plan the sliding layers' steps for FP8."""
        return _always.resolve("v1.kv_cache_interface.KVQuantMode").NONE


@functools.cache
def register() -> None:
    # Another release of vLLM must start as usual. It then refuses the flag itself, or `install` does.
    with contextlib.suppress(OscarError):
        register_dtype = _always.resolve("config.cache.register_kv_cache_dtype")
        _always.apply()
        register_dtype(DTYPE)(_Dtype)


@functools.cache
def install() -> None:
    """Compare our hooks, stubs and overrides with vLLM, then patch. Stubs and overrides are compared on import."""
    require_version("vLLM", OLDEST_VLLM, vllm.__version__)
    try:
        for module in ("upstream", "state", "mla", "offload"):
            importlib.import_module(f"{__package__}.{module}")
    except ImportError as error:
        raise OscarError(f"The 2-bit cache could not load: {error}. Install an unmodified {VLLM_RELEASE}.") from error
    _always.check()
    _with_flag.check()
    _with_flag.apply()


@functools.cache
def _install_for(model_type: str) -> None:
    if model_type in _for_model:
        _for_model[model_type].check()
        _for_model[model_type].apply()


# The launcher


@_always.around("engine.arg_utils:EngineArgs.create_engine_config")
def _configure(original: Hook, arguments: "EngineArgs", usage_context: Any = None, *rest: Any, **more: Any) -> Any:
    if arguments.kv_cache_dtype != DTYPE:
        return original(arguments, usage_context, *rest, **more)
    with in_one_line():
        install()
        from oscar_kv.engines.vllm import launch, support, upstream

        support.require_flags(arguments)
        chose_max_num_seqs = bool(arguments.max_num_seqs or arguments.max_num_active_seqs)
        with upstream.hub_token(arguments.hf_token):
            launch.choose_format(arguments)
            config = original(arguments, usage_context, *rest, **more)
            launch.set_defaults(config, chose_max_num_seqs)
            launch.choose_executor(arguments, config.parallel_config)
            support.require_config(config)
            launch.prepare_profile(arguments, config)
    if usage_context == upstream.UsageContext.OPENAI_API_SERVER:
        _gather_metrics()
    return config


@_with_flag.around("engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args")
def _check_model(
    original: Hook,
    arguments: "EngineArgs",
    usage_context: Any,
    model_config: "ModelConfig",
    parallel_config: "ParallelConfig",
) -> None:
    """Check the model and the GPUs, as this is the first call that knows them."""
    original(arguments, usage_context, model_config, parallel_config)
    if arguments.kv_cache_dtype == DTYPE:
        from oscar_kv.engines.vllm import launch, mla, sparse, support

        mla.complete_config(model_config)
        support.require_model(arguments, model_config)
        sparse.prepare(arguments, model_config)
        launch.require_gpus(parallel_config)


@_with_flag.around("platforms.interface:Platform.get_cudagraph_capture_defaults")
def _capture_larger_batches(original: Hook, platform: Any, vllm_config: "VllmConfig") -> Any:
    """Before Blackwell vLLM's graphs stop at 512 tokens, and this cache often runs more requests than that."""
    defaults = original(platform, vllm_config)
    if vllm_config.cache_config.cache_dtype != DTYPE:
        return defaults
    return dataclasses.replace(defaults, legacy_max_tokens=max(defaults.legacy_max_tokens, 1024))


def _gather_metrics() -> None:
    """Have /metrics read every process's series, as vLLM does when it runs several API servers."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:  # with a folder of its own making, vLLM logs an error as it stops
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder = tempfile.mkdtemp(prefix="oscar-kv-metrics-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        _prometheus.apply()
    values = _prometheus.resolve("values")
    values.ValueClass = values.get_value_class()  # it was chosen on import


@_prometheus.around("multiprocess:MultiProcessCollector.collect")
def _add_process_series(original: Hook, collector: Any) -> list[Any]:
    """A lone API server also reports on its own process, and those series are in no file."""
    own = (_prometheus.resolve(f"{name}_COLLECTOR") for name in ("PROCESS", "PLATFORM", "GC"))
    return [*original(collector), *(series for one in own for series in one.collect())]


# The engine


@_always.around("v1.executor.abstract:Executor.__init__")
def _start_engine(original: Hook, executor: Any, vllm_config: "VllmConfig", *rest: Any, **more: Any) -> None:
    """A spawned engine inherits no patch, and its workers may all be in other processes."""
    if vllm_config.cache_config.cache_dtype == DTYPE:
        install()
    original(executor, vllm_config, *rest, **more)


@_with_flag.around("distributed.device_communicators.shm_broadcast:MessageQueue.__init__")
def _fit_the_queues(original: Hook, queue: Any, n_reader: int, *rest: Any, **more: Any) -> None:
    """A lone worker's queues ask for 400 MiB of /dev/shm, and Docker gives 64. Two messages are one step's.

    The scheduler's chunks keep their size: vLLM sends what does not fit without a copy, and reuses its grammars' masks.
    """
    if n_reader == 1 and shutil.disk_usage("/dev/shm").free < 512 * 2**20:
        more = {"max_chunk_bytes": 12 * 2**20, **more, "max_chunks": 2}
    original(queue, n_reader, *rest, **more)


@_always.around("v1.engine.core:EngineCore.get_supported_tasks")
def _test_a_newer_release(original: Hook, core: "EngineCore") -> Any:
    """Every frontend asks this before its first request. The engine's `__init__` is too early: it loads the plugins."""
    is_first = not hasattr(core, "oscar_kv_tested")
    if is_first and core.vllm_config.cache_config.cache_dtype == DTYPE and is_newer(vllm.__version__, VLLM_VERSION):
        from oscar_kv.engines.vllm import self_test

        self_test.run(core)
        core.oscar_kv_tested = True
    return original(core)


@_with_flag.around("v1.core.sched.scheduler.KVCacheManager")
def _choose_manager(original: Hook, *, kv_cache_config: Any, **more: Any) -> Any:
    from oscar_kv.engines.vllm.managers import CacheManager, HistoryManager, WindowManager

    is_ours = [group.manager_cls for group in kv_cache_config.kv_cache_groups] == [HistoryManager, WindowManager]
    return (CacheManager if is_ours else original)(kv_cache_config=kv_cache_config, **more)


@_with_flag.around("v1.core.sched.scheduler:Scheduler._preempt_request")
def _withdraw_blocks(original: Hook, scheduler: Any, request: "Request", *rest: Any, **more: Any) -> None:
    """Priority scheduling may take back a request whose blocks it has just offered to others as computed."""
    if scheduler.cache_config.cache_dtype == DTYPE:
        manager, computed = scheduler.kv_cache_manager, request.num_computed_tokens
        held = (block for group in manager.get_blocks(request.request_id).blocks for block in group)
        manager.evict_blocks({block.block_id for block in held if (block.block_hash_num_tokens or 0) > computed})
    original(scheduler, request, *rest, **more)


@_with_flag.around("v1.core.kv_cache_manager:KVCacheManager.take_events")
def _hide_the_windows(original: Hook, manager: Any) -> list[Any]:
    """A router needs only the history's events, as `managers` keeps a sink for as long as any history behind it."""
    if not (events := original(manager)):
        return events
    from oscar_kv.engines.vllm.managers import WindowManager

    groups = manager.kv_cache_config.kv_cache_groups
    windows = [at for at, group in enumerate(groups) if group.manager_cls is WindowManager]
    return [event for event in events if getattr(event, "group_idx", None) not in windows]


# A worker. One process may hold several engines, so these hooks too look at the dtype.


@_always.around("v1.worker.worker_base:WorkerBase.__init__")
def _start_worker(original: Hook, worker: Any, *arguments: Any, **keywords: Any) -> None:
    original(worker, *arguments, **keywords)
    if worker.vllm_config.cache_config.cache_dtype == DTYPE:
        install()
        _install_for(worker.vllm_config.model_config.hf_text_config.model_type)


@_with_flag.around("model_executor.layers.attention.attention:Attention.__init__")
def _choose_backend(original: Hook, layer: "Attention", *arguments: Any, **keywords: Any) -> None:
    """Packed layers get our backend. Sliding layers and a draft model's keep vLLM's, with a 16-bit cache."""
    from oscar_kv.engines.vllm import backend, upstream, worker

    call = inspect.signature(original).bind(layer, *arguments, **keywords)
    given, built = call.arguments, upstream.get_current_vllm_config().compilation_config.static_forward_context
    dtype = getattr(given.get("cache_config"), "cache_dtype", None)
    is_draft = dtype == "auto" and any(isinstance(getattr(one, "impl", None), backend.Impl) for one in built.values())
    if dtype != DTYPE and not is_draft:
        return original(layer, *arguments, **keywords)
    if not is_draft and worker.is_packed(given):
        given["attn_backend"] = backend.Backend
        if worker.is_reader(given):  # `State` points it to its source, which is in none of vLLM's cache groups
            given["kv_sharing_target_layer_name"] = None
        layer.get_kv_cache_config = lambda _: None  # `backend.Pages` asks for all packed layers' memory at once
    else:
        given["cache_config"] = _native(given["cache_config"])
    # A checkpoint's FP8 KV scales would turn the layer's cache FP8. So they get parameters to load into, and no more:
    # vLLM resets the scales of a layer that has no `quant_config`.
    quant_config, given["quant_config"] = given.get("quant_config"), None
    original(*call.args, **call.kwargs)
    if quant_config is not None:
        upstream.init_kv_cache_quant(layer, quant_config, given.get("prefix", ""))


@_with_flag.around("model_executor.layers.attention.chunked_local_attention.get_attn_backend")
def _keep_chunks_native(
    original: Hook, head_size: int, dtype: Any, kv_cache_dtype: Any, *rest: Any, **more: Any
) -> Any:
    """Llama 4's chunked layers choose their backend before `_choose_backend` can give them a 16-bit cache."""
    return original(head_size, dtype, "auto" if kv_cache_dtype == DTYPE else kv_cache_dtype, *rest, **more)


@_with_flag.around("model_executor.layers.mla.MLAAttention")
@_for_model["mistral4"].around("model_executor.models.transformers.base.MLAAttention")
def _absorb_mla(original: Hook, **given: Any) -> Any:
    from oscar_kv.engines.vllm import mla, worker

    if (cache := given["cache_config"]) is None or cache.cache_dtype != DTYPE:
        return original(**given)
    if worker.is_packed(given):
        return mla.AbsorbedMLA(**given)
    return original(**given | {"cache_config": _native(cache)})


@_for_model["kimi_linear"].around("models.kimi_k3.nvidia.model.MultiHeadLatentAttention")
@_for_model["minicpm3"].around("model_executor.models.minicpm3.MiniCPM3Attention")
def _use_the_usual_mla(original: Hook, *, cache_config: Any, **given: Any) -> Any:
    """Kimi-Linear's own block writes the latent from a fused kernel, and MiniCPM3's caches it expanded."""
    from oscar_kv.engines.vllm import mla

    if cache_config.cache_dtype != DTYPE:
        return original(cache_config=cache_config, **given)
    return mla.usual_block(original(cache_config=_native(cache_config), **given), cache_config=cache_config, **given)


def _native(cache_config: Any) -> Any:
    cache_config = copy.copy(cache_config)
    cache_config.cache_dtype = "auto"
    return cache_config


@_with_flag.around("v1.worker.gpu.model_states.resolve_model_state_cls")
def _follow_requests(original: Hook, vllm_config: "VllmConfig", model: torch.nn.Module) -> type:
    from oscar_kv.engines.vllm.state import State

    native = original(vllm_config, model)
    return type("OscarState", (State, native), {}) if vllm_config.cache_config.cache_dtype == DTYPE else native


@_with_flag.around("v1.worker.gpu.block_table:BlockTables.append_block_ids")
def _pass_blocks_on(original: Hook, tables: Any, req_index: int, new_block_ids: Any, overwrite: bool) -> None:
    """vLLM keeps its block tables on the device alone. Knowing the new entries spares each step a copy of them."""
    original(tables, req_index, new_block_ids, overwrite)
    if (state := getattr(tables, "oscar_kv_state", None)) is not None:
        state.add_blocks(req_index, new_block_ids, tables.num_blocks.np)


@_with_flag.around("v1.worker.gpu_worker:Worker.reload_weights")
def _refuse_new_weights(original: Hook, worker: Any, *arguments: Any, **keywords: Any) -> None:
    if worker.cache_config.cache_dtype == DTYPE:
        from oscar_kv.engines.vllm import support

        support.require_replaceable_weights(worker.vllm_config, worker.model_runner.model_state.cache.spec.folded)
    original(worker, *arguments, **keywords)


@_with_flag.around("v1.worker.gpu_worker:Worker.save_sharded_state")
@_with_flag.around("v1.worker.gpu_worker:Worker.save_tensorized_model")
def _refuse_export(original: Hook, worker: Any, *arguments: Any, **keywords: Any) -> None:
    if worker.cache_config.cache_dtype == DTYPE and worker.model_runner.model_state.cache.spec.folded:
        raise OscarError(FOLDED)
    original(worker, *arguments, **keywords)
