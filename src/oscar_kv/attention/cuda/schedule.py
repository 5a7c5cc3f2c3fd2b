"""Prefill's split-KV schedule: the jobs of prefill.cu. The host makes it once a step, for all layers."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from oscar_kv.attention.batch import PrefillBatch, QueryRange, Windows
from oscar_kv.attention.cuda.variant import Prefill, cdiv
from oscar_kv.attention.spec import PAGE

MAX_BLOCK_JOBS = 8  # the most jobs a block that splitting may make; more gain little, and each needs scratch
# The cost of a job's prologue, and of writing a partial output, in tiles.
_START, _PARTIAL = 1.0, 1.0


@dataclass(frozen=True, eq=False)
class Schedule:
    jobs: Tensor  # int32 [jobs, the fields of Job in prefill_tiles.cuh], longest first
    splits: Tensor  # int32, likewise: the first job of each tile of queries that is split
    partial_count: int
    recalled: Tensor | None  # like `PrefillBatch.tokens`: the earlier tokens that are read from the windows
    reads_rings: bool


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
    return Schedule(placed[: len(jobs)], placed[len(jobs) :], int(split.sum()), tokens, reads_rings)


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
