"""What the plugin reads from SGLang's loaded model, and the one change that it makes to it."""

from collections.abc import Mapping
from typing import Any

from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel

from oscar_kv.cache.folding import fold_output_projection, fold_value_projection
from oscar_kv.codec import LayerCodec
from oscar_kv.errors import OscarError
from oscar_kv.profile import ModelIdentity

_SAMPLED_TOKENS = 1024  # by `ModelIdentity.with_weights`


def attention_blocks(model: Any) -> dict[int, Any]:
    """By layer index, the modules that hold `attn`, `qkv_proj` and `o_proj`."""
    found = [module for module in model.modules() if isinstance(getattr(module, "attn", None), RadixAttention)]
    for layer in (block.attn for block in found):
        plain = layer.attn_type == AttentionType.DECODER and not layer.is_cross_attention
        if not plain or layer.sliding_window_size > 0 or layer.v_head_dim != layer.head_dim:
            raise OscarError(
                f"Layer {layer.layer_id} is not plain causal attention, as the 2-bit cache needs in SGLang. "
                "Use another --kv-cache-dtype."
            )
    return {block.attn.layer_id: block for block in found}


def identify(model: Any, config: Any, blocks: Mapping[int, Any]) -> ModelIdentity:
    """With a fingerprint of the weights where this rank can take one. Call it before folding."""
    identity, loading = ModelIdentity.from_config(config), get_model()
    if get_parallel().tp_rank or loading.load_format == "dummy" or loading.is_startup_weight_load_overlap:
        return identity
    projections = {}
    for index, block in blocks.items():
        if _is_plain(qkv := _without_lora(block.qkv_proj)):
            weight, rows = qkv.weight, block.attn.tp_k_head_num * block.attn.head_dim
            projections[index] = weight[-2 * rows :], weight[-rows:]
    # SGLang pads the table. A rank with only part of a very small one has too few rows to sample.
    table, tokens = _without_lora(model.model.embed_tokens), config.vocab_size
    whole = hasattr(table, "weight") and len(table.weight) >= min(tokens, _SAMPLED_TOKENS) and not _is_packed(table)
    return identity.with_weights(table.weight[:tokens] if whole else None, projections)


def _without_lora(module: Any) -> Any:
    return getattr(module, "base_layer", module)


def _is_plain(linear: Any) -> bool:
    return type(linear.quant_method) is UnquantizedLinearMethod and not _is_packed(linear)


def _is_packed(module: Any) -> bool:
    return getattr(module, "use_intel_amx_backend", False)


def why_not_foldable(blocks: Mapping[int, Any]) -> str | None:
    """Folding rewrites the value and output projections in place, so they must be plain and this process's own."""
    if get_lora().enable_lora:
        return "LoRA adapters add to the projections"
    offload = get_exec().offload
    if offload.cpu_offload_gb > 0 or offload.offload_group_size > 0:
        return "weights are offloaded"
    if get_model().is_startup_weight_load_overlap or get_model().weight_cache_mode != "off":
        return "weights are loaded late or shared"
    if not all(_is_plain(block.qkv_proj) and _is_plain(block.o_proj) for block in blocks.values()):
        return "weights are quantized or packed"
    return None


def fold(block: Any, codec: LayerCodec) -> LayerCodec:
    """Move the value rotation into the block's weights, and return the codec that is left."""
    qkv, rows = block.qkv_proj, block.attn.tp_v_head_num * block.attn.head_dim
    for values in (parameter.data[-rows:] for parameter in (qkv.weight, qkv.bias) if parameter is not None):
        values.copy_(fold_value_projection(values, codec.value))
    block.o_proj.weight.data.copy_(fold_output_projection(block.o_proj.weight.data, codec.value))
    return codec.with_folded_values()


def forbid_weight_updates(model: Any) -> None:
    """SGLang answers each request to update the weights with this text."""
    model._derived_weight_cache_error = (
        "The 2-bit cache's profile belongs to the weights that the server started with. Restart it with the new ones."
    )
