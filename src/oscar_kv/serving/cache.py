"""A worker's cache. An engine tells it of rows that change hands and of each step, and then calls it for each layer."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from oscar_kv.attention import Batch, DecodeBatch, PageTable, PrefillBatch, Span
from oscar_kv.cache.arena import Arena
from oscar_kv.cache.budget import Budget
from oscar_kv.cache.drift import DriftSampler
from oscar_kv.cache.host import mark
from oscar_kv.cache.rows import Request, Rows
from oscar_kv.cache.sinks import SinkStore
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.profile import Profile
from oscar_kv.serving.metrics import Metrics
from oscar_kv.serving.weights import Attention


class ServerCache:
    table: PageTable  # of places, which the layers read
    namespace: str | None = None  # names its format and its model, if its pages may be stored or sent

    def __init__(
        self, profile: Profile, spec: CacheSpec, layers: Mapping[int, Attention], budget: Budget, device: torch.device
    ) -> None:
        self.profile, self.spec, self.layers, self.budget, self.device = profile, spec, layers, budget, device
        self.arena = Arena(spec, budget, device)
        sinks = SinkStore(self.arena.sinks(), budget.sinks) if budget.sinks else None
        self.rows = Rows(budget.requests + 1, spec.windows, sinks, refills=not budget.stock_bytes)
        self._copied: torch.cuda.Event | None = None
        self._metrics: Metrics | None = None
        self._drift: DriftSampler | None = None
        self._columns = torch.zeros(3, budget.requests + 1, dtype=torch.int32, device=device)
        self._new: dict[int, tuple[Tensor, Tensor]] = {}  # this step's keys and values of the shared layers
        self._exact_from = torch.zeros_like(self._columns[0])  # by row
        for index, layer in layers.items():
            self.arena.stores[index].warm_up(layer.query_heads, layer.scoring, spec.windows.spare + 1)

    @property
    def nbytes(self) -> int:
        return self.arena.nbytes + (0 if self.rows.sinks is None else self.rows.sinks.nbytes)

    def connect(self, first_slots: Tensor, labels: dict[str, str] | None) -> None:
        """`first_slots` [rows, pages] is the engine's own page table. `labels` turn the metrics on."""
        self._engines_table = first_slots
        self.table = PageTable(first_slots.new_zeros(first_slots.shape), self.budget.page_size)
        if labels is not None:
            self._metrics = Metrics(self.profile, labels)
            self._drift = DriftSampler(self.arena, self.table, self._metrics.report_errors)

    def reserve(self, batch: int) -> None:
        """Before any graph is captured. An engine may round a graph's batch up past the number of rows."""
        if batch > self._columns.shape[1]:
            self._columns = self._columns.new_zeros(3, batch)

    def clear(self) -> None:
        self.arena.clear()
        self.rows.clear()

    def release(self, row: int) -> Tensor | None:
        """The pages to give back to the engine."""
        self.rows.release(row)
        return self.arena.release(row)

    def begin_step(self, requests: Sequence[Request], decoding: bool) -> None:
        """Call it just before each step, on its stream."""
        self._settle()
        self._copied = None
        self.rows.before_step(requests, new := self.arena.new_rows())
        for row in () if self.rows.refills else new:
            self._exact_from[row].fill_(self.rows.exact_from(row))
        if self._drift is not None:
            (self._drift.before_decode if decoding else self._drift.before_prefill)(requests)
        if self._metrics is not None and not decoding:
            self._metrics.report_sinks(self.rows)

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Pages may be read and written inside it, on a stream that has waited for the last step. The next waits."""
        self._settle()
        yield
        self._copied = mark(self.device)

    def _settle(self) -> None:
        """What the last step left is read before anything moves."""
        if self._copied is not None:
            self._copied.wait(torch.cuda.current_stream(self.device))
        self.rows.settle()
        if self._drift is not None:
            self._drift.settle()
        self.arena.settle()

    def copy_table(self, rows: Tensor) -> None:
        """An overlapping scheduler changes its table for the next step while this one runs."""
        self.table.first_slots.index_put_((rows,), self.arena.translate(self._engines_table[rows]))

    def prefill_batch(self, spans: Iterable[tuple[int, int, int]]) -> PrefillBatch:
        """From each request's row, cached tokens and new tokens. Padding, in row 0, may be longer than a row is."""
        room, pieces = self.table.first_slots.shape[1] * self.table.page_size, []
        for row, start, count in spans:
            while not row and count > room:
                pieces.append(Span(0, 0, room, 0))
                count -= room
            pieces.append(Span(row, start, count, self.rows.exact_from(row)))
        return PrefillBatch(self.table, tuple(pieces))

    def decode_batch(self, rows: Tensor, lengths: Tensor, count: int) -> DecodeBatch:
        """It only copies on the device, into a buffer that never moves, so a CUDA graph can hold it."""
        columns = self._columns[:, : len(rows)]
        if columns.shape[1] < len(rows):  # an eager step, padded for its ranks; graphs still hold the old buffer
            columns = columns.new_zeros(3, len(rows))
        if not self.rows.refills:  # else it stays zero: a request has filled its ring by the end of its prefill
            columns[2].copy_(self._exact_from[rows])
        return DecodeBatch(self.table, columns[0].copy_(rows), columns[1].copy_(lengths), columns[2], count)

    @torch.no_grad()
    def attend(self, index: int, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
        """The queries and the result are [tokens, query heads·D]. A layer that reads a shared one gives no keys."""
        layer = self.layers[index]
        queries = queries.view(len(queries), layer.query_heads, -1)
        if index in self.spec.shared:
            keys, values = self._new[index] = self._new[index] if keys is None else (keys.clone(), values.clone())
        queries, keys, scale = *map(layer.convention.in_order, (queries, keys)), layer.convention.value_scale
        if scale == 1:
            return self.arena.run(index, queries, keys, values, batch, layer.scoring).flatten(1)
        return self.arena.run(index, queries, keys, values * scale, batch, layer.scoring).flatten(1) / scale
