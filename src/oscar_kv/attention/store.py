"""One layer's paged store. This is the PyTorch reference for any device, which the CUDA and CPU kernels subclass."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from oscar_kv.attention.batch import Batch, BlockTable, DecodeBatch, PrefillBatch, QueryRange, Scoring
from oscar_kv.attention.partial import Partial, attend
from oscar_kv.attention.spec import LayerSpec, gather, scatter
from oscar_kv.codec import LayerCodec

MAX_DECODE_LEN = 8  # tokens a request in one decode step: the sampled one and the speculative ones
BLOCK = 4096  # the most tokens that are quantized or dequantized at once, which bounds memory
_BAND = 128  # queries that share one mask in `prefill_stepwise`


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
        self.exact, self.sections = self.spec.exact(window_buffer), self.spec.sections(pool)

    @functools.cached_property
    def _codec(self) -> LayerCodec:
        return self.codec.to(self.pool.device)

    def is_mla(self, queries: Tensor) -> bool:
        return queries.shape[-1] == self.codec.key.head_dim + self.codec.value.head_dim

    def kernel_loaders(self, query_heads: int, scoring: Scoring) -> dict[Hashable, Callable[[], object]]:
        """A function that compiles and loads each variant of the kernels that a step may need, keyed by the variant."""
        return {}

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, scoring: Scoring, out: Tensor | None = None
    ) -> Tensor:
        """Write the new tokens and attend from them, by `decode` or `prefill`. `out` is as for `decode`."""
        if isinstance(batch, DecodeBatch):
            return self.decode(queries, keys, values, batch, scoring, out)
        self._require_output(out, queries, values)
        output = self.prefill(queries, keys, values, batch, scoring)
        return output if out is None else out.copy_(output)

    @torch.no_grad()
    def write(self, keys: Tensor, values: Tensor, batch: PrefillBatch) -> None:
        """Write all tokens to the pool as codes, and those that end up in a window to the window buffer too."""
        windows, (request_slots, positions, seq_lens) = self.windows, batch.tokens.long()
        slots = batch.table.slots(request_slots, positions)
        kept = ((positions < windows.sink) | (positions >= seq_lens - windows.ring)).nonzero()[:, 0]
        sides = zip((keys, values), (self._codec.key, self._codec.value), self.sections, self.exact, strict=True)
        for new, codec, sections, exact in sides:
            exact[request_slots[kept], :, windows.place(positions[kept])] = new[kept].to(exact.dtype)
            for block, where in zip(new.split(BLOCK), slots.split(BLOCK), strict=True):
                scatter(sections, where, *codec.encode(block.transpose(0, 1)))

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
        if not 1 <= batch.query_len <= (most := min(MAX_DECODE_LEN, self.windows.spare + 1)):
            raise ValueError(f"Cannot decode {batch.query_len} tokens a request in one step; this store takes {most}")
        self._require_output(out, queries, values)
        output = self._run_decode(queries, keys, values, batch, scoring, out)
        return output if out is None or output is out else out.copy_(output)

    def _run_decode(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: DecodeBatch, scoring: Scoring, out: Tensor | None
    ) -> Tensor:
        """Decode into `out`, or into a new tensor. On a GPU the step goes on in `CudaStore`, in cuda/store.py."""
        return self.prefill(queries, keys, values, batch.as_prefill(), scoring)

    @torch.no_grad()
    def prefill(self, queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring) -> Tensor:
        """Write the new tokens and attend from them, causally.

        New tokens are read exactly. The earlier ones are read as the request's first new token would read them.
        """
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        prefixes = [self._exact_prefix(seq) for seq, _ in batch.pieces()]
        self.write(keys, values, batch)  # first, as one request's history may be in pages that another writes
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
        prefixes = [self._exact_prefix(seq) for seq, _ in batch.pieces()]
        self.write(keys, values, batch)
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        for (seq, where), (before, exact) in zip(batch.pieces(), prefixes, strict=True):
            own, end = queries[where].transpose(0, 1).float(), seq.start + seq.query_len
            new = torch.arange(seq.start, end, device=own.device)
            positions = torch.cat([before, new])
            exact = [
                torch.cat([old, x[where].transpose(0, 1)], 1) for old, x in zip(exact, (keys, values), strict=True)
            ]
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
                partial = self._attend_packed(own[:, late:], batch.table, seq, leaving, scoring, True)
                result.absorb(partial, late)
            output[where] = result.finish(scoring)
        return output

    def read_packed(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Dequantize slots [n] into keys and values [KV heads, n, D] in float32, in the model's basis."""
        keys, values = self._dequantize(slots)
        return self._codec.key.restore(keys), self._codec.value.restore(values)

    def _require_output(self, out: Tensor | None, queries: Tensor, values: Tensor) -> None:
        if out is None:
            return
        wanted = (*queries.shape[:2], values.shape[2]), queries.dtype, queries.device
        if (out.shape, out.dtype, out.device) != wanted or not out.is_contiguous():
            raise ValueError(f"The output must be contiguous, with the shape, dtype and device {wanted}")

    def _dequantize(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (
            codec.dequantize(*gather(sections, slots.long()))
            for codec, sections in zip((self._codec.key, self._codec.value), self.sections, strict=True)
        )
        return keys, values

    def _exact_prefix(self, seq: QueryRange) -> tuple[Tensor, list[Tensor]]:
        """The earlier positions [n] that the first new token reads exactly, and their keys and values [heads, n, D]."""
        packed = self.windows.packed_range(seq.start, seq.exact_from)
        positions = torch.cat([torch.arange(packed.start), torch.arange(packed.stop, seq.start)]).to(self.pool.device)
        kept = self.windows.place(positions)
        return positions, [side[seq.request_slot].index_select(1, kept) for side in self.exact]

    def _add_history(self, to: Partial, queries: Tensor, table: BlockTable, seq: QueryRange, scoring: Scoring) -> None:
        packed = self.windows.packed_range(seq.start, seq.exact_from)
        for first in range(0, len(packed), BLOCK):
            to.absorb(self._attend_packed(queries, table, seq, packed[first : first + BLOCK], scoring, False))

    def _attend_packed(
        self, queries: Tensor, table: BlockTable, seq: QueryRange, tokens: range, scoring: Scoring, causal: bool
    ) -> Partial:
        """Attend from queries [query heads, n, D] over codes. It rotates the queries and outputs, not the history."""
        key, value, shape = self._codec.key, self._codec.value, queries.shape
        positions = torch.arange(tokens.start, tokens.stop, device=queries.device)
        keys, values = self._dequantize(table.slots(seq.request_slot, positions))
        grouped = queries.reshape(self.kv_heads, -1, shape[2])
        sides = (value, key) if self.is_mla(queries) else (key,)
        parts = list(zip(sides, grouped.split([side.head_dim for side in sides], 2), strict=True))
        biases = [(part @ side.mean[..., None]).view(shape[:2]) for side, part in parts if side.mean is not None]
        grouped = torch.cat([part if side.backward is None else part @ side.backward.mT for side, part in parts], 2)
        bias = functools.reduce(torch.add, biases) if biases else None
        result = attend(grouped.view(shape), keys, values, scoring, causal=causal, bias=bias)
        output = value.restore(result.output.reshape(*grouped.shape[:2], -1))
        return Partial(output.view(*shape[:2], -1), result.lse)
