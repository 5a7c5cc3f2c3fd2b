"""A whole decode step of one layer on the CPU, beside the stock cache's, on as many threads as PyTorch uses."""

import functools
import statistics
import time
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import DynamicCache

from oscar_eval.speed.attention import Case, K, oscar_steps
from oscar_eval.speed.timing import Call, hardware
from oscar_kv.attention import Windows

CASES = (
    Case("1 × 512", (512,)),
    Case("1 × 4K", (4 * K,)),
    Case("1 × 16K", (16 * K,)),
    Case("8 × 2K", (2 * K,) * 8),
    Case("1 × 4K, heads 9/3 of size 64", (4 * K,), query_heads=9, kv_heads=3, head_dim=64),
)
COLD_BYTES = 2**26  # steps take turns among layers that total this much, as a model's layers push each other out
ROUNDS = 5
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def stock_steps(case: Case, dtype: torch.dtype) -> tuple[list[Call], list[Call]]:
    """The stock cache's update and attention; and attention alone, with a KV head's queries as one matrix."""
    count, size, cache = len(case.lengths), case.head_dim, DynamicCache()
    queries, new = (torch.randn(count, n, 1, size, dtype=dtype) for n in (case.query_heads, case.kv_heads))
    history = torch.randn(count, case.kv_heads, max(case.lengths) - 1, size, dtype=dtype)
    layers = [cache.update(history, history, index) for index in range(-(-COLD_BYTES // (2 * history.nbytes)))]

    def step(index: int) -> None:
        keys, values = cache.update(new, new, index)
        scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
        cache.layers[index].keys, cache.layers[index].values = layers[index]  # so that every step is as long

    grouped = queries.view(count, case.kv_heads, -1, size)
    alone: list[Call] = [functools.partial(scaled_dot_product_attention, grouped, *layer) for layer in layers]
    return [functools.partial(step, index) for index in range(len(layers))], alone


def microseconds(calls: list[Call]) -> float:
    """Of one call: the median of some rounds through all of them, after a round to warm up."""
    times = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        for call in calls:
            call()
        times.append((time.perf_counter() - start) * 1e6 / len(calls))
    return statistics.median(times[1:])


@torch.inference_mode()
def measure(case: Case, method: str) -> dict[str, Any]:
    ours, stock, alone = microseconds(oscar_steps(case, case.codecs(method), Windows(), "cpu", COLD_BYTES)), {}, {}
    for name, dtype in _DTYPES.items():
        stock[name], alone[name] = map(microseconds, stock_steps(case, dtype))
    return {
        **case.describe(method),
        "microseconds": ours,
        "stock_microseconds": min(stock.values()),
        "stock_dtypes": stock,
        "speedup": min(stock.values()) / ours,
        "attention_microseconds": min(alone.values()),
        "attention_speedup": min(alone.values()) / ours,
        "threads": torch.get_num_threads(),
        "card": hardware(torch.device("cpu")),
    }
