"""A tiny random model of each family in a real server, and the same steps again through transformers' caches."""

import collections
import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from tests.engines.sglang import vision
from tests.engines.sglang.servers import LEAK_CHECKS, SERVER, folded, random_tokens, running, server_cache, two_ranks
from tests.tiny_models import random_profile, tiny_model, tiny_tokenizer

_SLIDING = {"sliding_window": 80, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
_LINEAR = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "full_attention_interval": 2,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 32),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,  # at this ratio SGLang splits their projections without a GPU kernel
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_KIMI = {"num_hidden_layers": 4, "first_k_dense_replace": 4, "num_key_value_heads": 4, "mla_use_nope": True}
_KIMI |= {"kv_lora_rank": 128, "qk_nope_head_dim": 48, "qk_rope_head_dim": 32, "v_head_dim": 16}
_KIMI["linear_attn_config"] = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "head_dim": 32, "num_heads": 4}
_KIMI["linear_attn_config"]["short_conv_kernel_size"] = 4
_CHUNKED = {"num_hidden_layers": 4, "attention_chunk_size": 96, "floor_scale": 128, "use_qk_norm": False}
_CHUNKED |= {"intermediate_size_mlp": 64, "interleave_moe_layer_step": 5}  # SGLang runs its experts only on GPUs
_MROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [6, 5, 5],
        "mrope_interleaved": True,
    }
}
_MIMO = {  # as the released checkpoint spells them, which is what SGLang reads
    "hybrid_layer_pattern": [1, 0] * 2,
    "moe_layer_freq": [0, 1, 1, 1],
    "sliding_window_size": 79,
    "attention_chunk_size": 79,  # which means nothing
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 192,
    "head_dim": 192,
    "swa_v_head_dim": 128,
    "v_head_dim": 128,
    "add_swa_attention_sink_bias": True,
    "layernorm_epsilon": 1e-5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "partial_rotary_factor": 0.334,
    "rope_theta": 5e6,
    "swa_rope_theta": 1e4,
}


@dataclass(frozen=True)
class Family:
    kind: str  # transformers' `model_type`
    modules: str  # of SGLang's models, beside those in few_models
    config: dict = field(default_factory=dict)
    folded: bool = True
    states: str | None = None  # what keeps its stock state
    flags: tuple = ()
    variables: dict = field(default_factory=dict)
    wrapper: str | None = None
    images: str | None = None  # "served" or "refused"
    released: dict | None = None  # what a released checkpoint's config has in place of `rope_parameters`
    shift: int = 0  # SGLang adds it to all positions, which turns the keys and so changes their codes


def _override(**fields):
    """For SGLang alone, whose MiMo-V2 cannot read the RoPE of transformers' own config class."""
    return "--json-model-override-args", json.dumps(fields)


