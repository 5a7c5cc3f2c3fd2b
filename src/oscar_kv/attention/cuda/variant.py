"""Chooses the kernel variant for a layer, and its macros. They follow from shapes and the GPU: nothing is autotuned."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np
import torch

from oscar_kv.attention.spec import KERNEL_ROUNDINGS, PAGE
from oscar_kv.codec import LayerCodec
from oscar_kv.errors import OscarError

PASS_QUERIES, WIDE_PASS_QUERIES = 16, 32  # the most queries that one pass of decode over a cache serves
FINE_QUERIES = 4  # up to so many queries leave columns free for a second byte of each softmax weight
WINDOW_TILE = 64  # the fewest positions in a tile of the windows
APPEND_WARPS = 4  # the warp group that quantizes a decode step's new tokens
MAX_NARROW = 256  # the largest head size whose accumulators fit one warp
LATENTS, MAX_ROTARY = (128, 256, 512), 64  # MLA's kv_lora_rank, and its largest qk_rope_head_dim
MAX_MIXED_HEADS = 128  # KV heads with widths of their own
PAGE_OVERHEAD = 12  # a page costs this plus its key and value bits; on an H100, 8 to 40 do equally well
START_PAGES = 32  # the cost of a segment's prologue and epilogue, in pages
WIDE_START_PAGES, RUN_PAGES, TILE_PAGES = 1, 12, 4  # wide decode's costs: a segment, 16 new tokens, a tile's ends
WIDE_FROM = {(256, 256): 9, (192, 128): 9}  # by head sizes, the queries a KV head from which wide decode is faster
SPARSE_SPLIT = 2048  # the most chosen tokens that one block of sparse attention takes
SPARSE_QUERIES = 2**14  # the most queries of one launch, which bounds its scratch
USE_TORCH = 'or ask for the slow PyTorch path (attention="torch", or --attention torch).'

Defines = tuple[tuple[str, int], ...]
_Build = TypeVar("_Build")
_Integers = TypeVar("_Integers", int, np.ndarray)


def is_mla(key: int, value: int) -> bool:
    """Values wider than their keys are always MLA's latent, and the keys its RoPE part."""
    return key < value


def is_wide(key: int, value: int) -> bool:
    """Whether a head is too large for one warp's registers. "Wide" is about head size, never about bit width."""
    return is_mla(key, value) or value > MAX_NARROW


def require_sizes(key: int, value: int) -> None:
    if not (value <= key <= MAX_NARROW or key == value == 512 or (value in LATENTS and key <= MAX_ROTARY)):
        raise OscarError(
            f"The GPU kernels do not take keys of size {key} with values of size {value}. They take keys up to "
            f"{MAX_NARROW} with values no wider, both at 512, or a latent of 128, 256 or 512 with a rotary key up to "
            f"{MAX_ROTARY}. Use another model, {USE_TORCH}"
        )


@dataclass(frozen=True)
class Card:
    architecture: int  # 90 for sm_90
    sm_count: int
    shared_bytes: int  # the most shared memory that one block may use


@dataclass(frozen=True)
class Shape:
    """The head size and quantization of the keys or of the values."""

    size: int
    group_size: int
    bits: int  # 0 on both sides if it varies by head

    @property
    def groups(self) -> int:
        return self.size // self.group_size

    @property
    def padded(self) -> int:
        """The head size, padded to whole planes of 16 bytes at the narrowest bit width that it may have."""
        plane = 128 // (self.bits or (2 if self.size % 32 else 1))
        return cdiv(self.size, plane) * plane


