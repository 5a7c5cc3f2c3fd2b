"""Exact sinks that outlive their requests, so that a prefix hit can have its sink back."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Container, Sequence

from torch import Tensor

from oscar_kv.cache.spec import CacheSpec

_REMEMBERED = 16  # evicted keys that are remembered for each entry, to tell a miss from a new prefix


def sink_key(tokens: Sequence[int], tenant: tuple[str | None, ...]) -> bytes:
    """What a sink is filed under. `tenant` is everything by which the engine's prefix cache keeps requests apart.

    Page numbers would not do as a key, because that cache swaps them when it finds a duplicate.
    """
    return hashlib.sha256(array("q", tokens).tobytes() + ascii(tenant).encode()).digest()


def sink_views(spec: CacheSpec, buffer: Tensor) -> list[Tensor]:
    """View the sinks in the windows, `buffer` [request slots, bytes].

    There is one view [request slots, heads, tokens, bytes] for each run of heads of one size.
    """
    windows, views, first = spec.windows, [], 0
    heads = [
        side.head_dim * layer.dtype.itemsize
        for layer in spec.layers.values()
        for side in layer.sides
        for _ in range(layer.kv_heads)
    ]
    for size, alike in itertools.groupby(heads):
        run = buffer.narrow(1, first, len(list(alike)) * windows.size * size)
        views.append(run.unflatten(1, (-1, windows.size, size))[:, :, : windows.sink])
        first += run.shape[1]
    return views


class SinkStore:
    """The most recently used sinks. Tensor-parallel ranks make the same calls, so they all hit and miss alike."""

    def __init__(self, sinks: Sequence[Tensor], entries: int, memory: Tensor | None = None) -> None:
        """`sinks` is the result of `sink_views`. `memory` is [entries, sink bytes]."""
        sizes = [view[0].numel() for view in sinks]
        self._memory = sinks[0].new_zeros(entries, sum(sizes)) if memory is None else memory
        parts = zip(sinks, self._memory.split(sizes, 1), strict=True)
        self._parts = [(view, blocks.unflatten(1, view.shape[1:])) for view, blocks in parts]
        self._held: OrderedDict[bytes, int] = OrderedDict()
        self._evicted: OrderedDict[bytes, None] = OrderedDict()
        self._promised: list[tuple[int, int]] = []

    def __contains__(self, key: bytes | None) -> bool:
        return key in self._held

    def was_evicted(self, key: bytes | None) -> bool:
        return key in self._evicted

    def publish(self, key: bytes, req_slot: int, keep: Container[bytes | None] = ()) -> None:
        """Take the slot's sink as it will be at the next `settle`; the step that writes it may be yet to run.

        Those in `keep` are not evicted for it.
        """
        if (block := self._claim(key, keep)) is not None:
            self._promised.append((block, req_slot))

    def _claim(self, key: bytes, keep: Container[bytes | None]) -> int | None:
        """The block that a sink should be copied to, unless it is held already or there is none."""
        if key in self._held:
            self._held.move_to_end(key)
            return None
        block = len(self._held)
        if block == len(self._memory):
            if (oldest := next((held for held in self._held if held not in keep), None)) is None:
                return None
            block = self._held.pop(oldest)
            self._evicted[oldest] = None
        self._evicted.pop(key, None)
        if len(self._evicted) > _REMEMBERED * len(self._memory):
            self._evicted.popitem(last=False)
        self._held[key] = block
        return block

    def settle(self) -> None:
        """Make the promised copies. Call it before each step, while every slot is as the last step left it."""
        for block, req_slot in self._promised:
            for view, blocks in self._parts:
                blocks[block].copy_(view[req_slot], non_blocking=True)
        self._promised.clear()

    def restore(self, key: bytes, req_slot: int) -> None:
        self._held.move_to_end(key)
        for view, blocks in self._parts:
            view[req_slot].copy_(blocks[self._held[key]], non_blocking=True)

    def clear(self) -> None:
        self._held.clear()
        self._evicted.clear()
        self._promised.clear()
