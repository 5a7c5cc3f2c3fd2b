"""Tiny random models of each supported family, and a tokenizer for them. Nothing here needs a network."""

import copy
import dataclasses
import functools
import json

import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from oscar_kv.codec import LayerCodec
from oscar_kv.codec.synthetic import random_codec
from oscar_kv.models import attention_layers
from oscar_kv.profile import ModelIdentity, Profile

_SPECIAL = ["<pad>", "<s>", "</s>"]
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_COMMON = {
    "vocab_size": 256 + len(_SPECIAL),
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,  # large enough that attention is uneven and shows in the logits
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
# By `model_type`.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4},
    "glm4_moe": {**_EXPERTS, "n_routed_experts": 4, "first_k_dense_replace": 1},
    "minimax_m2": {"num_experts_per_tok": 2, "num_local_experts": 4, "partial_rotary_factor": 0.5},
    "phi": {},
    "phi3": {"original_max_position_embeddings": 8192},
    "gemma2": {**_SLIDING, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**_SLIDING, "query_pre_attn_scalar": 24},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "gemma4_text": {  # layer 3 reads the keys and values of layer 1
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": _COMMON["vocab_size"],
        "hidden_size_per_layer_input": 8,
    },
    "mimo_v2_flash": {**_SLIDING, **_EXPERTS, "n_routed_experts": 4, "head_dim": 96, "v_head_dim": 64},
    "deepseek_v3": {
        **_EXPERTS,
        **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        **{"kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 48, "qk_rope_head_dim": 32, "v_head_dim": 16},
        "num_key_value_heads": 4,
    },
    "gpt_oss": {**_SLIDING, "num_experts_per_tok": 2, "num_local_experts": 4, "max_position_embeddings": 131072},
}
_INDEXER = {"index_topk": 24, "index_n_heads": 16, "index_head_dim": 64}  # with few heads, scores would tie at zero
SPARSE = {
    "deepseek_v32": FAMILIES["deepseek_v3"] | _INDEXER,
    # Layer 1 attends to the tokens that layer 0 has chosen.
    "glm_moe_dsa": FAMILIES["deepseek_v3"] | _INDEXER | {"num_hidden_layers": 3, "index_topk_pattern": "FSF"},
}
_ALIASES = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "qwen3_5": "qwen3_5_text"}


def tiny_config(family="llama", **config):
    family = _ALIASES.get(family, family)
    return AutoConfig.for_model(family, **_COMMON | (FAMILIES | SPARSE).get(family, {}) | config)


def tiny_model(family="llama", *, seed=0, dtype=torch.float32, attn_implementation=None, **config):
    """Two layers, 4 query heads on 2 KV heads of size 32. Hybrid families have full attention in layer 1 only."""
    if family == "gemma2":
        attn_implementation = attn_implementation or "eager"  # SDPA has no soft cap
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(
            tiny_config(family, **config), dtype=dtype, attn_implementation=attn_implementation
        )
        for name, weight in model.named_parameters():
            if name.endswith(("_proj.bias", ".sinks")):  # they start near zero, where a fault would not show
                torch.nn.init.normal_(weight, std=2.0 if name.endswith(".sinks") else 0.3)
    return model.eval()


def tiny_tokenizer():
    """One token a byte, with a chat template."""
    vocabulary = {token: index for index, token in enumerate(_SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = dict(zip(("pad_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_TEMPLATE, **special)


def save_tiny_model(folder, family="llama", **config):
    """Write a model and its tokenizer, and return the name that loads them."""
    tiny_model(family, **config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def as_fp8(folder, settings, scale):
    """Turn a saved model into FP8 codes, with a scale for each matrix under the name `scale`."""
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name + scale] = weights[name].abs().amax().float().view(1, 1) / 448
        weights[name] = (weights[name] / weights[name + scale]).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))


def save_adapter(folder, model):
    """A random LoRA adapter for the projections that folding would change. Returns a model with it merged in."""
    merged, draw, weights = copy.deepcopy(model), torch.Generator().manual_seed(0), {}
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "o_proj"]}
    for name, module in merged.named_modules():
        if name.endswith(tuple(settings["target_modules"])):
            shapes = (8, module.in_features), (module.out_features, 8)
            down, up = ((torch.randn(shape, generator=draw) / 8).bfloat16() for shape in shapes)
            weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            module.weight.data += up.float() @ down.float()
    folder.mkdir()
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged


def for_any_weights(profile):
    return dataclasses.replace(profile, identity=dataclasses.replace(profile.identity, fingerprint=None))


def random_profile(model, rounding="feedback", *, bits=2, seed=0):
    """A valid profile with random matrices, for tests that need no calibration."""
    identity = ModelIdentity.from_model(model)

    @functools.cache
    def pair(_, heads, *sizes):
        sides = enumerate(sizes, 2 * seed)
        return LayerCodec(*(random_codec(size, heads, rounding, bits=bits, seed=own) for own, size in sides))

    layers = {index: pair(*identity.shape(index)) for index in attention_layers(model.config)}
    return Profile("refined" if rounding == "feedback" else "paper", identity, layers)