@dataclass(frozen=True)
class Format:
    """What the kernels must know at compile time about a layer's stored bytes."""

    key: Shape
    value: Shape
    rounding: str
    bf16: bool
    window_bits: int = 16
    widened: bool = False  # use the wide kernels even though a vector fits one warp

    @classmethod
    def of(cls, codec: LayerCodec, dtype: torch.dtype, window_bits: int = 16) -> "Format":
        key, value = codec.key, codec.value
        if dtype not in (torch.bfloat16, torch.float16):
            raise OscarError(f"The GPU kernels do not take {dtype}. Load the model in bfloat16 or float16, {USE_TORCH}")
        if key.rounding not in KERNEL_ROUNDINGS:
            raise OscarError(f"The GPU kernels have no {key.rounding!r} rounding. Use another method, {USE_TORCH}")
        require_sizes(key.head_dim, value.head_dim)
        if key.rounding != value.rounding:
            raise OscarError(f"The GPU kernels need keys and values rounded alike. Calibrate again, {USE_TORCH}")
        # Wide kernels are a tenth faster with fixed bit widths, and their layers' few heads often agree.
        alike = is_wide(key.head_dim, value.head_dim) and len(set(codec.widths(max(key.heads, value.heads)))) == 1
        if alike or (isinstance(key.bits, int) and isinstance(value.bits, int)):
            bits = key.widths()[0], value.widths()[0]
        elif (heads := max(key.heads, value.heads)) <= MAX_MIXED_HEADS:
            bits = 0, 0
        else:
            raise OscarError(
                f"The GPU kernels take up to {MAX_MIXED_HEADS} KV heads of different widths, not {heads}. "
                f"Use `--method paper`, {USE_TORCH}"
            )
        shapes = Shape(key.head_dim, key.group_size, bits[0]), Shape(value.head_dim, value.group_size, bits[1])
        return cls(*shapes, key.rounding, dtype == torch.bfloat16, window_bits)

    @functools.cached_property
    def mla(self) -> bool:
        return is_mla(self.key.size, self.value.size)

    @functools.cached_property
    def wide(self) -> bool:
        return self.widened or is_wide(self.key.size, self.value.size)

    @functools.cached_property
    def query_size(self) -> int:
        return self.key.size + self.mla * self.value.size

    @property
    def widest(self) -> int:
        return max(self.key.size, self.value.size)

    @functools.cached_property
    def packing_bytes(self) -> int:
        """Shared memory for quantizing 16 vectors: sizeof(Packing)."""
        return 16 * (5 * self.widest + 16)

    @functools.cached_property
    def write_block(self) -> tuple[int, int]:
        """The tokens and the shared memory of a block of write.cu's `write_tokens`."""
        if self.wide:
            return 16, self.packing_bytes + self.rotation_bytes
        bands = 2 if self.rounding == "feedback" and self.key.size <= 128 else 1
        return 64 * bands, 4 * max(self.packing_bytes, 64 * self.key.size + 2848)  # each warp's WarpMemory

    @functools.cached_property
    def rotation_bytes(self) -> int:
        """Shared memory for a warp group to rotate 16 vectors: sizeof(SharedFp16)."""
        return 32 * self.widest + 512

    @property
    def rotated_query_bytes(self) -> int:
        """sizeof(RotatedQuery)."""
        return 2 * self.query_size + 16

    def stage_bytes(self, key_bits: int, value_bits: int) -> int:
        """Shared memory for one head's page, as smem_page.cuh lays it out."""
        sizes = self.key.size * key_bits // 8, self.value.size * value_bits // 8
        codes = sum(8 if size == 8 and not self.wide else 16 * (cdiv(size, 16) | self.wide) for size in sizes)
        return PAGE * (codes + (self.key.groups + self.value.groups) * (4 if self.rounding == "minmax" else 2))

    @functools.cached_property
    def defines(self) -> Defines:
        macros = macros_of(KEY_DIM=self.key.size, KEY_GROUP=self.key.group_size, KEY_BITS=self.key.bits)
        macros += macros_of(VALUE_DIM=self.value.size, VALUE_GROUP=self.value.group_size, VALUE_BITS=self.value.bits)
        rounding = KERNEL_ROUNDINGS.index(self.rounding)
        return macros + macros_of(
            MLA=self.mla, WIDE=self.wide, ROUNDING=rounding, BF16=self.bf16, WINDOW_BITS=self.window_bits
        )


@dataclass(frozen=True)
class Columns:
    """How one pass's queries and softmax weights fill the columns of the 8-bit products (decode_queries.cuh)."""

    queries: int

    @property
    def weight_bytes(self) -> int:
        return 2 if self.queries <= FINE_QUERIES else 1

    @property
    def padded(self) -> int:
        """The queries, padded to whole tiles of weights."""
        return cdiv(self.queries * self.weight_bytes, 8) * 8 // self.weight_bytes

    def factor_bytes(self, format: Format) -> int:
        """An upper bound on sizeof(QueryFactors)."""
        return 4 * self.padded * (3 + format.key.groups + format.value.groups)

    @property
    def defines(self) -> Defines:
        return macros_of(WEIGHT_BYTES=self.weight_bytes)


