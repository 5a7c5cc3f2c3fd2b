"""Exact sinks that outlive their requests, so that a prefix hit can have its sink back."""

import hashlib
from array import array
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

_REMEMBERED = 16  # evicted keys that are remembered for each entry, to tell a miss from a new prefix


def sink_key(request: Any, length: int) -> bytes | None:
    """What a request's sink is filed under; None while its tokens are not known, or if they do not determine it.

    It holds everything by which SGLang's prefix cache keeps tenants apart. Slots would not do as a key, because
    that cache swaps them when it finds a duplicate.
    """
    tokens = array("q", request.origin_input_ids[:length])
    tokens.extend(request.output_ids[: length - len(tokens)])
    if len(tokens) < length or request.skip_radix_cache_insert or request.input_embeds is not None:
        return None
    tenant = ascii((request.extra_key, request.cache_salt, request.lora_id)).encode()
    return hashlib.sha256(tokens.tobytes() + tenant).digest()


class SinkStore:
    """The most recently used sinks. Tensor-parallel ranks make the same calls, so they all hit and miss alike."""

    def __init__(self, sinks: Tensor, entries: int) -> None:
        """`sinks` [layers, rows, ...] is the sink part of every row's exact copy."""
        self._rows = sinks
        self._blocks = torch.zeros_like(sinks[:, :1]).repeat_interleave(entries, 1)
        self._entries = entries
        self._held: OrderedDict[bytes, int] = OrderedDict()
        self._evicted: OrderedDict[bytes, None] = OrderedDict()
        self._promised: list[tuple[int, int]] = []

    def __contains__(self, key: bytes | None) -> bool:
        return key in self._held

    def __len__(self) -> int:
        return len(self._held)

    @property
    def nbytes(self) -> int:
        return self._blocks.nbytes

    def was_evicted(self, key: bytes | None) -> bool:
        return key in self._evicted

    def publish(self, key: bytes, row: int) -> None:
        """Take the sink of `row` as it will be at the next `settle`; the step that writes it may be yet to run."""
        if key in self._held:
            self._held.move_to_end(key)
            return
        block = len(self._held)
        if block == self._entries:
            oldest, block = self._held.popitem(last=False)
            self._evicted[oldest] = None
        self._evicted.pop(key, None)
        if len(self._evicted) > _REMEMBERED * self._entries:
            self._evicted.popitem(last=False)
        self._held[key] = block
        self._promised.append((block, row))

    def settle(self) -> None:
        """Make the promised copies. Call it before each step, while no row has yet been written by a new owner."""
        for block, row in self._promised:
            self._blocks[:, block] = self._rows[:, row]
        self._promised.clear()

    def restore(self, key: bytes, row: int) -> None:
        self._held.move_to_end(key)
        self._rows[:, row] = self._blocks[:, self._held[key]]

    def clear(self) -> None:
        self._held.clear()
        self._evicted.clear()
        self._promised.clear()
