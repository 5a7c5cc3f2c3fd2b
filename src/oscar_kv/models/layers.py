"""Which of a model's layers the cache packs, and the shapes that it refuses."""

from typing import Any

from oscar_kv.errors import OscarError

_SHAPES = {"head_dim", "num_attention_heads", "num_key_value_heads"}


def attention_layers(config: Any) -> list[int]:
    """The layers whose cache grows with the context. Sliding and linear layers are not among them."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    text, name = config.get_text_config(decoder=True), config.name_or_path or f"This {config.model_type} model"
    instead = "Use a decoder-only model with multi-head or grouped-query attention."
    if getattr(config, "is_encoder_decoder", False):
        raise OscarError(f"{name} is an encoder-decoder model, which is not supported. {instead}")
    if getattr(text, "kv_lora_rank", None):
        raise OscarError(f"{name} uses multi-head latent attention (MLA), which is not supported. {instead}")
    if getattr(text, "num_kv_shared_layers", None) or "reuse" in (getattr(text, "kv_sharing_modes", None) or ()):
        raise OscarError(f"{name} shares keys and values between layers, which is not supported. {instead}")
    if _SHAPES & set(getattr(text, "per_layer_attributes", None) or ()):
        raise OscarError(f"{name} has layers with different attention shapes, which is not supported. {instead}")
    if not getattr(text, "num_attention_heads", None):
        raise OscarError(f"{name} has no attention layers, so it has no KV cache. {instead}")
    window, limit = getattr(text, "sliding_window", None), getattr(text, "max_position_embeddings", None)
    if window and limit and window >= limit and not getattr(text, "layer_types", None):
        return list(range(text.num_hidden_layers))  # as in Phi-4-mini, whose window never slides
    layers = [index for index, layer in enumerate(DynamicCache(config=config).layers) if type(layer) is DynamicLayer]
    if not layers:
        raise OscarError(f"{name} has no plain full-attention layer, so there is nothing to pack. Use its stock cache.")
    return layers
