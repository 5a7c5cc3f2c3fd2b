"""The stores of all layers, in the shape of an SGLang KV pool."""

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from sglang.srt.mem_cache.memory_pool import KVCache

from oscar_kv.attention import PAGE, LayerSpec, Windows, open_store
from oscar_kv.cache.budget import Budget
from oscar_kv.cache.rows import Rows
from oscar_kv.cache.sinks import SinkStore
from oscar_kv.codec import LayerCodec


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
        rows = budget.requests + 1  # row 0 takes the padding of CUDA graphs
        specs = {index: LayerSpec(codec, kv_heads, windows, dtype) for index, codec in codecs.items()}
        # One tensor for all layers, so that a sink moves in one copy.
        exact = torch.zeros(len(codecs), rows, specs[0].row_bytes, dtype=torch.uint8, device=device)
        self.stores = {
            index: open_store(spec, spec.allocate((budget.tokens + page_size) // PAGE, 0, device)[0], own)
            for (index, spec), own in zip(specs.items(), exact, strict=True)
        }
        sinks = exact.view(len(codecs), rows, 2, kv_heads, windows.size, -1)[..., : windows.sink, :]
        self.sinks = SinkStore(sinks, budget.sinks) if budget.sinks else None
        self.rows = Rows(rows, windows, self.sinks)
        self._finalize_allocation_log(budget.tokens)

    def get_kv_size_bytes(self) -> int:
        return sum(store.nbytes for store in self.stores.values()) + (0 if self.sinks is None else self.sinks.nbytes)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A feature of SGLang tried to use the 2-bit cache as plain keys and values. Turn it off.")

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = _refuse
