"""The cache as SGLang's disaggregation sends it: a request's pages, and its exact windows as its state."""

import zlib
from typing import Any

import msgspec
from torch import Tensor

from oscar_kv.engines.sglang.slots import Slots
from oscar_kv.engines.sglang.upstream import STATE_TYPE, STATIC_KV_STORAGE, resolve

MISMATCH = (
    "The prefill and decode servers' 2-bit caches differ. "
    "Give both the same weights, config, profile, windows, --served-model-name, --dtype, --tp-size, "
    "expert layout and version of oscar-kv."
)


def _region(items: Tensor, slots: Slots) -> Any:
    """Offer `items` [count, words] as one layer. Peers compare layer ids, so ours is a hash of the formats."""
    assert slots.namespace is not None
    number = zlib.crc32(f"{slots.namespace} {slots.windows}".encode()) >> 1
    return resolve(STATIC_KV_STORAGE).Region(
        ptrs=(items.data_ptr(),), lens=(items.nbytes,), item_lens=(items[0].nbytes,), layer_ids=(number,)
    )


def pages(slots: Slots) -> Any:
    return _region(slots.pages, slots)


def with_windows(states: Any, slots: Slots) -> Any:
    """Put the windows in SGLang's per-request `states`, which are empty for a model with only full attention."""
    entry = resolve(STATIC_KV_STORAGE).WireEntry(
        sub_pool="windows", part="", state_type=resolve(STATE_TYPE).REQUEST_ROW
    )
    regions = {entry.sub_pool: _region(slots.fixed_windows, slots)}
    return msgspec.structs.replace(states, regions=regions, wire_entries=(entry,))
