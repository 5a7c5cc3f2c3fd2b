"""The structures through which Python tells the kernels about a layer and a step. Strides count bytes."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint8
from typing import Any

import torch

from oscar_kv.attention.cpu.language import LANES
from oscar_kv.codec import MAX_HEAD_DIM

BLOCK = 4  # queries of one KV head that share a pass over its tokens
TILE = 64  # tokens in one step of the online softmax
PITCH = MAX_HEAD_DIM + LANES  # floats from one vector to the next in scratch memory, with room to overrun
GROUPS = MAX_HEAD_DIM // 32  # the most quantization groups that a vector has
PARTIAL = BLOCK * (2 + PITCH)  # floats of a split's partial: the row maxima, the row sums, the outputs
STRIP = 2 * LANES  # columns of a matrix that are multiplied at once

FLOAT32, BFLOAT16, FLOAT16, CODES = range(4)
FORMATS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
FEEDBACK, MINMAX, ABSMAX = range(3)


def _pointer(target: Any) -> Any:
    """A pointer field that Python sets to an address, and that kernels index as an array of `target`."""
    return type("Pointer", (ctypes.c_void_p,), {"target": target})


def _integers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int64) for name in names.split()]


class Chunk(ctypes.Structure):
    """LANES neighbouring channels from `channel` on, whose codes are (byte & mask)·unit from byte `offset` on.

    Only the first `lanes` are real where a vector's bytes are no multiple of LANES.
    """

    _fields_ = (*_integers("offset channel"), ("mask", c_int32), ("lanes", c_int32), ("unit", c_float))


class Side(ctypes.Structure):
    """The keys or the values of one KV head. Matrices are in strips [D / width, D, width], or null."""

    _fields_ = (
        *_integers("size bits rounding clip_rank groups group_size group_chunks scale_count"),
        *_integers("codes code_stride scales scale_stride"),  # offsets in a page
        *_integers("window vector_bytes window_scales"),  # offsets in an entry of the window buffer
        ("step", c_float),
        ("chunks", _pointer(Chunk)),
        ("mean", _pointer(c_float)),
        ("forward", _pointer(c_float)),
        ("backward", _pointer(c_float)),  # transposed for keys, because it applies to the queries
        ("feedback", _pointer(c_float)),
        ("window_mean", _pointer(c_float)),
        ("window_gains", _pointer(c_float)),
    )


class QueryBlock(ctypes.Structure):
    """`queries` of a request's queries in one KV head, from number `first` on, token-major."""

    _fields_ = _integers("request_slot start token first queries packed_start packed_stop split splits")


class Split(ctypes.Structure):
    """The positions that a query block reads as codes in one task. Its first split is empty: it reads exact tokens."""

    _fields_ = _integers("block start stop")


class Write(ctypes.Structure):
    """Up to LANES new tokens of a request whose seq_len is `stop`."""

    _fields_ = _integers("request_slot start token count stop")


class Tokens(ctypes.Structure):
    """A tensor [tokens, heads, D]."""

    _fields_ = _integers("address token_stride head_stride format")


class Step(ctypes.Structure):
    _fields_ = (
        ("sides", _pointer(Side)),  # [heads, 2]
        *_integers("heads sink ring pool page_stride slots"),
        *_integers("windows window_stride entries window_bits"),
        *_integers("ring_start window_page_size pages_a_request"),  # the page size is 0 if the windows are not paged
        ("window_pages", _pointer(c_int32)),
        ("block_table", _pointer(c_uint8)),
        *_integers("table_request_stride table_page_stride page_size"),
        ("new", Tokens * 2),
        ("kept", Tokens * 2),  # the same in the windows' dtype, which for 8 bits is float32
        ("writes", _pointer(Write)),
        ("write_tasks", c_int64),
        ("queries", Tokens),
        ("gqa_group", c_int64),  # query heads a KV head
        ("scale", c_float),
        ("softcap", c_float),
        ("sink_logits", _pointer(c_float)),
        ("blocks", _pointer(QueryBlock)),
        ("splits", _pointer(Split)),
        ("partials", _pointer(c_float)),  # [splits, heads, PARTIAL]
        ("output", _pointer(c_float)),
        ("tasks", c_int64),
        ("next_task", c_int64 * 1),
        ("out_of_range", c_int64 * 1),  # set if a table points outside the pool
    )
