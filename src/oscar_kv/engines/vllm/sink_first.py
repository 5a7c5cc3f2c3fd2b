"""Shows a store of blocks each request as one sequence: its sink's blocks, and then its history's.

vLLM's stores file a block by its place in a sequence, and find the longest prefix. So they keep a sink for as long as
any history behind it, and history without its sink is a miss. The ring stays behind, as a hit computes its last tokens
again. Only the connectors' public interface is translated.

    vLLM's request    history:  0 1 2 3 …        windows: sink | ring
    the store's       group 0:  sink | 0 1 2 3 …     group 1: ring, which is never stored
"""

import copy
from dataclasses import replace
from typing import Any

from oscar_kv.engines.vllm import upstream
from oscar_kv.engines.vllm.managers import WindowManager, sink_keys
from oscar_kv.engines.vllm.upstream import KVCacheConfig, Request, SchedulerOutput, VllmConfig
from oscar_kv.errors import OscarError


class Shifted:
    """A request as the store sees it, up to its token `end`. What is not here is the request's own."""

    mm_features = ()  # the hashes cover them

    def __init__(self, request: Request, windows: WindowManager.Params, block_size: int) -> None:
        self.request, self._windows, self._size, self._end = request, windows, block_size, 0
        self.added = 0  # what the sink adds to the tokens that the store loads
        self.block_hashes: list[bytes] = []
        # For a store that hashes tokens itself: each block's hash, so that it tells apart all that vLLM does. One more
        # follows the last block, as a store would not load a request's last token.
        self.all_token_ids = [0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.request, name)

    def shift(self, tokens: int) -> int:
        """The sink counts as computed once its last token's block is."""
        return tokens + self._windows.sink_blocks * self._size if tokens // self._size >= self._covering else 0

    def unshift(self, tokens: int) -> int:
        own = tokens - self._windows.sink_blocks * self._size
        return own if own // self._size >= self._covering else 0

    @property
    def _covering(self) -> int:
        return -(-self._windows.sink // self._size)

    @property
    def num_tokens(self) -> int:
        return self.shift(min(self._end, self.request.num_tokens))

    @property
    def num_prompt_tokens(self) -> int:
        return self.shift(self.request.num_prompt_tokens)

    @property
    def num_computed_tokens(self) -> int:
        return self.shift(self.request.num_computed_tokens)

    def show(self, end: int) -> None:
        """Stores keep both lists, so they change in place. Streamed input may have replaced the last hashes."""
        self._end, own, shown, sinks = end, self.request.block_hashes, self.block_hashes, self._windows.sink_blocks
        blocks = min(end // self._size, len(own))
        if len(shown) > sinks + blocks or (shown and shown[-1] != own[len(shown) - sinks - 1]):
            del shown[:], self.all_token_ids[:-1]
        if blocks >= self._covering and len(shown) < sinks + blocks:
            new = (
                own[len(shown) - sinks : blocks] if shown else sink_keys(own, self._windows, self._size) + own[:blocks]
            )
            shown += new
            self.all_token_ids[-1:-1] = b"".join(key.ljust(self._size, b"\0") for key in new)


@upstream.overrides(upstream.KVConnectorBase_V1, own=("_shifted", "_split", "request_finished_all_groups"))
class SinkFirst(upstream.KVConnectorBase_V1):
    """Goes before a store's connector among a class's bases."""

    def __init__(self, vllm_config: VllmConfig, role: Any, kv_cache_config: KVCacheConfig) -> None:
        history, windows, *others = kv_cache_config.kv_cache_groups
        if others:
            raise OscarError("This draft model keeps its cache apart from the 2-bit one. Start without offloading.")
        self._history, self._windows, self._views = history, windows.manager_config.params, dict[str, Shifted]()
        ring = replace(windows, manager_config=upstream.CircularBufferManager.config(), enable_kv_transfer=False)
        config = copy.copy(vllm_config)  # a store keeps each model's blocks apart, by its name
        config.model_config = copy.copy(config.model_config)
        config.model_config.model = self._windows.namespace or config.model_config.model
        super().__init__(config, role, replace(kv_cache_config, kv_cache_groups=[history, ring]))

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> None:
        return None

    def _shifted(self, request: Request) -> Shifted:
        if (view := self._views.get(request.request_id)) is None:
            view = self._views[request.request_id] = Shifted(request, self._windows, self._history.block_size)
        return view

    def _split(self, history: list[Any], windows: list[Any]) -> tuple[list[Any], list[Any]]:
        """Blocks or their numbers, from vLLM's two groups to the store's."""
        sinks = self._windows.sink_blocks
        return [*windows[:sinks], *history], [*windows[sinks:]]

    def on_new_request(self, request: Request) -> None:
        super().on_new_request(self._shifted(request))

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        view, size = self._shifted(request), self._history.block_size
        view.show(max(0, request.num_tokens - self._history.manager_config.params.recomputed) // size * size)
        found, is_async = super().get_num_new_matched_tokens(view, local := view.shift(num_computed_tokens))
        if found is None:
            return None, is_async
        found = max(0, view.unshift(local + found) - num_computed_tokens)
        view.added = view.shift(num_computed_tokens + found) - local - found  # the sink, if it is loaded too
        return found, is_async and found > 0

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> dict[Any, int]:
        view = self._shifted(request)
        sources = super().get_external_cache_hit_sources(view, num_external_tokens and num_external_tokens + view.added)
        left, counted = num_external_tokens, {}
        for source, tokens in reversed(sources.items()):  # the sink's blocks come first, and stand for no tokens
            counted[source] = min(tokens, left)
            left -= counted[source]
        return counted

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        view, blocks = self._shifted(request), replace(blocks, blocks=self._split(*blocks.blocks))
        super().update_state_after_alloc(view, blocks, num_external_tokens and num_external_tokens + view.added)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Any:
        step, scheduled = copy.copy(scheduler_output), {}
        for name, tokens in step.num_scheduled_tokens.items():
            view = self._views[name]
            view.show(end := view.request.num_computed_tokens + tokens)
            scheduled[name] = view.shift(end) - view.num_computed_tokens
        step.num_scheduled_tokens, step.scheduled_new_reqs = scheduled, [*map(copy.copy, step.scheduled_new_reqs)]
        for new in step.scheduled_new_reqs:
            new.block_ids = self._split(*new.block_ids)
            new.num_computed_tokens = self._views[new.req_id].num_computed_tokens
        running = step.scheduled_cached_reqs = copy.copy(step.scheduled_cached_reqs)  # they get only history's blocks
        running.num_computed_tokens = [self._views[name].num_computed_tokens for name in running.req_ids]
        return super().build_connector_meta(step)

    def request_finished_all_groups(self, request: Request, block_ids: tuple[list[int], ...]) -> Any:
        view = self._shifted(request)
        del self._views[request.request_id]
        return super().request_finished_all_groups(view, self._split(*block_ids))
