"""What a cache holds, beside what its tokens would take at 16 bits."""

from __future__ import annotations

from dataclasses import dataclass

from oscar_kv.attention import PAGE
from oscar_kv.engines.transformers.cache import OscarCache
from oscar_kv.engines.transformers.states import held_bytes


@dataclass(frozen=True)
class Footprint:
    """Sliding and linear layers and index keys count in both byte figures and not in the bits."""

    cache_bytes: int
    bf16_bytes: int
    bits_per_element: float
    history_bits_per_element: float
    attention: str

    @staticmethod
    def together(caches: list[OscarCache]) -> int:
        """The bytes that several caches keep alive. Forks' pages count once."""
        native = [layer for cache in caches for layer in cache._native_layers().values()]
        index_keys = [keys for cache in caches for keys in cache._index_keys.values()]
        return held_bytes(native, *index_keys, *(buffer for cache in caches for buffer in cache._packed.buffers))

    @classmethod
    def of(cls, cache: OscarCache) -> Footprint:
        packed = cache._packed
        elements = packed.spec.elements * sum(sequence.length for sequence in packed.layout.sequences)
        return cls(
            cache_bytes=cache.nbytes,
            bf16_bytes=cache.nbytes - packed.nbytes + 2 * elements,
            bits_per_element=8 * packed.nbytes / elements,
            history_bits_per_element=8 * packed.spec.page_bytes / (PAGE * packed.spec.elements),
            attention="+".join(sorted({packed.store(index).path for index in packed.window_buffers})),
        )
