"""The scheduler's side of prefix hits: a cache group whose few blocks hold a request's exact sink.

vLLM shares and evicts them like any others. They are filed under the hash of the sink's tokens, which covers the salt
and the adapter.
"""

from dataclasses import dataclass
from typing import Any

from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager


class SinkManager(SingleTypeKVCacheManager):
    uses_slot_mapping = False
    zeroes_new_blocks = False

    @dataclass(frozen=True, slots=True)
    class Params(SingleTypeKVCacheManager.Params):
        blocks: int
        sink: int
        published_at: int  # tokens; the worker has filled the blocks by the end of the step that gets so far
        recomputed: int  # of a request's last tokens, which refill its ring

    @classmethod
    def max_allocated_blocks_per_request(cls, config: Any, *_: Any, **__: Any) -> int:
        return config.params.blocks

    @classmethod
    def max_num_blocks_per_req(cls, config: Any, *_: Any, **__: Any) -> int:
        return max(config.params.blocks, 1)

    def get_num_blocks_to_allocate(self, request_id: str, num_tokens: int, *rest: Any, **more: Any) -> int:
        return super().get_num_blocks_to_allocate(request_id, self._room, *rest, **more)

    def allocate_new_blocks(self, request_id: str, num_tokens: int, num_tokens_main_model: int) -> list[Any]:
        return super().allocate_new_blocks(request_id, self._room, num_tokens_main_model)

    @property
    def _room(self) -> int:
        return self.manager_config.params.blocks * self.block_size

    def cache_blocks(self, request: Any, num_tokens: int, *_: Any, **__: Any) -> None:
        params, name = self.manager_config.params, request.request_id
        if num_tokens < params.published_at or self.num_cached_block.get(name):
            return
        keys = _keys(request.block_hashes, params, self.block_pool)
        for key, block in zip(keys, self.req_to_blocks[name], strict=False):
            filed = make_block_hash_with_group_id(key, self.kv_cache_group_id)
            self.block_pool._insert_block_hash(filed, block, params.sink)
        self.num_cached_block[name] = len(keys)

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: Any,
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: Any,
        manager_config: Any,
        alignment_tokens: int,
        num_request_tokens: int,
        **_: Any,
    ) -> tuple[tuple[list[Any]], int]:
        """No hit without the sink, and none into the tokens that refill the ring."""
        params = manager_config.params
        length = min(max_length, num_request_tokens - params.recomputed) // alignment_tokens * alignment_tokens
        keys = _keys(block_hashes, params, block_pool)
        found = [block_pool.get_cached_block(key, kv_cache_group_ids) for key in keys]
        if length < params.sink or len(found) < params.blocks or not all(found):
            return ([],), 0
        return ([block for (block,) in found],), length


def _keys(hashes: Any, params: SinkManager.Params, pool: Any) -> list[bytes]:
    """One for each block, or none until vLLM has hashed the sink's tokens."""
    covering = -(-params.sink // pool.hash_block_size)
    if not 0 < covering <= len(hashes):
        return []
    return [hashes[covering - 1] + number.to_bytes(4) for number in range(params.blocks)]
