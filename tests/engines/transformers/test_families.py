"""Each supported family through calibration and generation, and the models that are refused."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import oscar_kv
from oscar_kv import OscarCache, OscarError
from oscar_kv.engines.transformers.layer import PackedLayer
from oscar_kv.models import attention_layers, cache_argument
from tests.engines.transformers.support import (
    CPU,
    GPU,
    Reference,
    assert_follows_reference,
    both_paths,
    error,
    forward,
    generate,
    tokens,
)
from tests.tiny_models import FAMILIES, random_profile, tiny_config, tiny_model, tiny_tokenizer

_HYBRID = {"gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "mimo_v2_flash", "qwen3_5_text"}


def _calibrate(model, **settings):
    return oscar_kv.calibrate(model, tiny_tokenizer(), tokens=1024, **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_calibration_and_generation(family):
    model = tiny_model(family)
    profile, native = _calibrate(model), DynamicCache(config=model.config)
    assert list(profile.layers) == ([1] if family in _HYBRID else [0, 1])

    cache = OscarCache(model, profile, sink=4, recent=8)
    for index, layer in enumerate(cache.layers):
        assert type(layer) is (PackedLayer if index in profile.layers else type(native.layers[index]))
    chunks = tokens(92).split([70, 1, 20, 1])
    assert_follows_reference(CPU, model, cache, Reference(model, profile, 4, 8), chunks)
    cache.reset()
    assert_follows_reference(CPU, model, cache, Reference(model, profile, 4, 8), chunks[:2])

    mask = (torch.arange(30) >= torch.tensor([[0], [11]])).long()
    found, expected = (
        generate(model, each, tokens(2, 30), 5, attention_mask=mask, num_beams=2, output_logits=True)
        for each in (OscarCache(model, profile), native)
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < CPU.tolerance


@both_paths
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_soft_caps_and_learned_sinks_are_honoured(path, family):
    # With every expert chosen, rounding cannot change the routing.
    model = path.model(family, **({"num_local_experts": 2} if family == "gpt_oss" else {}))
    attention, profile = model.model.layers[1].self_attn, random_profile(model)
    if family == "gpt_oss":
        attention.sinks.data += 6  # enough to take weight from hundreds of tokens
    cache, chunks = OscarCache(model, profile), tokens(422).split([400, 1, 20, 1])
    assert_follows_reference(path, model, cache, Reference(model, profile), chunks)

    honoured = forward(model, None, chunks[0][None])
    if family == "gpt_oss":
        attention.sinks.data.fill_(-100)
    else:
        attention.attn_logit_softcapping = None
    assert error(forward(model, None, chunks[0][None]), honoured) > 2 * GPU.tolerance


@both_paths
@pytest.mark.parametrize("norm", [600, 900])
def test_a_large_key_bias_at_most_doubles_the_error(path, norm):
    """As in Qwen2.5: the bias sits on a few slowly turning channels, over unit noise."""
    errors = []
    for bias in (0, norm):
        rope = {"rope_type": "default", "rope_theta": 1e6}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 2} if path is CPU else {}
        shape = {"head_dim": 128, "hidden_size": 256, "initializer_range": 1 / 16, **heads}
        model = path.model("qwen2", num_hidden_layers=1, rope_parameters=rope, **shape)
        attention, outputs = model.model.layers[0].self_attn, []
        attention.k_proj.bias.data.zero_().view(-1, 128)[:, [62, 63, 126, 127]] = bias / 2
        profile = _calibrate(model)
        attention.o_proj.register_forward_pre_hook(lambda module, args, outputs=outputs: outputs.append(args[0]))
        for cache in (OscarCache(model, profile), DynamicCache(config=model.config)):
            for chunk in tokens(1, 1056).split(1024, 1):
                forward(model, cache, chunk)
        errors.append(error(outputs[1], outputs[3]))
    assert 0 < errors[1] < 2 * errors[0]


def test_shared_layers_may_ask_for_the_last_tokens_only():
    model, ids = tiny_model("gemma4", sliding_window=512), tokens(1, 40)
    with torch.no_grad():
        found = model(ids, logits_to_keep=5, **cache_argument(model, OscarCache(model, random_profile(model)))).logits
    assert error(found, forward(model, None, ids)[:, -5:]) < CPU.tolerance


def test_shapes_without_gpu_kernels_are_refused_before_calibration(monkeypatch):
    model = tiny_model("mimo_v2_flash", head_dim=48)
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    with pytest.raises(OscarError, match="keys of size 48 with values of size 64"):
        oscar_kv.enable(model)


@pytest.mark.parametrize("kinds", [{}, {"layer_types": ["full_attention"] * 2}])
def test_a_window_that_never_slides_is_packed(kinds):
    model = tiny_model("phi3", sliding_window=10_000, **kinds)
    profile = random_profile(model)
    cache = OscarCache(model, profile)
    assert list(profile.layers) == [0, 1]
    for chunk, native in zip(tokens(1, 41).split(40, 1), [DynamicCache(config=model.config)] * 2, strict=True):
        assert error(forward(model, cache, chunk), forward(model, native, chunk)) < CPU.tolerance
    with pytest.raises(OscarError, match="past the model's window"):
        forward(model, cache, tokens(1, 10_000))


@pytest.mark.parametrize(("prompt", "chunk"), [(30, None), (50, None), (90, 64)])
def test_phi3_stays_on_the_packed_cache_past_its_rope_switch(prompt, chunk):
    """Past 32 tokens here, its `generate` swaps whatever cache it has for a new native one."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    model = tiny_model("phi3", hidden_size=128, original_max_position_embeddings=32, rope_parameters=rope)
    profile = random_profile(model)
    OscarCache(model, profile)
    model = copy.deepcopy(model)
    cache = OscarCache(model, profile)
    result = generate(model, cache, tokens(1, prompt), 6, prefill_chunk_size=chunk, output_logits=True)
    assert cache.get_seq_length() == prompt + 5
    assert error(result.logits[-1], forward(model, None, result.sequences[:, :-1])[:, -1]) < CPU.tolerance


def test_a_multimodal_model_takes_text_and_refuses_image_masks():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_config("gemma3").to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model, ids = AutoModelForCausalLM.from_config(config).eval(), tokens(1, 30)
    profile, types = _calibrate(model), torch.zeros_like(ids)
    with torch.no_grad():
        found, expected = (
            model(ids, token_type_ids=types, **cache_argument(model, cache)).logits
            for cache in (OscarCache(model, profile), None)
        )
        assert error(found, expected) < CPU.tolerance
        types[0, 5:9] = 1
        with pytest.raises(OscarError, match="not causal"):
            model(ids, token_type_ids=types, **cache_argument(model, OscarCache(model, profile)))


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("deepseek_v4", "compressed.attention"),
        ("t5", "encoder-decoder"),
        ("mistral", "no full-attention layer"),  # its first release slides in every layer
        ("mamba", "no attention layers"),
        ("falcon_h1", "a linear state and full attention in one layer"),
    ],
)
def test_unsupported_architectures_are_refused(family, message):
    with pytest.raises(OscarError, match=message):
        attention_layers(AutoConfig.for_model(family))


def test_a_model_with_attention_of_its_own_is_refused():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", vocab_size=259, hidden_size=64, n_head=2))
    with pytest.raises(OscarError, match="attention interface"):
        OscarCache(model, random_profile(model))
