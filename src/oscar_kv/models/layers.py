"""Which of a model's layers the cache packs, by their structure, and the structures that it refuses."""

from typing import Any

from oscar_kv.errors import OscarError
from oscar_kv.profile.identity import attention_modules, is_sparse

_INSTEAD = "Use a decoder-only model with multi-head, grouped-query or latent attention."
_COMPRESSED = "has compressed attention, whose cache keeps one pooled entry for several tokens"
_OTHER_INDEX = "has sparse attention that chooses groups of tokens, or not over MLA in every layer"
_INDEXED = {"DynamicCompressedLayer", "DynamicIndexedLayer"}  # the second before transformers 5.27
_GROWING = {  # by a part of the name of transformers' cache layer: why one that grows is not packed
    "WindowCompressed": _COMPRESSED,
    "CACache": _COMPRESSED,  # before transformers 5.27, in DeepSeek-V4's own classes
    "Compressed": _OTHER_INDEX,
    "Indexed": _OTHER_INDEX,
    "AndFull": "keeps a linear state and full attention in one layer",
}


def attention_layers(config: Any) -> list[int]:
    """The layers whose cache grows with the context. Sliding and linear layers and those of `readers` have none."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    text, name = config.get_text_config(decoder=True), config.name_or_path or f"This {config.model_type} model"

    def refusal(reason: str) -> OscarError:
        return OscarError(f"{name} {reason}, which is not supported. {_INSTEAD}")

    varying = getattr(text, "per_layer_attributes", None) or ()
    if getattr(config, "is_encoder_decoder", False):
        raise refusal("is an encoder-decoder model")
    if not getattr(text, "num_hidden_layers", None):
        raise refusal("is not one stack of layers")
    if "num_attention_heads" not in varying and not getattr(text, "num_attention_heads", None):
        raise OscarError(f"{name} has no attention layers, so it has no KV cache. {_INSTEAD}")
    if not (varying or getattr(text, "layer_types", None)):
        window, limit = getattr(text, "sliding_window", None), getattr(text, "max_position_embeddings", None)
        if window and limit and window >= limit:
            return list(range(text.num_hidden_layers))  # as in Phi-4-mini, whose window never slides
    try:
        kinds = [type(layer) for layer in DynamicCache(config=config).layers]
    except KeyError as kind:
        raise refusal(f"has a cache of its own for its {kind} layers") from None
    if (
        {kind.__name__ for kind in kinds} <= _INDEXED
        and is_sparse(config)
        and getattr(text, "index_group_size", 1) == 1
    ):
        return list(range(len(kinds)))
    for part, reason in _GROWING.items():
        if any(part in kind.__name__ for kind in kinds):
            raise refusal(reason)
    if not (layers := [index for index, kind in enumerate(kinds) if kind is DynamicLayer]):
        raise OscarError(f"{name} has no full-attention layer, so there is nothing to pack. Use its native cache.")
    return layers


def indexed_layers(model: Any) -> list[int]:
    """With sparse attention, the layers that keep index keys. The others reuse an earlier layer's choice of tokens."""
    modules = attention_modules(model) if is_sparse(model.config) else {}
    return [index for index, module in modules.items() if getattr(module, "indexer", None) is not None]


def readers(config: Any) -> dict[int, int]:
    """The full-attention layers that have no keys and values of their own, each with the layer whose it reads."""
    text = config.get_text_config(decoder=True)
    if not (count := getattr(text, "num_kv_shared_layers", None)):
        return {}
    full = [index for index, kind in enumerate(text.layer_types) if kind == "full_attention"]
    own = [index for index in full if index < text.num_hidden_layers - count]
    return dict.fromkeys(full[len(own) :], own[-1]) if own else {}
