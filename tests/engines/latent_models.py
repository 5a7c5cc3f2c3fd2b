"""Tiny random models with latent attention, saved as each family's checkpoints are."""

import dataclasses
import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.engines.sglang import families, vision
from tests.tiny_models import FAMILIES, SPARSE, save_tiny_model, tiny_config, tiny_tokenizer

_SIZES = FAMILIES["deepseek_v3"] | {"n_shared_experts": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 512}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
_GREEDY = {"topk_method": "greedy", "scoring_func": "softmax", "moe_layer_freq": 1}
# transformers' type, and the config. V2's rotary pairs stay side by side in transformers, and the others' do not.
LATENT = {
    "deepseek_v2": ("deepseek_v2", _SIZES | _GREEDY | {"q_lora_rank": None, "rope_parameters": _YARN}),
    "deepseek_v3": ("deepseek_v3", _SIZES | _ROUTING | {"rope_parameters": _YARN}),
    "kimi_k2": ("deepseek_v3", _SIZES | _ROUTING | {"rope_parameters": _YARN | {"beta_fast": 1.0}}),
    "glm4_moe_lite": ("glm4_moe_lite", _SIZES | {"topk_method": "noaux_tc", "v_head_dim": 80}),
}
_ATTENTION = {name: size for name, size in _SIZES.items() if name.endswith(("_rank", "_dim", "_heads"))}
_LONGCAT = {"num_layers": 1, "ffn_hidden_size": 64, "expert_ffn_hidden_size": 32, "n_routed_experts": 4, "moe_topk": 2}
_LONGCAT |= {"zero_expert_num": 0, "zero_expert_type": None, "mla_scale_q_lora": True, "mla_scale_kv_lora": True}
_LONGCAT |= {"rope_parameters": _YARN}  # SGLang cannot build it without a scaled RoPE
_MINICPM = {"scale_emb": 2, "dim_model_base": 64, "tie_word_embeddings": False}
_MINICPM["rms_norm_eps"] = 1e-6  # which transformers gives the latent's norm, where the servers read the config
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8192, "factor": 1.0}
LONG_ROPE |= {f"{reach}_factor": [1 + pair / 4 for pair in range(16)] for reach in ("short", "long")}  # as in MiniCPM3
OTHERS = {"longcat_flash": ("longcat_flash", _ATTENTION | _LONGCAT), "minicpm3": ("minicpm3", _ATTENTION | _MINICPM)}
# vLLM takes only the released sizes of its latent. Queries grow with their position from the 128th on.
_MISTRAL = _SIZES | {"kv_lora_rank": 256, "qk_rope_head_dim": 64, "head_dim": 48 + 64}
_MISTRAL["rope_parameters"] = _YARN | {"original_max_position_embeddings": 128, "llama_4_scaling_beta": 0.1}
_SPARSE = {
    name: (name, own | _ROUTING | {"n_shared_experts": 1, "index_head_dim": 128}) for name, own in SPARSE.items()
}
_SPARSE["deepseek_v32"][1]["rope_parameters"] = _YARN
# DeepSeek-V2-Lite's attention, with no experts.
FULL_SIZE = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64, "v_head_dim": 128}
FULL_SIZE |= {"num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 3, "q_lora_rank": 128}
FULL_SIZE |= {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}


def save_latent(folder, family, mtp=False, **more):
    """With `mtp`, the checkpoint has one more layer that drafts."""
    if family == "kimi_k25":
        return _save_wrapper(folder, LATENT["kimi_k2"][1] | more)
    if family == "mistral4":
        vision.save_wrapper(folder, "mistral3", family, **_MISTRAL | more)
        return str(folder)
    if family == "kimi_linear":
        return _save_kimi_linear(folder)
    kind, config = (LATENT | OTHERS | _SPARSE)[family]
    name = save_tiny_model(folder, kind, **config | more | {"num_nextn_predict_layers": int(mtp)})
    fields = _respell(folder, model_type=family)
    if family in ("kimi_k2", "longcat_flash"):  # as their configs spell RoPE
        scaling = dict(fields.pop("rope_parameters"))
        fields |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
        scaling["type"] = scaling.pop("rope_type")
        (folder / "config.json").write_text(json.dumps(fields))
    if mtp:
        weights, hidden = load_file(folder / "model.safetensors"), fields["hidden_size"]
        last = f"model.layers.{fields['num_hidden_layers'] - 1}."
        own = {key.removeprefix(last): value for key, value in weights.items() if key.startswith(last)}
        own |= {f"{norm}.weight": torch.ones(hidden) for norm in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj.weight"] = torch.eye(hidden).repeat(1, 2)
        drafter = {f"model.layers.{fields['num_hidden_layers']}.{key}": value.clone() for key, value in own.items()}
        save_file(weights | drafter, folder / "model.safetensors", {"format": "pt"})
    return name


def _respell(folder, **changes):
    fields = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(fields))
    return fields


def _save_kimi_linear(folder):
    """The released config has no lists of layer types, and a RoPE that the model never applies."""
    own = families.FAMILIES["kimi_linear"]
    linear = own.config["linear_attn_config"] | {"head_dim": 16, "num_heads": 2}  # a state fits a block of 128 tokens
    families.save(dataclasses.replace(own, config=own.config | {"linear_attn_config": linear}), folder)
    fields = _respell(folder, rope_theta=1e4, rope_scaling=None)
    del fields["layer_types"], fields["mlp_layer_types"]
    (folder / "config.json").write_text(json.dumps(fields))
    return str(folder)


def _save_wrapper(folder, text):
    """Kimi-K2.5 has a vision tower around Kimi-K2. transformers and SGLang each have their own names for its sizes."""
    tower = {"num_attention_heads": 2, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    tower |= {f"vt_{name}": size for name, size in tower.items()} | {"mm_hidden_size": 32, "text_hidden_size": 64}
    parts = {
        "text_config": tiny_config("deepseek_v3", architectures=["DeepseekV3ForCausalLM"], **text).to_dict(),
        "vision_config": tower,
    }
    config = AutoConfig.for_model("kimi_k25", **parts, projection_hidden_size=32, tie_word_embeddings=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    weights = load_file(path := folder / "model.safetensors")  # the servers know only the released checkpoints' names
    names = {
        key: re.sub(r"^model\.|encoder\.(?=patch)", "", key).replace("model.blocks.", "model.layers.")
        for key in weights
    }
    save_file({names[key]: value.clone() for key, value in weights.items()}, path, {"format": "pt"})
    tiny_tokenizer().save_pretrained(folder)
    _respell(folder, architectures=["KimiK25ForConditionalGeneration"])
    processors = {f"{kind}_processor_type": f"Kimi_K25{kind.title()}Processor" for kind in ("image", "video")}
    (folder / "preprocessor_config.json").write_text(json.dumps(processors))
    return str(folder)
