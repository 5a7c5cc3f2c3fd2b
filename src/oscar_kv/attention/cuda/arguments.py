"""The kernels' argument structures, field for field as in `kernels/`, which documents them."""

from ctypes import Structure, c_float, c_int, c_int64, c_uint16, c_uint32, c_void_p
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention.batch import BlockTable, Windows
from oscar_kv.attention.cuda.variant import MAX_MIXED_HEADS
from oscar_kv.attention.spec import PAGE
from oscar_kv.errors import OscarError


def _structure(name: str, **fields: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


RunningBits = c_uint16 * (2 * MAX_MIXED_HEADS + 1)
Matrix = _structure("Matrix", fragments=c_void_p, unit=c_float)
Side = _structure(
    "Side",
    **_all(Matrix, "forward backward query"),
    **_all(c_void_p, "backward_rows units feedback blocks mean steps"),
    clip_rank=c_int,
)
Layer = _structure(
    "Layer",
    sides=Side * 2,
    **_all(c_void_p, "pool windows key_centring"),
    page_stride=c_int64,
    window_stride=c_uint32,
    **_all(c_int, "heads sink recent_len ring_size entry_size window_pages entry_shift sink_padding"),
    bits_before=RunningBits,
)
Table = _structure(
    "BlockTable",
    **_all(c_void_p, "first_slots window_pages"),
    **_all(c_int64, "request_stride page_stride"),
    page_shift=c_int,
)
Tokens = _structure("Tokens", data=c_void_p, token_stride=c_int64, head_stride=c_int64)
Scoring = _structure("Scoring", sink_logits=c_void_p, scale=c_float, softcap=c_float)
_ATTENDING = {"layer": Layer, "block_table": Table, "queries": Tokens, "inputs": Tokens * 2}
_ATTENDING |= {"output": Tokens, "scoring": Scoring, **_all(c_void_p, "partials lse")}
Decode = _structure(
    "Decode",
    **_ATTENDING,
    **_all(c_void_p, "ranges tiles_taken request_slots seq_lens exact_from"),
    **_all(c_int, "batch blocks window_tiles window_tile ways slices"),
    rotated=c_void_p,
)
Prefill = _structure("Prefill", **_ATTENDING, recalled=Tokens * 2, jobs=c_void_p, **_all(c_int, "job_count blocks"))
Write = _structure(
    "Write", layer=Layer, block_table=Table, inputs=Tokens * 2, tokens=c_void_p, **_all(c_int, "count with_rings")
)
Sparse = _structure(
    "Sparse",
    **_ATTENDING,
    **_all(c_void_p, "rotated runs request_slots seq_lens exact_from starts chosen"),
    chosen_stride=c_int64,
    **_all(c_int, "chosen_count query_len first count query_heads slices run_count splits parts"),
)
Probe = _structure("Probe", sums=c_void_p)


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` [tokens, heads, D], or a copy if the kernels cannot read its vectors in pieces of 16 bytes."""
    token_stride, head_stride, step = tensor.stride()
    if step == 1 and token_stride % 8 == 0 and head_stride % 8 == 0 and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def tokens(tensor: Tensor) -> Any:
    """Describe a 16-bit tensor [tokens, heads, D]."""
    token_stride, head_stride, _ = tensor.stride()
    return Tokens(tensor.data_ptr(), 2 * token_stride, 2 * head_stride)


def table(pages: BlockTable, windows: Windows, device: torch.device) -> Any:
    if (pages.first_slots.dtype, pages.first_slots.device) != (torch.int32, device):
        raise ValueError(f"The block table must be int32 on {device}")
    own, wanted = pages.window_pages, windows.page_size and (torch.int32, device, (windows.pages, 1))
    if (None if own is None else (own.dtype, own.device, own.stride())) != wanted:
        raise ValueError(f"The block table's window pages do not fit {windows}")
    if pages.page_size < PAGE or pages.page_size.bit_count() != 1:
        raise OscarError(f"The GPU kernels cannot use pages of {pages.page_size} tokens. Use 64, 128 or 256.")
    window_pages = None if own is None else own.data_ptr()
    return Table(
        pages.first_slots.data_ptr(), window_pages, *pages.first_slots.stride(), pages.page_size.bit_length() - 1
    )
