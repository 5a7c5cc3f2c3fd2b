"""The scheduler's side of the cache. A prefix hit needs the exact sink, and leaves the recent window to compute."""

import math
from dataclasses import dataclass
from typing import Any

from oscar_kv.engines.vllm import upstream
from oscar_kv.engines.vllm.upstream import FullAttentionManager, ManagerConfig, SingleTypeKVCacheManager


@upstream.overrides(FullAttentionManager)
class HistoryManager(FullAttentionManager):
    """Shortens each hit. vLLM asks this group first, and saves linear layers' states where its hits could end."""

    @dataclass(frozen=True, slots=True)
    class Params(FullAttentionManager.Params):
        recomputed: int  # how many of a request's last tokens a hit never covers
        shared_from: int  # as for the sink, without which the history is no hit

    def cache_blocks(self, request: upstream.Request, num_tokens: int, *rest: Any, **more: Any) -> None:
        if num_tokens >= self.manager_config.params.shared_from:
            super().cache_blocks(request, num_tokens, *rest, **more)

    @classmethod
    def find_longest_cache_hit(
        cls, *, max_length: int, manager_config: ManagerConfig, num_request_tokens: int, **more: Any
    ) -> Any:
        most = max(0, min(max_length, num_request_tokens - manager_config.params.recomputed))
        return super().find_longest_cache_hit(max_length=most, manager_config=manager_config, **more)


@upstream.overrides(SingleTypeKVCacheManager)
class WindowManager(SingleTypeKVCacheManager):
    """A fixed number of blocks for each request: its sink's, and then its ring's.

    The ring's are private. The sink's are filed under the hash of its tokens, which covers the salt and the adapter,
    and vLLM shares and evicts them like any others. They are one group because the scheduler asks each group about
    each request in every step.
    """

    uses_slot_mapping = False
    zeroes_new_blocks = False
    block_table_token_alignment = None

    @dataclass(frozen=True, slots=True)
    class Params(SingleTypeKVCacheManager.Params):
        blocks: int
        sink_blocks: int
        sink: int
        shared_from: int  # the seq_len from which a request's sink is offered to others
        namespace: str | None  # names all that decides the blocks' bytes, if they leave the server

    @classmethod
    def max_allocated_blocks_per_request(cls, config: ManagerConfig, *_: Any, **__: Any) -> int:
        return config.params.blocks

    @classmethod
    def max_num_blocks_per_req(cls, config: ManagerConfig, *_: Any, **__: Any) -> int:
        return config.params.blocks

    def get_num_blocks_to_allocate(self, request_id: str, num_tokens: int, *rest: Any, **more: Any) -> int:
        if self.req_to_blocks.get(request_id):
            return 0
        return super().get_num_blocks_to_allocate(request_id, self._room, *rest, **more)

    def allocate_new_blocks(self, request_id: str, num_tokens: int, num_tokens_main_model: int) -> list[Any]:
        if len(self.req_to_blocks[request_id]) == self.manager_config.params.blocks:
            return []
        return super().allocate_new_blocks(request_id, self._room, num_tokens_main_model)

    def allocate_external_computed_blocks(
        self, request_id: str, num_local_computed_tokens: int, num_external_computed_tokens: int, *rest: Any, **kw: Any
    ) -> None:
        super().allocate_external_computed_blocks(request_id, 0, self._room, *rest, **kw)

    def remove_skipped_blocks(self, *_: Any, **__: Any) -> None:
        """A request keeps all its blocks."""

    @property
    def _room(self) -> int:
        return self.manager_config.params.blocks * self.block_size

    def cache_blocks(self, request: upstream.Request, num_tokens: int, *_: Any, **__: Any) -> None:
        params, name = self.manager_config.params, request.request_id
        if self.num_cached_block.get(name) or num_tokens < params.shared_from or not params.sink:
            return
        keys = sink_keys(request.block_hashes, params, self.block_pool.hash_block_size)
        for key, block in zip(keys, self.req_to_blocks[name], strict=False):
            filed = upstream.make_block_hash_with_group_id(key, self.kv_cache_group_id)
            self.block_pool._insert_block_hash(filed, block, params.sink)
        self.num_cached_block[name] = len(keys)

    @classmethod
    def find_longest_cache_hit(
        cls,
        *,
        block_hashes: Any,
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: upstream.BlockPool,
        manager_config: ManagerConfig,
        **_: Any,
    ) -> tuple[tuple[list[Any]], int]:
        params = manager_config.params
        keys = sink_keys(block_hashes, params, block_pool.hash_block_size)
        found = [block_pool.get_cached_block(key, kv_cache_group_ids) for key in keys]
        if max_length < params.sink or not all(found):
            return ([],), 0
        return ([blocks[0] for blocks in found if blocks],), max_length


@upstream.overrides(upstream.KVCacheManager, own=("_has_no_block_to_cache",))
class CacheManager(upstream.KVCacheManager):
    """For a model with only these two groups. It asks them nothing in a step that neither begins nor fills a block.

    That is 62 decode steps in 64. Asking takes half of the scheduler's time, which limits a small model's server.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        history = self.coordinator.single_type_managers[0]
        self._blocks, self._cached, self._block_size = (
            history.req_to_blocks,
            history.num_cached_block,
            history.block_size,
        )
        self._shared_from = history.manager_config.params.shared_from if self.enable_caching else math.inf

    def allocate_slots(
        self, request: upstream.Request, num_new_tokens: int, *rest: Any, num_lookahead_tokens: int = 0, **more: Any
    ) -> Any:
        end = request.num_computed_tokens + num_new_tokens
        if not (rest or more):  # it is running
            room = len(self._blocks.get(request.request_id, ())) * self._block_size
            if end + num_lookahead_tokens <= room and self._has_no_block_to_cache(request, end):
                return self.empty_kv_cache_blocks
        return super().allocate_slots(request, num_new_tokens, *rest, num_lookahead_tokens=num_lookahead_tokens, **more)

    def cache_blocks(self, request: upstream.Request, num_computed_tokens: int) -> None:
        if not self._has_no_block_to_cache(request, num_computed_tokens):
            super().cache_blocks(request, num_computed_tokens)

    def _has_no_block_to_cache(self, request: upstream.Request, num_tokens: int) -> bool:
        """The sink is cached with the history's first blocks."""
        return num_tokens < self._shared_from or self._cached.get(request.request_id) == len(request.block_hashes)


def sink_keys(hashes: Any, params: WindowManager.Params, hash_block_size: int) -> list[bytes]:
    """The hash of each sink block, or none until vLLM's block `hashes` cover the sink's tokens."""
    covering = -(-params.sink // hash_block_size)
    if len(hashes) < covering:
        return []
    return [hashes[covering - 1] + number.to_bytes(4) for number in range(params.sink_blocks)]
