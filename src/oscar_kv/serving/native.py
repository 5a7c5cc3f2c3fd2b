"""The memory of the layers that keep the engine's own state, as SGLang spends it."""

from typing import Any

from oscar_kv.attention import PAGE
from oscar_kv.cache.budget import NativeStates
from oscar_kv.cache.spec import rank_heads
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers
from oscar_kv.profile.identity import attention_modules

SLOTS = 5  # of recurrent state for each request, with the prefix cache and the overlap scheduler
BOTH_KINDS = "In a server the 2-bit cache cannot stand beside both recurrent and sliding layers. Use a native cache."
_UNKNOWN = "The size of this model's native states is not known. Start a server, whose log gives it."
_RETIRED_EVERY = 128  # tokens that pass out of a window before their pages are freed


def recurrent(slot_bytes: int, slots: int = SLOTS) -> NativeStates:
    return NativeStates(request=slots * slot_bytes, fixed=slot_bytes)  # padding takes a slot


def sliding(token_bytes: int, window: int, chunk: int, page_size: int = PAGE, prefixes: bool = True) -> NativeStates:
    """Size the sliding layers' pool: one window for each request, and one more if `prefixes` are cached.

    A prefill holds its whole chunk, and without the prefix cache also the one before.
    """

    def size(tokens: int) -> int:
        return (-(-tokens // page_size) + 1) * page_size * token_bytes

    own, kept, chunks = size(window + _RETIRED_EVERY), size(window), size(chunk + page_size)
    return NativeStates(own + kept, chunks) if prefixes else NativeStates(own, 2 * chunks)


def of_model(model: Any, ranks: int, context: int, chunk: int) -> NativeStates:
    """Size the native states on one of `ranks` GPUs, from a transformers model that may be on the meta device."""
    from transformers import DynamicCache

    packed, blocks = attention_layers(model.config), attention_modules(model)
    others = {
        index: layer for index, layer in enumerate(DynamicCache(config=model.config).layers) if index not in packed
    }
    windows = {index: layer.sliding_window for index, layer in others.items() if hasattr(layer, "sliding_window")}
    slot = sum(_slot_bytes(module) for module in model.get_decoder().modules()) // ranks
    if not windows:
        if others and not slot:
            raise OscarError(_UNKNOWN)
        return recurrent(slot)
    if slot:
        raise OscarError(BOTH_KINDS)
    token = sum(_token_bytes(blocks.get(index), ranks) for index in windows)
    return sliding(token, min(max(windows.values()), context), chunk)


def _token_bytes(block: Any, ranks: int) -> int:
    try:
        heads = block.k_proj.out_features // block.head_dim
        return 2 * (block.k_proj.out_features + block.v_proj.out_features) // heads * rank_heads(heads, ranks)[1]
    except AttributeError:
        raise OscarError(_UNKNOWN) from None


def _slot_bytes(module: Any) -> int:
    """A short convolution's last inputs at 16 bits, and a delta rule's or a state space's matrices at 32."""
    convolution: Any = getattr(module, "conv1d", getattr(module, "conv", None))
    if not hasattr(module, "layer_idx") or not hasattr(convolution, "kernel_size"):
        return 0
    matrices = getattr(module, "value_dim", 0) * getattr(module, "head_k_dim", 0)
    matrices += getattr(module, "qkv_dim", 0) * getattr(module, "head_dim", 0)  # Kimi's delta rule
    matrices += getattr(module, "intermediate_size", 0) * getattr(module, "ssm_state_size", 0)
    return 2 * convolution.in_channels * (convolution.kernel_size[0] - 1) + 4 * matrices
