"""One layer's paged store. This is the PyTorch reference for any device, which the CUDA and CPU kernels subclass."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from oscar_kv.attention.batch import Batch, BlockTable, DecodeBatch, PrefillBatch, QueryRange, Scoring
from oscar_kv.attention.partial import Partial, attend, chosen_mask
from oscar_kv.attention.spec import LayerSpec, gather, scatter
from oscar_kv.codec import LayerCodec

MAX_DECODE_LEN = 8  # tokens a request in one decode step: the sampled one and the speculative ones
BLOCK = 4096  # the most tokens that are quantized or dequantized at once, which bounds memory
_BAND = 128  # queries that share one mask


class Store:
    """Writes to and attends over the two buffers of a LayerSpec. Their owner does the paging, and may copy any entry.

    Throughout, queries are [tokens, query heads, D], keys [tokens, KV heads, D], values [tokens, KV heads, Dv], and the
    output is [tokens, query heads, Dv]. With MLA, the values are the latent, the keys its RoPE part, and the queries
    [tokens, query heads, Dv + D].
    """

    path = "torch"

    def __init__(self, spec: LayerSpec, pool: Tensor, window_buffer: Tensor) -> None:
        self.spec, self.codec, self.kv_heads, self.windows = spec, spec.codec, spec.kv_heads, spec.windows
        self.bind(pool, window_buffer)

    def bind(self, pool: Tensor, window_buffer: Tensor) -> None:
        """Switch to these buffers, which must be on the same device as the first ones."""
        for buffer, size in ((pool, self.spec.page_bytes), (window_buffer, self.spec.window_bytes)):
            if (buffer.dtype, buffer.shape[1:], buffer.stride(-1)) != (torch.uint8, (size,), 1):
                raise ValueError(f"Expected uint8 entries of {size} adjacent bytes, got {list(buffer.shape)}")
        self.pool, self.window_buffer = pool, window_buffer
        self.window_sides, self.sections = self.spec.window_sides(window_buffer), self.spec.sections(pool)

    @functools.cached_property
    def _codec(self) -> LayerCodec:
        return self.codec.to(self.pool.device)

    def is_mla(self, queries: Tensor) -> bool:
        return queries.shape[-1] == self.codec.key.head_dim + self.codec.value.head_dim

    def kernel_loaders(
        self, query_heads: int, scoring: Scoring, sparse: bool = False
    ) -> dict[Hashable, Callable[[], object]]:
        """A function that compiles and loads each variant of the kernels that a step may need, keyed by the variant."""
        return {}

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, scoring: Scoring, out: Tensor | None = None
    ) -> Tensor:
        """Write the new tokens and attend from them, by `decode` or `prefill`. `out` is as for `decode`."""
        if isinstance(batch, DecodeBatch):
            return self.decode(queries, keys, values, batch, scoring, out)
        return self._run_into(out, queries, keys, values, batch, scoring)

    @torch.no_grad()
    def write(self, keys: Tensor, values: Tensor, batch: PrefillBatch) -> None:
        """Write all tokens to the pool as codes, and those that end up in a window to the window buffer too."""
        windows, (request_slots, positions, seq_lens) = self.windows, batch.tokens.long()
        slots = batch.table.slots(request_slots, positions)
        kept = ((positions < windows.sink) | (positions >= seq_lens - windows.ring)).nonzero()[:, 0]
        self.write_windows(batch.table, request_slots[kept], positions[kept], keys[kept], values[kept])
        for new, codec, sections in zip(
            (keys, values), (self._codec.key, self._codec.value), self.sections, strict=True
        ):
            for block, where in zip(new.split(BLOCK), slots.split(BLOCK), strict=True):
                scatter(sections, where, *codec.encode(block.transpose(0, 1)))

    def write_windows(
        self, table: BlockTable, request_slot: int | Tensor, positions: Tensor, keys: Tensor, values: Tensor
    ) -> None:
        """Put keys and values [n, KV heads, D] at sequence positions [n], of one request slot or of [n]."""
        where = table.window_slots(self.windows, request_slot, positions)
        for side, new in zip(self.window_sides, (keys, values), strict=True):
            side.write(*where, new)

    def read_windows(self, table: BlockTable, request_slot: int | Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The reverse of `write_windows`. 8-bit windows give float32."""
        where = table.window_slots(self.windows, request_slot, positions)
        return self.window_sides[0].read(*where), self.window_sides[1].read(*where)

    def decode(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: DecodeBatch,
        scoring: Scoring,
        out: Tensor | None = None,
    ) -> Tensor:
        """As `prefill`, for a few tokens a request. The GPU kernels read the batch on the device, with no host sync.

        The result goes to `out` if given, which must be contiguous, have the queries' dtype, and overlap no input.
        """
        self._require_spare(batch)
        return self._run_into(out, queries, keys, values, batch, scoring)

    def _require_spare(self, batch: DecodeBatch) -> None:
        if not 1 <= batch.query_len <= (most := min(MAX_DECODE_LEN, self.windows.spare + 1)):
            raise ValueError(f"Cannot decode {batch.query_len} tokens a request in one step; this store takes {most}")

    def _run_into(
        self, out: Tensor | None, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, scoring: Scoring
    ) -> Tensor:
        wanted = (*queries.shape[:2], values.shape[2]), queries.dtype, queries.device
        if out is not None and ((out.shape, out.dtype, out.device) != wanted or not out.is_contiguous()):
            raise ValueError(f"The output must be contiguous, with the shape, dtype and device {wanted}")
        output = self._run(queries, keys, values, batch, scoring, out)
        return output if out is None or output is out else out.copy_(output)

    def _run(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, scoring: Scoring, out: Tensor | None
    ) -> Tensor:
        """Attend into `out`, or into a new tensor. On a GPU the step goes on in `CudaStore`, in cuda/store.py."""
        if isinstance(batch, PrefillBatch):
            return self.prefill(queries, keys, values, batch, scoring)
        if len((step := batch.as_prefill()).ranges) == len(batch.seq_lens):
            return self.prefill(queries, keys, values, step, scoring)
        real = (batch.seq_lens >= batch.query_len).repeat_interleave(batch.query_len)
        output = queries.new_zeros(*queries.shape[:2], values.shape[2])
        output[real] = self.prefill(queries[real], keys[real], values[real], step, scoring)
        return output

    @torch.no_grad()
    def prefill(self, queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring) -> Tensor:
        """Write the new tokens and attend from them, causally.

        New tokens are read exactly. The earlier ones are read as the request's first new token would read them.
        """
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        prefixes = self.write_and_recall(keys, values, batch)
        for (seq, where), (positions, exact) in zip(batch.pieces(), prefixes, strict=True):
            own, *new = (tensor[where].transpose(0, 1).float() for tensor in (queries, keys, values))
            result = attend(own, new[0], new[1], scoring, causal=seq.query_len > 1)
            if len(positions):
                result.absorb(attend(own, exact[0], exact[1], scoring))
            self._add_history(result, own, batch.table, seq, scoring)
            output[where] = result.finish(scoring)
        return output

    @torch.no_grad()
    def prefill_stepwise(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring
    ) -> Tensor:
        """Give the result of decoding token by token, at the cost of a prefill. `check` measures fidelity with this."""
        sink, ring = self.windows.sink, self.windows.reach
        prefixes = self.write_and_recall(keys, values, batch)
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        for (seq, where), (before, exact) in zip(batch.pieces(), prefixes, strict=True):
            own, end = queries[where].transpose(0, 1).float(), seq.start + seq.query_len
            new = torch.arange(seq.start, end, device=own.device)
            positions = torch.cat([before, new])
            held = (side.rounded(x[where]) for side, x in zip(self.window_sides, (keys, values), strict=True))
            exact = [torch.cat([old, x.transpose(0, 1)], 1) for old, x in zip(exact, held, strict=True)]
            bands = []
            for band, at in zip(own.split(_BAND, 1), new.split(_BAND), strict=True):
                visible = (positions <= at[:, None]) & ((positions < sink) | (positions > at[:, None] - ring))
                near = visible.any(0)
                bands.append(attend(band, exact[0][:, near], exact[1][:, near], scoring, visible=visible[:, near]))
            result = Partial(torch.cat([b.output for b in bands], 1), torch.cat([b.lse for b in bands], 1))
            self._add_history(result, own, batch.table, seq, scoring)
            # Tokens that leave the ring in this step. Queries `ring` or more positions later read them as codes.
            leaving = range(max(sink, self.windows.packed_range(seq.start, seq.exact_from).stop), end - ring)
            if leaving:
                late = leaving.start + ring - seq.start
                slots = self._slots(batch.table, seq, leaving)
                result.absorb(self._attend_packed(own[:, late:], slots, scoring, causal=True), late)
            output[where] = result.finish(scoring)
        return output

    @torch.no_grad()
    def attend_chosen(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        scoring: Scoring,
        chosen: Tensor,
        *,
        stepwise: bool = False,
    ) -> Tensor:
        """Sparse attention: write the new tokens, and attend from each to its `chosen` positions, int32 [tokens, k].

        A query's positions are distinct and in any order. Negative ones and those past its own are ignored, and if
        that leaves none its output is zero. Tokens are read as in `prefill`. With `stepwise`, each query reads the
        codes that it would read if the tokens were decoded one by one.
        """
        if (chosen.ndim, len(chosen), chosen.dtype, chosen.device) != (2, len(queries), torch.int32, self.pool.device):
            raise ValueError(f"Expected int32 positions [{len(queries)}, k] on {self.pool.device}")
        if isinstance(batch, DecodeBatch):
            self._require_spare(batch)
        return self._run_chosen(queries, keys, values, batch, scoring, chosen, stepwise)

    def _run_chosen(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        batch: Batch,
        scoring: Scoring,
        chosen: Tensor,
        stepwise: bool,
    ) -> Tensor:
        output = queries.new_zeros(*queries.shape[:2], values.shape[2])
        arange = functools.partial(torch.arange, device=self.pool.device)
        real = arange(len(queries))
        if isinstance(batch, DecodeBatch):
            real, batch = real[(batch.seq_lens > 0).repeat_interleave(batch.query_len)], batch.as_prefill()
        prefixes = self.write_and_recall(keys[real], values[real], batch)
        for (seq, where), (before, old) in zip(batch.pieces(), prefixes, strict=True):
            every, tokens = arange(seq.start + seq.query_len), real[where]
            held, new = torch.cat([before, every[seq.start :]]), [keys[tokens], values[tokens]]
            if stepwise:
                new = [side.rounded(x) for side, x in zip(self.window_sides, new, strict=True)]
            exact = [torch.cat([early, x.transpose(0, 1)], 1) for early, x in zip(old, new, strict=True)]
            for band, at in zip(tokens.split(_BAND), every[seq.start :, None].split(_BAND), strict=True):
                own = queries[band].transpose(0, 1).float()
                visible = chosen_mask(chosen[band], len(every)) & (every <= at)
                packed = (every <= (at if stepwise else seq.start) - self.windows.reach) | (every < seq.exact_from)
                packed = visible & packed & (every >= self.windows.sink)
                result = attend(own, exact[0], exact[1], scoring, visible=(visible & ~packed)[:, held])
                for block in filter(len, every[packed.any(0)].split(BLOCK)):
                    slots = batch.table.slots(seq.request_slot, block)
                    result.absorb(self._attend_packed(own, slots, scoring, visible=packed[:, block]))
                output[band] = result.finish(scoring).where(visible.any(1)[:, None, None], 0).to(output.dtype)
        return output

    def read_packed(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Dequantize slots [n] into keys and values [KV heads, n, D] in float32, in the model's basis."""
        keys, values = self._dequantize(slots)
        return self._codec.key.restore(keys), self._codec.value.restore(values)

    def _dequantize(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (
            codec.dequantize(*gather(sections, slots.long()))
            for codec, sections in zip((self._codec.key, self._codec.value), self.sections, strict=True)
        )
        return keys, values

    def write_and_recall(self, keys: Tensor, values: Tensor, batch: PrefillBatch) -> list[tuple[Tensor, list[Tensor]]]:
        """Write the batch. Return each request's earlier positions [n] in the windows, with their keys and values.

        Those are [KV heads, n, D]. Rings are read before the write and sinks after it, as a request's sink and history
        may be in pages that another writes.
        """
        positions = functools.partial(torch.arange, device=self.pool.device)
        earlier = []
        for seq, _ in batch.pieces():
            packed = self.windows.packed_range(seq.start, seq.exact_from)
            sink, ring = positions(packed.start), positions(packed.stop, seq.start)
            earlier.append((seq.request_slot, sink, ring, self.read_windows(batch.table, seq.request_slot, ring)))
        self.write(keys, values, batch)
        found = []
        for request_slot, sink, ring, from_ring in earlier:
            sides = zip(self.read_windows(batch.table, request_slot, sink), from_ring, strict=True)
            found.append((torch.cat([sink, ring]), [torch.cat(side).transpose(0, 1) for side in sides]))
        return found

    def _add_history(self, to: Partial, queries: Tensor, table: BlockTable, seq: QueryRange, scoring: Scoring) -> None:
        for slots in self.history_slots(table, seq, BLOCK):
            to.absorb(self._attend_packed(queries, slots, scoring))

    def history_slots(self, table: BlockTable, seq: QueryRange, block: int) -> tuple[Tensor, ...]:
        """The slots of the tokens that a request's first new one reads as codes, `block` at a time."""
        packed = self.windows.packed_range(seq.start, seq.exact_from)
        return self._slots(table, seq, packed).split(block) if packed else ()

    def _slots(self, table: BlockTable, seq: QueryRange, tokens: range) -> Tensor:
        return table.slots(seq.request_slot, torch.arange(tokens.start, tokens.stop, device=self.pool.device))

    def _attend_packed(
        self, queries: Tensor, slots: Tensor, scoring: Scoring, *, causal: bool = False, visible: Tensor | None = None
    ) -> Partial:
        """Attend from queries [query heads, n, D] over codes. It rotates the queries and outputs, not the history."""
        key, value, shape = self._codec.key, self._codec.value, queries.shape
        keys, values = self._dequantize(slots)
        grouped = queries.reshape(self.kv_heads, -1, shape[2])
        sides = (value, key) if self.is_mla(queries) else (key,)
        parts = list(zip(sides, grouped.split([side.head_dim for side in sides], 2), strict=True))
        biases = [(part @ side.mean[..., None]).view(shape[:2]) for side, part in parts if side.mean is not None]
        grouped = torch.cat([part if side.backward is None else part @ side.backward.mT for side, part in parts], 2)
        bias = functools.reduce(torch.add, biases) if biases else None
        result = attend(grouped.view(shape), keys, values, scoring, causal=causal, visible=visible, bias=bias)
        output = value.restore(result.output.reshape(*grouped.shape[:2], -1))
        return Partial(output.view(*shape[:2], -1), result.lse)
