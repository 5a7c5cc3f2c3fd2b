"""Every change that the plugin makes to SGLang. The launcher refuses to start if the target of one is missing.

Without `--kv-cache-dtype int2` the hooks of `register` pass their calls on, those of `install` are never applied, and
what is slow to import is not imported.
"""

import argparse
import functools
import os
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import sglang
import torch
from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_disagg

from oscar_kv.engines.sglang import drafts, requests
from oscar_kv.engines.sglang.support import BACKEND, BACKEND_ARGUMENTS, SGLANG_VERSION, require_storage, require_version
from oscar_kv.errors import OscarError
from oscar_kv.serving.refusals import in_one_line
from oscar_kv.serving.settings import DTYPE, GROUP_SIZE

Hook = Callable[..., Any]  # takes the original, and then its arguments

_DTYPE_TARGET = "sglang.srt.mem_cache.kv_cache_dtype.configure_kv_cache_dtype"
_PARSER_TARGET = "sglang.srt.server_args.ServerArgs.add_cli_args"
_SIZER = "mem_cache.kv_cache_configurator:KVCacheConfigurator"
_ADDER = "managers.scheduler_components.prefill_admission:PrefillAdder"
_CALLED = (  # not changed
    *(f"{_SIZER}.{name}" for name in ("_profile_available_bytes", "_init_pools", "_calculate_mamba_ratio")),
    f"{_SIZER}._req_pool_pre_alloc_size",
    "mem_cache.allocation.alloc_token_slots",
)
_BACKEND_NAMES = ("prefill_attention_backend_str", "decode_attention_backend_str")
_hooks: dict[str, Hook] = {}
# Only for the workers of a disaggregated server. In the launcher, their imports would leave /metrics empty.
_transfer_hooks: dict[str, Hook] = {}

# A scheduler process serves one model.
cache: Any = None
_sizes: Any = None
_allocator: Any = None
_images_are_causal = True


def register() -> None:
    stages = {"validate_removed_options": "check_flags", "handle_missing_default_values": "check_model"}
    for stage, check in (stages | {"handle_monokernel": "check_outcome"}).items():
        register_resolution_hook(stage)(functools.partial(_after_stage, check))
    register_resolution_hook("handle_model_specific_adjustments")(_around_model_rules)
    register_attention_backend(BACKEND)(_create_backend)
    HookRegistry.register(_DTYPE_TARGET, _cache_dtype, HookType.AROUND)
    HookRegistry.register(_PARSER_TARGET, _add_flags, HookType.AFTER)
    # Last: SGLang only logs a plugin that fails, and must then go on refusing the flag.
    choices.add_attention_backend_choices([BACKEND])
    choices.add_kv_cache_dtype_choices([DTYPE])


def _create_backend(runner: Any) -> Any:
    from oscar_kv.engines.sglang import worker

    return worker.create_backend(runner)


@in_one_line()
def _after_stage(check: str, server_args: Any, previous: Callable[[Any], None]) -> None:
    previous(server_args)
    given = resolving_view(server_args)
    if DTYPE in (server_args.kv_cache_dtype, given.kv_cache_dtype):
        _require_targets()
        from oscar_kv.engines.sglang import launch

        getattr(launch, check)(server_args)
    elif GROUP_SIZE in os.environ or any(getattr(given, name) == BACKEND for name in BACKEND_ARGUMENTS):
        flags = f"--attention-backend {BACKEND} and --kv-cache-quant-group-size"
        raise OscarError(f"{flags} belong to the 2-bit cache. Add --kv-cache-dtype {DTYPE}, or leave them out.")


def _around_model_rules(server_args: Any, previous: Callable[[Any], None]) -> None:
    if resolving_view(server_args).kv_cache_dtype != DTYPE:
        return previous(server_args)
    from oscar_kv.engines.sglang import launch

    with in_one_line():
        launch.apply_model_rules(server_args, previous)


