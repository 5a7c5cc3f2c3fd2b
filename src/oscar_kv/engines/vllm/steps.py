"""A worker's cache on vLLM's blocks: the rows of exact windows, their sinks, and each step's batches.

A request's row is its index in vLLM's model runner. One more row takes padding, and its pages are vLLM's null block.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import PAGE, Batch, DecodeBatch, PageTable, PrefillBatch, Span
from oscar_kv.cache.budget import QUERY_COPIES, decode_scratch
from oscar_kv.cache.packed import PackedCache
from oscar_kv.cache.sinks import sink_views
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.serving.weights import Attention


class Scheduled(NamedTuple):
    """A step's requests, in the order of their tokens."""

    rows: np.ndarray
    starts: np.ndarray  # too high by any drafts of the last step that were rejected, as the host does not wait to know
    counts: np.ndarray
    prefilling: np.ndarray
    lengths: Tensor  # on the device, and exact
    blocks: np.ndarray  # of history; a running request's are only ever added to


@dataclass
class Step:
    parts: list[tuple[Batch, slice | Tensor]] = field(default_factory=list)  # each with where its tokens are
    # For hits on a sink that this very step computes: their rows, the places, and where those tokens are.
    lent: list[tuple[Tensor, slice, slice]] = field(default_factory=list)