FAMILIES = {
    "smollm3": Family("smollm3", "transformers", {"no_rope_layers": [1, 0]}),
    "olmo2": Family("olmo2", "olmo2", {"hidden_size": 128}),
    "olmo": Family("olmo", "olmo", {"hidden_size": 128, "clip_qkv": 8.0, "num_key_value_heads": 4}, folded=False),
    "phi": Family("phi", "phi", {"hidden_size": 128, "intermediate_size": 512, "num_key_value_heads": 4}),
    "phi3": Family("phi3", "", {"hidden_size": 128}),
    "granite": Family("granite", "granite", {"attention_multiplier": 0.25, "residual_multiplier": 0.7}),
    "ministral3": Family("ministral3", "ministral3"),
    "ministral": Family("ministral", "transformers", _SLIDING, states="sliding"),
    "qwen3_5": Family("qwen3_5", "qwen3_5_text", _LINEAR, folded=False, states="recurrent"),
    "qwen3_5_on_two": Family("qwen3_5", "qwen3_5_text", _LINEAR, False, "recurrent", ("--tp-size", 2), two_ranks()),
    "qwen3_next": Family(
        "qwen3_next",
        "qwen3_next",
        _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 32},
        folded=False,
        states="recurrent",
    ),
    "kimi_linear": Family("kimi_linear", "kimi_linear", _KIMI, folded=False, states="recurrent"),
    "gpt_oss": Family("gpt_oss", "gpt_oss", _SLIDING, states="sliding"),
    "gpt_oss_triton": Family("gpt_oss", "gpt_oss", _SLIDING, states="sliding", variables={"TRITON_INTERPRET": 1}),
    "gpt_oss_on_two": Family(
        "gpt_oss", "gpt_oss", _SLIDING, states="sliding", flags=("--tp-size", 2), variables=two_ranks()
    ),
    "gemma2": Family("gemma2", "gemma2", _SLIDING | {"hidden_act": "gelu_pytorch_tanh"}, states="sliding"),
    "gemma3": Family("gemma3", "gemma3_causal", _SLIDING, states="sliding"),
    "olmo3": Family(
        "olmo3",
        "olmo2",
        _SLIDING | {"hidden_size": 128},
        states="sliding",
        released={"rope_theta": 5e5},
    ),
    "gemma4": Family(
        "gemma4",
        "gemma4_causal",
        _SLIDING | {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0},
        folded=False,
        states="sliding",
    ),
    "mimo_v2": Family(
        "mimo_v2_flash",
        "mimo_v2",
        _SLIDING | _MIMO,
        folded=False,
        states="sliding",
        flags=_override(rope_parameters=None),
    ),
    "llama4": Family("llama4_text", "mllama4", _CHUNKED, states="chunked", wrapper="llama4"),
    "qwen3_vl": Family("qwen3_vl_text", "qwen3_vl", _MROPE, wrapper="qwen3_vl", images="served"),
    "qwen3_5_vl": Family(
        "qwen3_5",
        "qwen3_5",
        _LINEAR | _MROPE | {"head_dim": 128},
        False,
        "recurrent",
        wrapper="qwen3_5",
        images="served",
    ),
    "mistral3": Family("mistral", "mistral", wrapper="mistral3", images="served"),
    "gemma3_vl": Family(
        "gemma3",
        "gemma3_mm",
        _SLIDING,
        states="sliding",
        flags=("--enable-multimodal",),
        wrapper="gemma3",
        images="refused",
        shift=1,
    ),
}


def save(family, folder):
    """Returns the model that the files hold."""
    if family.wrapper:
        return vision.save_wrapper(folder, family.wrapper, family.kind, **family.config)
    model = tiny_model(family.kind, **family.config)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    if family.kind == "kimi_linear":  # transformers saves its dense layers under the experts' name
        weights = load_file(path := folder / "model.safetensors")
        save_file({key.replace("block_sparse_moe", "mlp"): weights[key] for key in weights}, path, {"format": "pt"})
    if family.released is not None:
        fields = json.loads((path := folder / "config.json").read_text()) | family.released
        del fields["rope_parameters"]
        path.write_text(json.dumps(fields))
    return model


def serve(family, folder, flags=SERVER, converse=None, **variables):
    """SGLang checks for leaks at every step."""
    model = save(family, folder / "model")
    (profile := random_profile(model)).save(folder / "profile")
    variables |= LEAK_CHECKS
    variables = {"SGLANG_TEST_RETRACT": 1, "SGLANG_TEST_RETRACT_INTERVAL": 5} | variables
    variables |= {"TEST_MODELS": family.modules, "TEST_STEPS": folder / "steps", "OSCAR_KV_PROFILE": folder / "profile"}
    if family.states == "recurrent" and "cpu" in flags:
        variables = {"TEST_RECURRENT": 1, "SGLANG_MAMBA_CONV_DTYPE": "float32"} | variables
    launcher = "tests.engines.sglang.stand_ins" if "cpu" in flags else "sglang.launch_server"  # CUDA cannot be forked
    command = [launcher, "--model-path", folder / "model", "--kv-cache-dtype", "int2", *flags]
    command += ["--max-total-tokens", 32768, "--max-running-requests", 4, *family.flags]
    turns, refusal = {}, None
    with running(command, folder, **variables | family.variables) as server:

        def ask(name, prompt, count, fields=None, image=None):
            answer = server.generate(prompt, count, rid=name, **fields or {})
            turns[name] = SimpleNamespace(prompt=prompt, answer=answer, image=image)
            return prompt + answer.tokens

        (converse or _converse)(ask)
        if family.images == "served":
            for name, seed in (("image", 1), ("other image", 2), ("other image again", 2)):
                prompt, *rest = vision.picture(family.wrapper, seed)
                ask(name, prompt, 8, *rest)
        elif family.images:
            refusal = server.http.post("/generate", json=vision.picture(family.wrapper, 1)[1])
        assert server.process.poll() is None and "hit an exception" not in server.log, server.log[-6000:]
        log = server.log
    steps = collections.defaultdict(lambda: collections.defaultdict(list))
    given = collections.defaultdict(dict)
    for name, life, *numbers in (line.rsplit(None, 4) for line in (folder / "steps").read_text().splitlines()):
        start, end, length = map(int, numbers)
        steps[name][life].append((start, end))
        given[name].setdefault(life, length)
    for name, turn in turns.items():
        turn.lives = list(steps[name].values())  # a retraction ends one
        turn.given = list(given[name].values())  # the tokens that each began with
        turn.pages = {  # by life and step, where TEST_PAGES names the folder
            (number, int(path.name.split()[-1])): torch.load(path, weights_only=True)
            for number, life in enumerate(steps[name])
            for path in folder.glob(f"{name} {life} *")
        }
    model = folded(model, profile) if "values folded" in log else model
    return SimpleNamespace(model=model, profile=profile, turns=turns, log=log, refusal=refusal, shift=family.shift)


