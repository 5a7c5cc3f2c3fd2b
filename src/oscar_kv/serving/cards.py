"""The servers' defaults with this cache, by the size of the card. `plan` reads them without a server."""

import bisect
from typing import Any

# vLLM takes what is free after its warm-up. This is its CUDA context, graphs, activations and margin, on an H200.
VLLM_OWN_GIB = 3.5
# An API server streams under 10,000 chunks a second, and this cache can give it more tokens than that. If it takes each
# step's outputs in one piece, then whenever it falls behind it sends a request's waiting tokens as one chunk.
OUTPUTS_AT_ONCE = 65536
VLLM_VARIABLES = {"VLLM_V1_OUTPUT_PROC_CHUNK_SIZE": str(OUTPUTS_AT_ONCE)}
# SGLang's cards: below 20 GiB, below 60, below 160, and the rest.
_STEPS = (20, 60, 160)
_CHUNKS = (2048, 4096, 8192, 16384)
_GRAPH_BATCHES, _GRAPH_BATCHES_FROM_4_RANKS = (8, 128), (8, 160)  # on the cards that `graph_requests` leaves to it
_PREFILL_GRAPHS = (42, 50, 58, 74)


def vllm_requests(gpu_gib: float) -> int:
    """The default of --max-num-seqs. An A100 has 256 whatever its size."""
    return 1024 if gpu_gib >= 70 else 256


def prefill_chunk(gpu_gib: float) -> int:
    return _CHUNKS[bisect.bisect(_STEPS, gpu_gib)]


def graph_requests(gpu_gib: float) -> int | None:
    """How many requests our decode graphs cover by default. None leaves it to SGLang, which often stops at 256."""
    return 1024 if gpu_gib >= _STEPS[1] else None


def static_fraction(gpu_gib: float, tp_size: int, max_requests: int | None = None) -> float:
    """The default of --mem-fraction-static: what is left beside activations, communication and CUDA graphs."""
    batches = _GRAPH_BATCHES if tp_size < 4 else _GRAPH_BATCHES_FROM_4_RANKS
    size = bisect.bisect(_STEPS, gpu_gib)
    graphs_mib = 2 * (max_requests or graph_requests(gpu_gib) or batches[size]) + 8 * _PREFILL_GRAPHS[size]
    reserved_mib = 512 + 1.5 * _CHUNKS[size] + 128 * tp_size + graphs_mib
    if gpu_gib > 60:
        reserved_mib = max(reserved_mib, 10 * 1024)
    return max(0.0, round(1 - reserved_mib / (1024 * gpu_gib), 3))


def vision_factor(config: Any) -> float:
    """By which SGLang lowers that default for a vision tower's activations."""
    if (tower := getattr(config, "vision_config", None)) is None:
        return 1.0
    size = getattr(tower, "num_hidden_layers", 24) / 24 * (getattr(tower, "hidden_size", 1024) / 1024) ** 2
    return 0.95 * max(0.8, min(1.05, 1.1 - size / 10))
