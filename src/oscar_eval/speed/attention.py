"""A whole decode step of one layer, beside the fastest BF16 attention on the same card."""

import collections
import contextlib
import functools
import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_eval.speed import baselines, timing
from oscar_eval.speed.inputs import filled_store, layer_codecs, normal, server_windows
from oscar_kv import defaults
from oscar_kv.attention import DecodeBatch, Scoring, Windows
from oscar_kv.codec import LayerCodec

K = 1024


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]
    query_heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    group_size: int = defaults.GROUP_SIZE
    other_value_dim: int | None = None  # one above `head_dim` is a latent, beside its rotary key
    sink_logits: bool = False
    chosen: int | None = None  # with sparse attention, the tokens that a query reads

    @property
    def value_dim(self) -> int:
        return self.other_value_dim or self.head_dim

    @property
    def is_latent(self) -> bool:
        return self.value_dim > self.head_dim

    @property
    def query_dim(self) -> int:
        return self.head_dim + self.value_dim * self.is_latent

    @property
    def elements(self) -> int:
        """Of a token."""
        return self.kv_heads * (self.head_dim + self.value_dim)

    @property
    def read_lengths(self) -> list[int]:
        return [min(length, self.chosen or length) for length in self.lengths]

    @property
    def bf16_bytes(self) -> int:
        return 2 * sum(self.read_lengths) * self.elements

    def codecs(self, method: str) -> list[LayerCodec]:
        return layer_codecs(method, self.head_dim, self.kv_heads, self.group_size, self.value_dim)

    def describe(self, method: str) -> dict[str, Any]:
        """The fields with which a row begins."""
        token_bytes = statistics.mean(codec.token_bytes(self.kv_heads) for codec in self.codecs(method))
        sizes = ("query_heads", "kv_heads", "head_dim", "value_dim", "group_size")
        return {
            "case": self.name,
            "batch": len(self.lengths),
            "context": max(self.lengths),
            **{name: getattr(self, name) for name in sizes},
            "method": method,
            "bits_per_element": 8 * token_bytes / self.elements,
        }

    def bytes_read(self, codecs: list[LayerCodec], windows: Windows) -> float:
        """The packed history and the windows, of the mean layer."""
        packed = sum(len(windows.packed_range(length - 1, 0)) for length in self.read_lengths)
        token = statistics.mean(codec.token_bytes(self.kv_heads) for codec in codecs)
        return packed * token + (sum(self.read_lengths) - packed) * self.elements * windows.bits / 8


CASES = (
    Case("1 × 2K", (2 * K,)),
    Case("1 × 8K", (8 * K,)),
    Case("1 × 32K", (32 * K,)),
    Case("1 × 100K", (100 * K,)),
    Case("8 × 32K", (32 * K,) * 8),
    Case("64 × 1K", (K,) * 64),
    Case("128 × 2K", (2 * K,) * 128),
    *(Case(f"512 × 1K, heads {4 * n}/{n}", (K,) * 512, 4 * n, n) for n in (4, 8)),
    *(Case(f"256 × 4K, heads {4 * n}/{n}", (4 * K,) * 256, 4 * n, n) for n in (4, 8)),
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
    *(Case(f"{n} × 100K, Qwen3.5's 16/4 of 256", (100 * K,) * n, 16, 4, 256) for n in (1, 16)),
    *(Case(f"{n} × 100K, gpt-oss's 64/8 of 64", (100 * K,) * n, 64, 8, 64, sink_logits=True) for n in (1, 16)),
    *(Case(f"{n} × 100K, Gemma 4's 32/4 of 512", (100 * K,) * n, 32, 4, 512) for n in (1, 8)),
    Case("16 × 32K, MiMo-V2's 64/4 of 192 and 128", (32 * K,) * 16, 64, 4, 192, other_value_dim=128),
    *(Case(f"16 × 32K, latent, {n} heads", (32 * K,) * 16, n, 1, 64, other_value_dim=512) for n in (16, 64, 128)),
    *(
        Case(f"16 × 100K, sparse latent, {n} heads", (100 * K,) * 16, n, 1, 64, other_value_dim=512, chosen=2 * K)
        for n in (16, 128)
    ),
)


def chosen_positions(case: Case, device: str) -> Tensor:
    """int32 [requests, chosen], shuffled: all tokens of the default windows, and others at random."""
    rows = []
    for length in case.lengths:
        scores = torch.rand(length, device=device)
        scores[defaults.SINK : length - defaults.RECENT] -= 1
        rows.append(scores.topk(case.chosen or length).indices[torch.randperm(case.chosen or length)])
    return torch.stack(rows).int()


