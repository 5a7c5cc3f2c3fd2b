import dataclasses
import json

import pytest
import torch

from oscar_kv import OscarCache, OscarError, load_profile
from oscar_kv.profile import ModelIdentity
from tests.tiny_models import tiny_config, tiny_model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"family": "qwen3"}, "model_type is llama in the profile and qwen3"),
        ({"num_hidden_layers": 3}, "layer_count is 2 in the profile and 3"),
        ({"num_key_value_heads": 4}, "kv_heads is 2 in the profile and 4"),
        ({"head_dim": 64}, "head_dim is 32 in the profile and 64"),
        ({"seed": 1}, "the weights differ"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_theta is 10000.0 in the profile"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}, "rope_type is unset"),
    ],
)
def test_a_saved_profile_refuses_another_model(tmp_path, profile, changes, message):
    profile.save(tmp_path / "profile")
    loaded = load_profile(tmp_path / "profile")
    assert loaded.identity == profile.identity
    with pytest.raises(OscarError, match=message):
        OscarCache(tiny_model(**changes), loaded)


def test_the_differing_part_is_named(model, profile):
    torch.nn.init.normal_(model.model.layers[1].self_attn.k_proj.weight, std=0.1)
    assert profile.identity.differences(ModelIdentity.from_model(model)) == [
        "the shapes match, but the weights differ (layer 1 key)"
    ]


def _rounded_to_4_bits(weight):
    groups = weight.unflatten(-1, (-1, 32))
    scale = groups.abs().amax(-1, keepdim=True).clamp_min(1e-9) / 7
    return ((groups / scale).round() * scale).flatten(-2)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.bfloat16,
        torch.Tensor.half,
        _rounded_to_4_bits,
        lambda weight: (weight * 400).to(torch.float8_e4m3fn),
        lambda weight: (weight * 200).to(torch.int8).view(-1, 1),
    ],
    ids=["bf16", "fp16", "dequantized", "fp8", "packed"],
)
def test_dtypes_and_quantization_keep_the_identity(model, profile, convert):
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(convert(module.weight.detach()), requires_grad=False)
    identity = ModelIdentity.from_model(model)
    assert not profile.identity.differences(identity)
    assert ModelIdentity.from_model(tiny_model(seed=1)).differences(identity)


def test_the_first_tensor_parallel_rank_gives_the_same_fingerprint():
    model = tiny_model(vocab_size=4096)
    shards = {
        index: (layer.self_attn.k_proj.weight[:32], layer.self_attn.v_proj.weight[:32])
        for index, layer in enumerate(model.model.layers)
    }
    rank = ModelIdentity.from_config(model.config).with_weights(model.model.embed_tokens.weight[:2048], shards)
    assert rank == ModelIdentity.from_model(model)


def test_the_fingerprint_is_small_and_its_sampling_is_fixed():
    """Stored profiles hold these samples, so the places must never move."""
    assert len(json.dumps(dataclasses.asdict(ModelIdentity.from_model(tiny_model(num_hidden_layers=9))))) < 10_000
    rows, columns = torch.meshgrid(torch.arange(2000.0), torch.arange(900.0), indexing="ij")
    parts = ModelIdentity(head_dim=128).with_weights(rows, {5: (rows, columns)}).fingerprint
    assert {name: sample[:4] for name, sample in parts.items()} == {
        "embedding": [0, 389, 778, 143],
        "layer 5 key": [0, 5, 10, 15],
        "layer 5 value": [0, 719, 538, 357],
    }


def test_spelled_out_rope_defaults_make_no_difference():
    spelled = tiny_config(rope_parameters={"type": "default", "rope_theta": 10_000, "partial_rotary_factor": 1.0})
    assert ModelIdentity.from_config(spelled) == ModelIdentity.from_config(tiny_config())
