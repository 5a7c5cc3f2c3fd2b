"""Launches the kernels of sparse.cu. No grid or buffer depends on the requests' lengths."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention.batch import PrefillBatch
from oscar_kv.attention.cuda.gpu import Gpu
from oscar_kv.attention.cuda.variant import SPARSE_QUERIES, SPARSE_SPLIT, cdiv

_THREADS = 128
_CODE_BLOCKS_PER_SM = 1.5  # of `sparse_attend`, that the lists' codes are split to fill
_MOST_SPLITS = 12  # of a list's codes, unless more tokens are chosen than so many blocks take
_SPLITS_PER_EXACT = 3  # splits of codes for each split of exact tokens
_ROTATIONS_PER_SM = 3  # blocks that a rotation is sliced to fill
_ROTATE_SHARED = 40 * 1024  # at least, in decode, so that an SM sets enough aside for the kernels that start early


def token_columns(batch: PrefillBatch) -> list[Tensor]:
    """int32 [tokens] each: a `DecodeBatch`'s columns with a request for each token, and the step's first position."""
    if "sparse" not in batch.plans:
        fields = np.array([(seq.exact_from, seq.start) for seq in batch.ranges]).reshape(-1, 2)
        own = batch.to_device(fields.T.repeat([seq.query_len for seq in batch.ranges], 1))
        batch.plans["sparse"] = [batch.tokens[0], batch.tokens[1] + 1, *own]
    return batch.plans["sparse"]


def launch(
    gpu: Gpu,
    kernels: tuple[Any, ...],
    args: Any,
    queries: Tensor,
    chosen: Tensor,
    columns: list[Tensor],
    query_len: int,
    tokens: range,
    writes: bool,
) -> None:
    """Attend from the step's `tokens`. `args` has the fields that all kernels share, and `kernels` the variant too."""
    (variant, rotate, attend, finish), heads, sm_count = kernels, queries.shape[1], gpu.card.sm_count
    format, chosen = variant.format, chosen if chosen.stride(1) == 1 else chosen.contiguous()
    for name, column in zip(("request_slots", "seq_lens", "exact_from", "starts"), columns, strict=False):
        setattr(args, name, column.data_ptr())
    args.chosen, args.chosen_stride, args.chosen_count = chosen.data_ptr(), chosen.stride(0), chosen.shape[1]
    args.query_len, args.query_heads = query_len, heads
    for args.first in tokens[:: (most := max(1, SPARSE_QUERIES // heads))]:
        args.count = min(most, tokens.stop - args.first)
        rows, groups, size = args.count * heads, cdiv(heads, 16 * variant.bands), format.value.size
        bands, least = cdiv(rows, 16), max(1, cdiv(args.chosen_count, SPARSE_SPLIT))
        splits = max(least, min(_MOST_SPLITS, round(_CODE_BLOCKS_PER_SM * sm_count / (groups * args.count))))
        args.splits, args.parts = splits, (parts := splits + max(least, cdiv(splits, _SPLITS_PER_EXACT)))
        room = max(1, int(_ROTATIONS_PER_SM * sm_count / bands))
        args.slices = slices = min(size // 64, 1 << room.bit_length() - 1)
        args.run_count = runs = writes * 2 * cdiv(args.count, 16)
        sizes = [rows * parts * size, runs * 16 * (size + 8), rows * (format.query_size + 2), rows * parts]
        scratch = queries.new_empty(sum(sizes), dtype=torch.float32)
        args.partials, args.runs, args.rotated, args.lse = (part.data_ptr() for part in scratch.split(sizes))
        shared = [max(format.rotation_bytes, writes * own) for own in (_ROTATE_SHARED, format.packing_bytes)]
        gpu.launch(rotate, (slices, runs + 2 * bands, 1), _THREADS, shared[0], args)
        gpu.launch(attend, (groups, args.count, parts), _THREADS, variant.shared_bytes, args, pdl=True)
        gpu.launch(finish, (2 * runs + bands * slices, 1, 1), _THREADS, shared[1], args, pdl=True)
