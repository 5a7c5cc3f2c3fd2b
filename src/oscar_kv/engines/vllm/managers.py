"""The scheduler's side of prefix hits. A hit needs the exact sink, and leaves enough tokens to refill the ring."""

from dataclasses import dataclass
from typing import Any

from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SingleTypeKVCacheManager


class HistoryManager(FullAttentionManager):
    """vLLM asks this group first, and has linear layers keep their state where it says that a hit could end."""

    @dataclass(frozen=True, slots=True)
    class Params(FullAttentionManager.Params):
        recomputed: int  # of a request's last tokens

    @classmethod
    def find_longest_cache_hit(cls, max_length: int, manager_config: Any, num_request_tokens: int, **more: Any) -> Any:
        most = max(0, min(max_length, num_request_tokens - manager_config.params.recomputed))
        return super().find_longest_cache_hit(max_length=most, manager_config=manager_config, **more)


class SinkManager(SingleTypeKVCacheManager):
    """A few blocks for each request's sink, which vLLM shares and evicts like any others.

    They are filed under the hash of the sink's tokens, which covers the salt and the adapter.
    """

    uses_slot_mapping = False
    zeroes_new_blocks = False

    @dataclass(frozen=True, slots=True)
    class Params(SingleTypeKVCacheManager.Params):
        blocks: int
        sink: int
        published_at: int  # tokens; the worker has filled the blocks by the end of the step that gets so far

    @classmethod
    def max_allocated_blocks_per_request(cls, config: Any, *_: Any, **__: Any) -> int:
        return config.params.blocks

    @classmethod
    def max_num_blocks_per_req(cls, config: Any, *_: Any, **__: Any) -> int:
        return config.params.blocks

    def get_num_blocks_to_allocate(self, request_id: str, num_tokens: int, *rest: Any, **more: Any) -> int:
        return super().get_num_blocks_to_allocate(request_id, self._room, *rest, **more)

    def allocate_new_blocks(self, request_id: str, num_tokens: int, num_tokens_main_model: int) -> list[Any]:
        return super().allocate_new_blocks(request_id, self._room, num_tokens_main_model)

    def allocate_external_computed_blocks(
        self, request_id: str, local: int, external: int, *rest: Any, **more: Any
    ) -> None:
        super().allocate_external_computed_blocks(request_id, 0, self._room, *rest, **more)

    @property
    def _room(self) -> int:
        return self.manager_config.params.blocks * self.block_size

    def cache_blocks(self, request: Any, num_tokens: int, *_: Any, **__: Any) -> None:
        params, name = self.manager_config.params, request.request_id
        if num_tokens < params.published_at or self.num_cached_block.get(name):
            return
        keys = sink_keys(request.block_hashes, params, self.block_pool.hash_block_size)
        for key, block in zip(keys, self.req_to_blocks[name], strict=False):
            filed = make_block_hash_with_group_id(key, self.kv_cache_group_id)
            self.block_pool._insert_block_hash(filed, block, params.sink)
        self.num_cached_block[name] = len(keys)

    @classmethod
    def find_longest_cache_hit(
        cls, block_hashes: Any, max_length: int, kv_cache_group_ids: Any, block_pool: Any, manager_config: Any, **_: Any
    ) -> tuple[tuple[list[Any]], int]:
        params = manager_config.params
        keys = sink_keys(block_hashes, params, block_pool.hash_block_size)
        found = [block_pool.get_cached_block(key, kv_cache_group_ids) for key in keys]
        if max_length < params.sink or not all(found):
            return ([],), 0
        return ([block for (block,) in found],), max_length


def sink_keys(hashes: Any, params: SinkManager.Params, hashed: int) -> list[bytes]:
    """One for each block, or none until vLLM has hashed the sink's tokens. It does so `hashed` at a time."""
    covering = -(-params.sink // hashed)
    if len(hashes) < covering:
        return []
    return [hashes[covering - 1] + number.to_bytes(4) for number in range(params.blocks)]
