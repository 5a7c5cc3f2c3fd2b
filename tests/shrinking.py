"""Any of transformers' model types at a tiny size, made from its default config. The heads keep their real size."""

import torch
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from oscar_kv.models import model_class

MODEL_TYPES = sorted(
    {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
)
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")
_WIDTHS = ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim", "word_embed_proj_dim", "embedding_size")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "encoder_attention_heads")
_AT_MOST = {
    512: "vocab_size vocab_size_per_layer_input shape_vocab_size num_embeddings",
    64: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim dff "
    "n_inner ffn_hidden_size intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size dim_ff "
    "moe_shared_expert_intermediate_size alignment_intermediate_size projector_hidden_size image_token_embed_dim",
    16: "sliding_window attention_chunk_size linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group num_expert_groups pad_token_id bos_token_id eos_token_id",
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
# What a type's defaults leave unset, or set to a model without full attention.
_MENDS = {
    "bloom": {"n_head": 2},
    "chameleon": {"vocabulary_map": {"<image>": 5}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * 32},
    "deepseek_v2": _EXPERTS,
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {**_EXPERTS, "n_routed_experts": 4, "n_shared_experts": 1},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "glm4_moe": {"head_dim": 128},
    "glm4v_text": {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}},
    "glm4v_moe_text": {"head_dim": 128},
    "granite4_vision": {"deepstack_layer_map": [], "downsample_rate": "1/2"},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "molmo2": {"adapter_config": {"vision_feature_layer": [0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [0]}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 400},
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 400},
    "step3p5": {"sliding_window": 16},
    "xmod": {"default_language": "en_XX"},
    "hrm_text": {"num_hidden_layers": 1, "H_cycles": 1},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128, "rope_parameters": _ROPE | {"mrope_section": [16] * 4}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "ministral": {"head_dim": 128, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": None},
    "nemotron": {"num_key_value_heads": 8},
}


def default_config(model_type):
    config = AutoConfig.for_model(model_type, **_MENDS.get(model_type, {}))
    if (text := getattr(config, "text_config", None)) is not None and text.model_type in _MENDS:
        config.text_config = default_config(text.model_type)
    return config


def shrunk(config, width=None):
    """`width` is that of the text model, which towers for images and sound project to."""
    text = config.get_text_config(decoder=True)
    fields = _shrink(config.to_dict(), deep=width is None)
    width = width or (shrunk(text).hidden_size if text is not config else None)
    fields |= {"out_hidden_size": width} if width and "out_hidden_size" in fields else {}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            fields[name] = shrunk(part, None if part is text else width).to_dict()
    return type(config).from_dict(fields)


def random_model(config):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return model_class(config).from_config(config, dtype=torch.float32).eval()


def _shrink(fields, deep):
    """A text model keeps as few of its first layers as show every kind."""

    def first(names):
        return next((fields[name] for name in names if isinstance(fields.get(name), int)), 0)

    def assign(names, value):
        fields.update({name: value for name in names if isinstance(fields.get(name), int)})

    depth, width, heads = first(_DEPTHS), first(_WIDTHS), first(_HEADS)
    window = fields.get("sliding_window")
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and len(value) == depth > 8}
    kinds = lists.get("layer_types") or lists.get("layers_block_type") or ()
    kept = depth if depth <= 8 else max([2 if deep else 1, *(kinds.index(kind) + 1 for kind in kinds)])
    if fields.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"], kept = kept, 2 * kept
    fields |= {name: value[:kept] for name, value in lists.items()}
    assign(_DEPTHS, kept)
    if width and heads:
        shared = first(["num_key_value_heads"]) not in (0, heads)
        assign(_HEADS, count := 4 if shared else 2)
        assign(["num_key_value_heads"], min(2, first(["num_key_value_heads"])))
        assign(_WIDTHS, count * (width // heads))
        if "mamba_n_heads" in fields:
            fields |= {"mamba_n_heads": 8, "mamba_d_head": "auto", "mamba_chunk_size": 16, "mamba_d_state": 16}
    for most, names in _AT_MOST.items():
        for name in names.split():
            if isinstance(value := fields.get(name), int):
                fields[name] = min(value, most)
            elif name.endswith("size") and isinstance(value, list):
                fields[name] = [min(item, most) for item in value]
    if fields.get("sliding_window") and not fields.get("layer_types"):
        fields["sliding_window"] = window  # it may stand for no window at all
    if layers := fields.get("per_layer_config"):
        fields["per_layer_config"] = {index: own for index, own in layers.items() if int(index) < kept}
    return fields
