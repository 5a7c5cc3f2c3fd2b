"""Where each sequence's tokens are. It lives on the host, and one serves all layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import PAGE, Batch, BlockTable, DecodeBatch, PrefillBatch, QueryRange, Windows
from oscar_kv.cache.pool import Pool
from oscar_kv.errors import OscarError

Gaps = tuple[tuple[int, int], ...]  # the runs of padding in a sequence's attention mask, as (start, stop) columns


def _before(gaps: Gaps, column: int) -> Gaps:
    return tuple((start, min(stop, column)) for start, stop in gaps if start < column)


def real_tokens(gaps: Gaps, columns: int) -> int:
    return columns - sum(stop - start for start, stop in gaps)


def page_count(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True, eq=False)
class Sequence:
    """One sequence of the batch. Padding is never stored, so its sink is its first real tokens."""

    request_slot: int  # the index of its exact windows and of its block table
    pages: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))  # never changed, as forks share it
    length: int = 0
    exact_from: int = 0
    gaps: Gaps = ()


class Moves:
    """Copies along a tensor's first axis that every layer has to make."""

    def __init__(self, pairs: list[tuple[int, int]]) -> None:
        self._pairs = pairs  # (source, target)
        self._indices: dict[torch.device, tuple[Tensor, ...]] = {}

    def apply(self, tensor: Tensor) -> None:
        if self._pairs:
            if tensor.device not in self._indices:
                pairs = torch.tensor(self._pairs).T.contiguous()
                self._indices[tensor.device] = _send(pairs, torch.empty_like(pairs, device=tensor.device)).unbind()
            sources, targets = self._indices[tensor.device]
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))


@dataclass(eq=False)
class Step:
    """One forward pass over `columns` new columns of the batch."""

    columns: int
    ranges: tuple[QueryRange, ...]
    after: list[Sequence]
    page_moves: Moves
    real: Tensor | None  # the new tokens that are not padding, as indices into [batch·columns]; None for all
    attended: set[int] = field(default_factory=set)  # layers
    positions: Tensor | None = None  # see `Layout.positions`
    placed: dict[torch.device, tuple[Batch, Tensor | None]] = field(default_factory=dict)


