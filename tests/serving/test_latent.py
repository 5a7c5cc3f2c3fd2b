"""What the servers share for latent attention."""

import pytest
import torch
from transformers import AutoConfig

from oscar_kv import OscarError
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.models import load_config, load_model
from oscar_kv.profile import ModelIdentity
from oscar_kv.serving import latent
from oscar_kv.serving.checks import require_model
from oscar_kv.serving.plan import make_plan, weight_bytes
from tests.engines.latent_models import save_latent
from tests.tiny_models import random_profile, tiny_config, tiny_model


@pytest.mark.parametrize("method", [None, "naive"])
def test_a_servers_rotary_keys_get_the_codes_of_transformers(method):
    model = tiny_model("deepseek_v3")
    profile = baseline_profile(method, model.config) if method else random_profile(model)
    theirs, ours = (each.layers[1].key for each in (profile, latent.in_servers_order(profile, model.config)))
    keys = torch.randn(1, 40, 32, generator=torch.Generator().manual_seed(0))
    moved = torch.cat([keys[..., ::2], keys[..., 1::2]], 2)
    assert latent.in_profiles_order(keys, model.config).equal(moved)
    codes, scales = ours.encode(keys)
    assert codes.equal(theirs.encode(moved)[0])
    restored = latent.in_profiles_order(ours.decode(codes, scales), model.config)
    torch.testing.assert_close(restored, theirs.decode(codes, scales))


@pytest.mark.parametrize(("family", "config"), [("deepseek_v3", {"rope_interleave": False}), ("llama", {})])
def test_other_keys_are_in_the_same_order_everywhere(family, config):
    profile = random_profile(model := tiny_model(family, **config))
    assert latent.in_servers_order(profile, model.config) is profile


def test_kimi_k2_is_read_as_deepseek_v3(tmp_path):
    model, _ = load_model(name := save_latent(tmp_path, "kimi_k2"), dtype="float32", device="cpu")
    assert ModelIdentity.from_config(load_config(name)).model_type == model.config.model_type == "deepseek_v3"


@pytest.mark.parametrize(
    ("family", "server", "words"),
    [
        ("youtu", None, "not that of a youtu model"),
        ("hy_v4", "vLLM", "not that of a hy_v4 model"),
        ("mistral4", "SGLang", "a mistral4 model: it reads the model only in Mistral's own layout.* Use vLLM"),
        ("glm_moe_dsa", "SGLang", "a glm_moe_dsa model: its indexer .* Use vLLM"),
    ],
)
def test_refusals(family, server, words):
    with pytest.raises(OscarError, match=words):
        require_model(tiny_config(family), server)


@pytest.mark.parametrize("for_vllm", [False, True])
def test_every_rank_keeps_the_whole_latent(for_vllm):
    config = AutoConfig.for_model(
        "deepseek_v3", quantization_config={"quant_method": "fp8"}, max_position_embeddings=163840
    )
    plan = make_plan(config, gpu_gib=140, tp_size=8, for_vllm=for_vllm, host_gib=1024)
    bf16, _, ours = plan.caches
    assert bf16.tokens == int(plan.cache_gib * 2**30) // (61 * 1152)
    assert ours.bits_per_element * 576 / 8 == 162 and ours.tokens > 6.3 * bf16.tokens
    assert bf16.host_prefixes == (477 if for_vllm else 59) and ours.host_prefixes > 6 * bf16.host_prefixes


@pytest.mark.parametrize(
    ("family", "settings", "indexed"), [("deepseek_v32", {}, 61), ("glm_moe_dsa", {"index_topk_freq": 4}, 21)]
)
def test_index_keys_count_in_every_cache(family, settings, indexed):
    config = AutoConfig.for_model(family, quantization_config={"quant_method": "fp8"}, **settings)
    plan = make_plan(config, gpu_gib=140, tp_size=8, for_vllm=True, host_gib=1024)
    (bf16, fp8, ours), memory, layers = plan.caches, int(plan.cache_gib * 2**30), config.num_hidden_layers
    assert [bf16.tokens, fp8.tokens] == [memory // (layers * size + indexed * 132) for size in (1152, 656)]
    assert 2.5 * fp8.tokens < ours.tokens < memory // (layers * 162 + indexed * 132)
    assert ours.transfer_bytes == 8 * (32768 + 4 * 64) * (layers * 162 + indexed * 132)
    with pytest.raises(OscarError, match="with --engine vllm"):
        make_plan(config, gpu_gib=140, tp_size=8)


def test_the_bases_of_an_expanded_prefill_count(monkeypatch):
    config = AutoConfig.for_model("deepseek_v3", quantization_config={"quant_method": "fp8"})
    *others, ours = make_plan(config, gpu_gib=140, tp_size=8, max_requests=64).caches
    monkeypatch.setattr("oscar_kv.serving.plan._bases", lambda _: 0)
    *same, without = make_plan(config, gpu_gib=140, tp_size=8, max_requests=64).caches
    assert others == same and without.tokens - ours.tokens == pytest.approx(16 * 256 * 512 * 2 / 162, abs=64)


def test_kimi_linears_states_count():
    plan = make_plan(AutoConfig.for_model("kimi_linear"), gpu_gib=140, max_requests=10)
    assert plan.stock_gib * 2**30 == 51 * 21 * (2 * 3 * 12288 + 4 * 32 * 128 * 128)


def test_a_wrapper_may_keep_its_quantization_with_its_text_model():
    text = {"model_type": "kimi_k2", "num_hidden_layers": 8}
    plain, fp8 = ({"text_config": text | more} for more in ({}, {"quantization_config": {"quant_method": "fp8"}}))
    assert weight_bytes(AutoConfig.for_model("kimi_k25", **fp8)) < 0.55 * weight_bytes(
        AutoConfig.for_model("kimi_k25", **plain)
    )
