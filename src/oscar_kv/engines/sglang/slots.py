"""SGLang's request slots and steps, in the terms of `ServerCache`. It imports nothing of SGLang's.

A request borrows its windows' pages from SGLang's allocator. SGLang's prefix cache shares only packed pages, so a
request may hit only if its sink is held too: in pages that it then shares, or on the host. It refills its ring by
computing at least its last `recent` tokens itself.

Beside recurrent or sliding layers a hit can end only where SGLang kept their state, so a shorter one may lose a whole
turn. There a request takes all of its hit, and its ring is valid from that position on.

With disaggregation, a transfer names a request's windows by its slot. So each slot has fixed pages, after the pool.
"""

import contextlib
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import PAGE
from oscar_kv.cache.budget import Budget
from oscar_kv.cache.host import HostSinks, record_event
from oscar_kv.cache.sinks import Key, SharedSinks
from oscar_kv.serving.cache import ServerCache

_REMEMBERED = 16  # keys for each sink that may be kept, to tell a miss from a new prefix


class Allocator(Protocol):
    def borrow(self, tokens: int) -> Tensor:
        """Allocate whole pages, and return their numbers [tokens / PAGE] in the cache's pool."""

    def give_back(self, pages: Tensor) -> None: ...

    def is_cached(self, opening: object) -> bool:
        """Whether the prefix cache holds these first pages of a request."""


@dataclass
class _Request:
    key: Key
    opening: Callable[[], object]
    num_cached: int
    ring: Tensor | None = None  # borrowed pages, like `sink`
    sink: Tensor | None = None
    shared_as: bytes | None = None  # the key under which `SharedSinks` owns `sink`
    restores: bytes | None = None  # the key of the sink that it gets from the host
    is_published: bool = False


