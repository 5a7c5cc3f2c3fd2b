"""New tokens on a cached prefix, or a whole prompt in chunks, in one layer beside the fastest BF16 attention."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from oscar_eval.speed import baselines, timing
from oscar_eval.speed.inputs import filled_store, layer_codecs, normal, server_windows
from oscar_kv.attention import MAX_DECODE_LEN, Batch, DecodeBatch, PrefillBatch, QueryRange, Scoring
from oscar_kv.models.latent import Expansion
from oscar_kv.serving.expanded import Expanded

K = 1024
RANK, ROTARY = 512, 64  # of DeepSeek's latent and rotary key


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    context: int  # cached tokens of each request
    new_tokens: int  # of each request in each chunk
    chunks: int = 1
    layers: int = 12  # that share one plan; a model has two or three times as many
    head_dim: int = 128
    query_heads: int = 32
    is_latent: bool = False  # BF16 attends to expanded keys, and is not charged for expanding them

    @property
    def kv_heads(self) -> int:
        """BF16's."""
        return self.query_heads if self.is_latent else 8

    @property
    def key_dim(self) -> int:
        """BF16's."""
        return self.head_dim + ROTARY * self.is_latent

    @property
    def starts(self) -> range:
        """The cached tokens before each chunk."""
        return range(self.context, self.context + self.chunks * self.new_tokens, self.new_tokens)

    @property
    def is_draft(self) -> bool:
        return self.new_tokens <= MAX_DECODE_LEN

    @property
    def bf16_bytes(self) -> int:
        return self.batch * self.starts.stop * self.kv_heads * (self.key_dim + self.head_dim) * 2


