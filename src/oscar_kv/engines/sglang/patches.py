"""Every change that the plugin makes to SGLang. The launcher refuses to start if a target's signature has changed.

Without `--kv-cache-dtype int2` the hooks of `register` pass their calls on, those of `install` are never applied, and
what is slow to import, such as `upstream`, is not imported. Only `_streams` go by another flag,
`--batch-notify-size`.
"""

import argparse
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import sglang
import torch
from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.layers.attention.attention_registry import register_attention_backend

from oscar_kv.engines.sglang import requests, speculation
from oscar_kv.engines.sglang.support import BACKEND, BACKEND_ARGUMENTS, SGLANG_VERSION, require_storage
from oscar_kv.errors import OscarError
from oscar_kv.serving.cards import OUTPUTS_AT_ONCE
from oscar_kv.serving.patching import Hook, Patches
from oscar_kv.serving.refusals import FOLDED, in_one_line, is_newer, require_version
from oscar_kv.serving.settings import DTYPE, GROUP_SIZE

_CONFIGURATOR = "mem_cache.kv_cache_configurator:KVCacheConfigurator"
_EXPORTER = "model_executor.model_runner_components.weight_exporter:WeightExporter"
_TREE = "mem_cache.unified_radix_cache:UnifiedRadixCache"
_ADDER = "managers.scheduler_components.prefill_admission:PrefillAdder"
# `_transfers` are only for a disaggregated server's workers. In the launcher, their imports would leave /metrics empty.
_always, _streams, _workers, _transfers = (Patches("sglang.srt", f"SGLang {SGLANG_VERSION}") for _ in range(4))
_STEPS_A_TURN = 16  # of the event loop, at most, so that an API server that never catches up still streams
_received = itertools.count(1)

# A scheduler process serves one model.
slots: Any = None
_is_untested = is_newer(sglang.__version__, SGLANG_VERSION)
_sizes: Any = None
_images_are_causal = True


def register() -> None:
    stages = {"validate_removed_options": "check_flags", "handle_missing_default_values": "check_model"}
    for stage, check in (stages | {"handle_monokernel": "check_outcome"}).items():
        register_resolution_hook(stage)(functools.partial(_after_stage, check))
    register_resolution_hook("handle_model_specific_adjustments")(_around_model_rules)
    register_attention_backend(BACKEND)(_create_backend)
    _always.apply()
    # Last: SGLang only logs a plugin that fails, and must then go on refusing the flag.
    choices.add_attention_backend_choices([BACKEND])
    choices.add_kv_cache_dtype_choices([DTYPE])


@functools.cache
def _check_targets() -> None:
    require_version("SGLang", SGLANG_VERSION, sglang.__version__)
    _always.check()
    _workers.check()


@functools.cache
def install() -> None:
    """Patch a worker. SGLang's own hook registry would only log a failure, and skip a target that is already hooked."""
    _check_targets()
    from oscar_kv.engines.sglang.upstream import context

    if context.get_disagg().disaggregation_mode != "null":
        _transfers.check()
        _transfers.apply()
    _workers.apply()


def _create_backend(runner: Any) -> Any:
    from oscar_kv.engines.sglang import worker

    return worker.create_backend(runner)


@in_one_line()
def _after_stage(check: str, server_args: Any, previous: Callable[[Any], None]) -> None:
    previous(server_args)
    given = resolving_view(server_args)
    if DTYPE in (server_args.kv_cache_dtype, given.kv_cache_dtype):
        _check_targets()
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


class _LeftOut(int):
    """A flag's default, as distinct from the same number given by hand."""


@_always.around("server_args:ServerArgs.add_cli_args")
def _add_flags(original: Hook, parser: argparse.ArgumentParser) -> None:
    original(parser)
    text = f"With --kv-cache-dtype {DTYPE}: the channels that share a scale."
    parser.add_argument("--kv-cache-quant-group-size", type=int, choices=(32, 64, 128), action=_GroupSize, help=text)
    parser.set_defaults(batch_notify_size=_LeftOut(parser.get_default("batch_notify_size")))


@_always.around("server_args:ServerArgs.from_cli_args")
def _raise_notify_size(original: Hook, args: argparse.Namespace) -> Any:
    if isinstance(size := getattr(args, "batch_notify_size", None), _LeftOut):
        args.batch_notify_size = OUTPUTS_AT_ONCE if args.kv_cache_dtype == DTYPE else int(size)
    if getattr(args, "batch_notify_size", None) == OUTPUTS_AT_ONCE:  # `bench serve` gives it to the baselines too
        _install_streams()
    return original(args)


