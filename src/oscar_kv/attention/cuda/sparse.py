"""Launches the kernels of sparse.cu. No grid or buffer depends on the requests' lengths."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention.batch import PrefillBatch
from oscar_kv.attention.cuda.gpu import Gpu
from oscar_kv.attention.cuda.variant import SPARSE_QUERIES, SPARSE_SPLIT, cdiv

_THREADS = 128
_MOST_SPLITS = 8  # unless more tokens are chosen than so many blocks take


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
        rows, groups = args.count * heads, args.count * cdiv(heads, 16 * variant.bands)
        args.splits = max(1, cdiv(args.chosen_count, SPARSE_SPLIT), min(_MOST_SPLITS, 2 * sm_count // groups))
        args.slices = max(1, min(format.value.size // 64, 3 * sm_count // (bands := cdiv(rows, 16))))
        args.packers = writes * 2 * cdiv(args.count, 16)
        sizes = [2 * args.splits * rows * format.value.size, rows * (format.query_size + 2), 2 * args.splits * rows]
        scratch = queries.new_empty(sum(sizes), dtype=torch.float32)
        args.partials, args.rotated, args.lse = (part.data_ptr() for part in scratch.split(sizes))
        gpu.launch(rotate, (bands, args.slices, 2), _THREADS, format.rotation_bytes, args)
        gpu.launch(attend, (args.packers + 2 * args.splits * groups, 1, 1), _THREADS, variant.shared_bytes, args)
        gpu.launch(finish, (bands, args.slices, 1), _THREADS, format.rotation_bytes, args)
