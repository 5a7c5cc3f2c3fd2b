"""A whole decode step of one layer, beside the fastest BF16 attention on the same card."""

import collections
import functools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from oscar_kv import defaults
from oscar_kv.attention import DecodeBatch, Scoring, Windows
from oscar_kv.codec import LayerCodec
from oscar_kv.evaluation.speed import timing
from oscar_kv.evaluation.speed.inputs import filled_store, layer_codecs, normal, require_method

K = 1024


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]
    query_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    group_size: int = defaults.GROUP_SIZE

    @property
    def bf16_bytes(self) -> int:
        return sum(self.lengths) * self.kv_heads * self.head_dim * 4

    def codecs(self, method: str) -> list[LayerCodec]:
        return layer_codecs(method, self.head_dim, self.kv_heads, self.group_size)

    def bytes_read(self, codecs: list[LayerCodec]) -> float:
        """The packed history and the exact windows, of the mean layer."""
        packed = sum(len(Windows().packed_range(length - 1, 0)) for length in self.lengths)
        token = statistics.mean(codec.token_bytes(self.kv_heads) for codec in codecs)
        return packed * token + (sum(self.lengths) - packed) * self.kv_heads * self.head_dim * 4


CASES = (
    Case("1 × 2K", (2 * K,)),
    Case("1 × 8K", (8 * K,)),
    Case("1 × 32K", (32 * K,)),
    Case("1 × 100K", (100 * K,)),
    Case("8 × 32K", (32 * K,) * 8),
    Case("64 × 1K", (K,) * 64),
    Case("128 × 2K", (2 * K,) * 128),
    Case("64 × 4K", (4 * K,) * 64),
    Case("32 × 8K", (8 * K,) * 32),
    Case("32 × 100K", (100 * K,) * 32),
    Case("1 × 100K + 31 × 2K", (100 * K,) + (2 * K,) * 31),
    Case("32 × 5,184 (same total)", (5184,) * 32),
    Case("32 × 32K, heads 16/2", (32 * K,) * 32, query_heads=16, kv_heads=2),
    Case("32 × 32K, heads 12/1", (32 * K,) * 32, query_heads=12, kv_heads=1),
    Case("16 × 32K, heads 64/4", (32 * K,) * 16, query_heads=64, kv_heads=4),
    Case("16 × 32K, heads 16/2 of 256", (32 * K,) * 16, query_heads=16, kv_heads=2, head_dim=256),
    Case("32 × 32K, head size 64", (32 * K,) * 32, head_dim=64),
    Case("32 × 32K, head size 256", (32 * K,) * 32, head_dim=256),
    Case("32 × 32K, groups of 64", (32 * K,) * 32, group_size=64),
)


def oscar_steps(case: Case, codecs: list[LayerCodec]) -> list[timing.Call]:
    """Each call rotates the queries, packs the new token, and attends over the windows and the history."""
    count, scoring = len(case.lengths), Scoring(case.head_dim**-0.5)
    columns = torch.tensor([range(count), case.lengths, [0] * count], dtype=torch.int32).cuda()

    def layer(codec: LayerCodec) -> timing.Call:
        store, table = filled_store(codec, case.kv_heads, list(case.lengths))
        queries, keys, values = (normal(count, n, case.head_dim) for n in (case.query_heads, *[case.kv_heads] * 2))
        return functools.partial(store.decode, queries, keys, values, DecodeBatch(table, *columns), scoring)

    return [layer(codec) for codec in codecs * math.ceil(timing.COLD_BYTES / case.bytes_read(codecs) / len(codecs))]


def bf16_times(case: Case) -> dict[str, float]:
    """Attention alone over contiguous tensors, with no write and no paging: every choice favours BF16."""

    def attend(groups: list[list[torch.Tensor]]) -> None:
        for queries, keys, values in groups:
            torch.nn.functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)

    def draw(count: int, length: int) -> list[torch.Tensor]:
        shapes = [(case.query_heads, 1), (case.kv_heads, length), (case.kv_heads, length)]
        return [normal(count, *shape, case.head_dim) for shape in shapes]

    calls = [
        functools.partial(attend, [draw(count, length) for length, count in collections.Counter(case.lengths).items()])
        for _ in range(-(-timing.COLD_BYTES // case.bf16_bytes))
    ]
    times = {}
    for name, backend in (("flash", SDPBackend.FLASH_ATTENTION), ("cudnn", SDPBackend.CUDNN_ATTENTION)):
        with sdpa_kernel(backend):
            if timing.is_available(name, calls[0]):
                times[name] = timing.replayed_microseconds(calls)
    return times


def measure(case: Case, method: str) -> dict[str, Any]:
    codecs = case.codecs(method)
    ours, theirs = timing.replayed_microseconds(oscar_steps(case, codecs)), bf16_times(case)
    return {
        "case": case.name,
        "batch": len(case.lengths),
        "context": max(case.lengths),
        "query_heads": case.query_heads,
        "kv_heads": case.kv_heads,
        "head_dim": case.head_dim,
        "group_size": case.group_size,
        "method": method,
        "bits_per_element": 4
        * statistics.mean(codec.key.vector_bytes + codec.value.vector_bytes for codec in codecs)
        / case.head_dim,
        **timing.comparison(ours, theirs),
        "gb_per_second": case.bytes_read(codecs) / ours / 1e3,
        "ceiling_gb_per_second": timing.ceiling_gb_per_second(),
    }


def run(method: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Each case's name and row; None where BF16, or our layers, do not fit the card."""
    require_method(method)
    timing.require_gpu()
    torch.manual_seed(0)
    for case in CASES:
        codecs = case.codecs(method)
        needed = max(case.bf16_bytes, int(len(codecs) * case.bytes_read(codecs)))
        yield case.name, measure(case, method) if timing.fits(needed + 2**32) else None
