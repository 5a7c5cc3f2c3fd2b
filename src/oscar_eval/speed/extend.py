"""New tokens on a cached prefix, or a whole prompt in chunks, in one layer beside the fastest BF16 attention."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from oscar_eval.speed import baselines, timing
from oscar_eval.speed.inputs import filled_store, layer_codecs, normal, server_windows
from oscar_kv.attention import MAX_DECODE_LEN, Batch, DecodeBatch, PrefillBatch, QueryRange, Scoring

K = 1024
QUERY_HEADS, KV_HEADS = 32, 8


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    context: int  # cached tokens of each request
    new_tokens: int  # of each request in each chunk
    chunks: int = 1
    layers: int = 12  # that share one plan; a model has two or three times as many
    head_dim: int = 128

    @property
    def starts(self) -> range:
        """The cached tokens before each chunk."""
        return range(self.context, self.context + self.chunks * self.new_tokens, self.new_tokens)

    @property
    def is_draft(self) -> bool:
        return self.new_tokens <= MAX_DECODE_LEN

    @property
    def bf16_bytes(self) -> int:
        return self.batch * self.starts.stop * KV_HEADS * self.head_dim * 4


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
)
PROMPTS = (
    *(Case(f"{n}K in chunks of 8K", 1, 0, 8 * K, chunks=n // 8, layers=1) for n in (32, 64, 128)),
    Case("128K in chunks of 8K, head size 64", 1, 0, 8 * K, chunks=16, layers=1, head_dim=64),
)


def oscar_step(case: Case, method: str) -> timing.Call:
    """Each chunk through each layer, with its write. A prefill is planned anew each time."""
    codecs = itertools.islice(itertools.cycle(layer_codecs(method, case.head_dim, KV_HEADS)[::-1]), case.layers)
    count, lengths = case.new_tokens, [case.starts.stop] * case.batch
    stores, tables = zip(
        *(
            filled_store(codec, KV_HEADS, lengths, server_windows(method, (count - 1) * case.is_draft))
            for codec in codecs
        ),
        strict=True,
    )
    queries, keys, values = (
        normal(case.batch * count, heads, case.head_dim) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)
    )
    rows, ends, exact_from = torch.tensor([range(case.batch), lengths, [0] * case.batch], dtype=torch.int32).cuda()

    def step() -> None:
        for start in case.starts:
            batch: Batch = DecodeBatch(tables[0], rows, ends, exact_from, count)
            if not case.is_draft:
                batch = PrefillBatch(tables[0], tuple(QueryRange(row, start, count) for row in range(case.batch)))
            for store in stores:
                store.attend(queries, keys, values, batch, Scoring(case.head_dim**-0.5))

    return step


def bf16_steps(case: Case) -> dict[str, timing.Call]:
    """Attention alone over contiguous tensors, with no write, and no charge for merging a span with its prefix."""
    aten, count = torch.ops.aten, case.new_tokens
    queries, *own = (normal(case.batch, heads, count, case.head_dim) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS))
    copies = min(case.layers, -(-timing.COLD_BYTES // case.bf16_bytes))
    pasts = [normal(2, case.batch, KV_HEADS, case.starts[-1], case.head_dim).unbind() for _ in range(copies)]
    kernels = {
        "flash": lambda *inputs, causal: aten._scaled_dot_product_flash_attention(*inputs, 0.0, causal),
        "cudnn": lambda *inputs, causal: aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, causal),
    }

    def step(kernel: Any, heads: int) -> None:
        for start, past in itertools.product(case.starts, itertools.islice(itertools.cycle(pasts), case.layers)):
            kernel(queries, *own, causal=True)
            if start:
                kernel(
                    queries.view(case.batch, heads, -1, case.head_dim), *(x[:, :, :start] for x in past), causal=False
                )

    steps: dict[str, timing.Call] = {}
    for name, kernel in kernels.items():
        # Serving kernels treat a KV head's query heads as more queries, and so read the prefix once.
        for label, heads in ((name, QUERY_HEADS), (f"{name}, grouped", KV_HEADS)):
            if timing.is_available(name, call := functools.partial(step, kernel, heads)):
                steps[label] = call
    return steps


def flash3_steps(case: Case) -> dict[str, timing.Call]:
    """Likewise with FlashAttention 3, in BF16 and in FP8, where it runs. One call takes the prefix and the span."""

    def step(dtype: torch.dtype) -> timing.Call:
        queries = normal(case.batch, case.new_tokens, QUERY_HEADS, case.head_dim).to(dtype)
        copies = min(case.layers, -(-2 * timing.COLD_BYTES // case.bf16_bytes))
        caches = [normal(2, case.batch, case.starts.stop, KV_HEADS, case.head_dim).to(dtype) for _ in range(copies)]
        turns = itertools.product(case.starts, itertools.islice(itertools.cycle(caches), case.layers))
        calls = [baselines.flash3(queries, *cache[:, :, : start + case.new_tokens]) for start, cache in turns]
        return functools.partial(timing.call_all, calls)

    return {name: step(dtype) for name, dtype in baselines.FLASH3_DTYPES.items() if baselines.has_flash3()}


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
    ours, end = theirs.pop("oscar"), case.starts.stop
    return {
        "case": case.name,
        "batch": case.batch,
        "context": end if case.chunks > 1 else case.context,
        "new_tokens": end - case.context,
        "chunk": case.new_tokens,
        "method": method,
        **timing.comparison(ours, theirs),
        "tflops": 2 * case.batch * QUERY_HEADS * case.head_dim * (end**2 - case.context**2) / ours / 1e6,
        "scratch_bytes": scratch,
    }
