"""What an engine tells the store about a step. One description serves all layers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oscar_kv import defaults
from oscar_kv.errors import OscarError

MAX_WINDOW = 65536
MAX_DRAFTS = 8  # tokens a sequence in one decode step


@dataclass(frozen=True)
class Windows:
    """The tokens that attention reads exactly: the first `sink`, and the last `recent` up to the query's own."""

    sink: int = defaults.SINK
    recent: int = defaults.RECENT
    spare: int = 0  # more places in the ring, so that this many tokens can be taken back without a trace

    def __post_init__(self) -> None:
        for name, value in (("sink", self.sink), ("recent", self.recent)):
            if not isinstance(value, int) or not 0 <= value <= MAX_WINDOW:
                raise OscarError(f"{name}={value!r} is out of range. Use a whole number from 0 to {MAX_WINDOW}.")

    @property
    def reach(self) -> int:
        return max(self.recent, 1)  # a query always sees its own token exactly

    @property
    def ring(self) -> int:
        return self.reach + self.spare

    @property
    def size(self) -> int:
        return self.sink + self.ring

    def place(self, positions: Tensor) -> Tensor:
        """Where in its row's exact copy each position is kept."""
        return torch.where(positions < self.sink, positions, self.sink + (positions - self.sink) % self.ring)

    def packed_range(self, position: int, exact_from: int) -> range:
        """The tokens that the query at `position` reads from codes."""
        return range(min(self.sink, position), min(position, max(self.sink, position + 1 - self.reach, exact_from)))


@dataclass(frozen=True, eq=False)
class PageTable:
    """Position p of a row lives in slot first_slots[row, p // page_size] + p % page_size."""

    first_slots: Tensor  # int32 [rows, pages], with any strides
    page_size: int  # the fused path needs a multiple of PAGE, and pages that start at multiples of it

    def slots(self, row: int | Tensor, positions: Tensor) -> Tensor:
        return self.first_slots[row, positions // self.page_size] + positions % self.page_size


@dataclass(frozen=True)
class Span:
    """`count` new tokens of the sequence in `row`, from position `start` on."""

    row: int
    start: int
    count: int
    exact_from: int = 0  # the ring holds nothing before this position, as after a crop or a prefix hit


@dataclass(frozen=True, eq=False)
class PrefillBatch:
    """Spans whose tokens follow one another in the query, key and value tensors.

    A span's history may be in pages that another span writes, if that one has more than one token.
    """

    table: PageTable
    spans: tuple[Span, ...]
    plans: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # a backend's, shared by the layers

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(span.count for span in self.spans)]

    def pieces(self) -> Iterator[tuple[Span, slice]]:
        """Each span that has tokens, and where they are."""
        for span, offset in zip(self.spans, self.offsets, strict=False):
            if span.count:
                yield span, slice(offset, offset + span.count)

    @cached_property
    def parts(self) -> list[tuple[Batch, slice]]:
        """The batch and where its tokens are, with single tokens at either end set apart as decodes.

        The longer spans come first, as a single token may go on from pages that one of them writes.
        """
        spans = [span for span in self.spans if span.count]
        longer = [index for index, span in enumerate(spans) if span.count > 1] or [len(spans)]
        groups = spans[: longer[0]], spans[longer[0] : longer[-1] + 1], spans[longer[-1] + 1 :]
        found: list[tuple[Batch, slice]] = []
        first = 0
        for group in filter(None, groups):
            if group is groups[1]:
                part: Batch = PrefillBatch(self.table, tuple(group))
            else:
                columns = np.array([(span.row, span.start + 1, span.exact_from) for span in group])
                rows, lengths, exact_from = self.to_device(columns.T)
                part = DecodeBatch(self.table, rows, lengths, exact_from)
            found.append((part, slice(first, first := first + sum(span.count for span in group))))
        return sorted(found, key=lambda part: isinstance(part[0], DecodeBatch))

    @cached_property
    def tokens(self) -> Tensor:
        """int32 [3, tokens] on the device: each token's row, its position, and the end of its span."""
        spans = np.array([(s.row, s.start, s.start + s.count) for s in self.spans], np.int32).reshape(-1, 3)
        spans[:, 1] -= np.array(self.offsets[:-1], np.int32)
        tokens = spans.T.repeat([span.count for span in self.spans], 1)
        tokens[1] += np.arange(self.offsets[-1], dtype=np.int32)
        return self.to_device(tokens)

    def to_device(self, numbers: np.ndarray) -> Tensor:
        """As int32. A copy from pageable memory would make the host wait for all queued GPU work."""
        device, tensor = self.table.first_slots.device, torch.from_numpy(np.ascontiguousarray(numbers, np.int32))
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True, eq=False)
class DecodeBatch:
    """As many new tokens for each sequence. The tensors are int32 [batch] on the device, so a graph can hold them."""

    table: PageTable
    rows: Tensor
    lengths: Tensor  # the new tokens included
    exact_from: Tensor  # as in Span
    count: int = 1  # up to MAX_DRAFTS, and to one more than the windows' `spare`

    def as_prefill(self) -> PrefillBatch:
        columns = zip(self.rows.tolist(), self.lengths.tolist(), self.exact_from.tolist(), strict=True)
        spans = tuple(Span(row, length - self.count, self.count, first) for row, length, first in columns)
        return PrefillBatch(self.table, spans)


Batch = PrefillBatch | DecodeBatch


@dataclass(frozen=True, eq=False)
class Scoring:
    """score = softcap·tanh(scale·q·k/softcap). `null_logits` [query heads] take weight and bring no value."""

    scale: float
    softcap: float | None = None
    null_logits: Tensor | None = None  # gpt-oss calls them sinks
