"""How one GPU's cache memory is divided. The server and `oscar-kv plan` both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from oscar_kv.attention import PAGE, LayerSpec
from oscar_kv.attention.cuda.variant import WINDOW_TILE
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.errors import OscarError

GIB = 2**30
SPARE_PAGES = 2  # of the pool, beside the longest request: SGLang rounds its prompt up, and wants one more

_SHARE = 0.02  # of the memory, for block tables; decode's scratch may take as much
_LARGER_SHARE, _SHORT = 0.1, 1024  # what the tables may take instead, until requests of so many tokens fill the pool
_FEWEST, _MOST = 8, 4096  # requests
QUERY_COPIES = 3  # what a prefill holds for its output and partial sums, in units of the chunk's queries
TYPICAL_CONTEXT = 32768  # native states are kept for as many requests as the pool holds at this length


@dataclass(frozen=True)
class NativeStates:
    """Bytes on one GPU of the layers that keep the engine's own state: recurrent, sliding or chunked ones."""

    request: int = 0  # for each that may run, with what the prefix cache keeps of it
    fixed: int = 0

    def size(self, requests: int) -> int:
        return self.fixed + requests * self.request


NONE = NativeStates()


@dataclass(frozen=True)
class Costs:
    """Bytes on one GPU."""

    token: int  # packed: a page's bytes over PAGE
    bf16_token: int  # at 16 bits
    windows: int  # the pages of a request's sink and ring
    table: int  # a request's part of the block tables
    sink: int  # the part of `windows` that requests on one prefix share
    fixed: int  # the profile's matrices, and scratch
    unpacked_token: int = 0  # what the engine keeps beside each packed token: a draft model's cache, or index keys
    native: NativeStates = NONE
    typical: int = TYPICAL_CONTEXT  # or the model's context, if that is shorter
    prefill: int = 0  # the part of `fixed` that is a prefill's scratch
    decode: int = 0  # a request's scratch in a decode step

    def with_scratch(self, requests: int) -> int:
        """`fixed`, plus what a decode step of so many requests needs beyond the prefill's scratch."""
        return self.fixed + max(0, requests * self.decode - self.prefill)


