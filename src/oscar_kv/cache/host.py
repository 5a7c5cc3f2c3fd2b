"""Pages and sinks in host memory. If that is pinned, the host waits for none of these copies."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

STAGING_BYTES = 2**25  # on the device: scattered pages cross the link together
SINK_SHARE = 1 / 8  # of the pages' bytes, on top of them
_FEWEST = 8


def sink_entries(page_bytes: int, sink_bytes: int) -> int:
    """How many sinks the host keeps beside `page_bytes` of pages."""
    return max(_FEWEST, int(SINK_SHARE * page_bytes / sink_bytes)) if sink_bytes else 0


def record_event(device: torch.device) -> torch.cuda.Event | None:
    """Record an event after all work that is queued on the current stream."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


class HostPages:
    """Page numbers are on the host, and no two calls may run at once."""

    def __init__(self, pool: Tensor, memory: Tensor) -> None:
        """`pool` is the device's [pages, page bytes / 8] of int64, and `memory` the host's [pages, page bytes]."""
        self._pool, self._words = pool, memory.view(torch.int64)
        pages = min(len(memory), max(1, STAGING_BYTES // memory.shape[1]))
        self._staging = torch.empty_like(self._words[:pages], device=pool.device)

    def save(self, pages: Tensor, host_pages: Tensor) -> None:
        for part, staged, runs in self._parts(pages, host_pages):
            torch.index_select(self._pool, 0, part, out=staged)
            for there, here in runs:
                here.copy_(there, non_blocking=True)

    def load(self, pages: Tensor, host_pages: Tensor) -> None:
        for part, staged, runs in self._parts(pages, host_pages):
            for there, here in runs:
                there.copy_(here, non_blocking=True)
            self._pool.index_copy_(0, part.long(), staged)

    def _parts(self, pages: Tensor, host_pages: Tensor) -> Iterator[tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]]:
        """Split `pages` and `host_pages` [n] to fit the staging buffer, pairing its runs with contiguous host pages."""
        host_pages, order = host_pages.sort()
        pages, size = pages[order], len(self._staging)
        if self._staging.is_cuda:
            pages = pages.pin_memory().to(self._staging.device, non_blocking=True)
        for part, hosts in zip(pages.split(size), host_pages.split(size), strict=True):
            at = hosts.tolist()
            starts = [index for index, page in enumerate(at) if not index or page != at[index - 1] + 1]
            runs = zip(starts, [*starts[1:], len(at)], strict=False)
            views = [(self._staging[start:end], self._words[at[start] : at[end - 1] + 1]) for start, end in runs]
            yield part, self._staging[: len(part)], views


class HostSinks:
    """Copies of the most recently used sinks' pages. Each published one also goes to `write`, in another thread."""

    def __init__(self, pool: Tensor, sink_pages: Tensor, memory: Tensor) -> None:
        """`pool` is [pages, bytes], `sink_pages` the table [request slots, n], and `memory` [entries, n·bytes]."""
        self.entries, self._memory = len(memory), memory.unflatten(1, (sink_pages.shape[1], -1))
        self.write: Callable[[bytes, Tensor], None] = lambda key, pages: None
        self._pool, self._sink_pages, self._writer = pool.view(torch.int64), sink_pages, ThreadPoolExecutor(1)
        self._held: OrderedDict[bytes, int] = OrderedDict()  # blocks of `memory`
        self._promised: dict[int, int] = {}  # the request slot that each block is to be copied from
        self._due: dict[bytes, None] = {}
        self._copies: dict[int, torch.cuda.Event | None] = {}  # each block's last, to or from the device
        self._writes: dict[int, Future[None]] = {}

    def __contains__(self, key: bytes | None) -> bool:
        return key in self._held

    def publish(self, key: bytes, req_slot: int, keep: Container[bytes | None] = ()) -> None:
        """Take the slot's sink as it will be at the next `settle`. Those in `keep` are not evicted for it."""
        if (block := self._claim(key, keep)) is not None:
            self._promised[block] = req_slot
        self._due[key] = None  # even if it was held: the file may have been evicted

    def settle(self) -> None:
        """Make the promised copies. Call it before each step, which may change the table and reuse the pages."""
        for block, req_slot in self._promised.items():
            self._finish_write(block)
            self._memory[block].view(torch.int64).copy_(self._pool[self._sink_pages[req_slot]], non_blocking=True)
            self._copies[block] = record_event(self._pool.device)
        for key in self._due:
            if (held := self._held.get(key)) is not None:
                self._writes[held] = self._writer.submit(self._write, key, held, self._copies.get(held))
        self._promised, self._due = {}, {}

    def restore(self, key: bytes, req_slot: int) -> None:
        self._held.move_to_end(key)
        words = self._memory[block := self._held[key]].view(torch.int64)
        self._pool[self._sink_pages[req_slot]] = words.to(self._pool.device, non_blocking=True)
        self._copies[block] = record_event(self._pool.device)

    def adopt(self, key: bytes, pages: Tensor, keep: Container[bytes | None]) -> None:
        """Hold a sink's `pages` [n, bytes] that came from a file. Those in `keep` are not evicted for it."""
        if (block := self._claim(key, keep)) is not None:
            self._promised.pop(block, None)
            self._finish_write(block)
            if (copied := self._copies.pop(block, None)) is not None:
                copied.synchronize()
            self._memory[block] = pages

    def clear(self) -> None:
        self._held.clear()
        self._promised.clear()

    def _claim(self, key: bytes, keep: Container[bytes | None]) -> int | None:
        """The block that a sink should be copied to, unless it is held already or there is none."""
        if key in self._held:
            self._held.move_to_end(key)
            return None
        block = len(self._held)
        if block == self.entries:
            if (oldest := next((held for held in self._held if held not in keep), None)) is None:
                return None
            block = self._held.pop(oldest)
        self._held[key] = block
        return block

    def _write(self, key: bytes, block: int, copied: torch.cuda.Event | None) -> None:
        if copied is not None:
            copied.synchronize()
        self.write(key, self._memory[block])

    def _finish_write(self, block: int) -> None:
        """Wait for a block's file before overwriting it. The writer would have to lag by the whole store."""
        if (write := self._writes.pop(block, None)) is not None:
            write.result()