class BlockCache(PackedCache):
    def __init__(
        self, spec: CacheSpec, layers: Mapping[int, Attention], requests: int, page_bytes: int, device: torch.device
    ) -> None:
        """`page_bytes` is what vLLM gives a page of all layers, which on another rank may be more than they need."""
        super().__init__(spec)
        self.layers, self.page_bytes, self.padding, self.hits = layers, page_bytes, requests, 0
        self.shares_null_block = False
        windows = spec.windows
        # Shorter sequences are cheap to compute. And past this, the sink is final whatever drafts were rejected.
        self.published_at = windows.sink + max(windows.reach, 2 * windows.spare + 1)
        self.rows = torch.zeros(requests + 1, spec.row_bytes, dtype=torch.uint8, device=device)
        self._sinks = sink_views(spec, self.rows)
        self.sink_bytes = sum(view[0].numel() for view in self._sinks)
        self._columns = torch.zeros(3, requests, dtype=torch.int32, device=device)  # a CUDA graph holds these
        self._exact_from = np.zeros(requests, np.int32)
        self._fresh = np.zeros(requests, bool)  # rows that have yet to see their request's first step
        self._unpublished = np.zeros(requests, bool)
        self._sink_blocks: dict[int, Sequence[int]] = {}
        self._publishing: list[int] = []
        self._sent = b""  # what the columns and the page table on the device were made from
        self.bind_history(self.rows.new_zeros(1, page_bytes))  # so that vLLM's profile of memory sees the stores
        for index, layer in layers.items():
            self.stores[index].warm_up(layer.query_heads, layer.scoring, windows.spare + 1)

    def bind_history(self, blocks: Tensor) -> None:
        """`blocks` [blocks, bytes] have one page each, or several and a stride that is whole pages."""
        self._inside = torch.arange(0, blocks.shape[1] // self.page_bytes * PAGE, PAGE, device=blocks.device).int()
        stride = self.page_bytes if len(self._inside) > 1 else blocks.stride(0)
        pages = blocks.stride(0) // stride
        self._block_slots, self._sent = pages * PAGE, b""
        pool = blocks.as_strided(((len(blocks) - 1) * pages + len(self._inside), self.page_bytes), (stride, 1))
        in_page = in_row = 0
        for index, layer in self.spec.layers.items():
            self.lend(index, pool.narrow(1, in_page, layer.page_bytes), self.rows.narrow(1, in_row, layer.row_bytes))
            in_page, in_row = in_page + layer.page_bytes, in_row + layer.row_bytes

    def bind_sinks(self, blocks: Tensor) -> None:
        self._sink_pool = blocks

    def connect(self, history: Tensor, sinks: Tensor | None = None) -> None:
        """vLLM's tables [rows, blocks] of the two groups. Without a prefix cache or a sink there is no second."""
        self._history_table, self._sink_table, self._sent = history, sinks, b""
        self._slots = history.new_zeros(len(self.rows), history.shape[1], len(self._inside))
        self.table = PageTable(self._slots.flatten(1), PAGE)

    def admit(self, row: int, cached: int, sink_blocks: Sequence[int]) -> None:
        """A request that was preempted comes back as a new one."""
        self._exact_from[row], self._sink_blocks[row], self._fresh[row] = cached, sink_blocks, True
        self._unpublished[row] = bool(sink_blocks) and not cached
        self.hits += cached > 0

    def resume(self, row: int, length: int, dropped: int) -> None:
        """With more input. As the last part stopped, vLLM dropped so many steps that had already written the ring."""
        windows = self.spec.windows
        intact = length - windows.recent + dropped * (1 + windows.spare)
        self._exact_from[row] = max(self._exact_from[row], min(intact, length))

    def padding_step(self, requests: int, count: int) -> Step:
        """For capturing a graph, or replaying one without requests. Whatever vLLM makes up, no row is touched."""
        columns, self._sent = self._columns[:, :requests], b""
        columns.copy_(self._to_device([[self.padding], [count], [0]]))
        return Step([(DecodeBatch(self.table, columns[0], columns[1], columns[2], count), slice(requests * count))])

    def begin_step(self, scheduled: Scheduled, graph: int | None) -> Step:
        """`graph` is the number of requests of the decode graph that will run the step, if one does."""
        rows, starts, counts, prefilling, lengths, blocks = scheduled
        real, offsets, fresh = len(rows), [0, *np.cumsum(counts).tolist()], self._fresh[rows]
        host = np.tile(np.array([[self.padding], [counts[0]], [0]], np.int32), graph or real)
        host[0, :real], host[2, :real] = rows, self._exact_from[rows]
        columns, sent = self._columns[:, : host.shape[1]], host.tobytes() + blocks.tobytes()
        if sent != self._sent or prefilling.any() or fresh.any():  # most decode steps change only the lengths
            own, self._sent = columns.copy_(self._to_device(host))[0, :real], sent
            self._slots[own] = self._history_table[own][..., None] * self._block_slots + self._inside
        columns[1, :real] = lengths[:real]

        publishing = np.flatnonzero(self._unpublished[rows] & (starts + counts >= self.published_at))
        self._publishing = rows[publishing].tolist()
        step = Step()
        if fresh.any():
            writers = {int(rows[at]): (int(starts[at]), offsets[at]) for at in publishing}
            step.lent = self._open_rows(rows[fresh].tolist(), writers)

        # A hit may read pages that this step writes. Decodes never do, and go first; prefills are one batch.
        decoding = np.full(real, True) if graph else ~prefilling | ((counts == 1) & ~fresh)
        first = 0
        for count, alike in itertools.groupby((counts * decoding).tolist()):
            last = graph or first + len(list(alike))
            if count:
                batch = DecodeBatch(self.table, *columns[:, first:last], count)  # type: ignore[call-arg]
                step.parts.append((batch, slice(offsets[first], offsets[first] + (last - first) * count)))
            first = last
        if len(others := np.flatnonzero(~decoding)):
            spans = np.stack([rows, starts, counts, host[2]], 1)[others].tolist()
            where: Any = slice(offsets[others[0]], offsets[others[-1] + 1])
            if others[-1] - others[0] >= len(others):
                where = self._to_device(np.flatnonzero(np.repeat(~decoding, counts)))
            step.parts.append((PrefillBatch(self.table, tuple(Span(*span) for span in spans)), where))
        return step

    def attend(
        self, index: int, queries: Tensor, keys: Tensor, values: Tensor, output: Tensor, step: Step | None
    ) -> None:
        if step is None:  # vLLM measures how much memory a step takes
            decode = self.padding * decode_scratch(self.spec.layers[index], queries.shape[1])
            queries.new_empty(max(QUERY_COPIES * queries.nbytes, decode), dtype=torch.uint8)
        if step is None or not step.parts:
            output.zero_()
            return
        for rows, places, where in step.lent:
            for exact, new in zip(self.stores[index].exact, (keys, values), strict=True):
                exact[rows, :, places] = new[where].transpose(0, 1).to(exact.dtype)
        for batch, tokens in step.parts:
            inputs = queries[tokens], keys[tokens], values[tokens]
            if isinstance(tokens, slice) and output.is_contiguous():
                self.run(index, *inputs, batch, self.layers[index].scoring, output[tokens])
            else:
                output[tokens] = self.run(index, *inputs, batch, self.layers[index].scoring)
        if self.shares_null_block:  # stock layers read it, under a mask that does not hide what is not finite
            self.stores[index].pool[0].zero_()

    def end_step(self) -> None:
        """Call it before vLLM can hand the step's blocks to anyone else."""
        for row in self._publishing:
            blocks = self._blocks_of(row)
            flat = self.rows.new_empty(len(blocks), self._sink_pool.shape[1])
            for view, part in self._split(flat):
                part.copy_(view[row])
            self._sink_pool.view(torch.int64)[blocks] = flat.view(torch.int64)  # indexing copies an element at a time
            self._unpublished[row] = False
        self._publishing = []

    def _open_rows(self, rows: list[int], writers: dict[int, tuple[int, int]]) -> list[tuple[Tensor, slice, slice]]:
        """Give each hit its sink. `writers` are the rows that publish theirs after this step, with start and offset."""
        self._fresh[rows] = False
        writer_of = {block: row for row in writers for block in self._sink_blocks[row]}
        followers: dict[int, list[int]] = {}
        for row in rows:
            self.rows[row].zero_()  # the last request may have left what is not finite
        for row in rows:
            if not (self._exact_from[row] and self._sink_blocks[row]):
                continue
            if (writer := next((writer_of[b] for b in self._sink_blocks[row] if b in writer_of), None)) is None:
                for view, part in self._split(self._sink_pool.view(torch.int64)[self._blocks_of(row)]):
                    view[row] = part
                continue
            followers.setdefault(writer, []).append(row)
            for view in self._sinks:
                view[row] = view[writer]
        sink = self.spec.windows.sink
        return [
            (self._to_device(followers[row]), slice(start, sink), slice(offset, offset + sink - start))
            for row, (start, offset) in writers.items()
            if row in followers and start < sink
        ]

    def _blocks_of(self, row: int) -> Tensor:
        assert self._sink_table is not None
        return self._sink_table[row, : -(-self.sink_bytes // self._sink_pool.shape[1])]

    def _split(self, blocks: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each view of the sinks, and its part of one sink's blocks."""
        parts = blocks.view(torch.uint8).view(-1)[: self.sink_bytes].split([view[0].numel() for view in self._sinks])
        return [(view, part.view(view.shape[1:])) for view, part in zip(self._sinks, parts, strict=True)]

    def _to_device(self, numbers: object) -> Tensor:
        return PrefillBatch(self.table, ()).to_device(np.asarray(numbers))
