"""The store on an NVIDIA GPU: the same bytes and results as `Store`, from fused kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention.batch import DecodeBatch, PageTable, PrefillBatch, Scoring, Span
from oscar_kv.attention.cuda import arguments, dense, gpu
from oscar_kv.attention.cuda.arguments import aligned, tokens
from oscar_kv.attention.cuda.matrices import Matrices
from oscar_kv.attention.cuda.variant import USE_TORCH, Decode, Format
from oscar_kv.attention.spec import LayerSpec
from oscar_kv.attention.store import Store
from oscar_kv.errors import OscarError

PREFIX_BLOCK = 4 * dense.ROUND  # the most tokens of a prefix that are unpacked at once
_THREADS, _BLOCK_TOKENS = 128, 64  # of every kernel in prefill.cu, and of `merge`
_LOG2E = math.log2(math.e)

_choose = functools.cache(Decode.choose)


@functools.cache
def _require_subnormals(card: gpu.Gpu, format: Format, device: torch.device) -> None:
    sums = torch.zeros(2, dtype=torch.float32, device=device)
    probe = card.kernel("prefill.cu", format.defines, "probe")
    card.launch(probe, (1, 1, 1), _THREADS, 0, arguments.Probe(sums.data_ptr()))
    if sums.tolist() != [48, 48]:
        raise OscarError(
            f"This GPU's tensor cores drop subnormal numbers, which the kernels need. Use another, {USE_TORCH}"
        )


class CudaStore(Store):
    path = "fused"

    def __init__(self, spec: LayerSpec, pool: Tensor, rows: Tensor) -> None:
        super().__init__(spec, pool, rows)
        card, codec = self._gpu, spec.codec
        self._format = Format.of(codec, self.spec.dtype)
        _require_subnormals(card, self._format, self.pool.device)
        self._matrices = Matrices.of(codec, self.kv_heads, self.pool.device)

    def warm_up(self, query_heads: int, scoring: Scoring, count: int = 1) -> None:
        self._decode_kernels(query_heads, scoring)
        for name in ("write_tokens", "unpack_tokens", "shift_lse", "combine"):
            self._gpu.kernel("prefill.cu", self._format.defines, name)

    def write(self, keys: Tensor, values: Tensor, batch: PrefillBatch) -> None:
        count = batch.offsets[-1]
        keys, values = self._checked(count, batch.table, keys, values)
        inputs = (tokens(keys), tokens(values))
        write = arguments.Write(self._layer(), arguments.table(batch.table), inputs, batch.tokens.data_ptr(), count)
        self._launch("write_tokens", self._grid(count), write, shared=_BLOCK_TOKENS * (5 * self.head_dim + 16))

    def decode(self, queries: Tensor, keys: Tensor, values: Tensor, batch: DecodeBatch, scoring: Scoring) -> Tensor:
        count, query_heads, size = queries.shape
        keys, values, queries = self._checked(count, batch.table, keys, values, queries)
        for column in (batch.rows, batch.lengths, batch.exact_from):
            if (column.dtype, column.shape, column.device) != (torch.int32, (count,), self.pool.device):
                raise ValueError(f"A decode batch needs int32 tensors of {count} entries on {self.pool.device}")
        columns = [column.contiguous() for column in (batch.rows, batch.lengths, batch.exact_from)]
        output = queries.new_empty(queries.shape)
        if not count:
            return output
        build, attend, merge = self._decode_kernels(query_heads, scoring)
        blocks, tiles = self._gpu.card.processors, -(-self.windows.size // build.window_tile)
        results = (count * self.kv_heads * (tiles + 1) + blocks) * build.queries
        scratch = queries.new_empty(results * (size + 1), dtype=torch.float32)
        sinks = (
            None if scoring.null_logits is None else scoring.null_logits.to(scratch.device, torch.float32).contiguous()
        )
        step = arguments.Step(
            self._layer(),
            arguments.table(batch.table),
            tokens(queries),
            (tokens(keys), tokens(values)),
            *(column.data_ptr() for column in columns),
            sinks=arguments.address(sinks),
            partials=scratch.data_ptr(),
            weights=scratch.data_ptr() + results * size * scratch.itemsize,
            output=output.data_ptr(),
            scale=scoring.scale * _LOG2E,
            softcap=(scoring.softcap or 0.0) * _LOG2E,
            batch=count,
            blocks=blocks,
            window_tiles=tiles,
        )
        self._gpu.launch(attend, (blocks, 1, 1), build.threads, build.shared_bytes, step)
        self._gpu.launch(merge, (count * query_heads, 1, 1), _THREADS, _THREADS * 32, step, early=True)
        return output

    @torch.no_grad()
    def prefill(self, queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring) -> Tensor:
        """Prefill is bound by arithmetic, so stock attention does it, over bounded blocks of the unpacked prefix."""
        keys, values, queries = self._checked(batch.offsets[-1], batch.table, keys, values, queries)
        if not len(queries):
            return torch.empty_like(queries)
        output, lse = dense.attend_within_spans(queries, keys, values, batch, scoring)
        for span, where in batch.pieces():
            if span.start:
                merged = self._add_prefix(queries[where], output[where], lse[:, where], batch.table, span, scoring)
                if scoring.null_logits is not None:
                    lse[:, where] = merged
        if scoring.null_logits is not None:
            output *= torch.sigmoid(lse.T - scoring.null_logits.float())[..., None]
        self.write(keys, values, batch)  # last, because it overwrites the ring
        return output.to(queries.dtype).contiguous()

    def prefill_stepwise(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring
    ) -> Tensor:
        """Really token by token, so that a measurement of fidelity goes through the kernels that serve."""
        outputs = [queries.new_empty(0, *queries.shape[1:])]
        for span, where in batch.pieces():
            steps = [(span.row, span.start + 1 + index, span.exact_from) for index in range(span.count)]
            columns = torch.tensor(steps, dtype=torch.int32).to(self.pool.device).T.contiguous()
            parts = [part.split(1) for part in (queries[where], keys[where], values[where], *columns)]
            for query, key, value, *step in zip(*parts, strict=True):
                outputs.append(self.decode(query, key, value, DecodeBatch(batch.table, *step), scoring))
        return torch.cat(outputs)

    def _add_prefix(
        self, queries: Tensor, output: Tensor, lse: Tensor, table: PageTable, span: Span, scoring: Scoring
    ) -> Tensor:
        """Merge attention over the span's prefix into `output`, and return the log-sum-exp that sinks need."""
        regular = span.start - span.start % dense.ROUND if dense.suits_cudnn(queries) else span.start
        firsts = [*range(0, regular, PREFIX_BLOCK), *([regular] if regular < span.start else [])]
        packed = self.windows.packed_range(span.start, span.exact_from)
        scratch = queries.new_empty(2, min(span.start, PREFIX_BLOCK), self.kv_heads, self.head_dim)
        # Sums over several blocks stay in float32, so that rounding does not grow with the prefix.
        running = output.new_empty(output.shape, dtype=torch.float32) if len(firsts) > 1 else output
        so_far, centred = output, self.codec.key.mean is not None and scoring.softcap is None
        if centred:
            self._shift(lse, queries, -scoring.scale)
        for first, stop in zip(firsts, [*firsts[1:], span.start], strict=True):
            keys, values = scratch[:, : stop - first]
            unpack = arguments.Unpack(self._layer(), arguments.table(table), (tokens(keys), tokens(values)))
            unpack.row, unpack.first, unpack.count = span.row, first, stop - first
            unpack.packed_begin, unpack.packed_end, unpack.centre_keys = packed.start, packed.stop, centred
            self._launch("unpack_tokens", self._grid(stop - first), unpack)
            merged = (output if stop == span.start else running, lse.new_empty(lse.shape))
            self._combine((so_far, lse), dense.attend(queries, keys, values, scoring, False), merged)
            so_far, lse = merged
        if centred and scoring.null_logits is not None:
            self._shift(lse, queries, scoring.scale)
        return lse

    def _shift(self, lse: Tensor, queries: Tensor, scale: float) -> None:
        count, heads, _ = queries.shape
        keys, share = self._matrices.sides[0], heads // self.kv_heads
        shift = arguments.Shift(keys, tokens(queries), lse.data_ptr(), lse.stride(0), scale, count, share)
        self._launch("shift_lse", (self._grid(count)[0], heads, 1), shift)

    def _combine(self, *results: tuple[Tensor, Tensor]) -> None:
        first, second, merged = (
            arguments.Result(tokens(output), lse.data_ptr(), lse.stride(0), output.dtype == torch.float32)
            for output, lse in results
        )
        count, heads, size = results[0][0].shape
        blocks = -(-count * heads * size // (8 * _THREADS))
        self._launch("combine", (blocks, 1, 1), arguments.Combine((first, second), merged, count, heads))

    @property
    def _gpu(self) -> gpu.Gpu:
        return gpu.gpu_of(self.pool.device)

    def _decode_kernels(self, query_heads: int, scoring: Scoring) -> tuple[Decode, Any, Any]:
        build = _choose(self._format, query_heads // self.kv_heads, scoring.softcap is not None, self._gpu.card)
        defines = build.defines
        return build, self._gpu.kernel("decode.cu", defines, "attend"), self._gpu.kernel("decode.cu", defines, "merge")

    def _launch(self, name: str, grid: tuple[int, int, int], structure: Any, shared: int = 0) -> None:
        if grid[0]:
            kernel = self._gpu.kernel("prefill.cu", self._format.defines, name)
            self._gpu.launch(kernel, grid, _THREADS, shared, structure)

    def _grid(self, count: int) -> tuple[int, int, int]:
        return -(-count // _BLOCK_TOKENS), self.kv_heads, 2

    def _layer(self) -> Any:
        if not (self.pool.is_contiguous() and self.rows.is_contiguous()):
            raise ValueError("The store's tensors must stay contiguous")
        matrices, windows, memory = self._matrices, self.windows, (self.pool.data_ptr(), self.rows.data_ptr())
        counts = self.kv_heads, windows.sink, windows.ring
        return arguments.Layer(matrices.sides, matrices.query, *memory, *counts, matrices.bits_before)

    def _checked(self, count: int, table: PageTable, *tensors: Tensor) -> list[Tensor]:
        """Keys, values and perhaps queries, ready for kernels that trust their arguments."""
        device, dtype = self.pool.device, self.spec.dtype
        if (table.first_slots.dtype, table.first_slots.device) != (torch.int32, device):
            raise ValueError(f"The page table must be int32 on {device}")
        for index, tensor in enumerate(tensors):
            heads = self.kv_heads * (1 if index < 2 else max(1, tensor.shape[1] // self.kv_heads))
            if tensor.shape != (count, heads, self.head_dim) or tensor.device != device:
                raise ValueError(f"Expected {[count, heads, self.head_dim]} on {device}, got {list(tensor.shape)}")
        return [aligned(tensor if tensor.dtype == dtype else tensor.to(dtype)) for tensor in tensors]
