"""vLLM's blocks and steps, in the terms of `ServerCache`. It imports nothing of vLLM's.

A request slot is a request's index in vLLM's model runner.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import Batch
from oscar_kv.cache.budget import QUERY_COPIES, decode_scratch
from oscar_kv.serving.cache import ServerCache

# The attention metadata of every packed layer: batches, each with its index into num_tokens.
Step = list[tuple[Batch, slice | Tensor]]


class Scheduled(NamedTuple):
    """A step's requests, in the order of their tokens. Each field is [num_reqs]."""

    req_slots: np.ndarray
    num_computed: np.ndarray  # may include rejected speculative tokens, as the host does not wait to learn of them
    query_lens: np.ndarray
    is_prefilling: np.ndarray
    seq_lens: Tensor  # on the device, and exact; a CUDA graph's padding follows, as zeros


class Steps:
    def __init__(self, cache: ServerCache) -> None:
        self.cache = cache
        self._block_pages = self._block_stride = 1  # in pages
        self._admitted: list[int] = []  # the slots whose requests have not had a step
        self._requests: tuple[bytes, int] | None = None  # what `set_requests` last got: slots, and their padded count

    def bind(self, blocks: Tensor) -> None:
        """View vLLM's uint8 [num_blocks, bytes] as pages.

        A block is one page, or several in a hybrid model. Then its stride must be a whole number of pages.
        """
        page = self.cache.page_bytes
        self._block_pages = blocks.shape[1] // page
        stride = page if self._block_pages > 1 else blocks.stride(0)
        self._block_stride = blocks.stride(0) // stride
        pages = (len(blocks) - 1) * self._block_stride + self._block_pages
        self.cache.bind(blocks.as_strided((pages, page), (stride, 1)))

    def admit(self, slot: int, exact_from: int, window_blocks: Sequence[int]) -> None:
        """Start a request, or a preempted one again. The ring's blocks follow the sink's, which a hit shares."""
        windows, pages = self.cache.spec.windows, self._pages(window_blocks)
        ring = -(-windows.sink_pages // self._block_pages) * self._block_pages
        pages = pages[: windows.sink_pages] + pages[ring:][: windows.ring_pages]
        # vLLM's warm-up makes up too few blocks. Their pages repeat.
        self.cache.admit(slot, exact_from, np.resize(pages, windows.pages).tolist())
        self._admitted.append(slot)
        self._requests = None

    def resume(self, slot: int, seq_len: int, dropped_steps: int) -> None:
        """Continue after streamed input. Raise `exact_from` past the ring entries that discarded steps overwrote."""
        windows = self.cache.spec.windows
        intact = seq_len - windows.recent + dropped_steps * (1 + windows.spare)
        self.cache.set_exact_from(slot, max(int(self.cache.exact_from[slot]), min(intact, seq_len)))
        self._requests = None

    def set_blocks(self, slot: int, first: int, blocks: Sequence[int]) -> None:
        """Set a request's history from its block `first` on."""
        self.cache.set_pages(slot, first * self._block_pages, self._pages(blocks))

    def padding_step(self, num_reqs: int, query_len: int) -> Step:
        """A decode step of padding alone, to capture a CUDA graph or to replay one without requests."""
        self._set_requests(np.zeros(0, np.intp), num_reqs)
        self.cache.set_seq_lens(self.cache.to_device([0] * num_reqs))
        return [(self.cache.decode_batch(slice(num_reqs), query_len), slice(0, num_reqs * query_len))]

    def begin_step(self, scheduled: Scheduled, is_replay: bool) -> Step:
        """Fill the kernels' arguments, and split the step into decode batches and one prefill batch.

        A full CUDA graph has its batch already, so `is_replay` returns none.
        """
        cache, (slots, num_computed, query_lens, is_prefilling, seq_lens) = self.cache, scheduled
        admitted, self._admitted = self._admitted, []
        cache.begin_step()
        # A prefix hit's first step is a prefill, whatever its length: it may read pages that this step writes.
        is_prefill = is_prefilling & ((query_lens > 1) | np.isin(slots, admitted) if admitted else query_lens > 1)
        if is_replay or not is_prefill.all():
            self._set_requests(slots, len(seq_lens) if is_replay else len(slots))
            cache.set_seq_lens(seq_lens)
        if is_replay:
            return []

        # Adjacent decodes of one query_len are a batch. All prefills are one more, which runs last.
        step: Step = []
        starts, first = [0, *np.cumsum(query_lens).tolist()], 0
        for query_len, alike in itertools.groupby((query_lens * ~is_prefill).tolist()):
            last = first + len(list(alike))
            if query_len:
                step.append((cache.decode_batch(slice(first, last), query_len), slice(starts[first], starts[last])))
            first = last
        if len(prefills := np.flatnonzero(is_prefill)):
            tokens: slice | Tensor = slice(starts[prefills[0]], starts[prefills[-1] + 1])
            if prefills[-1] - prefills[0] >= len(prefills):  # decodes lie between them
                tokens = cache.to_device(np.flatnonzero(np.repeat(is_prefill, query_lens)))
            requests = np.stack([slots, num_computed, query_lens], 1)[prefills].tolist()
            step.append((cache.prefill_batch(requests), tokens))
        return step

    def attend(
        self,
        index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        step: Step | None,
        chosen: Tensor | None = None,
    ) -> None:
        """Store layer `index`'s new keys and values and attend, into `output`. Shapes are as in `Impl.forward`."""
        if step is None:  # vLLM is profiling memory, so take what a real step would
            decode = len(self.cache.exact_from) * decode_scratch(self.cache.spec.layers[index], query.shape[1])
            query.new_empty(max(QUERY_COPIES * query.nbytes, decode), dtype=torch.uint8)
        if not step:
            output.zero_()
            return
        if index in self.cache.spec.shared:
            key, value = self.cache.share(index, key, value)
        for batch, tokens in step:
            if chosen is not None:
                new = query[tokens], key[tokens], value[tokens]
                output[tokens] = self.cache.attend(index, *new, batch, chosen=chosen[tokens])
            elif not (isinstance(tokens, slice) and output.is_contiguous()):
                output[tokens] = self.cache.attend(index, query[tokens], key[tokens], value[tokens], batch)
            elif tokens == slice(0, query.shape[0]):  # four views would cost the host as much as a launch
                self.cache.attend(index, query, key, value, batch, output)
            else:
                self.cache.attend(index, query[tokens], key[tokens], value[tokens], batch, output[tokens])

    def _pages(self, blocks: Sequence[int]) -> list[int]:
        return [block * self._block_stride + page for block in blocks for page in range(self._block_pages)]

    def _set_requests(self, slots: np.ndarray, padded: int) -> None:
        if (requests := (slots.tobytes(), padded)) != self._requests:  # most decode steps change only seq_lens
            self._requests, host = requests, np.zeros(padded, np.int32)
            host[: len(slots)] = slots
            self.cache.set_requests(self.cache.to_device(host))
