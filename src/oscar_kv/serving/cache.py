"""A worker's cache, for either server. The engine owns a pool of pages, and says which of them each request has.

A page holds either PAGE packed tokens of all layers, or `windows.page_size` exact ones. So a request's windows come
from the same pool as its history, and requests on one prefix can share the sink's pages. For each step the engine calls

    admit, set_pages    for new requests and pages, unless it writes the tables on the device
    begin_step          uploads those changes, in one copy
    set_requests, set_seq_lens, decode_batch; or prefill_batch
    attend              for each layer
    end_step            before any page of the step may be reused

A decode batch's padding has seq_len 0, in any request slot, and touches no page.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from oscar_kv.attention import PAGE, Batch, BlockTable, DecodeBatch, PrefillBatch, QueryRange
from oscar_kv.attention.batch import upload
from oscar_kv.cache.drift import DriftSampler
from oscar_kv.cache.packed import PackedCache
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.serving.metrics import Metrics
from oscar_kv.serving.weights import Attention


class ServerCache(PackedCache):
    def __init__(
        self,
        spec: CacheSpec,
        layers: Mapping[int, Attention],
        *,
        page_bytes: int,
        request_slots: int,
        context: int,
        device: torch.device,
        metrics: Metrics | None = None,
    ) -> None:
        """`spec` has paged windows. `context` is a request's most tokens."""
        super().__init__(spec)
        self.layers, self.page_bytes, self.device, self.metrics = layers, page_bytes, device, metrics
        # One buffer holds the three tables by request slot, so that one scatter updates them all.
        self._widths = 1, spec.windows.pages, -(-context // PAGE)
        sizes = [request_slots * width for width in self._widths]
        self._tables = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self._offsets = 0, sizes[0], sizes[0] + sizes[1]
        self._exact_from, window_pages, first_slots = self._tables.split(sizes)
        self.table = BlockTable(first_slots.view(request_slots, -1), PAGE, window_pages.view(request_slots, -1))
        self.exact_from = np.zeros(request_slots, np.int32)  # by slot: the ring has nothing before this position
        self._staged: dict[int, int] = {}  # new entries of `_tables`, by index
        # The decode kernels' request slots, seq_lens and exact_from. CUDA graphs hold their addresses.
        self._decode_args = [self._tables.new_zeros(3, request_slots).unbind()]
        self._new: dict[int, tuple[Tensor, Tensor]] = {}  # this step's keys and values of the shared layers
        self.bind(torch.zeros(1, page_bytes, dtype=torch.uint8, device=device))  # so that kernels load before sizing
        sparse = any(layer.is_sparse for layer in layers.values())
        self.warm_up({index: (layer.query_heads, layer.scoring) for index, layer in layers.items()}, sparse)
        self.drift = None if metrics is None else DriftSampler(self, self.table, metrics.report_errors)

    def bind(self, pool: Tensor) -> None:
        """Give each layer its bytes of every page of `pool`, uint8 [pages, page_bytes] with any stride."""
        self.pool, in_history, in_windows = pool, 0, 0
        for index, layer in self.spec.layers.items():
            windows = pool.narrow(1, in_windows, layer.window_bytes)
            self.bind_layer(index, pool.narrow(1, in_history, layer.page_bytes), windows)
            in_history, in_windows = in_history + layer.page_bytes, in_windows + layer.window_bytes

    # Requests

    def admit(self, slot: int, exact_from: int, window_pages: Sequence[int]) -> None:
        """Start a request whose ring has nothing before `exact_from`, such as the end of its prefix hit.

        `window_pages` are `windows.pages` page numbers, the sink's first. After a hit they must hold the sink; the
        others need no zeroing.
        """
        self.set_exact_from(slot, exact_from)
        self._stage(1, slot, 0, window_pages)

    def set_exact_from(self, slot: int, position: int) -> None:
        self.exact_from[slot] = position
        self._stage(0, slot, 0, [position])

    def set_pages(self, slot: int, first: int, pages: Sequence[int]) -> None:
        """Set a request's history from its page `first` on. An engine may instead write `table` on the device."""
        self._stage(2, slot, first, [page * PAGE for page in pages])

    def _stage(self, table: int, slot: int, first: int, entries: Sequence[int]) -> None:
        """Entries past the end of the row are dropped: an engine's last block may reach beyond the context."""
        row = self._offsets[table] + slot * self._widths[table]
        self._staged.update(zip(range(row + first, row + self._widths[table]), entries, strict=False))

    # Steps

    def begin_step(self) -> None:
        """Upload the tables' new entries. Call it on the step's stream, outside any CUDA graph."""
        if self._staged:
            indices, entries = self.to_device([list(self._staged), list(self._staged.values())])
            self._tables.index_put_((indices,), entries)
            self._staged.clear()

    def observe(self, slots: np.ndarray, seq_lens: np.ndarray, prompt_tokens: int) -> None:
        """Tell the drift's sampler of a real step. `seq_lens` [requests] follow it, and leave out unverified tokens."""
        if self.drift is not None:
            self.drift.before_step(slots, seq_lens, self.exact_from, prompt_tokens)

    def end_step(self) -> None:
        if self.drift is not None:
            self.drift.settle()

    def set_requests(self, slots: Tensor) -> None:
        """Set the decode batch's request `slots` [batch], after `begin_step`. A CUDA graph can capture it."""
        if len(slots) > len(self._decode_args[-1][0]):  # padded beyond the slots; earlier graphs keep their buffer
            self._decode_args.append(self._tables.new_zeros(3, len(slots)).unbind())
        own, _, exact_from = (column[: len(slots)] for column in self._decode_args[-1])
        torch.index_select(self._exact_from, 0, own.copy_(slots), out=exact_from)

    def set_seq_lens(self, seq_lens: Tensor) -> None:
        """Set the decode batch's `seq_lens` [batch], new tokens included."""
        self._decode_args[-1][1][: len(seq_lens)].copy_(seq_lens)

    def decode_batch(self, requests: slice, query_len: int) -> DecodeBatch:
        """A batch of these `requests` among those that were set, in buffers that a CUDA graph can replay."""
        slots, seq_lens, exact_from = (column[requests] for column in self._decode_args[-1])
        return DecodeBatch(self.table, slots, seq_lens, exact_from, query_len)

    def prefill_batch(self, requests: Iterable[Sequence[int]]) -> PrefillBatch:
        """A batch from each request's slot, its tokens in the cache, and its new ones."""
        ranges = (QueryRange(slot, start, count, int(self.exact_from[slot])) for slot, start, count in requests)
        return PrefillBatch(self.table, tuple(ranges))

    def share(self, index: int, keys: Tensor | None, values: Tensor) -> tuple[Tensor, Tensor]:
        """Keep a shared layer's new keys and values, and give them to its readers, which bring none."""
        if keys is not None:
            self._new[index] = keys.clone(), values.clone()
        return self._new[index]

    @torch.no_grad()
    def attend(
        self,
        index: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        out: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Store layer `index`'s new keys and values, and attend. The arguments are as for `PackedCache.run`."""
        layer = self.layers[index]
        queries, keys, scale = *map(layer.convention.in_order, (queries, keys)), layer.convention.value_scale
        if layer.expanded and isinstance(batch, PrefillBatch) and layer.expanded.pays(self.stores[index], batch):
            return layer.expanded.prefill(self.stores[index], queries, keys, values, batch, layer.scoring, out)
        if scale == 1:
            return self.run(index, queries, keys, values, batch, layer.scoring, out, chosen)
        return self.run(index, queries, keys, values * scale, batch, layer.scoring, out, chosen).div_(scale)

    def to_device(self, numbers: ArrayLike) -> Tensor:
        return upload(numbers, self.device)
