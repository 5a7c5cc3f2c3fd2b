import pytest
import torch

from oscar_kv import calibrate, models
from oscar_kv.models import widening
from oscar_kv.profile import ModelIdentity
from tests.tiny_models import save_tiny_model

_IDS = torch.arange(3, 83)[None]


@pytest.fixture(autouse=True)
def _slow_bfloat16(monkeypatch):
    monkeypatch.setattr(models.loading, "_has_bfloat16_instructions", lambda: False)
    monkeypatch.setattr(widening, "_TILE", 1024)


def _both(folder, family):
    name = save_tiny_model(folder, family, dtype=torch.bfloat16)
    return models.load_model(name, device="cpu", reserve=2**60)[0], *models.load_model(name, device="cpu")


@pytest.mark.parametrize("family", ["qwen2", "phi", "qwen3_5"])
def test_16_bit_weights_compute_what_float32_ones_do(tmp_path, family):
    narrow, wide, _ = _both(tmp_path, family)
    assert narrow.dtype == wide.dtype == torch.float32 and models.is_widened(narrow)
    assert narrow.get_memory_footprint() < 0.55 * wide.get_memory_footprint()
    assert ModelIdentity.from_model(narrow) == ModelIdentity.from_model(wide)
    found = []
    for model in (narrow, wide):
        rows = model.get_input_embeddings()(_IDS).detach().requires_grad_()
        logits = model(inputs_embeds=rows, use_cache=False).logits
        found.append((logits, *torch.autograd.grad(logits.square().mean(), rows)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_calibration_gives_the_same_profile(tmp_path):
    narrow, wide, tokenizer = _both(tmp_path, "llama")
    ours, theirs = (calibrate(model, tokenizer, tokens=512).statistics for model in (narrow, wide))
    for side in ("key", "value"):
        assert float(ours[f"layers.1.{side}.error"]) == pytest.approx(float(theirs[f"layers.1.{side}.error"]), rel=0.05)


def test_fused_experts_keep_the_checkpoints_dtype(tmp_path):
    assert _both(tmp_path, "qwen3_moe")[0].dtype == torch.bfloat16


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    name, limit = save_tiny_model(tmp_path, dtype=torch.bfloat16), tmp_path / "memory.max"
    monkeypatch.setattr(models.loading, "_MEMORY_LIMITS", [limit])
    for text, kept in (("max\n", torch.float32), ("1000\n", torch.bfloat16)):
        limit.write_text(text)
        assert models.load_model(name, device="cpu")[0].lm_head.weight.dtype == kept