@dataclass(frozen=True)
class Decode:
    """A variant of decode.cu."""

    source: ClassVar = "decode.cu"
    kernels: ClassVar = ("decode_rotate", "decode_attend", "decode_combine")

    format: Format
    gqa_group: int  # query heads a KV head
    query_len: int  # new tokens a request
    softcap: bool
    block_splits: int  # KV splits in a block
    warps: int  # of one split
    stages: int  # pages in each warp's pipeline
    deep: bool  # whether a pipeline holds so many of the widest pages too; else it holds one
    tma: bool

    @classmethod
    def choose(cls, format: Format, gqa_group: int, softcap: bool, query_len: int, card: Card) -> "Decode":
        # A warp holds about `held` registers, over the history or the windows. With the append warps, 16 warps leave a
        # thread 96, 12 leave 128, 8 leave 168 and 4 leave 255. More stages only lengthen the queue that loads wait in.
        queries, key, value = _passes(gqa_group * query_len, PASS_QUERIES)[1], format.key, format.value
        held = cdiv(queries, 8) * (key.size // 8 + value.padded // 4 + 2 * key.groups + 4 * value.groups)
        small = held <= 46 and key.size <= 64
        warps, stages = (16, 2) if small else (12, 2) if held <= 54 else (8, 2) if held <= 108 else (4, 3)
        choices = [(warps // 4, 4, stages, deep) for deep in (warps <= 8, False)]
        choices += [(1, fewer, 2, False) for fewer in range(warps, 0, -1)]
        builds = (cls(format, gqa_group, query_len, softcap, *choice, card.architecture >= 90) for choice in choices)
        return first_that_fits(builds, lambda build: build.shared_bytes, card)

    @functools.cached_property
    def passes(self) -> int:
        return _passes(self.gqa_group * self.query_len, PASS_QUERIES)[0]

    @functools.cached_property
    def queries(self) -> int:
        return _passes(self.gqa_group * self.query_len, PASS_QUERIES)[1]

    @property
    def slices(self) -> int:
        """Tiles of 16 tokens that a warp scores at once."""
        columns = Columns(self.queries)
        return max(1, min(16 // columns.padded, 2 if self.format.key.size > 128 else 4))

    @functools.cached_property
    def threads(self) -> int:
        return 32 * (self.block_splits * self.warps + APPEND_WARPS)

    @property
    def pipeline_bytes(self) -> int:
        format = self.format
        if format.key.bits or self.deep:
            return self.stages * format.stage_bytes(format.key.bits or 4, format.value.bits or 4)
        return max(self.stages * format.stage_bytes(2, 2), format.stage_bytes(4, 4))

    @functools.cached_property
    def shared_bytes(self) -> int:
        """An upper bound on sizeof(AttendMemory), which a static_assert checks."""
        result = self.queries * (self.format.key.size + 4) * 4 + 256
        append = self.format.packing_bytes + self.format.rotation_bytes + 128
        warp = max(self.pipeline_bytes, result) + 8 * self.stages
        columns, key = Columns(self.queries), self.format.key
        queries = 2 * columns.padded * (key.padded + 32) + columns.factor_bytes(self.format)
        split = self.warps * warp + max(result, queries) + 128
        return self.block_splits * split + append + 128

    @functools.cached_property
    def defines(self) -> Defines:
        macros = self.format.defines + macros_of(GQA_GROUP=self.gqa_group, QUERY_LEN=self.query_len, PASSES=self.passes)
        macros += macros_of(SOFTCAP=self.softcap, BLOCK_SPLITS=self.block_splits)
        macros += macros_of(START_PAGES=START_PAGES // self.block_splits, WARPS=self.warps, STAGES=self.stages)
        macros += macros_of(PIPELINE_BYTES=self.pipeline_bytes, PAGE_OVERHEAD=PAGE_OVERHEAD, SLICES=self.slices)
        return macros + Columns(self.queries).defines + macros_of(USE_TMA=self.tma, SHARED_BYTES=self.shared_bytes)


@dataclass(frozen=True)
class WideDecode:
    """A variant of wide_decode.cu."""

    source: ClassVar = "wide_decode.cu"
    kernels: ClassVar = ("decode_rotate", "decode_attend", "decode_combine", "decode_finish")

    format: Format
    gqa_group: int
    query_len: int
    softcap: bool
    passes: int
    queries: int  # of a pass
    wgmma: bool

    @staticmethod
    def serves(format: Format, queries: int) -> bool:
        """Whether to use wide decode for this many queries a KV head: the GQA group size times query_len."""
        return format.wide or queries >= WIDE_FROM.get((format.key.size, format.value.size), queries + 1)

    @classmethod
    def choose(cls, format: Format, gqa_group: int, softcap: bool, query_len: int, card: Card) -> "WideDecode":
        format = dataclasses.replace(format, widened=True)
        wgmma = card.architecture == 90 and format.value.group_size >= 64
        widest = format.stage_bytes(format.key.bits or 4, format.value.bits or 4)
        cuts = (_passes(gqa_group * query_len, most) for most in range(WIDE_PASS_QUERIES, 0, -8))
        builds = (cls(format, gqa_group, query_len, softcap, *cut, wgmma) for cut in cuts)
        return first_that_fits(builds, lambda build: build.mainloop_bytes + 2 * widest, card)

    @property
    def max_blocks_per_sm(self) -> int:
        """How many blocks of `decode_attend` an SM's registers hold."""
        sums = cdiv(self.queries, 8) * self.format.value.size // 16
        return 4 if sums <= 16 else 3 if sums <= 64 and (self.queries <= 16 or sums <= 32) else 2

    def occupancy(self, widths: Iterable[tuple[int, int]], card: Card) -> tuple[int, int]:
        """Return the blocks of `decode_attend` an SM, and shared memory for each, padded so that no more fit."""
        pages = 2 * max(self.format.stage_bytes(*own) for own in widths)
        needed = max(self.mainloop_bytes + pages, self.format.packing_bytes, 8192)  # the last is SharedScores
        whole = card.shared_bytes + 1024
        blocks_per_sm = min(self.max_blocks_per_sm, whole // (needed + 1024))  # the driver adds 1 KiB a block
        return blocks_per_sm, max(needed, whole // (blocks_per_sm + 1))

    @property
    def mainloop_bytes(self) -> int:
        """An upper bound on sizeof(MainloopMemory), which a static_assert checks."""
        key, value = self.format.key, self.format.value
        columns, channels = Columns(self.queries), self.format.mla * value.size + cdiv(key.padded, 128) * 128
        column = 2 * channels + columns.weight_bytes * cdiv(value.groups, 2) * 2 * PAGE
        rest = columns.factor_bytes(self.format) + 16 * columns.padded * (value.groups + 1) + 1536
        return columns.padded * column + cdiv(rest, 1024) * 1024

    def rotated_bytes(self, segments: int, runs: int) -> int:
        """The scratch that `decode_rotate` fills, for so many segments and runs of 16 new tokens."""
        return segments * self.queries * self.format.rotated_query_bytes + runs * 64 * (self.format.widest + 1)

    @functools.cached_property
    def defines(self) -> Defines:
        macros = self.format.defines + macros_of(GQA_GROUP=self.gqa_group, QUERY_LEN=self.query_len, PASSES=self.passes)
        macros += macros_of(
            SOFTCAP=self.softcap, BLOCK_SPLITS=1, WARPS=4, START_PAGES=WIDE_START_PAGES, RUN_PAGES=RUN_PAGES
        )
        macros += macros_of(TILE_PAGES=TILE_PAGES, PAGE_OVERHEAD=PAGE_OVERHEAD, BLOCKS_PER_SM=self.max_blocks_per_sm)
        macros += macros_of(USE_WGMMA=self.wgmma) + Columns(self.queries).defines
        return macros + macros_of(MAINLOOP_BYTES=self.mainloop_bytes, ROTATION_BYTES=self.format.rotation_bytes)


@dataclass(frozen=True)
class Sparse:
    """A variant of sparse.cu."""

    source: ClassVar = "sparse.cu"
    kernels: ClassVar = ("sparse_rotate", "sparse_attend", "sparse_finish")

    format: Format
    bands: int  # of 16 query heads, that share one unpacked tile

    @classmethod
    def choose(cls, format: Format, gqa_group: int, softcap: bool, card: Card) -> "Sparse":
        return cls(format, 1 + (gqa_group > 16))

    @property
    def shared_bytes(self) -> int:
        """An upper bound on sizeof(Memory), which a static_assert checks."""
        return 64 * (self.format.query_size + 8) + 11584 * self.bands + 4 * SPARSE_SPLIT + 16

    @functools.cached_property
    def defines(self) -> Defines:
        return self.format.defines + macros_of(BANDS=self.bands, SPLIT=SPARSE_SPLIT, SHARED_BYTES=self.shared_bytes)


def _passes(queries: int, most: int) -> tuple[int, int]:
    """Divide a request's queries in one KV head into passes of at most `most`. Returns (passes, queries a pass)."""
    passes = cdiv(queries, most)
    return passes, cdiv(queries, passes)


def first_that_fits(builds: Iterable[_Build], shared_bytes: Callable[[_Build], int], card: Card) -> _Build:
    for build in builds:
        if shared_bytes(build) <= card.shared_bytes:
            return build
    raise OscarError(
        f"This GPU has too little shared memory for the profile. Calibrate with larger groups, {USE_TORCH}"
    )


def cdiv(number: _Integers, size: int) -> _Integers:
    return -(-number // size)


def macros_of(**macros: int) -> Defines:
    return tuple((name, int(value)) for name, value in macros.items())
