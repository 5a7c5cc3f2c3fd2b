"""Every change that the plugin makes to vLLM. The launcher refuses to start if the target of one is missing.

Without `--kv-cache-dtype int2` the hooks of `register` pass their calls on, those of `install` are never applied, and
nothing is imported that vLLM would not import itself.
"""

import contextlib
import copy
import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import vllm

from oscar_kv.engines.vllm.support import VLLM_VERSION, require_version
from oscar_kv.errors import OscarError
from oscar_kv.serving.refusals import in_one_line
from oscar_kv.serving.settings import DTYPE

Hook = Callable[..., Any]  # takes the original, and then its arguments

_CALLED = ("v1.core.block_pool:BlockPool._insert_block_hash",)  # not changed
_always: dict[str, Hook] = {}
_in_workers: dict[str, Hook] = {}


class _Dtype:
    name = DTYPE

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> Any:
        """Stock layers ask. FlashAttention would plan its steps for FP8 if the answer were anything else."""
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.NONE


@functools.cache
def register() -> None:
    # Another vLLM must start as usual. It then refuses the flag itself, or `_configure` does.
    with contextlib.suppress(ImportError, AttributeError):
        from vllm.config.cache import register_kv_cache_dtype

        _apply(_always)
        register_kv_cache_dtype(DTYPE)(_Dtype)


@functools.cache
def install() -> None:
    _require_targets()
    _apply(_in_workers)


def _apply(hooks: dict[str, Hook]) -> None:
    def around(original: Hook, hook: Hook) -> Hook:
        return functools.wraps(original)(lambda *arguments, **keywords: hook(original, *arguments, **keywords))

    for target, hook in hooks.items():
        path, name = f"vllm.{target}".rsplit(".", 1)
        owner = pkgutil.resolve_name(path)
        setattr(owner, name, around(getattr(owner, name), hook))


def _require_targets() -> None:
    require_version(vllm.__version__)
    for target in (*_in_workers, *_CALLED):
        try:
            pkgutil.resolve_name(f"vllm.{target}")
        except (ImportError, AttributeError):
            raise OscarError(
                f"The 2-bit cache could not hook into vllm.{target}. Install an unmodified vLLM {VLLM_VERSION}."
            ) from None


def _patch(hooks: dict[str, Hook], target: str) -> Callable[[Hook], Hook]:
    return lambda hook: hooks.setdefault(target, hook)


# The launcher


@_patch(_always, "engine.arg_utils:EngineArgs.create_engine_config")
def _configure(original: Hook, arguments: Any, usage_context: Any = None, *rest: Any, **more: Any) -> Any:
    if arguments.kv_cache_dtype != DTYPE:
        return original(arguments, usage_context, *rest, **more)
    with in_one_line():
        require_version(vllm.__version__)
        from oscar_kv.engines.vllm import launch

        launch.check_flags(arguments)
        launch.choose_format(arguments)
        config = original(arguments, usage_context, *rest, **more)
        _require_targets()
        launch.check_outcome(arguments, config, usage_context)
        return config


@_patch(_always, "engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args")
def _cap_requests(original: Hook, arguments: Any, *rest: Any, **more: Any) -> None:
    """The first place that sees the model's config."""
    given = arguments.max_num_seqs
    original(arguments, *rest, **more)
    if arguments.kv_cache_dtype == DTYPE:
        from oscar_kv.engines.vllm import launch

        launch.check_model(arguments, model := rest[1])
        wanted = given or max(launch.most_requests(arguments, model), arguments.max_num_active_seqs or 0)
        arguments.max_num_seqs = min(arguments.max_num_seqs, wanted)


# A worker. One process may hold several engines, so these hooks too ask whose they are.


@_patch(_always, "v1.worker.worker_base:WorkerBase.__init__")
def _start_worker(original: Hook, worker: Any, *arguments: Any, **keywords: Any) -> None:
    original(worker, *arguments, **keywords)
    if worker.vllm_config.cache_config.cache_dtype == DTYPE:
        install()


@_patch(_in_workers, "model_executor.layers.attention.attention:Attention.__init__")
def _choose_backend(original: Hook, *arguments: Any, **keywords: Any) -> None:
    """Packed layers get our backend. Sliding layers and a draft model's keep vLLM's, with a 16-bit cache."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers.attention.attention import _init_kv_cache_quant

    from oscar_kv.engines.vllm import backend, worker

    call = inspect.signature(original).bind(*arguments, **keywords)
    given, built = call.arguments, get_current_vllm_config().compilation_config.static_forward_context.values()
    dtype = getattr(given.get("cache_config"), "cache_dtype", None)
    is_draft = dtype == "auto" and any(isinstance(getattr(one, "impl", None), backend.Impl) for one in built)
    if dtype != DTYPE and not is_draft:
        return original(*arguments, **keywords)
    if not is_draft and worker.is_packed(given):
        given["attn_backend"] = backend.Backend
        given["self"].get_kv_cache_config = lambda _: None  # `backend.Pages` asks for all of them at once
    else:
        given["cache_config"] = _stock(given["cache_config"])
    # A checkpoint's FP8 KV scales would turn the layer's cache FP8. So they get parameters to load into, and no more:
    # vLLM resets the scales of a layer that has no `quant_config`.
    quant_config, given["quant_config"] = given.get("quant_config"), None
    original(*call.args, **call.kwargs)
    if quant_config is not None:
        _init_kv_cache_quant(given["self"], quant_config, given.get("prefix", ""))


@_patch(_in_workers, "model_executor.layers.mla.MLAAttention")
def _absorb(original: Hook, **given: Any) -> Any:
    from oscar_kv.engines.vllm import latent, worker

    if (cache := given["cache_config"]) is None or cache.cache_dtype != DTYPE:
        return original(**given)
    if worker.is_packed(given):
        return latent.LatentAttention(given)
    return original(**given | {"cache_config": _stock(cache)})


def _stock(cache: Any) -> Any:
    cache = copy.copy(cache)
    cache.cache_dtype = "auto"
    return cache


@_patch(_in_workers, "v1.worker.gpu.model_states.resolve_model_state_cls")
def _follow_requests(original: Hook, config: Any, model: Any) -> type:
    from oscar_kv.engines.vllm.state import State

    stock = original(config, model)
    return type("OscarState", (State, stock), {}) if config.cache_config.cache_dtype == DTYPE else stock


@_patch(_in_workers, "v1.worker.gpu_worker:Worker.reload_weights")
def _refuse_new_weights(original: Hook, worker: Any, *arguments: Any, **keywords: Any) -> None:
    if worker.cache_config.cache_dtype == DTYPE:
        raise OscarError(
            "The 2-bit cache's profile belongs to the weights that it started with. Restart with the new ones."
        )
    original(worker, *arguments, **keywords)