class _GroupSize(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        os.environ[GROUP_SIZE] = str(value)


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    text = f"With --kv-cache-dtype {DTYPE}: the channels that share a scale."
    parser.add_argument("--kv-cache-quant-group-size", type=int, choices=(32, 64, 128), action=_GroupSize, help=text)


def _cache_dtype(original: Hook, **arguments: Any) -> Any:
    """A worker asks this once its model is loaded, and before it sizes its cache."""
    if arguments["server_args_kv_cache_dtype"] != DTYPE or arguments["is_draft_worker"]:
        return original(**arguments)
    install()
    return DTYPE, torch.uint8


def _require_targets(more: Iterable[str] = ()) -> None:
    require_version(sglang.__version__)
    missing = [target for target in (_DTYPE_TARGET, _PARSER_TARGET) if target not in HookRegistry._patched]
    for target in (f"sglang.srt.{target}" for target in (*_hooks, *_CALLED, *more)):
        try:
            pkgutil.resolve_name(target)
        except (ImportError, AttributeError):
            missing.append(target)
    if missing:
        raise OscarError(
            f"The 2-bit cache could not hook into {missing[0]}. Install an unmodified SGLang {SGLANG_VERSION}."
        )


@functools.cache
def install() -> None:
    """Not through SGLang's hook registry, which only logs a failure and skips a target that is already hooked."""

    def around(original: Hook, hook: Hook) -> Hook:
        return lambda *arguments, **keywords: hook(original, *arguments, **keywords)

    more = {} if get_disagg().disaggregation_mode == "null" else _transfer_hooks
    _require_targets(more)
    for target, hook in (_hooks | more).items():
        path, name = f"sglang.srt.{target}".rsplit(".", 1)
        owner = pkgutil.resolve_name(path)
        wrapped = around(getattr(owner, name), hook)
        setattr(owner, name, staticmethod(wrapped) if isinstance(vars(owner)[name], classmethod) else wrapped)


def _patch(target: str, hooks: dict[str, Hook] = _hooks) -> Callable[[Hook], Hook]:
    return lambda hook: hooks.setdefault(target, hook)


# The pool


@_patch("model_executor.model_runner:ModelRunner.init_kv_cache_configurator")
def _open_cache(original: Hook, runner: Any, *arguments: Any) -> None:
    from oscar_kv.engines.sglang import worker

    global cache, _sizes, _images_are_causal
    worker.correct_layers(runner)
    original(runner, *arguments)
    if not runner.is_draft_worker:
        if runner.device == "cpu":
            torch.compiler.set_stance("force_eager")  # a sampling penalty would need a C++ compiler
        cache, _sizes = worker.open_cache(runner)
        _images_are_causal = requests.images_are_causal(runner.model, runner.model_config.hf_text_config)


@_patch(f"{_SIZER}._resolve_memory_pool_config")
def _hand_over_sizes(*_: Any) -> tuple[Any, None]:
    return _sizes, None


@_patch(f"{_SIZER}._handle_max_mamba_cache")
def _leave_states_to_budget(_: Hook, sizer: Any, memory: float) -> float:
    return memory


@_patch(f"{_SIZER}._resolve_kv_pool_class")
def _hand_over_pool(original: Hook, sizer: Any, *, kind: str, default: type) -> Any:
    from oscar_kv.engines.sglang.backend import create_pool

    if sizer.is_draft_worker or kind not in ("mha", "mla"):
        return original(sizer, kind=kind, default=default)
    return functools.partial(create_pool, cache, sizer.model_dtype)


@_patch("model_executor.model_runner_components.attention_backend_setup.attn_backend_wrapper")
def _wrap_backend(original: Hook, runner: Any, backend: Any) -> Any:
    """On Blackwell, SGLang lets only backends of certain names stand beside recurrent layers."""
    names = {name: getattr(runner, name, None) for name in _BACKEND_NAMES}
    vars(runner).update({name: "triton" for name, value in names.items() if value in (None, BACKEND)})
    try:
        return original(runner, backend)
    finally:
        vars(runner).update(names)


@_patch("model_executor.model_runner_components.weight_updater._unsupported_derived_weight_cache_error")
def _refuse_new_weights(*_: Any) -> str:
    return (
        "The 2-bit cache's profile belongs to the weights that the server started with. Restart it with the new ones."
    )


# Rows, whose windows take pages of the pool


@_patch(f"{_ADDER}._request_slot_reserve_for_req")
def _charge_row(original: Hook, adder: Any, request: Any, **options: Any) -> int:
    ahead = sum(other is not request and not other.kv.holds_kv for other in adder.can_run_list)
    return original(adder, request, **options) + (0 if request.kv.holds_kv else cache.arena.cost(ahead))


@_patch("mem_cache.allocation.alloc_req_slots")
def _take_rows(original: Hook, storage: Any, state: Any, batch: list[Any], tree_cache: Any) -> list[int]:
    from sglang.srt.mem_cache import allocation
    from sglang.srt.mem_cache.kv.alloc.demand import KVDemand

    global _allocator
    whole, size = tree_cache.token_to_kv_pool_allocator, cache.budget.page_size
    _allocator = getattr(whole, "full_attn_allocator", whole)  # rows take nothing from the sliding layers

    def borrow(pages: int) -> Any:
        if _allocator is whole:
            return allocation.alloc_token_slots(tree_cache, pages * size)[::size] // size
        if tree_cache.supports_prefix_sharing() and _allocator.available_size() < pages * size:
            tree_cache.evict_for_alloc(KVDemand(full_tokens=pages * size))
        return _allocator.alloc(pages * size)[::size] // size

    new = [request for request in batch if not request.kv.holds_kv]
    rows = original(storage, state, batch, tree_cache)
    for request in new:
        cache.arena.take(request.kv.req_pool_idx, borrow)
    return rows


@_patch("mem_cache.memory_pool:ReqToTokenPool.free_rows")
def _release_rows(original: Hook, request_pool: Any, rows: list[int]) -> None:
    original(request_pool, rows)
    for row in rows:
        if (pages := cache.release(row)) is not None:
            _allocator.free_page_ids(pages)


@_patch("mem_cache.memory_pool:ReqToTokenPool.clear")
def _clear(original: Hook, request_pool: Any) -> None:
    original(request_pool)
    cache.clear()


@_patch("managers.scheduler_components.invariant_checker:SchedulerInvariantChecker._get_total_uncached_sizes")
def _count_rows(original: Hook, *arguments: Any, **keywords: Any) -> tuple[int, Any]:
    """For the check for leaks that SGLang can make while requests run."""
    tokens, others = original(*arguments, **keywords)
    return tokens + cache.arena.borrowed_tokens, others


# Admission. SGLang accepts a request as long as the pool, but schedules one only with a page to spare after rounding
# its prompt up. In between, an answer is cut short, or the request heads the queue for ever and blocks all others.


@_patch("managers.tp_worker.get_request_length_limits")
def _limit_length(original: Hook, context: int, pool: int, **options: Any) -> tuple[int, int]:
    total, prompt = original(context, pool, **options)
    return min(total, cache.budget.longest), min(prompt, cache.budget.longest - 1)


@_patch(f"{_ADDER}._exact_length")
def _is_projected(original: Hook, adder: Any, request: Any) -> bool:
    """SGLang fits `ignore_eos` requests around each other by a stricter sum, which a lone one need not meet."""
    company = adder.can_run_list or (adder.running_batch is not None and adder.running_batch.reqs)
    return bool(company) and original(adder, request)


@_patch("managers.scheduler.validate_input_length")
def _refuse_images(original: Hook, request: Any, *arguments: Any, **options: Any) -> str | None:
    if request.multimodal_inputs is not None and not _images_are_causal:
        return (
            "This model's image tokens attend to later ones, which the 2-bit cache cannot serve. "
            "Send text only, or use another --kv-cache-dtype."
        )
    return original(request, *arguments, **options)


@_patch("managers.req:Req._compute_max_prefix_len")
def _cap_prefix(original: Hook, request: Any, length: int) -> int:
    key = requests.key_of(request, cache.spec.windows.sink)
    return min(original(request, length), cache.rows.longest_prefix(key, length))


# The hierarchical cache


@_patch("mem_cache.hybrid_cache.hybrid_pool_assembler._select_strategy")
def _hand_over_host_pool(*_: Any) -> Any:
    from oscar_kv.engines.sglang.hierarchy import Strategy

    return Strategy()


@_patch("mem_cache.hicache_auto_size._estimate_hicache_bytes")
def _size_host_pool(*_: Any) -> int:
    from oscar_kv.cache.host import SINK_SHARE

    return int((1 + SINK_SHARE) * cache.budget.tokens // cache.budget.page_size * cache.budget.page_bytes)


@_patch("mem_cache.storage.backend_factory:StorageBackendFactory.create_backend")
def _hand_over_files(_: Hook, name: str, config: Any, pool: Any) -> Any:
    from oscar_kv.engines.sglang.hierarchy import Files

    require_storage(name)  # it may be attached while the server runs
    return Files(config, pool)


@_patch("managers.scheduler:Scheduler._prefetch_kvcache")
def _fetch_sink(original: Hook, scheduler: Any, request: Any, *arguments: Any, **options: Any) -> Any:
    """First, because no page is fetched for a request whose sink is missing."""
    if scheduler.enable_hicache_storage:
        from oscar_kv.engines.sglang.hierarchy import fetch_sink

        fetch_sink(cache, requests.key_of(request, cache.spec.windows.sink)(), scheduler.tree_cache)
    return original(scheduler, request, *arguments, **options)


# Disaggregation


@_patch("mem_cache.static_kv_storage._static_owner_region", _transfer_hooks)
def _offer_pages(*_: Any) -> Any:
    from oscar_kv.engines.sglang import transfer

    return transfer.pages(cache)


@_patch("mem_cache.static_kv_storage._static_state_entries", _transfer_hooks)
def _offer_rows(original: Hook, *arguments: Any, **options: Any) -> Any:
    from oscar_kv.engines.sglang import transfer

    return transfer.with_rows(original(*arguments, **options), cache)


@_patch("disaggregation.mooncake.conn:MooncakeKVManager._kv_layout_mismatch", _transfer_hooks)
def _refuse_peer(original: Hook, manager: Any, peer: Any) -> str | None:
    """A prefill server asks this of each decode server that joins, and then fails all of its requests."""
    from oscar_kv.engines.sglang.transfer import MISMATCH

    return original(manager, peer) if list(peer.dst_kv_layer_ids or ()) == manager.kv_args.kv_layer_ids else MISMATCH


# Steps


@_patch("model_executor.forward_batch_info:ForwardBatch.init_new")
def _begin_step(original: Hook, batch: Any, runner: Any, **options: Any) -> Any:
    """Runs just before each forward pass, on its stream, and is the last place that sees whole requests."""
    if not (runner.is_draft_worker or batch.forward_mode.is_idle()):
        decoding = not batch.forward_mode.is_extend_without_speculative()
        cache.begin_step(requests.of_batch(batch, cache.spec.windows.sink), decoding)
    step = original(batch, runner, **options)
    if batch.forward_mode.is_decode() and step.is_extend_in_batch:
        step.req_pool_indices_cpu = batch.req_pool_indices_cpu  # beside another rank's prefill, it may be run as one
    return step


@_patch("speculative.cpp_ngram.ngram_corpus:NgramCorpus.batch_get")
def _draft_chains(original: Hook, *arguments: Any) -> Any:
    return drafts.as_chains(*original(*arguments))


@_patch("layers.sampler.murmur_hash32")
def _hash_seeds(original: Hook, seeds: Any, *arguments: Any) -> Any:
    """SGLang has it only as a GPU kernel."""
    from oscar_kv.engines.sglang.cpu import token_hashes

    return (token_hashes if seeds.is_cpu else original)(seeds, *arguments)


@_patch("layers.logits_processor.fused_softcap")
def _cap_logits(original: Hook, logits: Any, cap: float) -> Any:
    """Likewise."""
    return logits.div_(cap).tanh_().mul_(cap) if logits.is_cpu else original(logits, cap)
