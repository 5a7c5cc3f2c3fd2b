"""Speculative decoding, with speculative tokens in a chain, never a tree."""

from typing import Any

import numpy as np

from oscar_kv.attention import MAX_DECODE_LEN

_STEPS = 3  # of a draft model, as SGLang chooses for most
_BREADTH = 10  # SGLang's default, which cannot be told from a flag that gives it


def defaults(given: Any) -> dict[str, Any]:
    """Values for the arguments that were left out. SGLang's own would often make trees."""
    tokens, breadth = given.speculative_num_draft_tokens, given.speculative_ngram_max_bfs_breadth
    if given.speculative_algorithm.upper() == "NGRAM":
        return {
            "speculative_ngram_max_bfs_breadth": 1 if breadth == _BREADTH else breadth,
            "speculative_num_draft_tokens": MAX_DECODE_LEN if tokens is None else tokens,
        }
    if (steps := given.speculative_num_steps) is None:
        steps = _STEPS if tokens is None else tokens - 1
    return {
        "speculative_eagle_topk": given.speculative_eagle_topk or 1,
        "speculative_num_steps": steps,
        "speculative_num_draft_tokens": steps + 1 if tokens is None else tokens,
        "speculative_draft_kv_cache_dtype": given.speculative_draft_kv_cache_dtype or "auto",
        "speculative_draft_attention_backend": given.speculative_draft_attention_backend or "triton",
    }


def as_chains(tokens: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reorder each tree of speculative tokens into a chain: its longest branch, and then its other tokens.

    `tokens` is [requests·n], and `mask` [requests·n·n] marks each token's ancestors. Even at a breadth of one,
    NGRAM branches where matches of different lengths disagree, and hangs its padding on the root.
    """
    count = len(mask) // len(tokens)
    trees = mask.reshape(-1, count, count)
    branches = trees[np.arange(len(trees)), trees.sum(2).argmax(1)]
    order = np.argsort(branches == 0, axis=1, kind="stable")
    return np.take_along_axis(tokens.reshape(-1, count), order, 1).ravel(), np.tril(np.ones_like(trees)).ravel()
