"""What leaves the GPUs: the prefixes that host memory holds, and the bytes that move for one. All ranks count."""

from dataclasses import dataclass

from oscar_kv.attention import PAGE
from oscar_kv.cache import host
from oscar_kv.cache.budget import GIB, Costs
from oscar_kv.errors import OscarError

_GB = 10**9  # the unit of SGLang's --hicache-size, which is for one rank's pages


@dataclass(frozen=True)
class Tier:
    """What prefixes of one length cost outside the GPUs, if they share no pages."""

    transfer_bytes: int  # in SGLang from a prefill to a decode server, and in vLLM from the host
    host_prefixes: int | None = None


def plain(token_bytes: int, context: int, ranks: int, copies: int, host_gib: float | None) -> Tier:
    """For a BF16 or FP8 cache. `token_bytes` are one rank's, and the host keeps them for `copies` ranks."""
    prefixes = None if host_gib is None else int(host_gib * GIB) // (copies * token_bytes * context)
    return Tier(ranks * token_bytes * context, prefixes)


def in_vllm(cost: Costs, context: int, ranks: int, host_gib: float | None, copies: int) -> Tier:
    """For the 2-bit cache in vLLM. A transfer and the host both add the sink."""
    size = (-(-context // PAGE) * PAGE + cost.sink // cost.token) * (cost.token + cost.unpacked_token)
    return Tier(ranks * size, None if host_gib is None else int(host_gib * GIB) // (copies * size))


def in_sglang(cost: Costs, context: int, ranks: int, host_gib: float | None) -> Tier:
    """For the 2-bit cache in SGLang. A transfer adds both windows, and the host only the sink."""
    history, prefixes = -(-context // PAGE) * PAGE * cost.token, None
    if host_gib is not None:
        pages = hicache_size(cost, ranks, host_gib) * _GB
        prefixes = min(pages // history, host.sink_entries(pages, cost.sink) or pages)
    return Tier(ranks * (history + cost.windows), prefixes)


def hicache_size(cost: Costs, ranks: int, host_gib: float) -> int:
    if not (size := int(host_gib * GIB / ranks / (1 + host.SINK_SHARE * bool(cost.sink)) / _GB)):
        raise OscarError(f"SGLang takes at least 1 GB of host memory for each of {ranks} GPUs. Raise --host-memory.")
    return size
