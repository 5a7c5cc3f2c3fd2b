"""Which build of the kernels a layer needs. Launch settings follow from the shape and the card: nothing is tuned."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import torch

from oscar_kv.attention.spec import PAGE
from oscar_kv.codec import LayerCodec
from oscar_kv.errors import OscarError

PASS_QUERIES = 16  # that one pass of decode over a cache serves
WINDOW_TILE = 64  # as in windows.cuh
MAX_HEAD_DIM = 256
MAX_MIXED_HEADS = 128  # KV heads with widths of their own
PAGE_OVERHEAD = 12  # a page with b bits of key and value takes this plus b; on an H100, 8 to 40 do equally well
START_PAGES = 32  # that a block could scan while it begins and ends a segment
_ROUNDINGS = ("feedback", "minmax", "absmax")
USE_TORCH = 'or ask for the slow PyTorch path (attention="torch", or --attention torch).'

Defines = tuple[tuple[str, int], ...]


def require_sizes(key: int, value: int) -> None:
    if key != value or key > MAX_HEAD_DIM:
        raise OscarError(
            f"The GPU kernels take keys and values of one size up to {MAX_HEAD_DIM}, not {key} and {value}. "
            f"Use another model, {USE_TORCH}"
        )


@dataclass(frozen=True)
class Card:
    architecture: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one block may use


@dataclass(frozen=True)
class Format:
    """All that the kernels must know about stored bytes."""

    head_dim: int
    group_size: int
    key_bits: int  # both are 0 where each head has its own
    value_bits: int
    rounding: str
    bf16: bool

    @classmethod
    def of(cls, codec: LayerCodec, dtype: torch.dtype) -> "Format":
        key, value = codec.key, codec.value
        if dtype not in (torch.bfloat16, torch.float16):
            raise OscarError(f"The GPU kernels do not take {dtype}. Load the model in bfloat16 or float16, {USE_TORCH}")
        if key.rounding not in _ROUNDINGS:
            raise OscarError(f"The GPU kernels have no {key.rounding!r} rounding. Use another method, {USE_TORCH}")
        require_sizes(key.head_dim, value.head_dim)
        if (key.group_size, key.rounding) != (value.group_size, value.rounding):
            raise OscarError(f"The GPU kernels need keys and values rounded alike. Calibrate again, {USE_TORCH}")
        if isinstance(key.bits, int) and isinstance(value.bits, int):
            bits = key.bits, value.bits
        elif (heads := max(key.heads, value.heads)) <= MAX_MIXED_HEADS:
            bits = 0, 0
        else:
            raise OscarError(
                f"The GPU kernels take up to {MAX_MIXED_HEADS} KV heads of different widths, not {heads}. "
                f"Use `--method paper`, {USE_TORCH}"
            )
        return cls(key.head_dim, key.group_size, *bits, key.rounding, dtype == torch.bfloat16)

    def stage_bytes(self, *widths: int) -> int:
        """A page in shared memory, where each token is padded to whole planes of 16 bytes."""
        planes = sum(-(-self.head_dim * bits // 128) for bits in widths)
        return planes * PAGE * 16 + PAGE * 4 * self.groups * (2 if self.rounding == "minmax" else 1)

    @property
    def groups(self) -> int:
        return self.head_dim // self.group_size

    @functools.cached_property
    def defines(self) -> Defines:
        return (
            ("DIM", self.head_dim),
            ("GROUP_SIZE", self.group_size),
            ("KEY_BITS", self.key_bits),
            ("VALUE_BITS", self.value_bits),
            ("ROUNDING", _ROUNDINGS.index(self.rounding)),
            ("BF16", int(self.bf16)),
        )


@dataclass(frozen=True)
class Decode:
    """A build of decode.cu."""

    source: ClassVar = "decode.cu"
    kernels: ClassVar = ("attend", "merge")

    format: Format
    share: int  # query heads a KV head
    count: int  # new tokens a request
    softcap: bool
    teams: int  # in a block, each with its own share of the history
    warps: int  # of a team
    stages: int  # pages in each one's ring
    edge_warps: int  # that pack the new tokens
    slices: int  # runs of 16 tokens that a warp works on at once
    bulk: bool  # the copy engine fetches the pages

    @classmethod
    def choose(cls, format: Format, share: int, softcap: bool, count: int, crowded: bool, card: Card) -> "Decode":
        """In a `crowded` step a block meets several segments, and small teams hide each other's waits between them."""
        # The scan holds about `held` registers. With the edge warps, 12 warps leave a thread 128, 8 leave 168 and 4
        # leave 255. More stages than are needed only lengthen the queue that every other load waits in.
        queries = _passes(share * count)[1]
        padded = format.head_dim if format.key_bits else -(-format.head_dim // 128) * 128
        held = -(-queries // 8) * (padded * 3 // 8 + format.groups * 6)
        warps, stages = (12, 2) if held <= 54 else (8, 2) if held <= 108 else (4, 3)
        slices = 4 if held <= 60 and queries <= 8 else 2
        teams = warps // 4 if crowded else 1
        choices = [(teams, warps // teams, stages, 4), *((1, fewer, 2, 2) for fewer in range(warps, 0, -1))]
        builds = (cls(format, share, count, softcap, *choice, slices, card.architecture >= 90) for choice in choices)
        return next(build for build in builds if build.shared_bytes <= card.shared_bytes)

    @property
    def passes(self) -> int:
        return _passes(self.share * self.count)[0]

    @property
    def queries(self) -> int:
        return _passes(self.share * self.count)[1]

    @property
    def threads(self) -> int:
        return 32 * (self.teams * self.warps + self.edge_warps)

    @property
    def ring_bytes(self) -> int:
        format = self.format
        if format.key_bits:
            return self.stages * format.stage_bytes(format.key_bits, format.value_bits)
        return max(self.stages * format.stage_bytes(2, 2), format.stage_bytes(4, 4))

    @functools.cached_property
    def shared_bytes(self) -> int:
        """An upper bound on AttendMemory, which the build checks."""
        size = self.format.head_dim
        result = self.queries * (size + 4) * 4 + 256
        feedback = size * (size + 48) if size <= 32 * self.edge_warps else 0
        edge = 16 * (5 * size + 16) + feedback + 256
        return self.teams * (self.warps * (max(self.ring_bytes, result) + 8 * self.stages) + result + 128) + edge + 128

    @functools.cached_property
    def defines(self) -> Defines:
        return (
            *self.format.defines,
            ("SHARE", self.share),
            ("COUNT", self.count),
            ("PASSES", self.passes),
            ("SOFTCAP", int(self.softcap)),
            ("TEAMS", self.teams),
            ("START_PAGES", START_PAGES // self.teams),
            ("WARPS", self.warps),
            ("STAGES", self.stages),
            ("RING_BYTES", self.ring_bytes),
            ("PAGE_OVERHEAD", PAGE_OVERHEAD),
            ("EDGE_WARPS", self.edge_warps),
            ("SLICES", self.slices),
            ("BULK", int(self.bulk)),
            ("SHARED_BYTES", self.shared_bytes),
        )


def _passes(queries: int) -> tuple[int, int]:
    """How many passes serve a request's queries in one KV head, and the queries of each."""
    passes = -(-queries // PASS_QUERIES)
    return passes, -(-queries // passes)


@dataclass(frozen=True)
class Prefill:
    """A build of prefill.cu."""

    source: ClassVar = "prefill.cu"
    kernels: ClassVar = ("attend_spans", "join")

    format: Format
    share: int
    softcap: bool
    group_products: bool  # Hopper's
    readers: int  # warpgroups of 64 queries
    tile: int  # tokens
    stages: int  # tiles of each side in shared memory

    @classmethod
    def choose(cls, format: Format, share: int, softcap: bool, card: Card) -> "Prefill":
        # A reader holds a tile's scores and a head's sums in registers. Only Hopper lets it take those of the fillers.
        hopper, narrow = card.architecture == 90, format.head_dim <= 128
        readers, tile = 2 if hopper or narrow else 1, 128 if hopper and narrow else 64
        builds = (cls(format, share, softcap, hopper, readers, tile, stages) for stages in (2, 1))
        return next(build for build in builds if build.shared_bytes <= card.shared_bytes)

    @property
    def queries(self) -> int:
        return 64 * self.readers

    @property
    def threads(self) -> int:
        return 128 * (self.readers + 1)

    @property
    def shared_bytes(self) -> int:
        return (self.queries + 2 * self.stages * self.tile) * -(-self.format.head_dim // 64) * 128 + 1024

    @functools.cached_property
    def defines(self) -> Defines:
        return (
            *self.format.defines,
            ("SHARE", self.share),
            ("SOFTCAP", int(self.softcap)),
            ("GROUP_PRODUCTS", int(self.group_products)),
            ("READERS", self.readers),
            ("TILE", self.tile),
            ("STAGES", self.stages),
            ("SHARED_BYTES", self.shared_bytes),
        )
