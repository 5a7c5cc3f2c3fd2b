"""Sinks that requests on one prefix share in place, and that outlive them so that a later hit has its sink too."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

Key = Callable[[], bytes | None]  # gives a request's `sink_key`, or None while it has none


def sink_key(tokens: Sequence[int], tenant: tuple[str | None, ...]) -> bytes:
    """What a sink is filed under. `tenant` is everything by which the engine's prefix cache keeps requests apart.

    Page numbers would not do as a key, because that cache swaps them when it finds a duplicate.
    """
    return hashlib.sha256(array("q", tokens).tobytes() + ascii(tenant).encode()).digest()


@dataclass
class _Sink:
    pages: Tensor
    users: int = 0
    length: int = 0  # of the longest request that has ended on it
    opening: object = None  # how the prefix cache knows the first pages of the last one


class SharedSinks:
    """Counts the references to sinks' pages. Tensor-parallel ranks make the same calls, so they hit and miss alike.

    A sink without users is idle, and stays until it is evicted.
    """

    def __init__(self) -> None:
        self._sinks: dict[bytes, _Sink] = {}
        self.idle: OrderedDict[bytes, _Sink] = OrderedDict()  # the least recently used first
        self._idle_length = 0

    def __contains__(self, key: bytes | None) -> bool:
        return key in self._sinks

    def add(self, key: bytes, pages: Tensor) -> None:
        """Take over a request's `pages` [n]. That request is their first user."""
        self._sinks[key] = _Sink(pages, 1)

    def acquire(self, key: bytes) -> Tensor:
        sink = self._sinks[key]
        sink.users += 1
        if self.idle.pop(key, None) is not None:
            self._idle_length -= sink.length
        return sink.pages

    def release(self, key: bytes, length: int, opening: object) -> None:
        sink = self._sinks[key]
        sink.opening = sink.opening if opening is None else opening
        sink.users, sink.length = sink.users - 1, max(sink.length, length)
        if not sink.users:
            self.idle[key] = sink
            self._idle_length += sink.length

    def oldest(self, keep: Container[bytes | None] = ()) -> bytes | None:
        return next((key for key in self.idle if key not in keep), None)

    def stale(self, cached_tokens: int, is_cached: Callable[[object], bool]) -> Iterator[bytes]:
        """The idle sinks whose opening has left the prefix cache, which has `cached_tokens` unused.

        That cache mostly evicts the least recently used too. So it is asked only about the oldest sinks, for as long
        as the later ones' requests account for all its tokens.
        """
        later = self._idle_length
        for key, sink in self.idle.items():
            if (later := later - sink.length) < cached_tokens:
                return
            if sink.opening is None or not is_cached(sink.opening):
                yield key

    def evict(self, key: bytes) -> Tensor:
        """Forget an idle sink, and return its pages."""
        self._idle_length -= self.idle.pop(key).length
        return self._sinks.pop(key).pages
