"""A worker's cache on vLLM's blocks, and each step's kernel batches. `oscar_kv.attention` defines the terms.

The quantized history is in vLLM's blocks, and the exact windows in a buffer of our own, by request slot: a request's
index in vLLM's model runner. One more slot takes a CUDA graph's padding, and its pages are vLLM's null block. A request
publishes its sink by copying it to blocks of vLLM's, from which a later prefix hit restores it.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import PAGE, Batch, BlockTable, DecodeBatch, PrefillBatch, QueryRange
from oscar_kv.cache.budget import QUERY_COPIES, decode_scratch
from oscar_kv.cache.packed import PackedCache
from oscar_kv.cache.sinks import sink_views
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.serving.weights import Attention


class Scheduled(NamedTuple):
    """A step's requests, in the order of their tokens. Each field is [num_reqs]."""

    req_slots: np.ndarray
    num_computed: np.ndarray  # may include rejected speculative tokens, as the host does not wait to learn of them
    query_lens: np.ndarray
    is_prefilling: np.ndarray
    seq_lens: Tensor  # on the device, and exact; padding may follow
    num_blocks: np.ndarray  # in the history's block table, which only grows, so a new count means a changed table


# For prefix hits on a sink that this step computes: (their request slots [n], sink positions, source tokens).
SinkCopy = tuple[Tensor, slice, slice]


@dataclass
class Step:
    """The attention metadata of every packed layer."""

    batches: list[tuple[Batch, slice | Tensor]] = field(default_factory=list)  # each with its index into num_tokens
    sink_copies: list[SinkCopy] = field(default_factory=list)


