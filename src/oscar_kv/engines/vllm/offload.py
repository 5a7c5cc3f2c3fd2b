"""vLLM's own offloading to host memory, with the rules of `managers` for a hit.

vLLM files a group's blocks by their position in the sequence, which suits the history. A sink's few blocks stand for
the whole sequence, so they are looked up and loaded here. vLLM stores, evicts and copies both alike. The ring's blocks
have no keys, so they stay behind.
"""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from oscar_kv.engines.vllm import upstream
from oscar_kv.engines.vllm.managers import WindowManager, sink_keys
from oscar_kv.errors import OscarError

_HISTORY, _WINDOWS = 0, 1  # the cache groups, of which there are no others


@upstream.overrides(upstream.OffloadingConnector)
class OffloadingConnector(upstream.OffloadingConnector):
    """vLLM looks for this name."""

    def __init__(self, vllm_config: upstream.VllmConfig, role: Any, kv_cache_config: upstream.KVCacheConfig) -> None:
        history, windows, *others = kv_cache_config.kv_cache_groups
        if others:
            raise OscarError(
                "This draft model keeps its cache apart from the 2-bit one. Leave out --kv-offloading-size."
            )
        self._history = history
        layout = copy.copy(kv_cache_config)  # it takes only the managers that it knows
        layout.kv_cache_groups = [history, replace(windows, manager_config=upstream.FullAttentionManager.config())]
        super().__init__(vllm_config, role, layout)
        if self.connector_scheduler is not None:
            self.connector_scheduler.__class__ = _Scheduler
            self.connector_scheduler.keep_sinks(windows.manager_config)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: upstream.VllmConfig) -> None:
        return None

    def _max_loadable_tokens(self, request: upstream.Request, num_computed_tokens: int) -> int:
        size, recomputed = self._history.block_size, self._history.manager_config.params.recomputed
        return max(0, (request.num_tokens - recomputed) // size * size - num_computed_tokens)


@upstream.overrides(upstream.OffloadingConnectorScheduler, own=("keep_sinks",))
class _Scheduler(upstream.OffloadingConnectorScheduler):
    """Loads the sink too, unless some tokens were found on the GPU, and with them the sink."""

    config: Any

    def keep_sinks(self, manager: upstream.ManagerConfig) -> None:
        history, sinks = self.config.kv_group_configs
        self.config = self.config._replace(kv_group_configs=(history, sinks._replace(manager_config=manager)))
        self._lookup_groups = self._full_attention_groups = (_HISTORY,)

    def on_new_request(self, request: upstream.Request) -> None:
        super().on_new_request(request)
        self._req_status[request.request_id].__class__ = _Request

    def _lookup(self, req_status: "_Request", max_num_new_tokens: int | None = None) -> int | None:
        """How many tokens the host has. None has vLLM ask again."""
        if not (tokens := super()._lookup(req_status, max_num_new_tokens)) or req_status.num_locally_computed_tokens:
            return tokens
        keys, results = req_status.group_states[_WINDOWS].offload_keys, upstream.LookupResult
        found = {self.manager.lookup(key, req_status.req_context) for key in keys}
        if tokens < req_status.sinks.sink or results.MISS in found:
            return 0
        return tokens if found <= {results.HIT} else None

    def update_state_after_alloc(self, request: upstream.Request, blocks: Any, num_external_tokens: int) -> None:
        with _history_alone(self):
            super().update_state_after_alloc(request, blocks, num_external_tokens)
        if not num_external_tokens:
            return
        status = self._req_status[request.request_id]
        keys = [] if status.num_locally_computed_tokens else status.group_states[_WINDOWS].offload_keys
        (number,) = status.transfer_jobs
        job, targets = self._current_batch_load_jobs[number], [block.block_id for block in blocks.blocks[_WINDOWS]]
        sources, history = self.manager.prepare_load(keys, status.req_context), job.dst_spec
        job.src_spec.block_ids = np.concatenate([job.src_spec.block_ids, sources.block_ids])
        job.dst_spec = upstream.GPULoadStoreSpec(
            [*history.block_ids, *targets[: len(keys)]], [*history.group_sizes, len(keys)], [*history.block_indices, 0]
        )
        self._job_statuses[number].keys += tuple(keys)
        # Offered again with every request, so that the host keeps a sink for as long as any history that needs it.
        self._store_handlers[upstream.StoreTrigger.ON_COMPUTE]._next_idxs(status)[_WINDOWS] = 0


@upstream.overrides(upstream.RequestOffloadState)
class _Request(upstream.RequestOffloadState):
    __slots__ = ()

    @property
    def sinks(self) -> WindowManager.Params:
        return self.config.kv_group_configs[_WINDOWS].manager_config.params

    def update_offload_keys(self) -> None:
        with _history_alone(self):
            super().update_offload_keys()
        own = self.group_states[_WINDOWS].offload_keys
        if not own:
            own += [
                upstream.make_offload_key(key, _WINDOWS)
                for key in sink_keys(self.req.block_hashes, self.sinks, self.config.tokens_per_hash)
            ]
            for key in own:
                self.req_context.set_offload_key_position(key, 0)

    def storable_chunks(self, group_config: Any, group_state: Any, num_offloadable_tokens: int) -> int:
        if group_config.group_idx == _HISTORY:
            return super().storable_chunks(group_config, group_state, num_offloadable_tokens)
        is_shared = num_offloadable_tokens >= self.sinks.shared_from
        return min(len(group_state.offload_keys), len(group_state.block_ids)) if is_shared else 0


@contextlib.contextmanager
def _history_alone(owner: Any) -> Iterator[None]:
    whole = owner.config
    owner.config = whole._replace(kv_group_configs=whole.kv_group_configs[:_WINDOWS])
    try:
        yield
    finally:
        owner.config = whole
