"""How one GPU's cache memory is divided. The server and `oscar-kv plan` both ask here."""

from collections.abc import Collection
from dataclasses import dataclass

from oscar_kv.attention import PAGE, Windows
from oscar_kv.cache.spec import rank_heads
from oscar_kv.codec import LayerCodec
from oscar_kv.errors import OscarError

GIB = 2**30
SPARE_PAGES = 2  # of the pool, beside the longest request: SGLang rounds its prompt up, and wants one more

# With these shares the packed pool keeps about nine tenths of the memory.
_WINDOW_SHARE = 0.08
_SINK_SHARE = 0.02
_FEWEST = 8  # requests, and sinks, however small the shares come out
_MOST_REQUESTS = 256  # SGLang's decode graphs stop here on most cards
_MOST_SINKS = 4096
_UNPACKED_TOKENS = 32768  # the most history that a fused prefill holds at 16 bits
_QUERY_COPIES = 5  # what a fused prefill holds beside that, in units of the chunk's queries


@dataclass(frozen=True)
class Costs:
    """Bytes on one GPU."""

    token: int  # packed
    plain_token: int  # at 16 bits
    request: int  # its exact windows and its rows of the page tables
    sink: int  # one entry of the shared sink store
    fixed: int  # the profile's matrices, and prefill scratch


@dataclass(frozen=True)
class Budget:
    tokens: int
    requests: int
    sinks: int


def widest_rank(codecs: Collection[LayerCodec], kv_heads: int, tp_size: int) -> list[LayerCodec]:
    """The codecs of the rank whose tokens take the most bytes. Every rank sizes its pool by them, so that all agree."""
    shares = (rank_heads(kv_heads, tp_size, rank) for rank in range(tp_size))
    ranks = ([codec.for_heads(*share) for codec in codecs] for share in shares)
    return max(ranks, key=lambda own: sum(codec.key.vector_bytes + codec.value.vector_bytes for codec in own))


def costs(
    codecs: Collection[LayerCodec],
    windows: Windows,
    *,
    kv_heads: int,
    query_heads: int,
    context: int,
    chunk: int,
    itemsize: int = 2,
) -> Costs:
    """Heads are one rank's; `chunk` is the most tokens of one prefill step."""
    size = max(codec.key.head_dim for codec in codecs)
    elements = 2 * len(codecs) * kv_heads * size
    # Each layer has under seven 16-bit matrices a head for the kernels. The drift sampler and the store's reader each
    # have up to six in float32.
    matrices = len(codecs) * kv_heads * size * size * (7 * 2 + 2 * 6 * 4)
    scratch = (2 * min(context, _UNPACKED_TOKENS) * kv_heads + _QUERY_COPIES * chunk * query_heads) * size * itemsize
    return Costs(
        token=sum(codec.token_bytes(kv_heads) for codec in codecs),
        plain_token=2 * elements,
        request=windows.size * elements * itemsize + 4 * (context + context // PAGE),
        sink=windows.sink * elements * itemsize,
        fixed=matrices + scratch,
    )


def divide(
    memory: int,
    cost: Costs,
    windows: Windows,
    *,
    page_size: int = PAGE,
    max_tokens: int | None = None,
    requests: int | None = None,
    sinks: int | None = None,
) -> Budget:
    """Divide `memory` bytes. What is not given gets a share of it, but no more than the pool has a use for."""
    most_tokens = min(memory // cost.token, max_tokens or memory)
    if requests is None:
        share = int(_WINDOW_SHARE * memory / cost.request)
        requests = max(_FEWEST, min(share, most_tokens // windows.size, _MOST_REQUESTS))
    if not cost.sink:
        sinks = 0
    elif sinks is None:
        sinks = max(_FEWEST, min(int(_SINK_SHARE * memory / cost.sink), most_tokens // page_size, _MOST_SINKS))
    # SGLang keeps one more row and one more page than it hands out, for padding.
    beside = cost.fixed + (requests + 1) * cost.request + sinks * cost.sink + page_size * cost.token
    least = (SPARE_PAGES + 1) * page_size
    if memory - beside < least * cost.token:
        raise OscarError(
            f"The cache has {max(memory, 0) / GIB:.2f} GiB, but the exact windows of {requests} requests, {sinks} "
            f"shared sinks and prefill scratch alone need {beside / GIB:.2f} GiB. "
            "Lower --max-running-requests, raise --mem-fraction-static, or use more GPUs."
        )
    tokens = min((memory - beside) // cost.token, most_tokens) // page_size * page_size
    if tokens < least:
        raise OscarError(f"--max-total-tokens {max_tokens} leaves no room for a request. Use at least {least}.")
    return Budget(tokens, requests, sinks)
