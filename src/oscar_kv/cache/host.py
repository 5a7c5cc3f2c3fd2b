"""Pages and sinks in host memory. If that is pinned, the host waits for none of these copies."""

from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from oscar_kv.cache.arena import Arena
from oscar_kv.cache.sinks import SinkStore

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
    """`memory` is [host pages, page bytes]. Page numbers are on the host, and no two calls may run at once."""

    def __init__(self, arena: Arena, memory: Tensor) -> None:
        self._arena, self._words = arena, memory.view(torch.int64)
        pages = min(len(memory), max(1, STAGING_BYTES // memory.shape[1]))
        self._staging = torch.empty_like(self._words[:pages], device=arena.device)

    def save(self, pages: Tensor, host_pages: Tensor) -> None:
        for part, staged, runs in self._parts(pages, host_pages):
            self._arena.read(part, staged)
            for there, here in runs:
                here.copy_(there, non_blocking=True)

    def load(self, pages: Tensor, host_pages: Tensor) -> None:
        for part, staged, runs in self._parts(pages, host_pages):
            for there, here in runs:
                there.copy_(here, non_blocking=True)
            self._arena.write(part, staged)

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


class HostSinks(SinkStore):
    """A sink store in host memory. Each published sink also goes to `write`, in another thread."""

    def __init__(self, sinks: Sequence[Tensor], memory: Tensor) -> None:
        """`memory` is [entries, sink bytes]."""
        super().__init__(sinks, len(memory), memory)
        self.write: Callable[[bytes, Tensor], None] = lambda key, sink: None
        self._device, self._writer = sinks[0].device, ThreadPoolExecutor(1)
        self._due: dict[bytes, None] = {}
        self._copies: dict[int, torch.cuda.Event | None] = {}  # each block's last, to or from the device
        self._writes: dict[int, Future[None]] = {}

    def publish(self, key: bytes, req_slot: int, keep: Container[bytes | None] = ()) -> None:
        super().publish(key, req_slot, keep)
        self._due[key] = None  # even if it was held: the file may have been evicted

    def settle(self) -> None:
        blocks = [block for block, _ in self._promised]
        for block in blocks:
            self._finish_write(block)
        super().settle()
        if blocks:
            self._copies |= dict.fromkeys(blocks, record_event(self._device))
        for key in self._due:
            if (held := self._held.get(key)) is not None:
                self._writes[held] = self._writer.submit(self._write, key, held, self._copies.get(held))
        self._due.clear()

    def restore(self, key: bytes, req_slot: int) -> None:
        super().restore(key, req_slot)
        self._copies[self._held[key]] = record_event(self._device)

    def adopt(self, key: bytes, sink: Tensor, keep: Container[bytes | None]) -> None:
        """Hold a `sink` [bytes] that was read from a file. Those in `keep` are not evicted for it."""
        if (block := self._claim(key, keep)) is not None:
            self._promised = [promise for promise in self._promised if promise[0] != block]
            self._finish_write(block)
            if (copied := self._copies.pop(block, None)) is not None:
                copied.synchronize()
            self._memory[block] = sink

    def _write(self, key: bytes, block: int, copied: torch.cuda.Event | None) -> None:
        if copied is not None:
            copied.synchronize()
        self.write(key, self._memory[block])

    def _finish_write(self, block: int) -> None:
        """Wait for a block's file before overwriting it. The writer would have to lag by the whole store."""
        if (write := self._writes.pop(block, None)) is not None:
            write.result()