class Layout:
    """Its sequences hold references to their pages, and copy a shared page before they write to it.

    Callers hold the pool's lock while they make or change one.
    """

    def __init__(self, windows: Windows, pool: Pool, sequences: Iterable[Sequence] = (), columns: int = 0) -> None:
        self.windows, self.pool = windows, pool
        self.sequences: list[Sequence] = []
        self.columns = columns  # padding included: the length that the model sees
        self.step: Step | None = None
        self._reserved = 0  # the block table's least width
        self._inputs: dict[tuple[str, torch.device], Tensor] = {}  # written in place, so that a graph can hold them
        self._tables: dict[torch.device, BlockTable] = {}  # those that are up to date
        self._hold([dataclasses.replace(sequence, request_slot=slot) for slot, sequence in enumerate(sequences)])
        self.request_slots = len(self.sequences)

    def __del__(self) -> None:
        for sequence in self.sequences:
            self.pool.release(sequence.pages)

    @property
    def inputs(self) -> list[Tensor]:
        """The decode batch's buffers. They keep their addresses until the batch size or `reserve`'s limit changes."""
        return list(self._inputs.values())

    def begin(self, columns: int, gaps: list[Gaps]) -> Step:
        """Plan a forward pass. `gaps` has each sequence's padding, in the columns so far and the new ones."""
        if not self.columns:
            self.sequences, self.request_slots = [Sequence(slot) for slot in range(len(gaps))], len(gaps)
        if len(gaps) != len(self.sequences):
            raise OscarError(
                f"The cache holds {len(self.sequences)} sequences and the input has {len(gaps)}. "
                "Call cache.reset(), or cache.batch_repeat_interleave(n) to share a prompt among n beams or samples."
            )
        if any(_before(new, self.columns) != old.gaps for old, new in zip(self.sequences, gaps, strict=True)):
            raise OscarError(
                "attention_mask changes which cached tokens are padding. "
                "Extend the mask of the earlier calls, or call cache.reset()."
            )
        ranges, after, moves = [], [], []
        for index, padding in enumerate(gaps):
            length, old = real_tokens(padding, self.columns + columns), self.sequences[index]
            if length > old.length:
                ranges.append(QueryRange(old.request_slot, old.length, length - old.length, old.exact_from))
                moves += self._make_room(index, length)
            after.append(Sequence(old.request_slot, self.sequences[index].pages, length, old.exact_from, padding))
        real = None
        if sum(seq.query_len for seq in ranges) < columns * len(gaps):
            kept = torch.ones(len(gaps), columns, dtype=torch.bool)
            for index, padding in enumerate(gaps):
                for start, stop in padding:
                    kept[index, max(start - self.columns, 0) : max(stop - self.columns, 0)] = False
            real = kept.flatten().nonzero()[:, 0]
        self.step = Step(columns, tuple(ranges), after, Moves(moves), real)
        return self.step

    def reserve(self, tokens: int) -> None:
        """Have pages free, and room in the block table, for this many more tokens of each sequence."""
        wanted = [page_count(sequence.length + tokens) for sequence in self.sequences]
        copies = sum(self._ends_on_a_shared_page(sequence) for sequence in self.sequences)
        self.pool.reserve(sum(wanted) + copies - sum(len(sequence.pages) for sequence in self.sequences))
        self._reserved, self._tables = max(wanted), {}

    def batch(self, step: Step, device: torch.device) -> tuple[Batch, Tensor | None]:
        """Upload the step to `device`, once. Returns its batch, and `step.real` on that device."""
        if device not in step.placed:
            if device not in self._tables:
                width = max(self._reserved, *(len(sequence.pages) for sequence in step.after))
                table = np.zeros((self.request_slots, width), np.int32)
                for sequence in step.after:
                    table[sequence.request_slot, : len(sequence.pages)] = sequence.pages * PAGE
                self._tables[device] = BlockTable(self._upload("table", table, device), PAGE)
            batch: Batch = PrefillBatch(self._tables[device], step.ranges)
            if step.columns == 1:
                fields = np.array([(seq.request_slot, seq.start + 1, seq.exact_from) for seq in step.ranges], np.int32)
                request_slots, seq_lens, exact_from = self._upload("ranges", fields.T.copy(), device)
                batch = DecodeBatch(batch.table, request_slots, seq_lens, exact_from)
            step.placed[device] = batch, None if step.real is None else step.real.to(device)
        return step.placed[device]

    def positions(self, step: Step, columns: Tensor) -> Tensor:
        """The positions of `columns`, int32 [sequences, n], in their sequences. Padding, and column -1, give -1."""
        if not any(sequence.gaps for sequence in step.after):
            return columns
        if step.positions is None:
            real = torch.ones(len(step.after), self.columns + step.columns + 1, dtype=torch.bool)
            for row, sequence in zip(real, step.after, strict=True):
                for start, stop in ((-1, 0), *sequence.gaps):
                    row[start + 1 : stop + 1] = False
            step.positions = real.cumsum(1, dtype=torch.int32) * real - 1
        step.positions = step.positions.to(columns.device)
        return step.positions.gather(1, columns.long() + 1)

    def commit(self, step: Step) -> None:
        self.sequences, self.step = step.after, None
        self.columns += step.columns

    def crop(self, columns: int) -> None:
        """Keep the first `columns`. The dropped tokens have overwritten older ones in the recent window."""
        kept = []
        for sequence in self.sequences:
            gaps = _before(sequence.gaps, columns)
            length = real_tokens(gaps, columns)
            exact_from = min(length, max(sequence.exact_from, sequence.length - self.windows.ring))
            kept.append(Sequence(sequence.request_slot, sequence.pages[: page_count(length)], length, exact_from, gaps))
        self._hold(kept)
        self.columns = columns

    def select(self, indices: list[int]) -> Moves:
        """Make the batch these sequences. Repeats share their pages; the result copies their windows."""
        chosen = [self.sequences[index] for index in indices]
        self.request_slots = max(self.request_slots, len(chosen))
        free = sorted(set(range(self.request_slots)) - {sequence.request_slot for sequence in chosen}, reverse=True)
        taken, moves = set(), []
        for index, sequence in enumerate(chosen):
            if sequence.request_slot in taken:
                moves.append((sequence.request_slot, free.pop()))
                chosen[index], self._tables = dataclasses.replace(sequence, request_slot=moves[-1][1]), {}
            taken.add(sequence.request_slot)
        self._hold(chosen)
        return Moves(moves)

    def _hold(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.pool.retain(sequence.pages)
        old, self.sequences = self.sequences, sequences
        for sequence in old:
            self.pool.release(sequence.pages)

    def _ends_on_a_shared_page(self, sequence: Sequence) -> bool:
        return sequence.length % PAGE > 0 and self.pool.is_shared(sequence.pages[-1])

    def _make_room(self, index: int, length: int) -> list[tuple[int, int]]:
        """Give a sequence pages of its own for its tokens up to `length`. The result is the page to copy, if any."""
        sequence = self.sequences[index]
        kept, shared = np.split(sequence.pages, [len(sequence.pages) - self._ends_on_a_shared_page(sequence)])
        if len(kept) == page_count(length):
            return []
        own = self.pool.allocate(page_count(length) - len(kept))
        self.sequences[index], self._tables = dataclasses.replace(sequence, pages=np.concatenate([kept, own])), {}
        self.pool.release(shared)  # its last user will keep it
        return [(int(page), int(own[0])) for page in shared]

    def _upload(self, name: str, array: np.ndarray, device: torch.device) -> Tensor:
        buffer, source = self._inputs.get((name, device)), torch.from_numpy(array)
        if buffer is None or buffer.shape != source.shape:
            with torch.inference_mode(False):  # or it could never be written outside that mode
                buffer = self._inputs[name, device] = torch.empty_like(source, device=device)
        return _send(source, buffer)


def _send(source: Tensor, target: Tensor) -> Tensor:
    """Copy through pinned memory: a copy from pageable memory makes the host wait for all queued GPU work."""
    return target.copy_(source.pin_memory(), non_blocking=True) if target.is_cuda else target.copy_(source)
