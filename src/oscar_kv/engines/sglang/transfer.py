"""The cache in the shapes of SGLang's disaggregation: a request's pages, and its row of windows as its state."""

import zlib
from typing import Any

import msgspec
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.mem_cache.static_kv_storage import Region, WireEntry
from torch import Tensor

from oscar_kv.serving.cache import ServerCache

MISMATCH = (
    "The prefill and decode servers' 2-bit caches differ. "
    "Give both the same weights, config, profile, windows, --served-model-name, --dtype, --tp-size, "
    "expert layout and version of oscar-kv."
)


def _region(items: Tensor, cache: ServerCache) -> Region:
    """Peers exchange the numbers of their layers. All of ours are one, whose number stands for the cache's format."""
    assert cache.namespace is not None
    number = zlib.crc32(cache.namespace.encode()) >> 1
    return Region(ptrs=(items.data_ptr(),), lens=(items.nbytes,), item_lens=(items[0].nbytes,), layer_ids=(number,))


def pages(cache: ServerCache) -> Region:
    return _region(cache.arena.fixed_memory()[0], cache)


def with_rows(states: Any, cache: ServerCache) -> Any:
    """`states` are SGLang's own entries, of which a model with full attention only has none."""
    entry = WireEntry(sub_pool="windows", part="", state_type=StateType.REQUEST_ROW)
    regions = {entry.sub_pool: _region(cache.arena.fixed_memory()[1], cache)}
    return msgspec.structs.replace(states, regions=regions, wire_entries=(entry,))