@functools.cache
@in_one_line()
def _install_streams() -> None:
    _streams.check()
    _streams.apply()


@_streams.around("managers.tokenizer_manager.async_sock_recv")
async def _take_backlog(original: Hook, socket: Any, flags: int = 0) -> Any:
    """Read the steps that wait before any request wakes, so that it streams their tokens as one chunk.

    SGLang's own receive always yields to the event loop. Each token is then a chunk, however late it is.
    """
    import zmq
    from sglang.srt.managers.io_struct import sock_recv

    if next(_received) % _STEPS_A_TURN and socket.get(zmq.EVENTS) & zmq.POLLIN:
        return sock_recv(zmq.Socket.shadow(socket.underlying), flags)
    return await original(socket, flags)


@_always.around("mem_cache.kv_cache_dtype.configure_kv_cache_dtype")
def _cache_dtype(original: Hook, *, server_args_kv_cache_dtype: str, is_draft_worker: bool, **options: Any) -> Any:
    """Install the other hooks. A worker calls this once its model is loaded, and before it sizes its cache."""
    if server_args_kv_cache_dtype != DTYPE or is_draft_worker:
        return original(
            server_args_kv_cache_dtype=server_args_kv_cache_dtype, is_draft_worker=is_draft_worker, **options
        )
    install()
    return DTYPE, torch.uint8


# The pool


@_workers.around("model_executor.model_runner:ModelRunner.init_kv_cache_configurator")
def _open_cache(original: Hook, self: Any, *arguments: Any) -> None:
    from oscar_kv.engines.sglang import worker

    global slots, _sizes, _images_are_causal
    worker.correct_layers(self)
    original(self, *arguments)
    if not self.is_draft_worker:
        if self.device == "cpu":
            torch.compiler.set_stance("force_eager")  # a sampling penalty would need a C++ compiler
        slots, _sizes = worker.open_cache(self)
        _images_are_causal = requests.images_are_causal(self.model, self.model_config.hf_text_config)


@_workers.around(f"{_CONFIGURATOR}._resolve_memory_pool_config")
def _hand_over_sizes(*_: Any) -> tuple[Any, None]:
    return _sizes, None


@_workers.around(f"{_CONFIGURATOR}._handle_max_mamba_cache")
def _leave_states_to_budget(_: Hook, self: Any, total_rest_memory: float) -> float:
    return total_rest_memory


@_workers.around(f"{_CONFIGURATOR}._resolve_kv_pool_class")
def _hand_over_pool(original: Hook, self: Any, *, kind: str, default: type) -> Any:
    from oscar_kv.engines.sglang.backend import create_pool

    if self.is_draft_worker or kind not in ("mha", "mla"):
        return original(self, kind=kind, default=default)
    return functools.partial(create_pool, slots, self.model_dtype)


@_workers.around("model_executor.model_runner_components.attention_backend_setup.attn_backend_wrapper")
def _wrap_backend(original: Hook, runner: Any, full_attn_backend: Any) -> Any:
    """Go by Triton's name for a moment: on Blackwell, SGLang allows only certain names beside recurrent layers."""
    names = {
        name: getattr(runner, name, None) for name in ("prefill_attention_backend_str", "decode_attention_backend_str")
    }
    vars(runner).update({name: "triton" for name, value in names.items() if value in (None, BACKEND)})
    try:
        return original(runner, full_attn_backend)
    finally:
        vars(runner).update(names)


@_workers.around("model_executor.model_runner_components.weight_updater._unsupported_derived_weight_cache_error")
def _refuse_new_weights(*_: Any) -> str:
    return (
        "The 2-bit cache's profile belongs to the weights that the server started with. Restart it with the new ones."
    )


@_workers.around(f"{_EXPORTER}._weight_export_unsupported_reason")
def _refuse_export(original: Hook, self: Any) -> str | None:
    """SGLang asks this before it saves weights, returns them, or sends them to another server."""
    return FOLDED if slots.cache.spec.folded else original(self)


# Request slots, whose windows take pages of the pool


@_workers.around(f"{_ADDER}._request_slot_reserve_for_req")
def _charge_windows(original: Hook, self: Any, req: Any, **options: Any) -> int:
    return original(self, req, **options) + (0 if req.kv.holds_kv else slots.budget.window_tokens)


