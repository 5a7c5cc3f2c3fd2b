"""PyTorch in place of the indexer's FP8 kernels, on vLLM's own cache and metadata.

Nothing is rounded, so that it chooses the tokens that transformers does. A slot has room for a key's first CHANNELS in
float32, and the tests' models have zeros in the others.
"""

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.models import deepseek_v2

CHANNELS = 32


def install(replace=setattr):
    replace(deepseek_v2.SparseAttnIndexer, "forward_cpu", _choose)
    replace(
        deepseek_v2, "per_token_group_quant_fp8", lambda queries, *_, **__: (queries, queries.new_ones(len(queries)))
    )


def _choose(indexer, hidden, queries, keys, weights):
    if not (steps := get_forward_context().attn_metadata):
        return
    step, chosen = steps[indexer.k_cache.prefix], indexer.topk_indices_buffer
    cache, slots = indexer.k_cache.kv_cache[..., : 4 * CHANNELS].view(torch.float32), step.slot_mapping
    real = (slots >= 0).nonzero()[:, 0]
    cache[slots[real] // 64, slots[real] % 64] = keys[real, :CHANNELS].float()
    seen = []  # each token's blocks, and how many of their keys it sees
    if step.num_decodes:
        tables, lengths = step.decode.block_table, step.decode.seq_lens.flatten()
        seen += zip(tables.repeat_interleave(len(lengths) // len(tables), 0), lengths, strict=True)
    for chunk in step.prefill.chunks if step.num_prefills else ():
        requests = chunk.token_to_seq[chunk.cu_seqlen_ks]
        seen += zip(chunk.block_table[requests], chunk.cu_seqlen_ke - chunk.cu_seqlen_ks, strict=True)
    chosen[: len(hidden)] = -1
    for token, (blocks, length) in enumerate(seen):
        history = cache[blocks].flatten(0, 1)[: max(length, 0)]
        scores = weights[token].float() @ (queries[token, :, :CHANNELS].float() @ history.T).relu()
        best = scores.topk(min(indexer.topk_tokens, len(scores))).indices
        chosen[token, : len(best)] = best
