"""Random draft models, and what speculation must give on any device."""

import json

import torch
from safetensors.torch import load_file, save_file

from oscar_kv.models import cache_argument
from tests.tiny_models import save_tiny_model, tiny_model


def save_eagle3(folder, target):
    """A one-layer draft for a model with the config `target`."""
    hidden, size, wide = target.hidden_size, target.head_dim, 64
    queries, keys = target.num_attention_heads * size, target.num_key_value_heads * size
    shapes = {"fc": (hidden, 3 * hidden), "midlayer.self_attn.o_proj": (hidden, queries)}
    shapes |= {f"midlayer.self_attn.{x}_proj": (n, 2 * hidden) for x, n in (("q", queries), ("k", keys), ("v", keys))}
    shapes |= {f"midlayer.mlp.{x}_proj": (wide, hidden) for x in ("gate", "up")}
    shapes |= {"midlayer.mlp.down_proj": (hidden, wide)}
    draw = torch.Generator().manual_seed(0)
    folder.mkdir()
    weights = {f"{name}.weight": 0.02 * torch.randn(shape, generator=draw) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    own = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "intermediate_size": wide}
    own |= {"tie_word_embeddings": False, "draft_vocab_size": None}
    (folder / "config.json").write_text(json.dumps(json.loads(target.to_json_string()) | own))
    return folder


def save_with_mtp(folder, **config):
    """A two-layer GLM whose checkpoint has a third layer that drafts."""
    name = save_tiny_model(folder, "glm4_moe", num_nextn_predict_layers=1, **config)
    weights, hidden = load_file(folder / "model.safetensors"), tiny_model("glm4_moe", **config).config.hidden_size
    third = {key.replace(".1.", ".2.", 1): value.clone() for key, value in weights.items() if "layers.1." in key}
    third |= {f"model.layers.2.{norm}.weight": torch.ones(hidden) for norm in ("enorm", "hnorm", "shared_head.norm")}
    third["model.layers.2.eh_proj.weight"] = torch.eye(hidden).repeat(1, 2)
    save_file(weights | third, folder / "model.safetensors", {"format": "pt"})
    return name


@torch.no_grad()
def forced(model, cache, prompt, tokens):
    """The log-probabilities [tokens, vocabulary] that lead to each of `tokens`. Without a cache they are exact."""
    ids = torch.tensor([prompt + tokens[:-1]], device=model.device)
    own = {} if cache is None else cache_argument(model, cache)
    return model(ids, logits_to_keep=len(tokens), **own).logits[0].float().log_softmax(-1).cpu()


def shortfall(model, prompt, answer):
    """How far the answer's worst token is below the exact model's best. It is zero for plain greedy decoding."""
    exact = forced(model, None, prompt, answer.tokens)
    return float((exact.amax(1) - exact[range(len(exact)), answer.tokens]).max())


def top_kl(exact, ids, logprobs):
    """KL from `exact`, over the tokens `ids` and all others as one."""
    ours, theirs = (
        torch.cat([top, 1 - top.sum(1, keepdim=True)], 1).clamp_min(1e-9)
        for top in (logprobs.double().exp(), exact.gather(1, ids).double().exp())
    )
    return float((theirs * (theirs / ours).log()).sum(1).mean())
