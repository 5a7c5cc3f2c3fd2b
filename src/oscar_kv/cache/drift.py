"""The rounding error of live traffic. The recent window holds exact copies of tokens that the pool holds as codes."""

import itertools
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import BlockTable
from oscar_kv.cache.host import record_event
from oscar_kv.cache.packed import PackedCache
from oscar_kv.codec.error import relative_error

INTERVAL = 64  # decode steps for each sample of one layer
TOKENS = 64  # of one request, in a sample
_PREFILL_TOKENS = 64  # count as one decode step
_SMOOTHING = 8  # a layer's figure is about the mean of this many samples


class DriftSampler:
    """Samples one layer after another. The host never waits for the device: it reads each result a step or more later.

    A step takes at most one sample, as a sample costs the host dozens of launches. `settle` takes it after the step,
    when the tokens are written and before their pages can be reused.
    """

    def __init__(self, cache: PackedCache, table: BlockTable, report: Callable[[int, float, float], None]) -> None:
        """`report` gets a layer and its key and value errors."""
        stores, self._windows, self._folded = cache.stores, cache.spec.windows, cache.spec.folded
        self._stores, self._table, self._report = stores, table, report
        self._device = table.first_slots.device
        self._codecs = {index: codec.to(self._device) for index, codec in cache.spec.codecs.items()}
        # Under speculation the host's seq_lens lag by a step, and the ring has moved on by as much.
        self._safe = self._windows.reach - 2 * self._windows.spare
        self._tokens = max(1, min(TOKENS, self._safe))
        self._layers, self._turn = itertools.cycle(stores), itertools.count()
        self._credit = self._most_credit = INTERVAL * len(stores)  # so that every layer soon has a figure
        self._due: tuple[int, int] | None = None  # request slot, and the end of the tokens to sample
        self._pending: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()
        self._means: dict[int, tuple[int, Tensor]] = {}
        for index in stores:  # moves matrices, loads kernels and pins memory now, not under traffic
            self.measure(index, 0, self._tokens).to("cpu", non_blocking=True)

    def before_step(self, slots: np.ndarray, seq_lens: np.ndarray, exact_from: np.ndarray, prompt_tokens: int) -> None:
        """Choose among a step's request `slots` [n], which it brings to `seq_lens` [n]. `exact_from` is by slot."""
        self._credit = min(self._credit + 1 + prompt_tokens // _PREFILL_TOKENS, self._most_credit)
        # A sample would delay a first token, so a prefill takes one only where decode steps are too few to.
        if self._credit < (self._most_credit if prompt_tokens else INTERVAL) or self._safe <= 0:
            return
        enough = np.flatnonzero(seq_lens - np.maximum(exact_from[slots], self._windows.sink) >= self._tokens)
        if len(enough):
            chosen = enough[next(self._turn) % len(enough)]
            self._due, self._credit = (int(slots[chosen]), int(seq_lens[chosen])), self._credit - INTERVAL

    def measure(self, index: int, req_slot: int, end: int) -> Tensor:
        """The errors [2] of a layer's keys and values, over a request's tokens that end at `end`."""
        store, codec = self._stores[index], self._codecs[index]
        positions = torch.arange(end - self._tokens, end, device=self._device)
        keys, values = (side.transpose(0, 1).float() for side in store.read_windows(self._table, req_slot, positions))
        packed_keys, packed_values = store.read_packed(self._table.slots(req_slot, positions))
        if self._folded and codec.value.backward is not None:
            values, packed_values = values @ codec.value.backward, packed_values @ codec.value.backward
        return torch.stack([relative_error(keys, packed_keys), relative_error(values, packed_values)])

    def settle(self) -> None:
        if self._due is not None:
            errors = self.measure(index := next(self._layers), *self._due).to("cpu", non_blocking=True)
            self._pending.append((index, errors, record_event(self._device)))
            self._due = None
        while self._pending and ((done := self._pending[0][2]) is None or done.query()):
            index, errors, _ = self._pending.popleft()
            count, mean = self._means.get(index, (0, errors))
            # A figure that is not finite is reported once, and then must not poison the later ones.
            mean = mean.lerp(errors, 1 / min(count + 1, _SMOOTHING)).where(mean.isfinite(), errors)
            self._means[index] = count + 1, mean
            self._report(index, *mean.tolist())
