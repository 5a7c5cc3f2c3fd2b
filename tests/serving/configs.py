"""The shapes of a real model, without a network."""

from transformers import AutoConfig

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}


def qwen3_8b(**changes):
    return AutoConfig.for_model("qwen3", **QWEN3_8B | changes)


def qwen3_5_9b():
    """transformers' defaults are this model's: 24 linear layers, 8 full ones, and a vision tower."""
    return AutoConfig.for_model("qwen3_5", text_config={"max_position_embeddings": 262144})


def gpt_oss_120b():
    return AutoConfig.for_model("gpt_oss", quantization_config={"quant_method": "mxfp4"})
