"""A worker's cache. An engine tells it of freed request slots and of each step, then calls it for each layer."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import Batch, BlockTable, DecodeBatch, PrefillBatch, QueryRange
from oscar_kv.cache.arena import Arena
from oscar_kv.cache.budget import Budget
from oscar_kv.cache.drift import DriftSampler
from oscar_kv.cache.host import record_event
from oscar_kv.cache.sinks import SinkStore
from oscar_kv.cache.slots import Request, RequestSlots
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.profile import Profile
from oscar_kv.serving.metrics import Metrics
from oscar_kv.serving.weights import Attention


class ServerCache:
    table: BlockTable  # the block table that the layers read, of physical pages
    namespace: str | None = None  # names its format and its model, if its pages may be stored or sent

    def __init__(
        self, profile: Profile, spec: CacheSpec, layers: Mapping[int, Attention], budget: Budget, device: torch.device
    ) -> None:
        self.profile, self.spec, self.layers, self.budget, self.device = profile, spec, layers, budget, device
        self.arena = Arena(spec, budget, device)
        sinks = SinkStore(self.arena.sinks(), budget.sinks) if budget.sinks else None
        self.slots = RequestSlots(budget.requests + 1, spec.windows, sinks, refills=not budget.native_bytes)
        self._copied: torch.cuda.Event | None = None
        self._metrics: Metrics | None = None
        self._drift: DriftSampler | None = None
        self._decode_inputs = torch.zeros(3, budget.requests + 1, dtype=torch.int32, device=device)
        self._new: dict[int, tuple[Tensor, Tensor]] = {}  # this step's keys and values of the shared layers
        self._exact_from = torch.zeros_like(self._decode_inputs[0])  # by request slot
        self.arena.warm_up({index: (layer.query_heads, layer.scoring) for index, layer in layers.items()})

    @property
    def nbytes(self) -> int:
        return self.arena.nbytes + self.budget.sinks * self.arena.sink_bytes

    def connect(self, first_slots: Tensor, labels: dict[str, str] | None) -> None:
        """Attach the engine's block table, `first_slots` [request slots, pages]. `labels` turn the metrics on."""
        self._engine_table = first_slots
        self.table = BlockTable(first_slots.new_zeros(first_slots.shape), self.budget.page_size)
        if labels is not None:
            self._metrics = Metrics(self.profile, self.spec.windows, labels)
            self._drift = DriftSampler(self.arena, self.table, self._metrics.report_errors)

    def reserve(self, batch: int) -> None:
        """Grow the decode buffers before graph capture: a graph's batch may exceed the number of request slots."""
        if batch > self._decode_inputs.shape[1]:
            self._decode_inputs = self._decode_inputs.new_zeros(3, batch)

    def clear(self) -> None:
        self.arena.clear()
        self.slots.clear()

    def release(self, req_slot: int) -> Tensor | None:
        """Free a request slot. Returns the pages that the engine gets back, if any."""
        self.slots.release(req_slot)
        return self.arena.release(req_slot)

    def begin_step(self, requests: Sequence[Request], decoding: bool) -> None:
        """Move pages and sinks for the step's requests. Call it just before each step, on its stream."""
        self._settle()
        self._copied = None
        self.slots.before_step(requests, new := self.arena.new_slots())
        for req_slot in () if self.slots.refills else new:
            self._exact_from[req_slot].fill_(self.slots.exact_from(req_slot))
        if self._drift is not None:
            slots, starts, ends = np.array([request[:3] for request in requests]).reshape(-1, 3).T
            exact_from = np.zeros(self.budget.requests + 1, int)
            exact_from[slots] = [self.slots.exact_from(slot) for slot in slots]
            self._drift.before_step(slots, ends, exact_from, 0 if decoding else int((ends - starts).sum()))
        if self._metrics is not None and not decoding:
            self._metrics.hits.inc(self.slots.hits)
            self._metrics.misses.inc(self.slots.misses)
            self.slots.hits = self.slots.misses = 0

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Allow copies of pages, on a stream that has waited for the last step. The next step waits for them."""
        self._settle()
        yield
        self._copied = record_event(self.device)

    def _settle(self) -> None:
        """Read the last step's sinks and drift samples, and only then let the arena move pages."""
        if self._copied is not None:
            self._copied.wait(torch.cuda.current_stream(self.device))
        self.slots.settle()
        if self._drift is not None:
            self._drift.settle()
        self.arena.settle()

    def copy_table(self, req_slots: Tensor) -> None:
        """Copy the block table of `req_slots` [batch]: an overlap scheduler changes its own during the step."""
        self.table.first_slots.index_put_((req_slots,), self.arena.translate(self._engine_table[req_slots]))

    def prefill_batch(self, requests: Iterable[tuple[int, int, int]]) -> PrefillBatch:
        """Build it from each request's slot, cached and new tokens. Padding, in slot 0, is split to fit the table."""
        room, ranges = self.table.first_slots.shape[1] * self.table.page_size, []
        for req_slot, start, count in requests:
            while not req_slot and count > room:
                ranges.append(QueryRange(0, 0, room, 0))
                count -= room
            ranges.append(QueryRange(req_slot, start, count, self.slots.exact_from(req_slot)))
        return PrefillBatch(self.table, tuple(ranges))

    def decode_batch(self, req_slots: Tensor, seq_lens: Tensor, decode_len: int) -> DecodeBatch:
        """Build it from `req_slots` and `seq_lens` [batch], in fixed buffers that a CUDA graph can replay."""
        columns = self._decode_inputs[:, : len(req_slots)]
        if columns.shape[1] < len(req_slots):  # an eager step, padded for its ranks; graphs still hold the old buffer
            columns = columns.new_zeros(3, len(req_slots))
        if not self.slots.refills:  # else it stays zero: a request has filled its ring by the end of its prefill
            columns[2].copy_(self._exact_from[req_slots])
        return DecodeBatch(self.table, columns[0].copy_(req_slots), columns[1].copy_(seq_lens), columns[2], decode_len)

    @torch.no_grad()
    def attend(self, index: int, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        """Store the new keys and values [tokens, KV heads, D], and attend. Queries and result are [tokens, heads·D].

        A layer that reads a shared layer's cache gives no keys or values.
        """
        layer = self.layers[index]
        queries = queries.view(len(queries), layer.query_heads, -1)
        if index in self.spec.shared:
            keys, values = self._new[index] = self._new[index] if keys is None else (keys.clone(), values.clone())
        queries, keys, scale = *map(layer.convention.in_order, (queries, keys)), layer.convention.value_scale
        if scale == 1:
            return self.arena.run(index, queries, keys, values, batch, layer.scoring).flatten(1)
        return self.arena.run(index, queries, keys, values * scale, batch, layer.scoring).flatten(1) / scale
