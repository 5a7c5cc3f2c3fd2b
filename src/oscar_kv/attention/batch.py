"""The attention metadata of one step, which an engine builds once for all layers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from oscar_kv import defaults
from oscar_kv.errors import OscarError

MAX_WINDOW = 65536


@dataclass(frozen=True)
class Windows:
    """The tokens that are kept precise: the first `sink`, and the last `recent`, counting the query's own."""

    sink: int = defaults.SINK
    recent: int = defaults.RECENT
    spare: int = 0  # extra ring entries, so that this many speculative tokens can be rejected without loss
    bits: int = 16  # 16 keeps the model's own dtype, whatever its size; windows.py describes 8
    page_size: int | None = None  # positions in an entry of the window buffer, a power of two; None for a request's all

    def __post_init__(self) -> None:
        for name, value in (("sink", self.sink), ("recent", self.recent)):
            if not isinstance(value, int) or not 0 <= value <= MAX_WINDOW:
                raise OscarError(f"{name}={value!r} is out of range. Use a whole number from 0 to {MAX_WINDOW}.")
        if self.bits not in (8, 16):
            raise OscarError(f"The windows cannot have {self.bits!r} bits. Use 8 or 16.")

    @property
    def reach(self) -> int:
        return max(self.recent, 1)  # even with recent=0, a query reads its own token exactly

    @property
    def ring(self) -> int:
        return self.reach + self.spare

    @property
    def size(self) -> int:
        return self.sink + self.ring

    @property
    def entry_size(self) -> int:
        return self.page_size or self.size

    @property
    def sink_pages(self) -> int:
        """The sink shares no page with the ring, so that requests can share its pages."""
        return -(-self.sink // self.entry_size)

    @property
    def ring_pages(self) -> int:
        return -(-self.ring // self.entry_size)

    @property
    def pages(self) -> int:
        return self.sink_pages + self.ring_pages

    def place(self, positions: Tensor) -> Tensor:
        """Map sequence positions [n] to window positions [n]: the sink's come first, then the ring's."""
        return torch.where(positions < self.sink, positions, self.sink + (positions - self.sink) % self.ring)

    def packed_range(self, position: int, exact_from: int) -> range:
        """The sequence positions that the query at `position` reads as codes. It reads all others exactly."""
        stop = max(self.sink, position + 1 - self.reach, exact_from)
        return range(min(self.sink, position), min(position, stop))


@dataclass(frozen=True, eq=False)
class BlockTable:
    """Maps a request's positions to slots in the pool. It holds each block's first slot, where vLLM's has its id."""

    first_slots: Tensor  # int32 [request slots, blocks], with any strides
    page_size: int  # vLLM's block_size; the GPU kernels need a power of two from PAGE up, and aligned blocks
    window_pages: Tensor | None = None  # for paged windows: contiguous int32 [request slots, Windows.pages]

    def slots(self, request_slot: int | Tensor, positions: Tensor) -> Tensor:
        """The slot mapping: pool slots [n] for sequence positions [n], of one request slot or of [n]."""
        return self.first_slots[request_slot, positions // self.page_size] + positions % self.page_size

    def window_slots(self, windows: Windows, request_slot: int | Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The entries [n] of the window buffer that hold sequence positions [n], and the offsets [n] in them."""
        places = windows.place(positions)
        if windows.page_size is None:
            return torch.zeros_like(places) + request_slot, places
        assert self.window_pages is not None
        places = torch.where(places < windows.sink, places, places + -windows.sink % windows.page_size)
        return self.window_pages[request_slot, places // windows.page_size].long(), places % windows.page_size


@dataclass(frozen=True)
class QueryRange:
    """One request's new tokens in a step: `query_len` of them, from sequence position `start` on."""

    request_slot: int
    start: int
    query_len: int
    exact_from: int = 0  # the ring is valid from this position on; it is above 0 after a crop or a prefix hit


@dataclass(frozen=True, eq=False)
class PrefillBatch:
    """A ragged batch: the requests' tokens follow one another in the query, key and value tensors.

    A request's history may be in pages that another writes in this step, if that one has more than one new token.
    """

    table: BlockTable
    ranges: tuple[QueryRange, ...]
    plans: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)  # backends' plans, for all layers

    @cached_property
    def offsets(self) -> list[int]:  # cu_seqlens of the queries
        return [0, *itertools.accumulate(seq.query_len for seq in self.ranges)]

    def pieces(self) -> Iterator[tuple[QueryRange, slice]]:
        """Each request that has new tokens, with its slice of the step's tensors."""
        for seq, offset in zip(self.ranges, self.offsets, strict=False):
            if seq.query_len:
                yield seq, slice(offset, offset + seq.query_len)

    @cached_property
    def parts(self) -> list[tuple[Batch, slice]]:
        """Sub-batches with their slices of the step's tensors. Single tokens at either end become a DecodeBatch.

        The prefill comes first in the list, as a single token's history may be in pages that the prefill writes.
        """
        ranges = [seq for seq in self.ranges if seq.query_len]
        longer = [index for index, seq in enumerate(ranges) if seq.query_len > 1] or [len(ranges)]
        groups = ranges[: longer[0]], ranges[longer[0] : longer[-1] + 1], ranges[longer[-1] + 1 :]
        found: list[tuple[Batch, slice]] = []
        first = 0
        for group in filter(None, groups):
            if group is groups[1]:
                part: Batch = PrefillBatch(self.table, tuple(group))
            else:
                columns = np.array([(seq.request_slot, seq.start + 1, seq.exact_from) for seq in group])
                request_slots, seq_lens, exact_from = self.to_device(columns.T)
                part = DecodeBatch(self.table, request_slots, seq_lens, exact_from)
            found.append((part, slice(first, first := first + sum(seq.query_len for seq in group))))
        return sorted(found, key=lambda part: isinstance(part[0], DecodeBatch))

    @cached_property
    def tokens(self) -> Tensor:
        """int32 [3, tokens] on the device: each token's request slot, its position, and its request's seq_len."""
        fields = [(seq.request_slot, seq.start, seq.start + seq.query_len) for seq in self.ranges]
        ranges = np.array(fields, np.int32).reshape(-1, 3)
        ranges[:, 1] -= np.array(self.offsets[:-1], np.int32)
        tokens = ranges.T.repeat([seq.query_len for seq in self.ranges], 1)
        tokens[1] += np.arange(self.offsets[-1], dtype=np.int32)
        return self.to_device(tokens)

    def to_device(self, numbers: np.ndarray) -> Tensor:
        return upload(numbers, self.table.first_slots.device)


def upload(numbers: ArrayLike, device: torch.device) -> Tensor:
    """As int32, through pinned memory. From pageable memory, the host would wait for all queued work."""
    tensor = torch.from_numpy(np.ascontiguousarray(numbers, np.int32))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True, eq=False)
class DecodeBatch:
    """`query_len` new tokens a request. The tensors are int32 [batch] on the device, so a CUDA graph can replay it.

    A request whose seq_len is 0 is a graph's padding: it reads and writes no page, and its output is zero. Servers
    must pad so, as one null page cannot take both codes and windows.
    """

    table: BlockTable
    request_slots: Tensor
    seq_lens: Tensor  # the new tokens included
    exact_from: Tensor  # the first position that the ring holds; earlier ones past the sink are read quantized
    query_len: int = 1  # at most MAX_DECODE_LEN, and at most the windows' `spare` + 1

    def as_prefill(self) -> PrefillBatch:
        """The same requests, without the padding."""
        starts = [seq_len - self.query_len for seq_len in self.seq_lens.tolist()]
        columns = zip(self.request_slots.tolist(), starts, self.exact_from.tolist(), strict=True)
        ranges = (QueryRange(slot, start, self.query_len, first) for slot, start, first in columns if start >= 0)
        return PrefillBatch(self.table, tuple(ranges))


Batch = PrefillBatch | DecodeBatch


@dataclass(frozen=True, eq=False)
class Scoring:
    """score = softcap·tanh(scale·q·k/softcap), or scale·q·k without a soft cap."""

    scale: float
    softcap: float | None = None
    sink_logits: Tensor | None = None  # learned attention sinks [query heads]: softmax weight with no value