def oscar_steps(
    case: Case, codecs: list[LayerCodec], windows: Windows, device: str, cold_bytes: int
) -> list[timing.Call]:
    """Each call rotates the queries, packs the new token, and attends over the windows and the history."""
    count, sink_logits = len(case.lengths), normal(case.query_heads) if case.sink_logits else None
    scoring = Scoring(case.query_dim**-0.5, None, sink_logits)
    columns = torch.tensor([range(count), case.lengths, [0] * count], dtype=torch.int32, device=device)

    def layer(codec: LayerCodec) -> timing.Call:
        store, table = filled_store(codec, case.kv_heads, list(case.lengths), windows, device)
        queries = normal(count, case.query_heads, case.query_dim, device=device)
        keys, values = (normal(count, case.kv_heads, size, device=device) for size in (case.head_dim, case.value_dim))
        step = queries, keys, values, DecodeBatch(table, *columns), scoring
        if case.chosen:
            return functools.partial(store.attend_chosen, *step, chosen_positions(case, device))
        return functools.partial(store.decode, *step)

    return [layer(codec) for codec in codecs * math.ceil(cold_bytes / case.bytes_read(codecs, windows) / len(codecs))]


def bf16_times(case: Case) -> dict[str, float]:
    """Attention alone over contiguous tensors, with no write, no paging and no gather: every choice favours BF16."""

    def draw(count: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
        keys = normal(count, case.kv_heads, length, case.query_dim)
        values = keys[..., : case.value_dim] if case.is_latent else normal(*keys.shape[:3], case.value_dim)
        return normal(count, case.query_heads, 1, case.query_dim), keys, values

    layers = [
        [draw(count, length) for length, count in collections.Counter(case.read_lengths).items()]
        for _ in range(-(-timing.COLD_BYTES // case.bf16_bytes))
    ]
    times = {}
    for name, kernel in baselines.decode_kernels(case.query_dim, case.value_dim).items():
        calls = [functools.partial(timing.call_all, [kernel(*group) for group in layer]) for layer in layers]
        if timing.is_available(name, calls[0]):
            times[name] = timing.replayed_microseconds(calls)
    return times


def flash3_times(case: Case) -> dict[str, float]:
    """Likewise with FlashAttention 3, in BF16 and in FP8, where it runs."""
    if not (case.query_dim == case.value_dim <= 256 and baselines.has_flash3()):
        return {}

    def layer(dtype: torch.dtype) -> timing.Call:
        calls = []
        for length, count in collections.Counter(case.lengths).items():
            shapes = (1, case.query_heads), (length, case.kv_heads), (length, case.kv_heads)
            calls.append(baselines.flash3(*(normal(count, *shape, case.head_dim).to(dtype) for shape in shapes)))
        return functools.partial(timing.call_all, calls)

    copies = range(-(-2 * timing.COLD_BYTES // case.bf16_bytes))
    return {
        name: timing.replayed_microseconds([layer(dtype) for _ in copies])
        for name, dtype in baselines.FLASH3_DTYPES.items()
    }


def sparse_times(case: Case) -> dict[str, float]:
    """vLLM's build of FlashMLA's sparse FP8 kernel, where it runs: attention alone, on at least 64 heads as in vLLM."""
    with contextlib.suppress(ImportError):
        from vllm.v1.attention.ops import flashmla

        if not flashmla.is_flashmla_sparse_supported()[0]:
            return {}
        count, length = len(case.lengths), max(case.lengths)
        # A token is 512 FP8 codes, their 4 scales and a 16-bit rotary key. With such bytes all three are finite.
        pages = torch.randint(64, (count * length // 64, 64, 1, 656), dtype=torch.uint8, device="cuda")
        firsts = length * torch.arange(count, dtype=torch.int32, device="cuda")[:, None, None]
        inputs = (
            normal(count, 1, max(case.query_heads, 64), 576),
            pages,
            None,
            None,
            512,
            flashmla.get_mla_metadata()[0],
        )
        attend = functools.partial(flashmla.flash_mla_with_kvcache, *inputs, is_fp8_kvcache=True)
        layers = range(math.ceil(timing.COLD_BYTES / (656 * sum(case.read_lengths))))
        slots = [chosen_positions(case, "cuda")[:, None] + firsts for _ in layers]
        return {"fp8": timing.replayed_microseconds([functools.partial(attend, indices=own) for own in slots])}
    return {}


def measure(case: Case, method: str) -> dict[str, Any] | None:
    """None where BF16, or our layers, do not fit the card."""
    codecs, windows = case.codecs(method), server_windows(method)
    held = max(len(codecs) * case.bytes_read(codecs, windows), timing.COLD_BYTES) * sum(case.lengths)
    if not timing.fits(max(case.bf16_bytes, int(held / sum(case.read_lengths))) + 2**32):
        return None
    ours = timing.replayed_microseconds(oscar_steps(case, codecs, windows, "cuda", timing.COLD_BYTES))
    return {
        **case.describe(method),
        **timing.comparison(ours, bf16_times(case) | (sparse_times if case.chosen else flash3_times)(case)),
        "bf16_read_microseconds": case.bf16_bytes / timing.ceiling_gb_per_second() / 1e3,
        "gb_per_second": case.bytes_read(codecs, windows) / ours / 1e3,
        "ceiling_gb_per_second": timing.ceiling_gb_per_second(),
    }
