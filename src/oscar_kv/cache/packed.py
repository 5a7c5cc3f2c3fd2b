"""The stores of all layers."""

import operator
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from torch import Tensor

from oscar_kv.attention import Batch, PrefillBatch, Scoring, Store, open_store, require_path
from oscar_kv.cache.spec import CacheSpec


class PackedCache:
    """One `Store` for each quantized layer, on buffers that a subclass allocates or gets from its engine."""

    def __init__(self, spec: CacheSpec, path: str = "auto") -> None:
        require_path(path)
        self.spec, self.path = spec, path
        self.stores: dict[int, Store] = {}

    def bind_layer(self, index: int, pool: Tensor, windows: Tensor) -> Store:
        """Give a layer its pages, `pool` [pages, bytes], and its `windows` [entries, bytes]."""
        store, spec = self.stores.get(index), self.spec.layers[index]
        if store is None or store.spec is not spec or store.pool.device != pool.device:
            store = self.stores[index] = open_store(spec, pool, windows, self.path)
        elif store.pool is not pool or store.window_buffer is not windows:
            store.bind(pool, windows)
        return store

    def warm_up(self, layers: Mapping[int, tuple[int, Scoring]], sparse: bool = False) -> None:
        """Compile every kernel that layers with these query heads need, side by side: each takes a few seconds."""
        loaders: dict[Hashable, Callable[[], object]] = {}
        for index, (query_heads, scoring) in layers.items():
            loaders |= self.stores[index].kernel_loaders(query_heads, scoring, sparse)
        with ThreadPoolExecutor() as threads:
            list(threads.map(operator.call, loaders.values()))

    def run(
        self,
        index: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        scoring: Scoring,
        out: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """One layer's part of a step: store the new tokens and attend from them. All layers take the same batch.

        Queries and the result are [tokens, query heads, D], and keys and values [tokens, KV heads, D].
        With cross-layer KV sharing, a reader passes its own queries, and the `index`, keys and values of its source.
        Sparse attention gives `chosen`, as for `Store.attend_chosen`, and no `out`.
        """
        if chosen is not None:
            return self.stores[index].attend_chosen(queries, keys, values, batch, scoring, chosen)
        return self.store_for(index, batch).attend(queries, keys, values, batch, scoring, out)

    def store_for(self, index: int, batch: Batch) -> Store:
        """Return a layer's store. A shared layer runs again for each reader, so undo its prefill's ring writes."""
        store = self.stores[index]
        if index in self.spec.shared and isinstance(batch, PrefillBatch):
            if (before := batch.plans.get(key := ("windows", index))) is None:
                entries = batch.to_device(np.array([seq.request_slot for seq in batch.ranges]))
                if batch.table.window_pages is not None:
                    entries = batch.table.window_pages[entries, store.windows.sink_pages :].flatten()
                batch.plans[key] = entries, store.window_buffer[entries]
            else:
                store.window_buffer[before[0]] = before[1]
        return store
