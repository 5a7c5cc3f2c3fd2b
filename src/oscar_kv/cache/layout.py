"""Where each sequence's tokens are. It lives on the host, and one serves all layers."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import PAGE, DecodeBatch, PageTable, PrefillBatch, Span, Windows
from oscar_kv.errors import OscarError

Gaps = tuple[tuple[int, int], ...]  # the runs of padding in a row of the attention mask, as (start, stop) columns

# Growing a pool copies it, so it takes one spare page in this many. More would show in the bits an element.
_SPARE = 512


def _before(gaps: Gaps, column: int) -> Gaps:
    return tuple((start, min(stop, column)) for start, stop in gaps if start < column)


def _real_tokens(gaps: Gaps, columns: int) -> int:
    return columns - sum(stop - start for start, stop in gaps)


def _page_count(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True, eq=False)
class Sequence:
    """One row of the batch. Padding is never stored, so its sink is its first real tokens."""

    row: int  # of the stores' exact copies and of the page table
    pages: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # never changed, as forks share it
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
                self._indices[tensor.device] = torch.tensor(self._pairs).T.contiguous().to(tensor.device).unbind()
            sources, targets = self._indices[tensor.device]
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))


@dataclass(eq=False)
class Step:
    """One forward pass over `columns` new columns of the batch."""

    columns: int
    spans: tuple[Span, ...]
    after: list[Sequence]
    page_moves: Moves
    real: Tensor | None  # the new tokens that are not padding, as indices into [batch·columns]; None for all
    attended: set[int] = field(default_factory=set)  # layers
    placed: dict[torch.device, tuple[DecodeBatch | PrefillBatch, Tensor | None]] = field(default_factory=dict)


class Layout:
    """A page is free when no sequence lists it, and is copied before a write when several do."""

    def __init__(self, windows: Windows) -> None:
        self.windows = windows
        self.clear()

    def clear(self) -> None:
        self.sequences: list[Sequence] = []
        self.columns = 0  # padding included: the length that transformers sees
        self.pages = 0  # in each layer's pool
        self.rows = 0  # of each layer's exact copies
        self.step: Step | None = None
        self._forked = False
        self._tables: dict[torch.device, PageTable] = {}

    def begin(self, columns: int, gaps: list[Gaps]) -> Step:
        """Plan a forward pass. `gaps` has each row's padding, in the columns so far and the new ones."""
        if not self.columns:
            self.sequences, self.rows = [Sequence(row) for row in range(len(gaps))], len(gaps)
        if len(gaps) != len(self.sequences):
            raise OscarError(
                f"The cache holds {len(self.sequences)} sequences and the input has {len(gaps)}. "
                "Call cache.reset(), or cache.batch_repeat_interleave(n) to share a prompt among n beams or samples."
            )
        spans, after = [], []
        for sequence, padding in zip(self.sequences, gaps, strict=True):
            if _before(padding, self.columns) != sequence.gaps:
                raise OscarError(
                    "attention_mask changes which cached tokens are padding. "
                    "Extend the mask of the earlier calls, or call cache.reset()."
                )
            length = _real_tokens(padding, self.columns + columns)
            if length > sequence.length:
                spans.append(Span(sequence.row, sequence.length, length - sequence.length, sequence.exact_from))
            after.append(Sequence(sequence.row, sequence.pages, length, sequence.exact_from, padding))
        real = None
        if sum(span.count for span in spans) < columns * len(gaps):
            kept = torch.ones(len(gaps), columns, dtype=torch.bool)
            for row, padding in enumerate(gaps):
                for start, stop in padding:
                    kept[row, max(start - self.columns, 0) : max(stop - self.columns, 0)] = False
            real = kept.flatten().nonzero()[:, 0]
        self.step = Step(columns, tuple(spans), after, self._allocate(after), real)
        return self.step

    def batch(self, step: Step, device: torch.device) -> tuple[DecodeBatch | PrefillBatch, Tensor | None]:
        """The step as the stores on `device` take it, and its `real` there."""
        if device not in step.placed:
            if device not in self._tables:
                table = np.zeros((self.rows, max(len(sequence.pages) for sequence in step.after)), np.int32)
                for sequence in step.after:
                    table[sequence.row, : len(sequence.pages)] = sequence.pages * PAGE
                self._tables[device] = PageTable(torch.from_numpy(table).to(device), PAGE)
            batch: DecodeBatch | PrefillBatch = PrefillBatch(self._tables[device], step.spans)
            if step.columns == 1:
                fields = np.array([(span.row, span.start + 1, span.exact_from) for span in step.spans], np.int32)
                batch = DecodeBatch(batch.table, *torch.from_numpy(fields.T.copy()).to(device))
            step.placed[device] = batch, None if step.real is None else step.real.to(device)
        return step.placed[device]

    def commit(self, step: Step) -> None:
        self.sequences, self.step = step.after, None
        self.columns += step.columns

    def crop(self, columns: int) -> None:
        """Keep the first `columns`. The dropped tokens have taken older ones' places in the ring."""
        self.columns = columns
        for index, sequence in enumerate(self.sequences):
            gaps = _before(sequence.gaps, columns)
            length = _real_tokens(gaps, columns)
            exact_from = min(length, max(sequence.exact_from, sequence.length - self.windows.ring))
            pages = sequence.pages[: _page_count(length)]
            self.sequences[index] = Sequence(sequence.row, pages, length, exact_from, gaps)

    def select(self, indices: list[int]) -> Moves:
        """Make the batch these sequences. Repeats share their pages; the result copies their exact rows."""
        chosen = [self.sequences[index] for index in indices]
        self.rows = max(self.rows, len(chosen))
        free = sorted(set(range(self.rows)) - {sequence.row for sequence in chosen}, reverse=True)
        taken, moves = set(), []
        for index, sequence in enumerate(chosen):
            if sequence.row in taken:
                moves.append((sequence.row, free.pop()))
                chosen[index] = dataclasses.replace(sequence, row=moves[-1][1])
            taken.add(sequence.row)
        self.sequences = chosen
        if moves:
            self._forked, self._tables = True, {}
        return Moves(moves)

    def _allocate(self, after: list[Sequence]) -> Moves:
        """Give each sequence of `after` pages of its own for its new tokens."""
        missing = [_page_count(sequence.length) - len(sequence.pages) for sequence in after]
        if not any(missing) and not self._forked:
            return Moves([])
        users = np.bincount(np.concatenate([sequence.pages for sequence in after]), minlength=self.pages)
        free, shared = np.flatnonzero(users == 0), []
        for old, new in zip(self.sequences, after, strict=True):
            shared.append(int(new.length > old.length and old.length % PAGE > 0 and users[old.pages[-1]] > 1))
            if shared[-1]:
                users[old.pages[-1]] -= 1  # the last user keeps the page
        if (short := sum(missing) + sum(shared) - len(free)) > 0:
            grown = self.pages + short + (self.pages + short) // _SPARE
            free, self.pages = np.concatenate([free, np.arange(self.pages, grown)]), grown
        moves = []
        for index, (sequence, count, copy) in enumerate(zip(after, missing, shared, strict=True)):
            if count or copy:
                own, free = np.split(free, [count + copy])
                if copy:
                    moves.append((int(sequence.pages[-1]), int(own[0])))
                pages = np.concatenate([sequence.pages[: len(sequence.pages) - copy], own])
                after[index], self._tables = dataclasses.replace(sequence, pages=pages), {}
        return Moves(moves)
