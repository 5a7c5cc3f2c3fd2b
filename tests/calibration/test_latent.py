"""Calibrating one code for both uses of a latent."""

import pytest
import torch

from oscar_kv import OscarCache, OscarError, calibrate, load_profile
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.calibration.capture import watch
from oscar_kv.calibration.moments import RefinedMoments
from oscar_kv.engines.transformers import Footprint, StepwiseCache
from tests.engines.transformers.support import error, forward, tokens
from tests.tiny_models import random_profile, tiny_model


def test_a_direction_costs_as_much_as_keys_or_values_read_it():
    model, moments = tiny_model("deepseek_v3", num_hidden_layers=1), RefinedMoments()
    up = model.model.layers[0].self_attn.kv_b_proj.weight.data.view(4, 64, 64)  # 48 rows of keys, 16 of values
    up[:, 48:, 0] = up[:, :48, 1] = up[:, :, 2] = 0
    watch(model, tokens(400), moments.add)
    as_key, as_value, unread, *both = moments.value_stats().cost[0].diagonal()
    assert unread == 0 < min(as_key, as_value) and 0.5 < (as_key + as_value) / torch.stack(both).mean() < 2


def test_deepseeks_shapes_take_at_most_162_bytes_and_beat_a_hadamard_rotation(tokenizer, tmp_path):
    model = tiny_model("deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64, n_routed_experts=2)
    calibrate(model, tokenizer, tokens=512).save(tmp_path / "profile")
    profile, ids = load_profile(tmp_path / "profile"), tokens(1, 128)
    assert profile.identity.latent and profile.identity.shape(1) == (4, 1, 64, 512)
    exact, errors = forward(model, None, ids), []
    for each in (baseline_profile("quarot", model.config), profile):
        errors.append(error(forward(model, cache := StepwiseCache(model, each, sink=4, recent=8), ids), exact))
    assert errors[1] < errors[0] / 2
    assert 128 < Footprint.of(cache).history_bits_per_element * 576 / 8 <= 162


def test_an_adapter_on_the_expansion_counts():
    class Adapted(torch.nn.Sequential):
        def forward(self, latent):
            return self[0](latent) + 0.5 * self[0](latent.flip(-1))

    model, ids = tiny_model("deepseek_v3"), tokens(1, 31)
    for layer in model.model.layers:
        layer.self_attn.kv_b_proj = Adapted(layer.self_attn.kv_b_proj)
    cache = OscarCache(model, random_profile(model))
    found = torch.cat([forward(model, cache, chunk) for chunk in ids.split(30, 1)], 1)
    assert error(found, forward(model, None, ids)) < 1e-4


def test_what_has_no_latent_form_is_refused(tokenizer):
    model = tiny_model("deepseek_v3")
    with pytest.raises(OscarError, match="'paper' is not defined for latent attention"):
        calibrate(model, tokenizer, method="paper")
