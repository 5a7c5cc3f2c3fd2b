"""How one GPU's cache memory is divided. The server and `oscar-kv plan` both ask here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from oscar_kv.attention import PAGE, LayerSpec, Windows
from oscar_kv.attention.cuda.variant import WINDOW_TILE
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.errors import OscarError

GIB = 2**30
SPARE_PAGES = 2  # of the pool, beside the longest request: SGLang rounds its prompt up, and wants one more

_SHARE = 0.02  # of the memory, for shared sinks; block tables may take as much, and so may decode's scratch
_FEWEST, _MOST = 8, 4096  # requests, and sinks
_ALIGNMENT = 128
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

    token: int  # packed
    bf16_token: int  # at 16 bits
    windows: int  # a request's exact windows
    table: int  # a request's part of the block tables
    sink: int  # one entry of the shared sink store
    fixed: int  # the profile's matrices, and scratch
    draft_token: int = 0  # in a draft model's native cache
    native: NativeStates = NONE
    typical: int = TYPICAL_CONTEXT  # or the model's context, if that is shorter
    prefill: int = 0  # the part of `fixed` that is a prefill's scratch
    decode: int = 0  # a request's scratch in a decode step

    def with_scratch(self, requests: int) -> int:
        """`fixed`, plus what a decode step of so many requests needs beyond the prefill's scratch."""
        return self.fixed + max(0, requests * self.decode - self.prefill)


@dataclass(frozen=True)
class Budget:
    tokens: int  # of the engine's pool
    requests: int
    sinks: int
    reserved_windows: int  # so many requests have their windows beside the pool; any more take pages from it
    window_pages: int
    page_size: int
    page_bytes: int
    native_bytes: int = 0  # left for the engine to allocate

    @property
    def longest(self) -> int:
        """The most tokens of one request, with its answer."""
        return self.tokens - SPARE_PAGES * self.page_size

    def running(self, context: int) -> int:
        """How many requests of `context` tokens fit at once."""
        pages, each = self.longest // self.page_size, -(-context // self.page_size)
        with_windows = (pages + self.reserved_windows * self.window_pages) // (each + self.window_pages)
        return min(self.requests, pages // each, with_windows)


def decode_scratch(layer: LayerSpec, query_heads: int) -> int:
    """A bound on what one request adds to the memory of a decode step, with all its speculative tokens.

    Each query has a partial output and LSE for every tile of the windows and two more splits. Another two cover its
    output and rotation.
    """
    partials, sizes = -(-layer.windows.size // WINDOW_TILE) + 4, [side.head_dim + 1 for side in layer.sides]
    rotated = layer.kv_heads * 2 * max(sizes)  # a new token's key and value
    return (layer.windows.spare + 1) * 4 * (query_heads * partials * sizes[1] + rotated)


def costs(
    spec: CacheSpec, *, query_heads: int, context: int, chunk: int, draft_token: int = 0, native: NativeStates = NONE
) -> Costs:
    """Count one rank's bytes. `query_heads` are that rank's, and `chunk` is the most tokens of one prefill step."""
    sides = [(layer, side.head_dim) for layer in spec.layers.values() for side in layer.sides]
    # A side has under four 16-bit matrices a head for the kernels. The drift sampler and the store's reader each have
    # up to three in float32.
    matrices = sum(layer.kv_heads * size * size for layer, size in sides) * (4 * 2 + 2 * 3 * 4)
    queries = chunk * query_heads * max(size * layer.dtype.itemsize for layer, size in sides)
    return Costs(
        token=spec.page_bytes // PAGE,
        bf16_token=2 * spec.elements,
        windows=spec.window_bytes,
        table=4 * (context + context // PAGE),
        sink=spec.window_bytes // spec.windows.size * spec.windows.sink,
        fixed=matrices + QUERY_COPIES * queries + spec.window_bytes,  # the arena moves one request's windows at a time
        draft_token=draft_token,
        native=native,
        typical=min(context, TYPICAL_CONTEXT),
        prefill=QUERY_COPIES * queries,
        decode=max(decode_scratch(layer, query_heads) for layer in spec.layers.values()),
    )


def largest(stages: Sequence[Costs]) -> Costs:
    """Take the largest of each cost among the stages of a pipeline."""
    parts = ("token", "bf16_token", "windows", "sink", "fixed", "decode")
    most: dict[str, Any] = {part: max(getattr(cost, part) for cost in stages) for part in parts}
    return replace(stages[0], **most)


def divide(
    memory: int,
    cost: Costs,
    windows: Windows,
    *,
    page_size: int = PAGE,
    max_tokens: int | None = None,
    requests: int | None = None,
    sinks: int | None = None,
    fixed_windows: bool = False,
) -> Budget:
    """Divide `memory` bytes. `requests` and `sinks` default to as many as the pool could use.

    With `fixed_windows` every request's windows are set aside, like native states, and take no pages.
    """
    page_bytes = -(-PAGE * cost.token // _ALIGNMENT) * _ALIGNMENT * (page_size // PAGE)
    window_pages = -(-cost.windows // page_bytes)
    slot, page = window_pages * page_bytes, page_bytes + page_size * cost.draft_token
    most_pages = min(memory // page, (max_tokens or memory) // page_size)
    if requests is None:
        shortest = -(-windows.size // page_size)  # in pages: less saves nothing
        useful = min(most_pages // shortest, memory // ((window_pages + shortest) * page))
        # With a context of millions the tables outgrow their share. They must not leave most of the pool idle.
        tables = max(_SHARE * memory / cost.table, memory / (cost.table + slot + cost.typical * page // page_size))
        affordable = int(min(tables, (_SHARE * memory + cost.prefill) / max(cost.decode, 1)))
        requests = max(_FEWEST, min(useful, affordable, _MOST))
        if cost.native.request or fixed_windows:
            shared = (1 - _SHARE) * memory - cost.fixed - cost.native.fixed
            balanced = int(shared) // (cost.native.request + cost.table + slot + cost.typical * page // page_size)
            requests = max(1, min(requests, balanced))
    if not cost.sink:
        sinks = 0
    elif sinks is None:
        sinks = max(_FEWEST, min(int(_SHARE * memory / cost.sink), most_pages, _MOST))
    # Padding takes one request's windows and a page. With one more set beside the pool, a lone request can fill it.
    least_reserved = requests if fixed_windows else 1
    beside = cost.with_scratch(min(requests, memory // slot))  # a higher cap is lowered below
    beside += (requests + 1) * cost.table + sinks * cost.sink + (least_reserved + 1) * slot + page
    beside += (native := cost.native.size(requests))
    least = SPARE_PAGES + 1
    if memory - beside < least * page:
        states = " and native states" if native else ""
        raise OscarError(
            f"The cache has {max(memory, 0) / GIB:.2f} GiB, but the tables{states} of {requests} requests, {sinks} "
            f"shared sinks, {least_reserved + 1} sets of exact windows and scratch alone need {beside / GIB:.2f} GiB. "
            "Lower --max-running-requests, raise --mem-fraction-static, or use more GPUs."
        )
    pages = min((memory - beside) // page, most_pages)
    if pages < least:
        raise OscarError(
            f"--max-total-tokens {max_tokens} leaves no room for a request. Use at least {least * page_size}."
        )
    reserved_windows = min(requests, least_reserved + (memory - beside - pages * page) // slot)
    requests = min(requests, reserved_windows + pages // window_pages)
    return Budget(pages * page_size, requests, sinks, reserved_windows, window_pages, page_size, page_bytes, native)