class BlockCache(PackedCache):
    def __init__(
        self, spec: CacheSpec, layers: Mapping[int, Attention], max_num_seqs: int, page_bytes: int, device: torch.device
    ) -> None:
        """`page_bytes` is the size of a page of all layers on the rank that needs the most."""
        super().__init__(spec)
        self.layers, self.page_bytes, self.hits, self.shares_null_block = layers, page_bytes, 0, False
        self.max_num_seqs = self._padding_slot = max_num_seqs
        windows = spec.windows
        # The seq_len at which a sink is published. Before that it is cheap to compute, or may hold speculative tokens.
        self.published_at = windows.sink + max(windows.reach, 2 * windows.spare + 1)
        self.window_buffer = torch.zeros(max_num_seqs + 1, spec.window_bytes, dtype=torch.uint8, device=device)
        self._sinks = sink_views(spec, self.window_buffer)
        self.sink_bytes = sum(view[0].numel() for view in self._sinks)
        # The decode kernel's req_slots, seq_lens and exact_from. CUDA graphs hold the address, so it is never replaced.
        self._decode_args = torch.zeros(3, max_num_seqs, dtype=torch.int32, device=device)
        self._exact_from = np.zeros(max_num_seqs, np.int32)  # by slot: the recent window has nothing before this
        self._is_new = np.zeros(max_num_seqs, bool)  # by slot: its request has not had a step
        self._unpublished = np.zeros(max_num_seqs, bool)  # by slot: its sink is not yet in its sink blocks
        self._sink_blocks: dict[int, Sequence[int]] = {}
        self._publishing: list[int] = []
        self._uploaded = b""  # the host data from which `_decode_args` and `table` were last filled
        self.bind_history(self.window_buffer.new_zeros(1, page_bytes))  # so that memory profiling sees the stores
        self.warm_up({index: (layer.query_heads, layer.scoring) for index, layer in layers.items()})

    def bind_history(self, blocks: Tensor) -> None:
        """View vLLM's uint8 [num_blocks, bytes] as pages of PAGE tokens, and give each layer its bytes of every page.

        A block is one page, or several in a hybrid model. Then its stride must be a whole number of pages.
        """
        self._page_starts = torch.arange(0, blocks.shape[1] // self.page_bytes * PAGE, PAGE, device=blocks.device).int()
        stride = self.page_bytes if len(self._page_starts) > 1 else blocks.stride(0)
        pages = blocks.stride(0) // stride
        self._block_stride, self._uploaded = pages * PAGE, b""  # in tokens
        pool = blocks.as_strided(((len(blocks) - 1) * pages + len(self._page_starts), self.page_bytes), (stride, 1))
        page_offset = window_offset = 0
        for index, layer in self.spec.layers.items():
            exact = self.window_buffer.narrow(1, window_offset, layer.window_bytes)
            self.bind_layer(index, pool.narrow(1, page_offset, layer.page_bytes), exact)
            page_offset, window_offset = page_offset + layer.page_bytes, window_offset + layer.window_bytes

    def bind_sinks(self, blocks: Tensor) -> None:
        self._sink_pool = blocks

    def bind_block_tables(self, history: Tensor, sinks: Tensor | None = None) -> None:
        """Use vLLM's int32 [max_num_seqs, max_blocks]. Sinks have one only with prefix caching."""
        self._history_table, self._sink_table, self._uploaded = history, sinks, b""
        # The kernels' block table: for each request slot, block and page in it, the page's first token in the pool.
        self._block_table = history.new_zeros(len(self.window_buffer), history.shape[1], len(self._page_starts))
        self.table = BlockTable(self._block_table.flatten(1), PAGE)

    def admit(self, slot: int, num_cached: int, sink_blocks: Sequence[int]) -> None:
        """Start a request, or a preempted one again, after a prefix hit of `num_cached` tokens."""
        self._exact_from[slot], self._sink_blocks[slot], self._is_new[slot] = num_cached, sink_blocks, True
        self._unpublished[slot] = bool(sink_blocks) and not num_cached
        self.hits += num_cached > 0

    def resume(self, slot: int, seq_len: int, dropped_steps: int) -> None:
        """Continue after streamed input. Raise `exact_from` past the ring entries that discarded steps overwrote."""
        windows = self.spec.windows
        intact = seq_len - windows.recent + dropped_steps * (1 + windows.spare)
        self._exact_from[slot] = max(self._exact_from[slot], min(intact, seq_len))

    def padding_step(self, num_reqs: int, query_len: int) -> Step:
        """A decode step on the padding slot alone, to capture a CUDA graph or to replay one without requests."""
        args, self._uploaded = self._decode_args[:, :num_reqs], b""
        args.copy_(self._to_device([[self._padding_slot], [query_len], [0]]))
        return Step([(self._decode_batch(args, query_len), slice(num_reqs * query_len))])

    def begin_step(self, scheduled: Scheduled, padded_reqs: int | None) -> Step:
        """Fill the kernels' arguments, and split the step into decode batches and one prefill batch.

        If a full CUDA graph replays the step, `padded_reqs` is its number of requests, padding included.
        """
        slots, num_computed, query_lens, is_prefilling, seq_lens, num_blocks = scheduled
        num_reqs, query_start_loc, is_new = len(slots), [0, *np.cumsum(query_lens).tolist()], self._is_new[slots]
        host = np.tile(np.array([[self._padding_slot], [query_lens[0]], [0]], np.int32), padded_reqs or num_reqs)
        host[0, :num_reqs], host[2, :num_reqs] = slots, self._exact_from[slots]
        # `host` and `args` are int32 [3, padded requests]: req_slots, seq_lens (set below but for padding), exact_from.
        args, upload = self._decode_args[:, : host.shape[1]], host.tobytes() + num_blocks.tobytes()
        if upload != self._uploaded or is_prefilling.any() or is_new.any():  # most decode steps change only seq_lens
            active, self._uploaded = args.copy_(self._to_device(host))[0, :num_reqs], upload
            self._block_table[active] = self._history_table[active][..., None] * self._block_stride + self._page_starts
        args[1, :num_reqs] = seq_lens[:num_reqs]

        publishing = np.flatnonzero(self._unpublished[slots] & (num_computed + query_lens >= self.published_at))
        self._publishing = slots[publishing].tolist()
        step = Step()
        if is_new.any():
            writers = {int(slots[at]): (int(num_computed[at]), query_start_loc[at]) for at in publishing}
            step.sink_copies = self._open_slots(slots[is_new].tolist(), writers)

        # Adjacent decodes of one query_len are a batch. All prefills are one more, which runs last and writes before it
        # attends, as a prefix hit may read pages that another request writes in this step.
        is_decode = np.full(num_reqs, True) if padded_reqs else ~is_prefilling | ((query_lens == 1) & ~is_new)
        first = 0
        for query_len, alike in itertools.groupby((query_lens * is_decode).tolist()):
            last = padded_reqs or first + len(list(alike))
            if query_len:
                tokens: Any = slice(query_start_loc[first], query_start_loc[first] + (last - first) * query_len)
                step.batches.append((self._decode_batch(args[:, first:last], query_len), tokens))
            first = last
        if len(prefills := np.flatnonzero(~is_decode)):
            query_ranges = np.stack([slots, num_computed, query_lens, host[2]], 1)[prefills].tolist()
            tokens = slice(query_start_loc[prefills[0]], query_start_loc[prefills[-1] + 1])
            if prefills[-1] - prefills[0] >= len(prefills):  # decodes lie between them
                tokens = self._to_device(np.flatnonzero(np.repeat(~is_decode, query_lens)))
            step.batches.append((PrefillBatch(self.table, tuple(QueryRange(*one) for one in query_ranges)), tokens))
        return step

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, output: Tensor, step: Step | None) -> None:
        """Store layer `index`'s new keys and values and attend, into `output`. Shapes are as in `Impl.forward`."""
        if step is None:  # vLLM is profiling memory, so take what a real step would
            decode = self.max_num_seqs * decode_scratch(self.spec.layers[index], query.shape[1])
            query.new_empty(max(QUERY_COPIES * query.nbytes, decode), dtype=torch.uint8)
        if step is None or not step.batches:
            output.zero_()
            return
        for slots, positions, source in step.sink_copies:
            for exact, new in zip(self.stores[index].exact, (key, value), strict=True):
                exact[slots, :, positions] = new[source].transpose(0, 1).to(exact.dtype)
        for batch, tokens in step.batches:
            inputs = query[tokens], key[tokens], value[tokens]
            if isinstance(tokens, slice) and output.is_contiguous():
                self.run(index, *inputs, batch, self.layers[index].scoring, output[tokens])
            else:
                output[tokens] = self.run(index, *inputs, batch, self.layers[index].scoring)
        if self.shares_null_block:  # padding wrote codes there, which vLLM's own layers could read as NaN
            self.stores[index].pool[0].zero_()

    def end_step(self) -> None:
        """Copy the sinks that this step finished to their blocks, before vLLM can give those to another request."""
        for slot in self._publishing:
            blocks = self._sink_block_ids(slot)
            flat = self.window_buffer.new_empty(len(blocks), self._sink_pool.shape[1])
            for view, part in self._sink_parts(flat):
                part.copy_(view[slot])
            self._sink_pool.view(torch.int64)[blocks] = flat.view(torch.int64)  # indexing copies an element at a time
            self._unpublished[slot] = False
        self._publishing = []

    def _decode_batch(self, args: Tensor, query_len: int) -> DecodeBatch:
        req_slots, seq_lens, exact_from = args
        return DecodeBatch(self.table, req_slots, seq_lens, exact_from, query_len)

    def _open_slots(self, slots: list[int], writers: dict[int, tuple[int, int]]) -> list[SinkCopy]:
        """Clear new requests' windows, and give each prefix hit its sink.

        `writers` has the first position and query offset of each slot that finishes a sink in this step.
        """
        self._is_new[slots] = False
        writer_of = {block: slot for slot in writers for block in self._sink_blocks[slot]}
        readers: dict[int, list[int]] = {}
        for slot in slots:
            self.window_buffer[slot].zero_()  # the last request may have left NaN
        for slot in slots:
            if not (self._exact_from[slot] and self._sink_blocks[slot]):
                continue
            if (writer := next((writer_of[b] for b in self._sink_blocks[slot] if b in writer_of), None)) is None:
                for view, part in self._sink_parts(self._sink_pool.view(torch.int64)[self._sink_block_ids(slot)]):
                    view[slot] = part
                continue
            readers.setdefault(writer, []).append(slot)
            for view in self._sinks:
                view[slot] = view[writer]
        sink = self.spec.windows.sink
        return [
            (self._to_device(readers[slot]), slice(start, sink), slice(offset, offset + sink - start))
            for slot, (start, offset) in writers.items()
            if slot in readers and start < sink
        ]

    def _sink_block_ids(self, slot: int) -> Tensor:
        assert self._sink_table is not None
        return self._sink_table[slot, : -(-self.sink_bytes // self._sink_pool.shape[1])]

    def _sink_parts(self, blocks: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair each view of the sinks [slots, heads, sink, bytes] with its part of one sink's `blocks`."""
        parts = blocks.view(torch.uint8).view(-1)[: self.sink_bytes].split([view[0].numel() for view in self._sinks])
        return [(view, part.view(view.shape[1:])) for view, part in zip(self._sinks, parts, strict=True)]

    def _to_device(self, numbers: object) -> Tensor:
        return PrefillBatch(self.table, ()).to_device(np.asarray(numbers))
