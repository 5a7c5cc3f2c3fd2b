"""How prefill.cu cuts its work: the tiles of a variant, and a step's split-KV jobs, which all layers share."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from oscar_kv.attention.batch import PrefillBatch, QueryRange, Windows
from oscar_kv.attention.cuda.variant import Card, Defines, Format, cdiv, first_that_fits, macros_of
from oscar_kv.attention.spec import PAGE

MAX_BLOCK_JOBS = 8  # the most jobs a block that splitting may make; more gain little, and each needs scratch
# The cost of a job's prologue, and of writing a partial output, in tiles.
_START, _PARTIAL = 1.0, 1.0


@dataclass(frozen=True)
class Prefill:
    """A variant of prefill.cu."""

    source: ClassVar = "prefill.cu"
    kernels: ClassVar = ("prefill_attend", "prefill_combine")

    format: Format
    gqa_group: int
    softcap: bool
    wgmma: bool
    int8: bool  # attend to the history on INT8 tensor cores
    consumers: int  # warp groups of 64 queries, or in wide builds of 32
    tile: int  # tokens
    stages: int  # tiles of each side in shared memory

    @classmethod
    def choose(cls, format: Format, gqa_group: int, softcap: bool, card: Card) -> "Prefill":
        # A consumer holds a tile's scores and its sums in registers. Only Hopper can hand it the producers' registers.
        hopper, narrow = card.architecture == 90, format.value.size <= 128 and not format.wide
        consumers = 2 if hopper or format.wide or format.key.size <= 128 else 1
        if format.wide and not hopper:
            consumers = 1 if format.value.size > 256 else 2  # beside a second, 128 sums a thread would spill
            choices = [(32, 2), (32, 1)]
        else:
            choices = [(128, 2)] * (hopper and narrow) + [(64, 2), (64, 1)]
        if hopper and narrow and format.key.size == format.value.size == 64:
            consumers, choices = 3, [(64, 3)]  # the softmax bounds small heads, and a third consumer hides its latency
        # An integer product takes one scale a vector, and no centre. Blackwell Ultra (103) is slow at INT8.
        plain = format.key.groups == format.value.groups == 1 and format.rounding != "minmax"
        int8 = plain and narrow and format.key.size == format.value.size == 128 and card.architecture != 103
        builds = (cls(format, gqa_group, softcap, hopper, int8, consumers, *choice) for choice in choices)
        return first_that_fits(builds, lambda build: build.shared_bytes, card)

    @functools.cached_property
    def queries(self) -> int:
        return (32 if self.format.wide else 64) * self.consumers

    @property
    def rotation_tiles(self) -> int:
        """The cost of a job's rotations, in tiles."""
        return 1024 // self.tile if self.format.wide else 2

    @functools.cached_property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)

    @functools.cached_property
    def shared_bytes(self) -> int:
        query, key, value = (
            cdiv(size, 64) * 128 for size in (self.format.query_size, self.format.key.size, self.format.value.size)
        )
        scales = 24 * self.int8  # of a token, in PrefillMemory
        return self.queries * query + cdiv(self.stages * self.tile * (key + value + scales), 1024) * 1024 + 1024

    @functools.cached_property
    def defines(self) -> Defines:
        macros = self.format.defines + macros_of(GQA_GROUP=self.gqa_group, SOFTCAP=self.softcap, USE_WGMMA=self.wgmma)
        macros += macros_of(CONSUMERS=self.consumers, TILE=self.tile, STAGES=self.stages, INT8=self.int8)
        return macros + macros_of(SHARED_BYTES=self.shared_bytes)


@dataclass(frozen=True, eq=False)
class Schedule:
    jobs: Tensor  # int32 [jobs, the fields of Job in prefill_tiles.cuh], longest first
    splits: Tensor  # int32, likewise: the first job of each tile of queries that is split
    partial_count: int
    recalled: Tensor | None  # like `PrefillBatch.tokens`: the earlier tokens that are read from the windows
    reads_rings: bool
    reads_cache: bool  # whether any request has earlier tokens