def _converse(ask):
    ask("inside", random_tokens(250, seed=1), 8)
    first = ask("outside", random_tokens(690, seed=2), 8)
    ask("between", random_tokens(400, seed=3), 1)  # takes the request slot
    ask("hit", first + random_tokens(30, seed=4), 8)
    ask("hit on an answer", ask("long answer", random_tokens(250, seed=7), 80) + random_tokens(30, seed=8), 8)
    with ThreadPoolExecutor(2) as clients:
        list(clients.map(lambda seed: ask(f"crowded-{seed}", random_tokens(660, seed), 30), (5, 6)))


def replay(served, turn, packed=True, earlier=None, **windows):
    """What transformers gives a turn's answer. A hit is on the first life of `earlier`, or else on its own."""
    model, tokens, found, earlier = served.model, turn.prompt + turn.answer.tokens, {}, earlier or turn

    @torch.no_grad()
    def step(cache, start, end):
        ids = torch.tensor([tokens[start:end]])
        more = turn.image(ids) if turn.image and not start else {}
        if served.shift:
            more["position_ids"] = torch.arange(start, end)[None] + served.shift
        return model(ids, past_key_values=cache, logits_to_keep=1, **more).logits[0, -1].float().log_softmax(-1)

    def up_to(length):
        cache = server_cache(model, served.profile, **windows) if packed else DynamicCache(config=model.config)
        for start, end in earlier.lives[0]:
            if start < length:
                step(cache, start, min(end, length))
        return cache

    for number, life in enumerate(turn.lives):
        cache, known = up_to(hit := life[0][0]), None
        if packed and hit:  # the ring holds nothing of a hit
            sequences, known = cache._packed.layout.sequences, up_to(len(earlier.prompt) // 64 * 64)
            sequences[0] = dataclasses.replace(sequences[0], exact_from=hit)
        for start, end in life:
            if packed and (number, start) in turn.pages:
                _take_pages(cache._packed, *turn.pages[number, start])
            scores = step(cache, start, end)
            if end >= turn.given[number]:  # a chunk that ends inside the answer so far gives no token
                found[end] = scores
            if known is not None:
                _share_pages(known._packed, cache._packed, end // 64)
    return torch.stack([found[end][tokens[end]] for end in range(len(turn.prompt), len(tokens))])


def _share_pages(source, target, count):
    """The prefix cache gives a request the pages that it already has, in place of those just computed again."""
    theirs = source.layout.sequences[0].pages[:count].tolist()
    ours = target.layout.sequences[0].pages[: len(theirs)].tolist()
    for index in source.stores:
        target.store(index).pool[ours] = source.store(index).pool[theirs]


def _take_pages(cache, numbers, swapped, pages):
    """Go on from the server's codes. They are ours but for a few that arithmetic in another order has tipped.

    A page that the prefix cache swapped in holds the same tokens, but was computed in other chunks.
    """
    ours = cache.layout.sequences[0].pages[numbers.numpy()].tolist()
    for index, theirs in pages.items():
        alike = (cache.store(index).pool[ours] == theirs).float().mean(1)
        assert (alike > torch.where(swapped, 0.3, 0.95)).all(), (index, numbers, swapped, alike)
        cache.store(index).pool[ours] = theirs


def chosen(in_ci, every=tuple(FAMILIES)):
    """Those that OSCAR_KV_TEST_FAMILIES lists, or all with OSCAR_KV_TEST_LONG=1."""
    usual = every if os.environ.get("OSCAR_KV_TEST_LONG") else in_ci
    return os.environ.get("OSCAR_KV_TEST_FAMILIES", "").split() or usual
