"""The store on an NVIDIA GPU: the same bytes and results as `Store`, from fused kernels."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention.batch import Batch, BlockTable, DecodeBatch, PrefillBatch, Scoring
from oscar_kv.attention.cuda import arguments, gpu, sparse
from oscar_kv.attention.cuda.arguments import aligned, tokens
from oscar_kv.attention.cuda.matrices import Matrices
from oscar_kv.attention.cuda.schedule import Prefill, schedule
from oscar_kv.attention.cuda.variant import USE_TORCH, WINDOW_TILE, Decode, Format, Sparse, WideDecode, cdiv
from oscar_kv.attention.spec import LayerSpec
from oscar_kv.attention.store import Store
from oscar_kv.errors import OscarError

_THREADS = 128  # of `decode_combine`, and of every kernel in write.cu and wide_decode.cu
_PREFILL_COMBINE_THREADS = 256
_COMBINE_CHANNELS = 32  # that one block of wide decode's `decode_combine` takes
_COMBINES_PER_SM = 4  # blocks of `decode_combine` an SM; past this, each block takes several queries
_TILES_PER_SM = 7  # of the windows; on an H200, 20 is up to 5% slower
_CROWDING = 2  # blocks of `decode_combine` may leave half of the SMs unused
_LOG2E = math.log2(math.e)

_Operands = list[Tensor]  # the output, queries, keys and values of one step, each [tokens, heads, D] and 16-bit


@functools.cache
def _require_subnormals(card: gpu.Gpu, format: Format, device: torch.device) -> None:
    sums = torch.zeros(2, dtype=torch.float32, device=device)
    probe = card.kernel("write.cu", format.defines, "probe")
    card.launch(probe, (1, 1, 1), _THREADS, 0, arguments.Probe(sums.data_ptr()))
    if sums.tolist() != [48, 48]:
        raise OscarError(
            f"This GPU's tensor cores drop subnormal numbers, which the kernels need. Use another, {USE_TORCH}"
        )


def _floor_pow2(number: int) -> int:
    """The largest power of two up to `number`, and at least 1."""
    return 1 << max(number.bit_length() - 1, 0)


class CudaStore(Store):
    path = "fused"

    def __init__(self, spec: LayerSpec, pool: Tensor, window_buffer: Tensor) -> None:
        self._gpu = gpu.gpu_of(pool.device)
        self._format = Format.of(spec.codec, spec.dtype, spec.windows.bits)
        _require_subnormals(self._gpu, self._format, pool.device)
        self._matrices = Matrices.of(spec.codec, spec.kv_heads, pool.device)
        self._widths = set(spec.codec.widths(spec.kv_heads))
        mean = spec.codec.key.mean
        centring = torch.zeros_like(spec.key_gains) + (0 if mean is None else mean.cpu()), spec.key_gains
        self._key_centring = torch.stack([part.view(-1, 4) for part in centring], 1).to(pool.device)
        self._tiles_taken = torch.zeros(1, dtype=torch.int32, device=pool.device)
        names = "write_tokens", "write_rings", "read_windows"
        self._copiers = {name: self._gpu.kernel("write.cu", self._format.defines, name) for name in names}
        self._checked_table: BlockTable | None = None
        self._loaded: dict[tuple[Any, ...], Any] = {}
        super().__init__(spec, pool, window_buffer)

    def bind(self, pool: Tensor, window_buffer: Tensor) -> None:
        super().bind(pool, window_buffer)
        memory = pool.data_ptr(), window_buffer.data_ptr(), pool.stride(0), window_buffer.stride(0)
        if window_buffer.stride(0) >= 2**31:
            raise OscarError("The GPU kernels take windows of under 2 GiB a request and layer. Use shorter ones.")
        if any(number % 16 for number in memory):
            raise ValueError(
                "The kernels need every page and every entry of the windows to start at a multiple of 16 bytes"
            )
        windows, fields = self.windows, (*memory[:2], self._key_centring.data_ptr(), *memory[2:])
        counts = self.kv_heads, windows.sink, windows.reach, windows.ring, windows.entry_size, windows.pages
        paging = (windows.entry_size - 1).bit_length(), -windows.sink % (windows.page_size or 1)
        self._layer = arguments.Layer(self._matrices.sides, *fields, *counts, *paging, self._matrices.bits_before)

    def kernel_loaders(
        self, query_heads: int, scoring: Scoring, sparse: bool = False
    ) -> dict[Hashable, Callable[[], object]]:
        variants = [self._variant(Sparse if sparse else Prefill, query_heads, scoring)]
        for query_len in () if sparse else range(1, self.windows.spare + 2):
            is_wide = WideDecode.serves(self._format, query_heads // self.kv_heads * query_len)
            variants.append(self._variant(WideDecode if is_wide else Decode, query_heads, scoring, query_len))
        return {variant: functools.partial(self._load, variant) for variant in variants}

    def write(self, keys: Tensor, values: Tensor, batch: PrefillBatch) -> None:
        keys, values = self._checked(batch.offsets[-1], batch.table, keys, values)
        self._copy("write_tokens", keys, values, batch.tokens)

    def prefill(self, queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring) -> Tensor:
        return self._run(queries, keys, values, batch, scoring, None)

    def _run(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, scoring: Scoring, out: Tensor | None
    ) -> Tensor:
        parts: list[tuple[Batch, slice]]
        if isinstance(batch, DecodeBatch):
            count, parts = batch.seq_lens.shape[0] * batch.query_len, [(batch, slice(None))]
        else:
            count, parts = batch.offsets[-1], batch.parts
        keys, values, queries = self._checked(count, batch.table, keys, values, queries)
        if out is None or out.dtype != queries.dtype or out.data_ptr() % 16:
            out = queries.new_empty(*queries.shape[:2], values.shape[2])
        tensors = [out, queries, keys, values]
        for part, where in parts:
            own = tensors if len(parts) == 1 else [tensor[where] for tensor in tensors]
            if isinstance(part, DecodeBatch):
                self._decode(own, part, scoring)
            else:
                self._prefill(own, part, scoring)
        return out

    def prefill_stepwise(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring
    ) -> Tensor:
        """Decode token by token, so that fidelity is measured on the kernels that serve."""
        outputs = [queries.new_empty(0, queries.shape[1], values.shape[2])]
        for seq, where in batch.pieces():
            steps = [(seq.request_slot, seq.start + 1 + index, seq.exact_from) for index in range(seq.query_len)]
            columns = torch.tensor(steps, dtype=torch.int32).to(self.pool.device).T.contiguous()
            parts = [part.split(1) for part in (queries[where], keys[where], values[where], *columns)]
            for query, key, value, request_slot, seq_len, exact_from in zip(*parts, strict=True):
                step = DecodeBatch(batch.table, request_slot, seq_len, exact_from)
                outputs.append(self.decode(query, key, value, step, scoring))
        return torch.cat(outputs)

    def _decode(self, tensors: _Operands, batch: DecodeBatch, scoring: Scoring) -> None:
        """Launch the kernels of decode.cu or of wide_decode.cu, which fill the output.

        No grid or buffer depends on seq_lens, so a CUDA graph can replay them. decode.cu draws segments and splits.
        """
        requests, query_heads, columns = batch.request_slots.shape[0], tensors[1].shape[1], self._columns(batch)
        if not requests:
            return
        if WideDecode.serves(self._format, query_heads // self.kv_heads * batch.query_len):
            return self._decode_wide(tensors, batch, scoring, columns)
        blocks, launch = self._gpu.card.sm_count, self._gpu.launch
        variant, rotate, attend, combine = self._kernels(Decode, query_heads, scoring, batch.query_len)
        segments, per_pass = requests * variant.passes * self.kv_heads, variant.queries
        tiles, tile = self._window_tiles(segments, _TILES_PER_SM * blocks)
        partial_count = segments * (tiles + 1) + blocks * variant.block_splits  # see `history_partial` in split_kv.cuh
        _keep_alive, common = self._common_arguments(tensors, scoring, partial_count * per_pass, segments)
        subgroups = 4 * _THREADS // self._format.value.size  # of a combine block; a thread has 4 channels of one query
        ways = subgroups if segments * per_pass <= _COMBINES_PER_SM * blocks else 1
        # Where SMs are spare, blocks share the rotation of a band of 16 queries, 64 channels each.
        bands = cdiv(requests * variant.passes * per_pass, 16)
        slices = min(cdiv(self._format.key.size, 64), _floor_pow2(blocks // (bands * self.kv_heads)))
        numbers = requests, blocks, tiles, tile, ways, slices
        rotated = tensors[0].new_empty(segments * per_pass * self._format.rotated_query_bytes, dtype=torch.uint8)
        args = arguments.Decode(*common, *(column.data_ptr() for column in columns), *numbers, rotated.data_ptr())
        launch(rotate, (bands, self.kv_heads, slices), _THREADS, self._format.rotation_bytes, args, pdl=True)
        launch(attend, (blocks, 1, 1), variant.threads, variant.shared_bytes, args, pdl=True)
        # Combine blocks would crowd onto the first free SMs, and wait for L2. Spare shared memory spreads them.
        groups = cdiv(per_pass * ways, subgroups)
        shared_bytes = self._gpu.card.shared_bytes // (1 + cdiv(_CROWDING * segments * groups, blocks))
        launch(combine, (segments, groups, 1), _THREADS, max(_THREADS * 32, shared_bytes), args, pdl=True)

    def _columns(self, batch: DecodeBatch) -> list[Tensor]:
        requests, device = batch.request_slots.shape[0], self.pool.device
        columns = [column.contiguous() for column in (batch.request_slots, batch.seq_lens, batch.exact_from)]
        if any((column.dtype, column.shape, column.device) != (torch.int32, (requests,), device) for column in columns):
            raise ValueError(f"A decode batch needs int32 tensors of {requests} entries on {device}")
        return columns

    def _window_tiles(self, segments: int, wanted: int) -> tuple[int, int]:
        """Cut each segment's windows into (tiles, positions a tile), as few as give about `wanted` tiles in all.

        Each tile has a prologue and a partial output, but too few leave warps idle at the end.
        """
        tile = max(WINDOW_TILE, 16 * cdiv(self.windows.size, 16 * cdiv(wanted, segments)))
        return cdiv(self.windows.size, tile), tile

    def _decode_wide(self, tensors: _Operands, batch: DecodeBatch, scoring: Scoring, columns: list[Tensor]) -> None:
        _, queries, keys, _ = tensors
        format, card, launch, requests = self._format, self._gpu.card, self._gpu.launch, batch.request_slots.shape[0]
        variant, rotate, attend, combine, finish = self._kernels(WideDecode, queries.shape[1], scoring, batch.query_len)
        blocks_per_sm, shared_bytes = variant.occupancy(self._widths, card)
        blocks = max(3, blocks_per_sm * card.sm_count)  # one for each kind of work
        segments, per_pass = requests * variant.passes * self.kv_heads, variant.queries
        bands, runs = cdiv(per_pass, 16), cdiv(len(keys), 16) * self.kv_heads * 2
        tiles, tile = self._window_tiles(segments * bands, blocks // 2)
        partial_count = segments * (tiles + 2) + blocks
        _keep_alive, common = self._common_arguments(tensors, scoring, partial_count * per_pass, segments)
        rotated = queries.new_empty(variant.rotated_bytes(segments, runs), dtype=torch.uint8)

        # Spread each rotation and each combine over as many blocks as the GPU runs at once.
        parts, subgroups = format.value.size // _COMBINE_CHANNELS, 4 * _THREADS // _COMBINE_CHANNELS
        slices = min(format.value.size // 64, _floor_pow2(3 * card.sm_count // (segments * bands)))
        room = _COMBINES_PER_SM * card.sm_count * subgroups
        ways = min(subgroups, _floor_pow2(room // (segments * per_pass * parts)))
        numbers = requests, blocks, tiles, tile, ways, slices
        args = arguments.Decode(*common, *(column.data_ptr() for column in columns), *numbers, rotated.data_ptr())
        rotations = runs + segments * bands * (1 + format.mla)
        launch(rotate, (rotations * slices, 1, 1), _THREADS, format.rotation_bytes, args)
        launch(attend, (blocks, 1, 1), _THREADS, shared_bytes, args, pdl=True)
        launch(combine, (segments, cdiv(per_pass * ways, subgroups), parts), _THREADS, _THREADS * 32, args, pdl=True)
        launch(finish, (segments, bands, slices), _THREADS, format.rotation_bytes, args, pdl=True)

    def _prefill(self, tensors: _Operands, batch: PrefillBatch, scoring: Scoring) -> None:
        """Write codes and sinks first, as another request may read them. Write rings once the old ones are read.

        Where all requests are new, attention reads no cache. The write then follows it, on each SM as that falls idle.
        """
        _, queries, keys, values = tensors
        (variant, attend, combine), heads = self._kernels(Prefill, queries.shape[1], scoring), self.kv_heads
        shape = (self.windows, variant, heads, self._gpu.card.sm_count)
        if (plan := batch.plans.get(shape)) is None:
            plan = batch.plans[shape] = schedule(batch, *shape)
        new = batch.tokens
        if plan.reads_cache:
            self._copy("write_tokens", keys, values, new, with_rings=not plan.reads_rings)
        old = [keys, values]
        if plan.recalled is not None:
            old = [side.new_empty(plan.recalled.shape[1], *side.shape[1:]) for side in old]
            self._copy("read_windows", old[0], old[1], plan.recalled)
        if plan.reads_rings:
            self._copy("write_rings", keys, values, new)

        blocks = min(self._gpu.card.sm_count, plan.jobs.shape[0] * heads)
        partials = plan.partial_count * heads * variant.queries
        _keep_alive, common = self._common_arguments(tensors, scoring, partials)
        args = arguments.Prefill(*common, tuple(map(tokens, old)), plan.jobs.data_ptr(), plan.jobs.shape[0], blocks)
        self._gpu.launch(attend, (blocks, 1, 1), variant.threads, variant.shared_bytes, args)
        if not plan.reads_cache:
            self._copy("write_tokens", keys, values, new, pdl=True)
        if plan.partial_count:
            args.jobs = plan.splits.data_ptr()
            grid = (cdiv(variant.queries * values.shape[2], 4 * _PREFILL_COMBINE_THREADS), heads, len(plan.splits))
            self._gpu.launch(combine, grid, _PREFILL_COMBINE_THREADS, 0, args)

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
        """Launch the kernels of sparse.cu. They write a decode step's tokens too, and a CUDA graph can replay them."""
        if not self._format.mla or self.kv_heads > 1:
            raise OscarError(f"The GPU kernels have sparse attention only for MLA. Use another model, {USE_TORCH}")
        count = len(batch.seq_lens) * batch.query_len if isinstance(batch, DecodeBatch) else batch.offsets[-1]
        keys, values, queries = self._checked(count, batch.table, keys, values, queries)
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        _keep_alive, common = self._common_arguments([output, queries, keys, values], scoring, 0)
        kernels = self._kernels(Sparse, queries.shape[1], scoring)
        launch = functools.partial(sparse.launch, self._gpu, kernels, arguments.Sparse(*common), queries, chosen)
        if isinstance(batch, DecodeBatch):
            launch(self._columns(batch), batch.query_len, range(count), True)
        elif stepwise:
            columns = sparse.token_columns(batch)[:3]
            for token in range(count):
                launch(columns, 1, range(token, token + 1), True)
        else:  # as in `_prefill`
            self._copy("write_tokens", keys, values, batch.tokens, with_rings=False)
            launch(sparse.token_columns(batch), 1, range(count), False)
            self._copy("write_rings", keys, values, batch.tokens)
        return output

    def _copy(
        self, name: str, keys: Tensor, values: Tensor, which: Tensor, with_rings: bool = True, pdl: bool = False
    ) -> None:
        """Launch a kernel of write.cu on the tokens that `which` describes, as `PrefillBatch.tokens` does."""
        if not (count := keys.shape[0]):
            return
        inputs = tokens(keys), tokens(values)
        write = arguments.Write(self._layer, self._table, inputs, which.data_ptr(), count, with_rings)
        block, shared = self._format.write_block if name == "write_tokens" else (16 if self._format.wide else 64, 0)
        self._gpu.launch(self._copiers[name], (cdiv(count, block), self.kv_heads, 2), _THREADS, shared, write, pdl)

    def _common_arguments(self, tensors: _Operands, scoring: Scoring, partials: int, segments: int = 0) -> Any:
        """Allocate the split-KV workspace. Return what must outlive the launch, and the arguments' leading fields."""
        floats = partials * self._format.value.size  # float32 [partials, Dv], [partials] of LSEs, decode's SplitRanges
        scratch = tensors[0].new_empty(floats + partials + 2 * segments, dtype=torch.float32)
        logits = scoring.sink_logits
        logits = None if logits is None else logits.to(scratch.device, torch.float32).contiguous()
        sinks = None if logits is None else logits.data_ptr()
        scores = arguments.Scoring(sinks, scoring.scale * _LOG2E, (scoring.softcap or 0) * _LOG2E)
        output, queries, *inputs = map(tokens, tensors)
        fields = self._layer, self._table, queries, tuple(inputs), output, scores
        first = scratch.data_ptr()
        for_decode = (first + 4 * (floats + partials), self._tiles_taken.data_ptr()) if segments else ()
        return [scratch, logits], (*fields, first, first + 4 * floats, *for_decode)

    def _kernels(self, kind: Any, query_heads: int, scoring: Scoring, *shape: Any) -> tuple[Any, ...]:
        """Return (variant, *kernels), cached. A variant that `kernel_loaders` left out is compiled here, mid-step."""
        if (found := self._loaded.get(key := (query_heads, scoring.softcap is not None, *shape))) is None:
            variant = self._variant(kind, query_heads, scoring, *shape)
            found = self._loaded[key] = (variant, *self._load(variant))
        return found

    def _variant(self, kind: Any, query_heads: int, scoring: Scoring, *shape: Any) -> Any:
        """Choose a variant of `Decode`, `WideDecode`, `Prefill` or `Sparse`."""
        gqa_group, softcap = query_heads // self.kv_heads, scoring.softcap is not None
        return kind.choose(self._format, gqa_group, softcap, *shape, self._gpu.card)

    def _load(self, variant: Any) -> list[Any]:
        return [self._gpu.kernel(variant.source, variant.defines, name) for name in variant.kernels]

    def _checked(self, count: int, table: BlockTable, *tensors: Tensor) -> list[Tensor]:
        """Check and take the step's table. Check keys, values and optionally queries, and return them aligned.

        The kernels trust them all.
        """
        device, dtype = self.pool.device, self.spec.dtype
        if table is not self._checked_table:  # a server has one for life
            self._table, self._checked_table = arguments.table(table, self.windows, device), table
        sizes = self._format.key.size, self._format.value.size, self._format.query_size
        for index, (tensor, size) in enumerate(zip(tensors, sizes, strict=False)):
            heads = self.kv_heads * (1 if index < 2 else max(1, tensor.shape[1] // self.kv_heads))
            if tensor.shape != (count, heads, size) or tensor.device != device:
                raise ValueError(f"Expected {[count, heads, size]} on {device}, got {list(tensor.shape)}")
        return [aligned(tensor if tensor.dtype == dtype else tensor.to(dtype)) for tensor in tensors]
