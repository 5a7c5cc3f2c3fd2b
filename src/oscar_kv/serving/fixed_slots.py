"""How vLLM's memory is divided: it sets exact windows aside for each request slot."""

from typing import Any

from oscar_kv.attention import PAGE, Windows
from oscar_kv.cache.budget import GIB, Costs
from oscar_kv.cache.spec import rank_heads
from oscar_kv.defaults import BITS
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers
from oscar_kv.profile import ModelIdentity

FRACTION = 0.92  # of a GPU, for weights and cache: vLLM's own where it does not measure what is left
_SHARE = 0.06  # of the cache's memory, which leaves the history 6.5 times the tokens of BF16
_FEWEST = 8


def default_requests(config: Any, windows: Windows, memory: int, ranks: int, longest: int) -> int:
    """The cap on running requests where none is given. `memory` is one GPU's bytes for the cache.

    With a short `longest` context the history has no use for so much, and the windows take up to half.
    """
    shapes = map(ModelIdentity.from_config(config).shape, attention_layers(config))
    elements = sum(rank_heads(shape.kv_heads, ranks)[1] * (shape.key_dim + shape.value_dim) for shape in shapes)
    slot, sink, history = 2 * elements * windows.size, 2 * elements * windows.sink, longest * elements * BITS / 8
    return max(_FEWEST, int(_SHARE * memory / slot), int(memory / (slot + max(slot, sink + history))))


def capacity(memory: int, cost: Costs, requests: int, context: int) -> tuple[int, int, int]:
    """Return the tokens that fit beside `requests` slots, how many requests of `context` run, and the best cap."""
    if cost.native.request:
        raise OscarError("For vLLM, plan knows only models with full attention in every layer. Its log has the rest.")
    page = PAGE * cost.token
    free = memory - cost.windows - page  # padding takes a request slot and a page
    each = -(-context // PAGE) + -(-cost.sink // page)
    if (pages := (free - cost.with_scratch(requests) - requests * cost.windows) // page) <= 0:
        raise OscarError(
            f"The cache has {memory / GIB:.2f} GiB, which the exact windows of {requests} requests would fill. "
            "Allow fewer, or use more GPUs."
        )
    free, request = free - cost.fixed, cost.windows + each * page
    best = min(free // request, (free + cost.prefill) // (request + cost.decode))
    return pages * PAGE, min(requests, pages // each), best