class Slots:
    """`take`, `release` and `evict` run on the scheduler's stream, maybe during a step, and so change no table.

    SGLang numbers its pages and request slots from 1, and pads with 0.
    """

    allocator: Allocator  # from the first `take` on
    namespace: str | None = None  # names the format and the model, if pages may be stored or sent

    def __init__(self, cache: ServerCache, budget: Budget, caches_prefixes: bool, most_idle: int | None) -> None:
        """`most_idle` limits the sinks that stay in the pool without a request."""
        self.cache, self.budget, self.windows = cache, budget, cache.spec.windows
        self.host: HostSinks | None = None
        self.offered: set[bytes | None] = set()  # sinks that requests of the next step may have been admitted with
        self.has_sinks, self._most_idle = caches_prefixes and self.windows.sink > 0, most_idle
        self._sink_tokens, self._ring_tokens = (budget.page_size * n for n in (budget.sink_pages, budget.ring_pages))
        self.is_preempting = False  # SGLang then evicts between some requests' admission and their `take`
        self._seq_lens = np.zeros(budget.requests + 1, np.int64)
        self._in_flight: deque[np.ndarray] = deque(maxlen=2)  # the slots of the steps that may still be running
        self._copied: torch.cuda.Event | None = None
        self.clear()

        pages, fixed = budget.tokens // budget.page_size + 1, (budget.requests + 1) * budget.fixed_windows
        pool_pages, each = pages * budget.page_size // PAGE, self.windows.pages
        cache.bind(cache.pool.new_zeros(pool_pages + fixed * each, cache.page_bytes))
        words = cache.pool.view(torch.int64)  # indexing copies an element at a time
        self.pages = words[:pool_pages].view(pages, -1)  # by SGLang's page numbers
        self.fixed_windows = words[pool_pages:].view(fixed, each * words.shape[1])
        assert cache.table.window_pages is not None
        self.window_pages = cache.table.window_pages
        self.window_pages[:fixed] = torch.arange(pool_pages, len(words), device=cache.device).view(fixed, each)

    @property
    def sink_bytes(self) -> int:
        return self.windows.sink_pages * self.cache.page_bytes

    def keep_sinks_in(self, memory: Tensor) -> HostSinks:
        """From now on, keep the sinks that no request uses in the host's `memory` [entries, sink bytes]."""
        self.host = HostSinks(self.cache.pool, self.window_pages[:, : self.windows.sink_pages], memory)
        return self.host

    def clear(self) -> None:
        """Forget everything, once SGLang has taken back all its request slots and pages."""
        self._requests: dict[int, _Request] = {}
        self._new: dict[int, _Request] = {}  # those that have not had a step
        self._published: OrderedDict[bytes, None] = OrderedDict()
        self._shared, self._borrowed = SharedSinks(), 0
        if self.host is not None:
            self.host.clear()

    # The scheduler

    @property
    def idle_tokens(self) -> int:
        """Of the pool, in sinks that `evict` may give back."""
        return len(self._shared.idle) * self._sink_tokens

    @property
    def used_tokens(self) -> int:
        """Of the pool, in running requests' windows."""
        return self._borrowed - self.idle_tokens

    def longest_prefix(self, key: Key, length: int) -> int:
        """How many of a request's `length` tokens may come from the prefix cache."""
        if self.has_sinks:
            if not self._holds(wanted := key()):
                return 0
            self.offered.add(wanted)
        return length if self.budget.native_bytes else max(length - self.windows.recent, 0)

    def take(self, requests: Sequence[tuple[int, int, Key, Callable[[], object]]]) -> None:
        """Find pages for new requests, each given by its slot, its cached tokens, its key and its opening."""
        new = {slot: _Request(key, opening, num_cached) for slot, num_cached, key, opening in requests}
        for request in new.values() if self.has_sinks else ():  # first, as borrowing may evict idle sinks
            self._find_sink(request)
        if new and not self.budget.fixed_windows:
            sizes = [(self._ring_tokens, self._sink_tokens * (request.sink is None)) for request in new.values()]
            self._borrowed += (tokens := sum(map(sum, sizes)))
            parts = self.allocator.borrow(tokens).split([size // PAGE for both in sizes for size in both])
            for request, ring, sink in zip(new.values(), parts[::2], parts[1::2], strict=True):
                request.ring, request.sink = ring, sink if request.sink is None else request.sink
        self._requests |= new
        self._new |= new

    def await_steps(self, slots: Sequence[int]) -> None:
        """Call it before a transfer may fill these slots' windows. Their last requests' steps could overwrite them."""
        if any(np.isin(slots, step).any() for step in self._in_flight) and self.cache.device.type == "cuda":
            torch.cuda.synchronize(self.cache.device)

    def release(self, slot: int) -> None:
        """Free a request's windows, once its last step has begun. Its sink stays for its next turn."""
        if (request := self._requests.pop(slot, None)) is None:  # a decode server's requests take nothing
            return
        seq_len = 0 if self._new.pop(slot, None) else int(self._seq_lens[slot])
        key = self._publish(slot, request, seq_len)
        opening = None if key is None else request.opening()
        if request.shared_as is None and key is not None and key in self._shared:  # another's copy is used last
            self._shared.acquire(key)
            self._shared.release(key, seq_len, opening)
        if request.shared_as is not None:
            self._shared.release(request.shared_as, seq_len, opening)
        for pages in (request.ring, None if request.shared_as else request.sink):
            if pages is not None:
                self._give_back(pages)
        most = self._most_idle if self.host is None else 0
        while most is not None and len(self._shared.idle) > most and (key := self._shared.oldest(self.offered)):
            self._give_back(self._shared.evict(key))

    def evict_stale(self, tokens: int, cached_tokens: int) -> None:
        """Give back up to `tokens` in idle sinks whose history is gone. The prefix cache has `cached_tokens` unused."""
        stale = (key for key in self._shared.stale(cached_tokens, self.allocator.is_cached) if key not in self.offered)
        for key in list(itertools.islice(stale, len(range(0, tokens, self._sink_tokens)))):
            self._give_back(self._shared.evict(key))

    def evict(self, tokens: int) -> None:
        """Give back up to `tokens` in idle sinks, the oldest first."""
        for _ in range(0, tokens, self._sink_tokens or PAGE):
            key = self._shared.oldest(self.offered) or (None if self.is_preempting else self._shared.oldest())
            if key is None:
                return
            self._give_back(self._shared.evict(key))

    def _holds(self, key: bytes | None) -> bool:
        return key in (self._shared if self.host is None else self.host)

    def _find_sink(self, request: _Request) -> None:
        """Share a hit's sink, or plan to restore it. A hit that ends inside the sink writes the same tokens again."""
        key, metrics = request.key(), self.cache.metrics
        if not request.num_cached:
            if metrics is not None and key in self._published and not self._holds(key):
                metrics.misses.inc()
            return
        if key is None or not self._holds(key):
            raise RuntimeError("A request has a cached prefix whose sink is not held.")
        if key in self._shared:
            request.sink, request.shared_as = self._shared.acquire(key), key
        else:
            request.restores = key
        if metrics is not None:
            metrics.hits.inc()

    def _publish(self, slot: int, request: _Request, seq_len: int) -> bytes | None:
        """Offer a request's sink to later ones, and return its key. The step that writes it runs before theirs."""
        # A shorter request is cheap to compute, and its sink may still hold speculative tokens.
        if not self.has_sinks or seq_len < self.windows.sink + self.windows.reach or (key := request.key()) is None:
            return None
        request.is_published = True
        if request.sink is not None and key not in self._shared:
            self._shared.add(key, request.sink)
            request.shared_as = key
        if self.host is not None:
            self.host.publish(key, slot, self.offered)
        self._published[key] = None
        self._published.move_to_end(key)
        # Without a limit a sink leaves only with its history, which is no miss of ours.
        if len(self._published) > _REMEMBERED * (self.host.entries if self.host else self._most_idle or 0):
            self._published.popitem(last=False)
        return key

    def _give_back(self, pages: Tensor) -> None:
        self._borrowed -= len(pages) * PAGE
        if len(pages):
            self.allocator.give_back(pages)

    # Steps

    def begin_step(self, slots: np.ndarray, seq_lens: np.ndarray, prompt_tokens: int) -> None:
        """Prepare a step that brings request `slots` [n] to `seq_lens` [n]. Call it just before, on its stream."""
        self._end_step()
        self._copied, self._seq_lens[slots] = None, seq_lens
        self._in_flight.append(slots)
        if self._new:
            self._admit()
        self.offered.clear()
        # The prefix cache takes a prompt as it is read, and an answer only when its request ends.
        publishes = self.has_sinks and prompt_tokens
        for slot, seq_len in zip(slots.tolist(), seq_lens.tolist(), strict=True) if publishes else ():
            if not self._requests[slot].is_published:
                self._publish(slot, self._requests[slot], seq_len)
        self.cache.begin_step()
        self.cache.observe(slots, seq_lens, prompt_tokens)

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """Allow copies of pages, on a stream that has waited for the last step. The next step waits for them."""
        self._end_step()
        yield
        self._copied = record_event(self.cache.device)

    def _end_step(self) -> None:
        """Read the last step's sinks and drift sample, before anything overwrites the pages that it freed."""
        if self._copied is not None:
            self._copied.wait(torch.cuda.current_stream(self.cache.device))
        if self.host is not None:
            self.host.settle()
        self.cache.end_step()

    def _admit(self) -> None:
        """Enter the new requests in the tables. Only the device knows their page numbers."""
        new, self._new, parts = self._new, {}, list[Tensor]()
        for slot, request in new.items():
            self.cache.set_exact_from(slot, request.num_cached)
            if request.sink is not None and request.ring is not None:
                parts += request.sink[: self.windows.sink_pages], request.ring[: self.windows.ring_pages]
        for part in parts if self.cache.device.type == "cuda" else ():
            part.record_stream(torch.cuda.current_stream(part.device))  # the scheduler's stream made it
        if parts:
            self.window_pages[self.cache.to_device(list(new))] = torch.cat(parts).view(len(new), -1).int()
        for slot, request in new.items():
            if request.restores and self.host is not None:
                self.host.restore(request.restores, slot)
