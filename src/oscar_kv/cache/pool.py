"""The pages that a cache shares with its forks."""

import collections
import threading
import weakref
from typing import Any

import numpy as np
from torch import Tensor

# Growing a buffer copies it, so the pool takes one spare page in this many. More would show in the bits an element.
_SPARE = 512


class Pool:
    """Page p is entry p of every layer's buffer. Each has a reference count, and is free while that is zero.

    Whoever counts references, replaces a buffer or works on one holds `lock`, as forks may run in several threads.
    """

    def __init__(self, pages: int = 0) -> None:
        self.lock = threading.RLock()
        self.buffers: dict[int, Tensor] = {}  # by layer; their users grow them to `pages`
        self.caches: weakref.WeakSet[Any] = weakref.WeakSet()  # the `GrowingCache`s that use it
        self._references = np.zeros(pages, np.int32)
        self._released: collections.deque[np.ndarray] = collections.deque()

    @property
    def pages(self) -> int:
        return len(self._references)

    def retain(self, pages: np.ndarray) -> None:
        self._references[pages] += 1

    def release(self, pages: np.ndarray) -> None:
        """Queue the release without taking the lock, because the garbage collector may call this at any moment."""
        self._released.append(pages)

    def is_shared(self, page: int) -> bool:
        return bool(self._counted()[page] > 1)

    def reserve(self, count: int) -> None:
        """Grow until `count` pages are free."""
        if (short := count - int((self._counted() == 0).sum())) > 0:
            self._references = np.pad(self._references, (0, short + (self.pages + short) // _SPARE))

    def allocate(self, count: int) -> np.ndarray:
        self.reserve(count)
        pages = np.flatnonzero(self._references == 0)[:count].astype(np.int32)
        self.retain(pages)
        return pages

    def _counted(self) -> np.ndarray:
        while self._released:
            self._references[self._released.popleft()] -= 1
        return self._references