@_workers.around("mem_cache.allocation.alloc_req_slots")
def _take_slots(original: Hook, storage: Any, state: Any, reqs: list[Any], tree_cache: Any) -> list[int]:
    from oscar_kv.engines.sglang.backend import Allocator

    def names(req: Any) -> tuple[Any, Any]:
        sink = slots.windows.sink
        return requests.key_of(req, sink), functools.partial(slots.allocator.opening, req, sink)

    new = [req for req in reqs if not req.kv.holds_kv]
    taken, slots.allocator = original(storage, state, reqs, tree_cache), Allocator(tree_cache)
    slots.take([(req.kv.req_pool_idx, req.prefix_len, *names(req)) for req in new])
    return taken


@_workers.around("mem_cache.memory_pool:ReqToTokenPool.free_rows")
def _release_slots(original: Hook, self: Any, indices: list[int]) -> None:
    original(self, indices)
    for slot in indices:
        slots.release(slot)


@_workers.around("mem_cache.memory_pool:ReqToTokenPool.clear")
def _clear(original: Hook, self: Any) -> None:
    original(self)
    slots.clear()


@_workers.around(f"{_TREE}.evictable_size")
@_workers.around(f"{_TREE}.full_evictable_size")
def _count_idle_sinks(original: Hook, self: Any) -> int:
    return original(self) + slots.idle_tokens


@_workers.around(f"{_TREE}.evict_for_alloc")
def _evict_sinks(original: Hook, self: Any, demand: Any) -> Any:
    """Evict the sinks whose history is gone, then the prefix cache's pages, and then any other idle sinks."""
    if slots.idle_tokens:
        cached = self.full_evictable_size() - slots.idle_tokens
        slots.evict_stale(demand.full_tokens - slots.allocator.free_tokens, cached)
    evicted = original(self, demand)
    if slots.idle_tokens:
        slots.evict(demand.full_tokens - slots.allocator.free_tokens)
    return evicted


@_workers.around(f"{_ADDER}.preempt_to_schedule")
def _keep_admitted_sinks(original: Hook, *arguments: Any, **keywords: Any) -> bool:
    slots.is_preempting = True
    preempted, slots.is_preempting = original(*arguments, **keywords), False
    return preempted


@_workers.around("managers.scheduler_components.invariant_checker:SchedulerInvariantChecker._get_total_uncached_sizes")
def _count_windows(original: Hook, *arguments: Any, **keywords: Any) -> tuple[int, Any]:
    """Account for the pages that windows have borrowed, or SGLang's check would report them as a leak."""
    tokens, others = original(*arguments, **keywords)
    return tokens + slots.used_tokens, others


# Admission. SGLang accepts a request as long as the pool, but schedules one only with a page to spare after rounding
# its prompt up. In between, an answer is cut short, or the request heads the queue for ever and blocks all others.


@_workers.around("managers.tp_worker.get_request_length_limits")
def _limit_length(original: Hook, context_len: int, kv_capacity: int, **options: Any) -> tuple[int, int]:
    total, prompt = original(context_len, kv_capacity, **options)
    return min(total, slots.budget.longest), min(prompt, slots.budget.longest - 1)


@_workers.around(f"{_ADDER}._exact_length")
def _exact_length(original: Hook, self: Any, req: Any) -> bool:
    """Exempt a lone `ignore_eos` request from the stricter sum by which SGLang fits such requests together."""
    others = self.can_run_list or (self.running_batch is not None and self.running_batch.reqs)
    return bool(others) and original(self, req)


@_workers.around("managers.scheduler.validate_input_length")
def _refuse_images(original: Hook, req: Any, *arguments: Any, **options: Any) -> str | None:
    if req.multimodal_inputs is not None and not _images_are_causal:
        return (
            "This model's image tokens attend to later ones, which the 2-bit cache cannot serve. "
            "Send text only, or use another --kv-cache-dtype."
        )
    return original(req, *arguments, **options)


@_workers.around("managers.req:Req._compute_max_prefix_len")
def _cap_prefix(original: Hook, self: Any, input_len: int) -> int:
    if _is_untested:  # the self-test needs a prompt from its start, and files could hold that
        return 0
    return min(original(self, input_len), slots.longest_prefix(requests.key_of(self, slots.windows.sink), input_len))


# The hierarchical cache


@_workers.around("mem_cache.hybrid_cache.hybrid_pool_assembler._select_strategy")
def _hand_over_host_pool(*_: Any) -> Any:
    from oscar_kv.engines.sglang.hierarchy import Strategy

    return Strategy()


@_workers.around("mem_cache.hicache_auto_size._estimate_hicache_bytes")
def _size_host_pool(*_: Any) -> int:
    from oscar_kv.cache.host import SINK_SHARE

    return int((1 + SINK_SHARE) * slots.pages.nbytes)