def schedule(batch: PrefillBatch, windows: Windows, build: Prefill, heads: int, blocks: int) -> Schedule:
    ranges, recalled, rows, reads_rings = [], [], 0, False
    for seq, where in batch.pieces():
        packed = windows.packed_range(seq.start, seq.exact_from)
        ranges.append((where.start, seq.request_slot, rows, seq.start - len(packed), seq.query_len, packed.stop))
        recalled += [QueryRange(seq.request_slot, 0, packed.start)]
        recalled += [QueryRange(seq.request_slot, packed.stop, seq.start - packed.stop)]
        rows += seq.start - len(packed)
        reads_rings |= packed.stop < seq.start
    # From here on, arrays have an entry for each tile of queries.
    owner, rank = _expand(cdiv(np.array(ranges)[:, 4] * build.gqa_group, build.queries))
    runs, first_query = np.array(ranges)[owner], rank * build.queries
    earlier, count, end = runs.T[3:]
    step = min(build.tile, PAGE)
    history = np.where(end > windows.sink, cdiv(end - windows.sink // step * step, build.tile), 0)
    seen = np.minimum(count, cdiv(first_query + build.queries, build.gqa_group))
    exact = cdiv(earlier + seen, build.tile)

    tiles = history + exact
    even = tiles * blocks / (tiles.sum() * heads)  # each one's fair share of the blocks
    # No split may be shorter than the exact tiles, which all go to the last one.
    wanted = np.clip(np.outer(range(MAX_BLOCK_JOBS + 1), even).astype(int), 1, tiles // exact)
    distinct = {parts.tobytes(): parts for parts in wanted}.values()
    choices = [_Split(history, exact, parts, build.rotation_tiles) for parts in distinct]
    best = min(choices, key=lambda choice: _longest_block(choice.costs, heads, blocks))

    split = best.parts > 1
    partial = np.where(split, np.cumsum(split) - 1, -1)
    jobs = np.column_stack(
        [runs[best.run], first_query[best.run], best.first, best.history, best.exact, partial, best.parts]
    )
    ordered = np.concatenate([jobs[np.argsort(-best.costs, kind="stable")], jobs[split & (best.first == 0)]])
    placed = batch.to_device(ordered)
    tokens = PrefillBatch(batch.table, tuple(recalled)).tokens if rows else None
    reads_cache = bool(rows or history.any())
    return Schedule(placed[: len(jobs)], placed[len(jobs) :], int(split.sum()), tokens, reads_rings, reads_cache)


class _Split:
    """Splits each tile of queries into `parts` equal jobs, the last with the exact tiles. Arrays are by job."""

    def __init__(self, history: np.ndarray, exact: np.ndarray, parts: np.ndarray, rotations: int) -> None:
        self.run, rank = _expand(parts)
        self.parts, tiles = parts[self.run], (history + exact)[self.run]
        self.first, stop = tiles * rank // self.parts, tiles * (rank + 1) // self.parts
        self.exact = np.where(stop == tiles, exact[self.run], 0)
        self.history = stop - self.first - self.exact
        self.costs = stop - self.first + _START + rotations * (self.history > 0) + _PARTIAL * (self.parts > 1)


def _longest_block(costs: np.ndarray, heads: int, blocks: int) -> float:
    """The busiest block's cost, with jobs assigned in zigzag order as `work_of` in prefill_tiles.cuh does."""
    work = np.zeros(cdiv(len(costs) * heads, 2 * blocks) * 2 * blocks)
    work[: len(costs) * heads] = np.sort(costs)[::-1].repeat(heads)
    forth, back = work.reshape(-1, 2, blocks).sum(0)
    return float((forth + back[::-1]).max())


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [2, 3]: [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
