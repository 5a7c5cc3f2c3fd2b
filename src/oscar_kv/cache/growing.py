"""A cache that owns its memory: it grows with its sequences, forks, rolls back and moves."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import DecodeBatch, Scoring, Store
from oscar_kv.cache.layout import Gaps, Layout, Sequence, Step
from oscar_kv.cache.packed import PackedCache
from oscar_kv.cache.pool import Pool
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.errors import OscarError

UNKNOWN = -1  # the id of a token that came as an embedding


class GrowingCache(PackedCache):
    """A batch of sequences that advance together: `begin` a step, `attend` in each layer, then `commit`.

    A layer gets its buffers from `allocate`, as only its first tokens show where an offloaded layer computes.
    """

    ids: Tensor  # int32 [sequences, columns], padding included; never written in place, as forks share it
    index_keys: dict[int, Tensor]  # likewise: a sparse model's own [sequences, columns, D], by layer

    def __init__(self, spec: CacheSpec, path: str = "auto") -> None:
        super().__init__(spec, path)
        self.pool = Pool()
        self.clear()

    def clear(self) -> None:
        """Forget every token, and leave the pool to the forks."""
        self.adopt(Pool(), {}, (), torch.empty(0, 0, dtype=torch.int32))
        self.index_keys = {}

    def adopt(self, pool: Pool, windows: dict[int, Tensor], sequences: Iterable[Sequence], ids: Tensor) -> None:
        """Hold these sequences in place of all others. Each layer's `windows` are in their order."""
        with self.pool.lock:
            self.pool.caches.discard(self)
        with pool.lock:
            self.layout = Layout(self.spec.windows, pool, sequences, ids.shape[1])
            self.pool, self.window_buffers, self.ids, self.stores = pool, windows, ids, {}
            pool.caches.add(self)

    @property
    def buffers(self) -> list[Tensor]:
        """All that it keeps alive. The pool is among them whole, whichever forks use its pages."""
        return [*self.pool.buffers.values(), *self.window_buffers.values()]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    @property
    def devices(self) -> dict[int, torch.device]:
        return {index: windows.device for index, windows in self.window_buffers.items()}

    def store(self, index: int) -> Store:
        """A layer's store. It opens on first use, so a cache can rest on a device where its kernels do not run."""
        with self.pool.lock:
            return self.stores.get(index) or self._open(index)

    def allocate(self, index: int, device: torch.device, dtype: torch.dtype) -> None:
        """Give a layer its first buffers, during the first step."""
        self.spec = self.spec.with_dtype(index, dtype)
        with torch.inference_mode(False):  # or the cache could never be written outside that mode
            buffers = self.spec.layers[index].allocate(self.pool.pages, self.layout.request_slots, device)
        self.pool.buffers[index], self.window_buffers[index] = buffers

    def require_whole(self) -> None:
        if self.layout.step is not None:
            raise OscarError(
                "A forward pass with this cache failed midway, so its layers disagree. Call cache.reset()."
            )

    def reserve(self, tokens: int) -> None:
        """Grow now for this many more tokens of each sequence. Forks may take the pages first."""
        with self.pool.lock:
            self.layout.reserve(tokens)
            self._grow()

    def begin(self, columns: int, gaps: list[Gaps]) -> Step:
        """Plan a step, and make room for it in every layer. `gaps` is each sequence's padding, old and new."""
        if not self.layout.columns:
            self.clear()
        with self.pool.lock:
            step = self.layout.begin(columns, gaps)
            self._grow()
            for buffer in self.pool.buffers.values():
                step.page_moves.apply(buffer)
        return step

    def attend(
        self,
        index: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scoring: Scoring,
        *,
        stepwise: bool = False,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """One layer's part of the step, on tensors [sequences·columns, heads, D]. Padding gets zeros.

        With sparse attention each query attends to its `chosen` columns, [sequences, new columns, k].
        """
        step, count = self._step_for(index), len(queries)
        if not step.ranges:
            return values.new_zeros(count, queries.shape[1], values.shape[2])
        batch, real = self.layout.batch(step, values.device)
        if real is not None:
            queries, keys, values = queries[real], keys[real], values[real]
        with self.pool.lock:
            self.store(index)
            if chosen is not None:
                chosen = self.layout.positions(step, chosen.flatten(1).to(values.device, torch.int32)).view(count, -1)
                own = queries, keys, values, batch, scoring, chosen if real is None else chosen[real]
                output = self.stores[index].attend_chosen(*own, stepwise=stepwise)
            elif stepwise and not isinstance(batch, DecodeBatch):
                output = self.store_for(index, batch).prefill_stepwise(queries, keys, values, batch, scoring)
            else:
                output = self.run(index, queries, keys, values, batch, scoring)
        return output if real is None else output.new_zeros(count, *output.shape[1:]).index_copy_(0, real, output)

    def write(self, index: int, keys: Tensor, values: Tensor) -> None:
        """In place of `attend`, for unpadded tokens from which nothing attends."""
        batch, _ = self.layout.batch(self._step_for(index), values.device)
        with self.pool.lock:
            self.store(index).write(keys, values, batch.as_prefill() if isinstance(batch, DecodeBatch) else batch)

    def commit(self, step: Step, ids: Tensor | None) -> None:
        shape = (len(step.after), step.columns)
        new = ids if ids is not None and ids.shape == shape else self.ids.new_full(shape, UNKNOWN)
        self.ids = torch.cat([self.ids.to(new.device).reshape(shape[0], self.layout.columns), new.int()], 1)
        self.layout.commit(step)

    def crop(self, columns: int) -> None:
        """Keep the first `columns`."""
        with self.pool.lock:
            self.layout.crop(columns)
        self.ids = self.ids[:, :columns]
        self.index_keys = {index: keys[:, :columns] for index, keys in self.index_keys.items()}

    def shared_with(self, prompts: Tensor) -> int | None:
        """How many columns all sequences share with `prompts` [batch, tokens], which beams and samples repeat."""
        repeats, unmatched = divmod(len(self.ids), len(prompts))
        if unmatched:
            return None
        prompts = prompts.to(self.ids.device).repeat_interleave(repeats, 0)[:, : self.layout.columns]
        return int((self.ids[:, : prompts.shape[1]] == prompts).all(0).cumprod(0).sum())

    def reusable(self, shared: int, prompt: int) -> int:
        """How many columns to keep for a prompt of this length that starts with `shared` of them."""
        columns, windows, kept = self.layout.columns, self.spec.windows, min(shared, prompt - 1)
        if columns > max(prompt, windows.size):
            kept = min(kept, prompt - windows.ring)  # later tokens have overwritten the recent window that it needs
        return max(kept, 0)

    def select(self, indices: list[int]) -> None:
        """Keep, reorder or repeat the batch's sequences, as beam search does."""
        with self.pool.lock:
            moves = self.layout.select(indices)
            self._grow()
        self.ids = self.ids[indices]
        self.index_keys = {index: keys[indices] for index, keys in self.index_keys.items()}
        for windows in self.window_buffers.values():
            moves.apply(windows)

    def fork(self) -> GrowingCache:
        """A cache with the same tokens, which shares their pages and has windows of its own."""
        twin = GrowingCache(self.spec, self.path)
        twin.adopt(self.pool, self._live_windows(self.devices), self.layout.sequences, self.ids)
        twin.index_keys = dict(self.index_keys)
        return twin

    def move(self, devices: Mapping[int, torch.device]) -> None:
        """Take the pages in use, and no others, to a pool of its own on each layer's device."""
        if not (sequences := self.layout.sequences) or not self.window_buffers:
            return self.clear()
        live = np.unique(np.concatenate([sequence.pages for sequence in sequences]))
        pool, chosen = Pool(len(live)), torch.from_numpy(live)
        with self.pool.lock, torch.inference_mode(False):
            pool.buffers = {index: buffer[chosen].to(devices[index]) for index, buffer in self.pool.buffers.items()}
        sequences = [dataclasses.replace(old, pages=np.searchsorted(live, old.pages)) for old in sequences]
        self.adopt(pool, self._live_windows(devices), sequences, self.ids.to(devices[min(devices)]))
        self.index_keys = {index: keys.to(devices[index]) for index, keys in self.index_keys.items()}

    def _open(self, index: int) -> Store:
        with torch.inference_mode(False):  # for the store's views
            return self.bind_layer(index, self.pool.buffers[index], self.window_buffers[index])

    def _live_windows(self, devices: Mapping[int, torch.device]) -> dict[int, Tensor]:
        chosen = [sequence.request_slot for sequence in self.layout.sequences]
        with torch.inference_mode(False):
            return {index: windows[chosen].to(devices[index]) for index, windows in self.window_buffers.items()}

    def _step_for(self, index: int) -> Step:
        step = self.layout.step
        assert step is not None
        step.attended.add(index)
        return step

    def _grow(self) -> None:
        """Enlarge the buffers layer by layer, reopening every fork's store, so that only one layer is held twice."""
        pool = self.pool
        for index in self.window_buffers:
            if len(pool.buffers[index]) < pool.pages or len(self.window_buffers[index]) < self.layout.request_slots:
                pool.buffers[index] = _grown(pool.buffers[index], pool.pages)
                self.window_buffers[index] = _grown(self.window_buffers[index], self.layout.request_slots)
                for cache in pool.caches:
                    if index in cache.stores:
                        cache._open(index)


def _grown(buffer: Tensor, entries: int) -> Tensor:
    if len(buffer) >= entries:
        return buffer
    with torch.inference_mode(False):
        return torch.nn.functional.pad(buffer, (0, 0, 0, entries - len(buffer)))
