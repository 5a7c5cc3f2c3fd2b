"""Keeps each row's exact windows true to the request that holds it, beside SGLang's own prefix cache.

That cache shares packed pages only. A request that starts from a hit gets its sink from the shared store, and refills
its ring by computing at least its last `recent` tokens itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oscar_kv.attention import PAGE, Windows
from oscar_kv.cache.sinks import SinkStore, sink_key


@dataclass
class _Owner:
    generation: int = -1  # SGLang counts up each time that it hands the row out, also to a retracted request
    exact_from: int = 0
    key: bytes | None = None


class Rows:
    def __init__(self, count: int, windows: Windows, sinks: SinkStore | None) -> None:
        """`sinks` is None where there is no sink, or no prefix cache."""
        self.windows, self.sinks = windows, sinks
        self.hits = self.misses = 0
        self._owners = [_Owner() for _ in range(count)]

    def __len__(self) -> int:
        return len(self._owners)

    def exact_from(self, row: int) -> int:
        return self._owners[row].exact_from

    def longest_prefix(self, request: Any, length: int) -> int:
        """How many of a request's `length` tokens may come from the prefix cache."""
        if self.sinks is not None and sink_key(request, self.windows.sink) not in self.sinks:
            return 0
        return max(length - self.windows.recent, 0)

    def before_prefill(
        self, requests: Sequence[Any], starts: Sequence[int], ends: Sequence[int], generations: Sequence[int]
    ) -> None:
        if self.sinks is not None:
            self.sinks.settle()
        for request, start, generation in zip(requests, starts, generations, strict=True):
            if self._owners[request.kv.req_pool_idx].generation != generation:
                self._admit(request, start, generation)
        # Only now, because publishing may evict a sink that a request of this batch was admitted with.
        for request, end in zip(requests, ends, strict=True):
            self._publish(request, end)

    def before_decode(self, requests: Sequence[Any], ends: Sequence[int]) -> None:
        if self.sinks is None:
            return
        self.sinks.settle()
        for request, end in zip(requests, ends, strict=True):
            # Again with each page, so that a long answer does not outlast its sink before the next turn comes.
            if end % PAGE == 0:
                self._publish(request, end)

    def _admit(self, request: Any, start: int, generation: int) -> None:
        row, key = request.kv.req_pool_idx, sink_key(request, self.windows.sink)
        self._owners[row] = _Owner(generation, start, key)
        if self.sinks is None:
            return
        if not start:
            self.misses += self.sinks.was_evicted(key)
        elif key is not None and key in self.sinks:
            self.sinks.restore(key, row)
            self.hits += 1
        else:
            # Going on would read the sink of the row's last owner.
            raise RuntimeError(f"SGLang admitted request {request.rid} with a cached prefix whose sink is not held.")

    def _publish(self, request: Any, end: int) -> None:
        # A shorter sequence is cheap to compute again, and would push out the sinks of long ones.
        if self.sinks is None or end < self.windows.size:
            return
        row = request.kv.req_pool_idx
        if row is None or request.finished() or request.to_finish is not None:
            return  # an abort may have replaced its tokens
        owner = self._owners[row]
        owner.key = owner.key or sink_key(request, self.windows.sink)
        if owner.key is not None:
            self.sinks.publish(owner.key, row)