CASES = (
    Case("1 × (100K + 4)", 1, 100 * K, 4),
    Case("16 × (32K + 4)", 16, 32 * K, 4),
    Case("1 × (100K + 320)", 1, 100 * K, 320),
    Case("16 × (32K + 320)", 16, 32 * K, 320),
    Case("1 × (32K + 1,500)", 1, 32 * K, 1500),
    Case("1 × (32K + 7,000)", 1, 32 * K, 7000),
    Case("1 × (32K + 8,192)", 1, 32 * K, 8192),
    Case("16 × (0 + 500)", 16, 0, 500),
    Case("16 × (2K + 500)", 16, 2 * K, 500),
    Case("16 × (32K + 320), head size 64", 16, 32 * K, 320, head_dim=64),
    Case("1 × (32K + 8,192), head size 64", 1, 32 * K, 8192, head_dim=64),
    *(
        Case(f"1 × (32K + {new:,}), latent, {n} heads", 1, 32 * K, new, layers=2, query_heads=n, is_latent=True)
        for n in (16, 128)
        for new in (320, 8192)
    ),
)
PROMPTS = (
    *(Case(f"{n}K in chunks of 8K", 1, 0, 8 * K, chunks=n // 8, layers=1) for n in (32, 64, 128)),
    Case("128K in chunks of 8K, head size 64", 1, 0, 8 * K, chunks=16, layers=1, head_dim=64),
)


def oscar_step(case: Case, method: str) -> timing.Call:
    """Each chunk through each layer, with its write. A prefill is planned anew each time."""
    heads, key_dim, value_dim = (1, ROTARY, RANK) if case.is_latent else (case.kv_heads, case.head_dim, case.head_dim)
    typical = layer_codecs(method, key_dim, heads, value_dim=value_dim)
    codecs = itertools.islice(itertools.cycle(typical[::-1]), case.layers)
    count, lengths = case.new_tokens, [case.starts.stop] * case.batch
    stores, tables = zip(
        *(filled_store(codec, heads, lengths, server_windows(method, (count - 1) * case.is_draft)) for codec in codecs),
        strict=True,
    )
    shapes = (case.query_heads, key_dim + value_dim * case.is_latent), (heads, key_dim), (heads, value_dim)
    queries, keys, values = (normal(case.batch * count, *shape) for shape in shapes)
    scoring, expanded = Scoring(case.key_dim**-0.5), None
    if case.is_latent:
        expanded = Expanded(Expansion(*normal(2, case.query_heads, case.head_dim, RANK)), torch.bfloat16)
    rows, ends, exact_from = torch.tensor([range(case.batch), lengths, [0] * case.batch], dtype=torch.int32).cuda()

    def step() -> None:
        for start in case.starts:
            batch: Batch = DecodeBatch(tables[0], rows, ends, exact_from, count)
            if not case.is_draft:
                batch = PrefillBatch(tables[0], tuple(QueryRange(row, start, count) for row in range(case.batch)))
            for store in stores:
                if expanded and isinstance(batch, PrefillBatch) and expanded.pays(store, batch):
                    expanded.prefill(store, queries, keys, values, batch, scoring)
                else:
                    store.attend(queries, keys, values, batch, scoring)

    return step


def bf16_steps(case: Case) -> dict[str, timing.Call]:
    """Attention alone over contiguous tensors, with no write, and no charge for merging a span with its prefix."""
    aten, count = torch.ops.aten, case.new_tokens
    queries, sizes = normal(case.batch, case.query_heads, count, case.key_dim), (case.key_dim, case.head_dim)
    own = [normal(case.batch, case.kv_heads, count, size) for size in sizes]
    copies = min(case.layers, -(-timing.COLD_BYTES // case.bf16_bytes))
    pasts = [[normal(case.batch, case.kv_heads, case.starts[-1], size) for size in sizes] for _ in range(copies)]
    kernels = {
        "flash": lambda *inputs, causal: aten._scaled_dot_product_flash_attention(*inputs, 0.0, causal),
        "cudnn": lambda *inputs, causal: aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, causal),
    }
    if case.is_latent:
        del kernels["flash"]  # it needs equal head sizes

    def step(kernel: Any, heads: int) -> None:
        for start, past in itertools.product(case.starts, itertools.islice(itertools.cycle(pasts), case.layers)):
            kernel(queries, *own, causal=True)
            if start:
                kernel(
                    queries.view(case.batch, heads, -1, case.key_dim), *(x[:, :, :start] for x in past), causal=False
                )

    steps: dict[str, timing.Call] = {}
    for name, kernel in kernels.items():
        # Serving kernels treat a KV head's query heads as more queries, and so read the prefix once.
        for heads, label in {case.kv_heads: f"{name}, grouped", case.query_heads: name}.items():
            if timing.is_available(name, call := functools.partial(step, kernel, heads)):
                steps[label] = call
    return steps


def flash3_steps(case: Case) -> dict[str, timing.Call]:
    """Likewise with FlashAttention 3, in BF16 and in FP8, where it runs. One call takes the prefix and the span."""

    def step(dtype: torch.dtype) -> timing.Call:
        queries = normal(case.batch, case.new_tokens, case.query_heads, case.key_dim).to(dtype)
        copies = min(case.layers, -(-2 * timing.COLD_BYTES // case.bf16_bytes))
        shapes = [(case.batch, case.starts.stop, case.kv_heads, size) for size in (case.key_dim, case.head_dim)]
        caches = [[normal(*shape).to(dtype) for shape in shapes] for _ in range(copies)]
        turns = itertools.product(case.starts, itertools.islice(itertools.cycle(caches), case.layers))
        calls = [baselines.flash3(queries, *(x[:, : start + case.new_tokens] for x in cache)) for start, cache in turns]
        return functools.partial(timing.call_all, calls)

    dtypes = {"flash3": torch.bfloat16} if case.is_latent else baselines.FLASH3_DTYPES  # vLLM expands to 16 bits
    return {name: step(dtype) for name, dtype in dtypes.items() if baselines.has_flash3()}


def measure(case: Case, method: str) -> dict[str, Any] | None:
    """None where the case does not fit the card."""
    if not timing.fits(5 * case.bf16_bytes + 2**32):
        return None
    steps = {"oscar": oscar_step(case, method)} | bf16_steps(case) | flash3_steps(case)
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    steps["oscar"]()
    scratch = torch.cuda.max_memory_allocated() - held
    if case.is_draft:  # servers verify speculative tokens in a CUDA graph
        times = {name: timing.replayed_microseconds([step]) for name, step in steps.items()}
    else:
        times = timing.taking_turns(steps)
    theirs = {name: time / case.layers for name, time in times.items()}
    ours, end, sizes = theirs.pop("oscar"), case.starts.stop, case.key_dim + case.head_dim
    return {
        "case": case.name,
        "batch": case.batch,
        "context": end if case.chunks > 1 else case.context,
        "new_tokens": end - case.context,
        "chunk": case.new_tokens,
        "method": method,
        **timing.comparison(ours, theirs),
        "tflops": case.batch * case.query_heads * sizes * (end**2 - case.context**2) / ours / 1e6,
        "scratch_bytes": scratch,
    }
