"""Chunked prefill of one layer, write included, beside the fastest BF16 attention on the same card."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oscar_eval.speed import timing
from oscar_eval.speed.inputs import filled_store, layer_codecs, normal, require_method
from oscar_kv.attention import PrefillBatch, Scoring, Span

QUERY_HEADS, KV_HEADS, HEAD_DIM, CHUNK = 32, 8, 128, 8192
CONTEXTS = (32768, 65536, 131072)
_TURN_TOKENS = 2**19  # shorter contexts get more turns


def bf16_calls(queries: Tensor, keys: Tensor, values: Tensor) -> dict[str, timing.Call]:
    """Attention alone, with no write. cuDNN takes a chunk and its prefix apart, and is not charged for the merge."""
    queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    aten, starts = torch.ops.aten, range(0, queries.shape[2], CHUNK)

    def flash() -> None:
        for start in starts:
            stop = start + CHUNK
            seen = (keys[:, :, :stop], values[:, :, :stop])
            aten._scaled_dot_product_flash_attention(queries[:, :, start:stop], *seen, 0.0, True)

    def cudnn() -> None:
        for start in starts:
            own = slice(start, start + CHUNK)
            for part in (own, slice(start)) if start else (own,):
                seen = (keys[:, :, part], values[:, :, part])
                aten._scaled_dot_product_cudnn_attention(queries[:, :, own], *seen, None, True, 0.0, part is own)

    return {name: call for name, call in (("flash", flash), ("cudnn", cudnn)) if timing.is_available(name, call)}


def measure(context: int, method: str) -> dict[str, Any]:
    codec = layer_codecs(method, HEAD_DIM, KV_HEADS)[-1]  # bound by arithmetic, so any layer serves
    store, table = filled_store(codec, KV_HEADS, [context])
    inputs = [normal(context, heads, HEAD_DIM) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)]
    queries, keys, values = (tensor.split(CHUNK) for tensor in inputs)

    def prefill() -> None:
        for i in range(len(queries)):
            batch = PrefillBatch(table, (Span(0, i * CHUNK, CHUNK),))
            store.prefill(queries[i], keys[i], values[i], batch, Scoring(HEAD_DIM**-0.5))

    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    prefill()
    scratch = torch.cuda.max_memory_allocated() - held
    theirs = timing.taking_turns({"oscar": prefill} | bf16_calls(*inputs), max(4, _TURN_TOKENS // context))
    ours = theirs.pop("oscar")
    return {
        "case": f"{context // 1024}K in chunks of {CHUNK // 1024}K",
        "context": context,
        "chunk": CHUNK,
        "method": method,
        **timing.comparison(ours, theirs),
        "tflops": 2 * QUERY_HEADS * HEAD_DIM * context**2 / ours / 1e6,
        "scratch_bytes": scratch,
    }


def run(method: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    require_method(method)
    timing.require_gpu()
    torch.manual_seed(0)
    for context in CONTEXTS:
        yield f"{context // 1024}K", measure(context, method) if timing.fits(context * 2**15) else None
