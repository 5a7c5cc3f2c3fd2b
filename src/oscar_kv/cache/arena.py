"""One buffer that the windows and the history of all layers share, as the traffic needs.

    place    0 .. k-1   k .. 2k-1   2k .. 3k-1  ...
           |  row 0   |  history  |   row 2    | history ...      a place holds one page, of every layer

A row has k fixed places, so the kernels find it by a stride. While no request holds it, they hold history. To hand it
out, the engine's allocator gives up any k pages, and the history in the row's places moves to theirs. The engine never
sees that: its page numbers are translated to places. If every row is the arena's own, nothing ever moves.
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
    """The engine's pages are numbered from 1, and its page 0 and row 0 take padding.

    `take`, `release` and `clear` only keep accounts, so a scheduler may call them while a step runs. `settle` moves
    the bytes.
    """

    def __init__(self, spec: CacheSpec, budget: Budget, device: torch.device) -> None:
        super().__init__(spec)
        self.page_size, self.row_pages, self.device = budget.page_size, budget.row_pages, device
        size, engines = self.row_pages, budget.tokens // budget.page_size + 1
        pages = engines + budget.own_rows * size
        memory = torch.zeros(size + pages, budget.page_bytes, dtype=torch.uint8, device=device)
        self._words = memory.view(torch.int64)  # indexing copies an element at a time
        self._rows = memory[: (budget.requests + 1) * size].view(budget.requests + 1, -1)
        pool, in_page, in_row = memory.view(len(memory) * self.page_size // PAGE, -1), 0, 0
        for index, layer in spec.layers.items():
            self.lend(index, pool.narrow(1, in_page, layer.page_bytes), self._rows.narrow(1, in_row, layer.row_bytes))
            in_page, in_row = in_page + layer.page_bytes, in_row + layer.row_bytes

        self._fixed = budget.own_rows >= budget.requests
        first = size * (budget.requests + 1 if self._fixed else 1)
        self._places = torch.arange(first, size + pages, dtype=torch.int32, device=device)  # by page
        self._pages = torch.arange(-size, pages, device=device)  # by place
        self._own = list(torch.arange(engines, pages, device=device).view(-1, size))  # that the engine does not know
        self._held: dict[int, Tensor] = {}  # each row's pages
        self._borrowed: set[int] = set()  # rows whose pages are the engine's
        self._taken: set[int] = set()
        self._moves: list[functools.partial[None]] = []

    @property
    def nbytes(self) -> int:
        return self._words.nbytes

    @property
    def sink_bytes(self) -> int:
        return self.spec.row_bytes // self.spec.windows.size * self.spec.windows.sink

    @property
    def borrowed_tokens(self) -> int:
        return len(self._borrowed) * self.row_pages * self.page_size

    def cost(self, ahead: int) -> int:
        """The tokens that a row will borrow, if so many others are taken first."""
        return 0 if self._fixed or ahead < len(self._own) else self.row_pages * self.page_size

    def take(self, row: int, borrow: Callable[[int], Tensor]) -> None:
        """`borrow` allocates a number of the engine's pages."""
        self._taken.add(row)
        if self._fixed:
            return self._moves.append(functools.partial(self._wipe, row))
        if not self._own:
            self._borrowed.add(row)
        self._held[row] = self._own.pop() if self._own else borrow(self.row_pages)
        self._moves.append(functools.partial(self._vacate, row, self._held[row]))

    def release(self, row: int) -> Tensor | None:
        """The pages to give back to the engine. It gets its own first, so that a lone request has the whole pool.

        The last step that uses the row must have begun.
        """
        if self._fixed:
            return None
        pages = self._held.pop(row)
        self._moves.append(functools.partial(self._wipe, row))
        if row in self._borrowed:
            self._borrowed.remove(row)
            return pages
        if not self._borrowed:
            self._own.append(pages)
            return None
        other = self._borrowed.pop()
        pages, self._held[other] = self._held[other], pages
        self._moves.append(functools.partial(self._exchange, pages, self._held[other]))
        return pages

    def clear(self) -> None:
        """For when the engine has taken back all its rows and pages."""
        for row in list(self._held):
            self.release(row)

    def settle(self) -> None:
        """Call it before each step, and before `write`, on their stream."""
        moves, self._moves = self._moves, []
        for move in moves:
            move()

    def new_rows(self) -> set[int]:
        """Those that have changed hands since the last call."""
        taken, self._taken = self._taken, set()
        return taken

    def read(self, pages: Tensor, out: Tensor) -> None:
        """The engine's `pages`, as 64-bit words."""
        torch.index_select(self._words, 0, self._places[pages], out=out)

    def write(self, pages: Tensor, words: Tensor) -> None:
        self._words.index_copy_(0, self._places[pages].long(), words)

    def translate(self, first_slots: Tensor) -> Tensor:
        """From the first slots of the engine's pages to those of their places. A CUDA graph can hold this."""
        return self._places[first_slots // self.page_size] * self.page_size

    def fixed_memory(self) -> tuple[Tensor, Tensor]:
        """The engine's pages and the rows, each by its number, as 64-bit words. Others may read and write them."""
        assert self._fixed
        return self._words[len(self._rows) * self.row_pages :], self._rows.view(torch.int64)

    def sinks(self) -> list[Tensor]:
        return sink_views(self.spec, self._rows)

    def _vacate(self, row: int, pages: Tensor) -> None:
        """Put `pages` in the row's places. Only the device knows which are where, so every shape here is fixed."""
        if pages.is_cuda:
            pages.record_stream(torch.cuda.current_stream(pages.device))  # the scheduler's stream made them
        first = row * self.row_pages
        inside = torch.arange(first, first + self.row_pages, device=pages.device)
        residents, free = self._pages[inside], self._places[pages].long()
        # Those that must leave come first, as do the places outside. The rest are shuffled within the row.
        leaving = (residents[:, None] == pages).any(1).byte().argsort(stable=True)
        free = free[(free // self.row_pages == row).byte().argsort(stable=True)]
        self._words[free] = self._words[inside[leaving]]
        self._put(residents[leaving], free)
        self._put(pages, inside)
        self._wipe(row)

    def _wipe(self, row: int) -> None:
        """Windows read as scales, or codes read as windows, may not be finite."""
        self._rows[row].zero_()

    def _exchange(self, first: Tensor, second: Tensor) -> None:
        if first.is_cuda:
            first.record_stream(torch.cuda.current_stream(first.device))
        self._put(torch.cat([first, second]), self._places[torch.cat([second, first])].long())

    def _put(self, pages: Tensor, places: Tensor) -> None:
        self._places[pages], self._pages[places] = places.int(), pages