@_workers.around("mem_cache.storage.backend_factory:StorageBackendFactory.create_backend")
def _hand_over_files(_: Hook, backend_name: str, storage_config: Any, mem_pool_host: Any) -> Any:
    from oscar_kv.engines.sglang.hierarchy import Files

    require_storage(backend_name)  # it may be attached while the server runs
    return Files(storage_config, mem_pool_host)


@_workers.around("managers.scheduler:Scheduler._prefetch_kvcache")
def _fetch_sink(original: Hook, self: Any, req: Any, *arguments: Any, **options: Any) -> Any:
    """Read the sink's file before the pages', because no page is fetched for a request whose sink is missing."""
    if self.enable_hicache_storage:
        from oscar_kv.engines.sglang.hierarchy import fetch_sink

        fetch_sink(slots, requests.key_of(req, slots.windows.sink)(), self.tree_cache)
    return original(self, req, *arguments, **options)


# Disaggregation


@_transfers.around("mem_cache.static_kv_storage._static_owner_region")
def _offer_pages(*_: Any) -> Any:
    from oscar_kv.engines.sglang import transfer

    return transfer.pages(slots)


@_transfers.around("mem_cache.static_kv_storage._static_state_entries")
def _offer_windows(original: Hook, *arguments: Any, **options: Any) -> Any:
    from oscar_kv.engines.sglang import transfer

    return transfer.with_windows(original(*arguments, **options), slots)


@_transfers.around("disaggregation.decode:DecodeReqToTokenPool.alloc")
def _await_last_steps(original: Hook, self: Any, reqs: list[Any]) -> list[int] | None:
    slots.await_steps((taken := original(self, reqs)) or [])
    return taken


@_transfers.around("disaggregation.mooncake.conn:MooncakeKVManager._kv_layout_mismatch")
def _refuse_peer(original: Hook, self: Any, info: Any) -> str | None:
    """Compare a joining decode server's namespace with this prefill server's. A mismatch fails all its requests."""
    from oscar_kv.engines.sglang.transfer import MISMATCH

    return original(self, info) if list(info.dst_kv_layer_ids or ()) == self.kv_args.kv_layer_ids else MISMATCH


# Steps


@_workers.around("model_executor.forward_batch_info:ForwardBatch.init_new")
def _begin_step(original: Hook, batch: Any, model_runner: Any, **options: Any) -> Any:
    """Tell the cache of a step. This runs on the step's stream, and is the last place that sees whole requests."""
    if not (model_runner.is_draft_worker or batch.forward_mode.is_idle()):
        slots.begin_step(*requests.of_batch(batch))
    step = original(batch, model_runner, **options)
    if batch.forward_mode.is_decode() and step.is_extend_in_batch:
        step.req_pool_indices_cpu = batch.req_pool_indices_cpu  # beside another rank's prefill, it may be run as one
    return step


@_workers.around("model_executor.model_runner:ModelRunner.forward")
def _test_first_prompt(original: Hook, self: Any, forward_batch: Any, *arguments: Any, **options: Any) -> Any:
    """Judge a newer release by its first prefill, on all ranks, before a token is sampled from it."""
    global _is_untested
    if not _is_untested or self.is_draft_worker or not forward_batch.forward_mode.is_extend_without_speculative():
        return original(self, forward_batch, *arguments, **options)
    from oscar_kv.engines.sglang.upstream import context
    from oscar_kv.serving.self_test import SelfTest, require_passed

    test, tokens = SelfTest(slots.cache), forward_batch.extend_seq_lens_cpu[0]
    output = original(self, forward_batch, *arguments, **options)
    faults = context.get_parallel().attn_tp_group.all_gather_object(test.finish(tokens))
    require_passed("SGLang", SGLANG_VERSION, faults)
    _is_untested = False
    return output


@_workers.around("speculative.cpp_ngram.ngram_corpus:NgramCorpus.batch_get")
def _speculate_in_chains(original: Hook, *arguments: Any) -> Any:
    return speculation.as_chains(*original(*arguments))


@_workers.around("layers.sampler.murmur_hash32")
def _hash_seeds(original: Hook, seed: Any, *arguments: Any) -> Any:
    """Hash on a CPU too, where SGLang has no kernel."""
    from oscar_kv.engines.sglang.cpu import token_hashes

    return (token_hashes if seed.is_cpu else original)(seed, *arguments)


@_workers.around("layers.logits_processor.fused_softcap")
def _cap_logits(original: Hook, full_logits: Any, final_logit_softcapping: float) -> Any:
    """Soft-cap on a CPU too, where SGLang has no kernel."""
    cap = final_logit_softcapping
    return full_logits.div_(cap).tanh_().mul_(cap) if full_logits.is_cpu else original(full_logits, cap)
