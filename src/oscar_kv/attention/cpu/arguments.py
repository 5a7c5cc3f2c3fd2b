"""The structures through which Python tells the kernels about a layer and a step. Strides count bytes."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint8
from typing import Any

import torch

from oscar_kv.attention.cpu.language import LANES
from oscar_kv.codec import MAX_HEAD_DIM

BLOCK = 4  # queries of one KV head that share a pass over its tokens
TILE = 64  # tokens under one step of the running softmax
PITCH = MAX_HEAD_DIM + LANES  # floats from one vector to the next in scratch memory, with room to overrun
GROUPS = MAX_HEAD_DIM // 32  # the most of a vector
PARTIAL = BLOCK * (2 + PITCH)  # floats of a piece's result: the top scores, the sums of weights, the outputs
STRIP = 2 * LANES  # columns of a matrix that are multiplied at once

FLOAT32, BFLOAT16, FLOAT16, CODES = range(4)
FORMATS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
FEEDBACK, MINMAX, ABSMAX = range(3)


def _pointer(target: Any) -> Any:
    """Python sets it to an address, and kernels read it as an array."""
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
        *_integers("codes code_stride scales scale_stride"),  # where in a page
        ("window", c_int64),  # where in a row
        ("step", c_float),
        ("chunks", _pointer(Chunk)),
        ("mean", _pointer(c_float)),
        ("forward", _pointer(c_float)),
        ("backward", _pointer(c_float)),  # transposed for keys, because it applies to the queries
        ("feedback", _pointer(c_float)),
    )


class QueryBlock(ctypes.Structure):
    """Of a span's queries for one KV head, counted token by token, `queries` from `first` on."""

    _fields_ = _integers("row start token first queries packed_start packed_stop split splits")


class Split(ctypes.Structure):
    """The packed positions that a block reads in one task. Its first piece has none, and reads the exact tokens."""

    _fields_ = _integers("block start stop")


class Write(ctypes.Structure):
    """Up to LANES tokens of a span that stops at position `stop`."""

    _fields_ = _integers("row start token count stop")


class Tokens(ctypes.Structure):
    """A tensor [tokens, heads, D]."""

    _fields_ = _integers("address token_stride head_stride format")


class Step(ctypes.Structure):
    _fields_ = (
        ("sides", _pointer(Side)),  # [heads, 2]
        *_integers("heads sink ring pool page_stride slots rows window_stride"),
        ("table", _pointer(c_uint8)),
        *_integers("table_request_stride table_page_stride page_size"),
        ("new", Tokens * 2),
        ("kept", Tokens * 2),  # the same in the windows' format
        ("writes", _pointer(Write)),
        ("write_tasks", c_int64),
        ("queries", Tokens),
        ("gqa_group", c_int64),  # query heads a KV head
        ("scale", c_float),
        ("softcap", c_float),
        ("null_logits", _pointer(c_float)),
        ("blocks", _pointer(QueryBlock)),
        ("splits", _pointer(Split)),
        ("partials", _pointer(c_float)),  # [pieces, heads, PARTIAL]
        ("output", _pointer(c_float)),
        ("tasks", c_int64),
        ("next_task", c_int64 * 1),
        ("out_of_range", c_int64 * 1),  # set where the page table points outside the pool
    )
