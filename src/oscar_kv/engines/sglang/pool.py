"""The stores of all layers, in the shape of an SGLang KV pool."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.memory_pool import KVCache

from oscar_kv.attention import Windows, create_store
from oscar_kv.codec import LayerCodec
from oscar_kv.engines.sglang.budget import Budget
from oscar_kv.engines.sglang.rows import Rows
from oscar_kv.engines.sglang.sinks import SinkStore


class Pool(KVCache):
    def __init__(
        self,
        codecs: Mapping[int, LayerCodec],
        budget: Budget,
        *,
        windows: Windows,
        kv_heads: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        # SGLang's fused RoPE kernel writes keys straight into any pool that claims to be bfloat16.
        super().__init__(budget.tokens, page_size, torch.uint8, len(codecs), device.type, enable_memory_saver=False)
        self.stores = {
            index: create_store(
                codec, kv_heads=kv_heads, windows=windows, dtype=dtype, device=device, slots=budget.tokens + page_size
            )
            for index, codec in codecs.items()
        }
        rows = budget.requests + 1  # row 0 takes the padding of CUDA graphs
        # One tensor for all layers, so that a sink moves in one copy.
        exact = self.stores[0].exact.new_zeros(len(codecs), rows, *self.stores[0].exact.shape[1:])
        for store, own in zip(self.stores.values(), exact, strict=True):
            store.exact = own
        self.sinks = SinkStore(exact[..., : windows.sink, :], budget.sinks) if budget.sinks else None
        self.rows = Rows(rows, windows, self.sinks)
        self._finalize_allocation_log(budget.tokens)

    def get_kv_size_bytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values()) + (0 if self.sinks is None else self.sinks.nbytes)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A feature of SGLang tried to use the 2-bit cache as plain keys and values. Turn it off.")

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = _refuse
