"""One buffer that the exact windows and the packed history of all layers share, as the traffic needs.

    physical page    0 .. k-1    k .. 2k-1    2k .. 3k-1   ...
                   |  slot 0   |   history  |   slot 2    | history ...

Each request slot has k fixed physical pages for its windows, so the kernels find them by a stride. While the slot is
free they hold history. When a request takes it, the engine's allocator gives up any k pages, and that history moves to
them. The engine never sees this: its logical pages are translated to physical ones.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from oscar_kv.attention import PAGE
from oscar_kv.cache.budget import Budget
from oscar_kv.cache.packed import PackedCache
from oscar_kv.cache.sinks import sink_views
from oscar_kv.cache.spec import CacheSpec


class Arena(PackedCache):
    """The engine's pages are numbered from 1, and its page 0 and request slot 0 take padding.

    `take`, `release` and `clear` only keep accounts, so a scheduler may call them while a step runs. `settle` moves
    the bytes.
    """

    def __init__(self, spec: CacheSpec, budget: Budget, device: torch.device) -> None:
        super().__init__(spec)
        self.page_size, self.window_pages, self.device = budget.page_size, budget.window_pages, device
        size, logical = self.window_pages, budget.tokens // budget.page_size + 1
        pages = logical + budget.reserved_windows * size
        memory = torch.zeros(size + pages, budget.page_bytes, dtype=torch.uint8, device=device)
        self._words = memory.view(torch.int64)  # indexing copies an element at a time
        self._windows = memory[: (budget.requests + 1) * size].view(budget.requests + 1, -1)
        pool, in_page, in_windows = memory.view(len(memory) * self.page_size // PAGE, -1), 0, 0
        for index, layer in spec.layers.items():
            self.bind_layer(
                index,
                pool.narrow(1, in_page, layer.page_bytes),
                self._windows.narrow(1, in_windows, layer.window_bytes),
            )
            in_page, in_windows = in_page + layer.page_bytes, in_windows + layer.window_bytes

        self._fixed = budget.reserved_windows >= budget.requests
        first = size * (budget.requests + 1 if self._fixed else 1)
        self._physical = torch.arange(first, size + pages, dtype=torch.int32, device=device)  # by logical page
        self._logical = torch.arange(-size, pages, device=device)  # by physical page
        self._reserved = list(torch.arange(logical, pages, device=device).view(-1, size))  # unknown to the engine
        self._held: dict[int, Tensor] = {}  # each request slot's logical pages
        self._borrowed: set[int] = set()  # request slots whose pages are the engine's
        self._taken: set[int] = set()
        self._moves: list[functools.partial[None]] = []

    @property
    def nbytes(self) -> int:
        return self._words.nbytes

    @property
    def sink_bytes(self) -> int:
        return self.spec.window_bytes // self.spec.windows.size * self.spec.windows.sink

    @property
    def borrowed_tokens(self) -> int:
        return len(self._borrowed) * self.window_pages * self.page_size

    def cost(self, ahead: int) -> int:
        """The pool's tokens that a new request's windows will borrow, if `ahead` others are admitted first."""
        return 0 if self._fixed or ahead < len(self._reserved) else self.window_pages * self.page_size

    def take(self, req_slot: int, borrow: Callable[[int], Tensor]) -> None:
        """Find memory for a new request's windows. `borrow(n)` allocates n of the engine's pages."""
        self._taken.add(req_slot)
        if self._fixed:
            return self._moves.append(functools.partial(self._wipe, req_slot))
        if not self._reserved:
            self._borrowed.add(req_slot)
        self._held[req_slot] = self._reserved.pop() if self._reserved else borrow(self.window_pages)
        self._moves.append(functools.partial(self._vacate, req_slot, self._held[req_slot]))

    def release(self, req_slot: int) -> Tensor | None:
        """Free a request's windows, once its last step has begun. Returns the pages [k] that the engine gets back.

        Borrowed pages go back before reserved ones are kept, so that a lone request has the whole pool.
        """
        if self._fixed:
            return None
        pages = self._held.pop(req_slot)
        self._moves.append(functools.partial(self._wipe, req_slot))
        if req_slot in self._borrowed:
            self._borrowed.remove(req_slot)
            return pages
        if not self._borrowed:
            self._reserved.append(pages)
            return None
        other = self._borrowed.pop()
        pages, self._held[other] = self._held[other], pages
        self._moves.append(functools.partial(self._exchange, pages, self._held[other]))
        return pages

    def clear(self) -> None:
        """Free all windows, once the engine has taken back all its request slots and pages."""
        for req_slot in list(self._held):
            self.release(req_slot)

    def settle(self) -> None:
        """Make the pending moves. Call it before each step, and before `write`, on their stream."""
        moves, self._moves = self._moves, []
        for move in moves:
            move()

    def new_slots(self) -> set[int]:
        """The request slots that have been taken since the last call."""
        taken, self._taken = self._taken, set()
        return taken

    def read(self, pages: Tensor, out: Tensor) -> None:
        """Copy the logical `pages` [n] into `out` [n, page bytes / 8], of int64."""
        torch.index_select(self._words, 0, self._physical[pages], out=out)

    def write(self, pages: Tensor, words: Tensor) -> None:
        self._words.index_copy_(0, self._physical[pages].long(), words)

    def translate(self, first_slots: Tensor) -> Tensor:
        """Map a block table [..., pages] from logical to physical pages. It can be captured in a CUDA graph."""
        return self._physical[first_slots // self.page_size] * self.page_size

    def fixed_memory(self) -> tuple[Tensor, Tensor]:
        """The int64 views [pages, words] and [request slots, words], which transfers read and write directly."""
        assert self._fixed
        return self._words[len(self._windows) * self.window_pages :], self._windows.view(torch.int64)

    def sinks(self) -> list[Tensor]:
        return sink_views(self.spec, self._windows)

    def _vacate(self, req_slot: int, pages: Tensor) -> None:
        """Swap the logical `pages` [k] into the slot's physical ones. Shapes are fixed, so the host never waits."""
        if pages.is_cuda:
            pages.record_stream(torch.cuda.current_stream(pages.device))  # the scheduler's stream made them
        first = req_slot * self.window_pages
        inside = torch.arange(first, first + self.window_pages, device=pages.device)
        residents, free = self._logical[inside], self._physical[pages].long()
        # Those that must leave come first, as do the pages outside. The rest are shuffled within the slot.
        leaving = (residents[:, None] == pages).any(1).byte().argsort(stable=True)
        free = free[(free // self.window_pages == req_slot).byte().argsort(stable=True)]
        self._words[free] = self._words[inside[leaving]]
        self._put(residents[leaving], free)
        self._put(pages, inside)
        self._wipe(req_slot)

    def _wipe(self, req_slot: int) -> None:
        """Zero a slot's memory: windows read as scales, or codes read as windows, may not be finite."""
        self._windows[req_slot].zero_()

    def _exchange(self, first: Tensor, second: Tensor) -> None:
        if first.is_cuda:
            first.record_stream(torch.cuda.current_stream(first.device))
        self._put(torch.cat([first, second]), self._physical[torch.cat([second, first])].long())

    def _put(self, pages: Tensor, physical: Tensor) -> None:
        self._physical[pages], self._logical[physical] = physical.int(), pages
