"""For an engine that sets a row of windows aside for each request that may run, as vLLM does."""

from typing import Any

from oscar_kv.attention import Windows
from oscar_kv.cache.spec import rank_heads
from oscar_kv.models import attention_layers
from oscar_kv.profile import ModelIdentity

_SHARE = 0.06  # of the cache's memory, which leaves the history 6.5 times the tokens of BF16
_FEWEST = 8


def default_requests(config: Any, windows: Windows, memory: int, ranks: int) -> int:
    """The cap on running requests where none is given. `memory` is one GPU's bytes for the cache."""
    shapes = map(ModelIdentity.from_config(config).shape, attention_layers(config))
    elements = sum(rank_heads(shape.kv_heads, ranks)[1] * (shape.key_dim + shape.value_dim) for shape in shapes)
    return max(_FEWEST, int(_SHARE * memory) // (2 * elements * windows.size))
