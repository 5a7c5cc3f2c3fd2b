"""Keeps each request slot's exact windows true to the request that holds it, beside an engine's own prefix cache.

That cache shares packed pages only. A request that starts from a hit gets its sink from the shared store, and refills
its recent window by computing at least its last `recent` tokens itself.

Beside recurrent or sliding layers a hit can end only where the engine kept their state, so a shorter one may lose a
whole turn. There a request takes all of its hit, and its recent window is exact from that position on.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oscar_kv.attention import Windows
from oscar_kv.cache.sinks import SinkStore

Key = Callable[[], bytes | None]  # gives a request's `sink_key`, which is seldom needed


class Request(NamedTuple):
    """What an engine says of a request before a step. Speculative tokens count only once accepted."""

    req_slot: int
    start: int  # tokens in the cache before the step
    end: int  # and after it
    key: Key


@dataclass
class _Slot:
    exact_from: int = 0
    key: bytes | None = None
    published: bool = False


class RequestSlots:
    """`refills` says that a request computes its last `recent` tokens itself, even after a longer hit."""

    def __init__(self, count: int, windows: Windows, sinks: SinkStore | None, refills: bool = True) -> None:
        """`sinks` is None where there is no sink, or no prefix cache."""
        self.windows, self.sinks, self.refills = windows, sinks, refills
        self.hits = self.misses = 0
        self.offered: set[bytes | None] = set()  # sinks that requests of the next step may have been admitted with
        self._slots = [_Slot() for _ in range(count)]
        self._ended: list[tuple[bytes, int]] = []  # key and request slot

    def exact_from(self, req_slot: int) -> int:
        return self._slots[req_slot].exact_from

    def longest_prefix(self, key: Key, length: int) -> int:
        """How many of a request's `length` tokens may come from the prefix cache."""
        if self.sinks is not None:
            if (wanted := key()) not in self.sinks:
                return 0
            self.offered.add(wanted)
        return max(length - self.windows.recent, 0) if self.refills else length

    def release(self, req_slot: int) -> None:
        owner, self._slots[req_slot] = self._slots[req_slot], _Slot()
        if owner.published and owner.key is not None:
            self._ended.append((owner.key, req_slot))

    def clear(self) -> None:
        self._slots, self._ended = [_Slot() for _ in self._slots], []
        if self.sinks is not None:
            self.sinks.clear()

    def settle(self) -> None:
        """Copy sinks out before anything moves or overwrites a slot's windows.

        More requests may run than the store has entries. So each is published again as it ends, for its next turn.
        """
        if self.sinks is None:
            return
        self.sinks.settle()
        if self._ended:
            for ended in self._ended:
                self.sinks.publish(*ended, keep=self.offered)
            self._ended.clear()
            self.sinks.settle()

    def before_step(self, requests: Sequence[Request], new: Collection[int]) -> None:
        """Restore the sinks of the `new` request slots, and publish those that are complete. Call `settle` first."""
        for request in requests if new else ():
            if request.req_slot in new:
                self._admit(request)
        self.offered.clear()
        if self.sinks is None:
            return
        # Only now, because publishing may evict a sink that a request of this step was admitted with.
        shortest = self.windows.sink + self.windows.reach  # less is cheap to compute, and would push out long ones
        for req_slot, _, end, key in requests:
            if end >= shortest and not (owner := self._slots[req_slot]).published:
                owner.key, owner.published = owner.key or key(), True
                if owner.key is not None:
                    self.sinks.publish(owner.key, req_slot)

    def _admit(self, request: Request) -> None:
        owner = self._slots[request.req_slot] = _Slot(request.start, request.key())
        if self.sinks is None:
            return
        if not request.start:
            self.misses += self.sinks.was_evicted(owner.key)
        elif owner.key is not None and owner.key in self.sinks:
            self.sinks.restore(owner.key, request.req_slot)
            self.hits += 1
        else:
            raise RuntimeError(f"Request slot {request.req_slot} has a cached prefix whose sink is not held.")