@dataclass(frozen=True)
class Budget:
    """SGLang's pool. Its pages have `page_size` tokens."""

    tokens: int
    requests: int
    page_size: int
    sink_pages: int  # of one request
    ring_pages: int
    fixed_windows: bool = False  # every request slot has its windows beside the pool
    native_bytes: int = 0  # left for the engine to allocate

    @property
    def window_pages(self) -> int:
        return self.sink_pages + self.ring_pages

    @property
    def window_tokens(self) -> int:
        """What a request's windows take of the pool, unless it shares its sink."""
        return 0 if self.fixed_windows else self.window_pages * self.page_size

    @property
    def longest(self) -> int:
        """The most tokens of one request, with its answer."""
        return self.tokens - SPARE_PAGES * self.page_size - self.window_tokens

    def running(self, context: int) -> int:
        """How many requests of `context` tokens fit at once, if they share nothing."""
        each = -(-context // self.page_size) * self.page_size + self.window_tokens
        return min(self.requests, (self.longest + self.window_tokens) // each)


def decode_scratch(layer: LayerSpec, query_heads: int) -> int:
    """A bound on what one request adds to the memory of a decode step, with all its speculative tokens.

    Each query has a partial output and LSE for every tile of the windows and two more splits. Another two cover its
    output and rotation.
    """
    partials, sizes = -(-layer.windows.size // WINDOW_TILE) + 4, [side.head_dim + 1 for side in layer.sides]
    rotated = layer.kv_heads * 2 * max(sizes)  # a new token's key and value
    return (layer.windows.spare + 1) * 4 * (query_heads * partials * sizes[1] + rotated)


def costs(
    spec: CacheSpec,
    page_bytes: int,
    *,
    query_heads: int,
    context: int,
    chunk: int,
    unpacked_token: int = 0,
    native: NativeStates = NONE,
) -> Costs:
    """Count one rank's bytes, for paged windows. `chunk` is the most tokens of one prefill step."""
    sides = [(layer, side.head_dim) for layer in spec.layers.values() for side in layer.sides]
    # A side has under four 16-bit matrices a head for the kernels. The drift sampler and the store's reader each have
    # up to three in float32.
    matrices = sum(layer.kv_heads * size * size for layer, size in sides) * (4 * 2 + 2 * 3 * 4)
    queries = chunk * query_heads * max(size * layer.dtype.itemsize for layer, size in sides)
    return Costs(
        token=page_bytes // PAGE,
        bf16_token=2 * spec.elements,
        windows=(windows := spec.windows.pages * page_bytes),
        table=4 * (context + context // PAGE),
        sink=spec.windows.sink_pages * page_bytes,
        fixed=matrices + QUERY_COPIES * queries + windows,  # copies to the host take as many pages at a time
        unpacked_token=unpacked_token,
        native=native,
        typical=min(context, TYPICAL_CONTEXT),
        prefill=QUERY_COPIES * queries,
        decode=max(decode_scratch(layer, query_heads) for layer in spec.layers.values()),
    )


def largest(stages: Sequence[Costs]) -> Costs:
    """Take the largest of each cost among the stages of a pipeline. Their pages are alike already."""
    parts = ("bf16_token", "fixed", "decode")
    most: dict[str, Any] = {part: max(getattr(cost, part) for cost in stages) for part in parts}
    return replace(stages[0], **most)


def divide(
    memory: int,
    cost: Costs,
    *,
    page_size: int = PAGE,
    max_tokens: int | None = None,
    requests: int | None = None,
    fixed_windows: bool = False,
) -> Budget:
    """Divide `memory` bytes. `requests` defaults to as many as the pool could hold.

    `max_tokens` leaves out one request's windows, so that a lone request may be as long as in a native cache.
    With `fixed_windows` every request's windows are set aside, like native states, and take no pages.
    """
    sink, ring = (-(-size // (page_size * cost.token)) for size in (cost.sink, cost.windows - cost.sink))
    page, borrowed = page_size * (cost.token + cost.unpacked_token), 0 if fixed_windows else sink + ring
    most_pages = min(memory // page, (max_tokens or memory) // page_size + borrowed)
    shortest = 1 if fixed_windows else 1 + ring  # in pages, of a request on a shared sink
    if requests is None:
        short, typical = (cost.table + cost.windows + each * page // page_size for each in (_SHORT, cost.typical))
        # With a context of millions the tables outgrow either share. They must not leave most of the pool idle.
        tables = memory * max(_SHARE / cost.table, min(_LARGER_SHARE / cost.table, 1 / short), 1 / typical)
        affordable = int(min(tables, (_SHARE * memory + cost.prefill) / max(cost.decode, 1)))
        requests = max(_FEWEST, min(most_pages // shortest, affordable, _MOST))
        if cost.native.request or fixed_windows:
            shared = memory - cost.fixed - cost.native.fixed
            requests = max(1, min(requests, shared // (cost.native.request + typical)))
    beside = cost.with_scratch(min(requests, memory // (shortest * page)))  # a higher cap is lowered below
    beside += (requests + 1) * (cost.table + fixed_windows * cost.windows) + page  # padding takes a slot and a page
    beside += (native := cost.native.size(requests))
    least = SPARE_PAGES + 1
    if memory - beside < (least + borrowed) * page:
        parts = " and native states" if native else " and windows" if fixed_windows else ""
        raise OscarError(
            f"The cache has {max(memory, 0) / GIB:.2f} GiB, but scratch and the tables{parts} of {requests} requests "
            f"need {beside / GIB:.2f} GiB, which leaves no room for a request. "
            "Lower --max-running-requests, raise --mem-fraction-static, or use more GPUs."
        )
    pages = min((memory - beside) // page, most_pages)
    if pages < least + borrowed:
        raise OscarError(
            f"--max-total-tokens {max_tokens} leaves no room for a request. Use at least {least * page_size}."
        )
    return Budget(pages * page_size, min(requests, pages // shortest), page_size, sink, ring, fixed_windows, native)
