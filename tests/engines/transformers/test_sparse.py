"""Sparse attention: DeepSeek-V3.2, and GLM-5 with a layer that reuses another's choice. Texts outgrow the choice."""

import copy

import pytest
import torch
import transformers
from transformers import DynamicCache

from oscar_kv import OscarCache, OscarError, calibrate
from oscar_kv.attention import Windows
from oscar_kv.cache.file import CACHE_FILE
from oscar_kv.calibration.capture import watch
from oscar_kv.calibration.replay import AttentionTile
from oscar_kv.engines.transformers.cache import StepwiseCache
from oscar_kv.engines.transformers.exact import ExactCache
from oscar_kv.engines.transformers.footprint import Footprint
from oscar_kv.models import indexed_layers
from oscar_kv.models.intercept import Interceptor, intercepting
from tests.engines.transformers.support import (
    CPU,
    Reference,
    assert_follows_reference,
    error,
    forward,
    generate,
    tokens,
)
from tests.tiny_models import SPARSE, random_profile, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="it caches the latent expanded")
SMALL = {"sink": 4, "recent": 8}


@pytest.fixture(scope="module", params=list(SPARSE))
def sparse(request):
    model = tiny_model(request.param)
    return model, random_profile(model)


def test_inside_the_windows_it_is_the_stock_cache(sparse):
    (model, profile), ids = sparse, tokens(2, 70)
    found, expected = (
        torch.stack(generate(model, cache, ids, 6, output_logits=True).logits)
        for cache in (OscarCache(model, profile), None)
    )
    assert error(found, expected) < CPU.tolerance
    dense = tiny_model(model.config.model_type, index_topk=128)
    assert error(forward(dense, None, ids)[:, -1], expected[0]) > 0.1, "the choice of tokens does not matter"


def test_outside_the_windows_it_follows_the_reference(sparse):
    model, profile = sparse
    cache, reference = OscarCache(model, profile, **SMALL), Reference(model, profile, **SMALL)
    assert_follows_reference(CPU, model, cache, reference, tokens(150).split([70, 1, 1, 40, 3, 35]))


def test_padding_anywhere_changes_nothing(sparse):
    (model, profile), ids, mask = sparse, tokens(3, 80), torch.ones(3, 80, dtype=torch.long)
    mask[0, :17] = mask[1, 40:55] = mask[1, 62] = 0
    cache, cuts = OscarCache(model, profile, **SMALL), [(0, 50), (50, 79), (79, 80)]
    found = [forward(model, cache, ids[:, start:stop], mask[:, :stop]) for start, stop in cuts]
    for row, real in enumerate(mask.bool()):
        alone = OscarCache(model, profile, **SMALL)
        for logits, (start, stop) in zip(found, cuts, strict=True):
            own = real[start:stop]
            assert error(logits[row, own], forward(model, alone, ids[row, start:stop][own][None])[0]) < CPU.tolerance


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=["beams", "drafts"])
def test_index_keys_follow_beams_and_rejected_drafts(sparse, settings):
    (model, profile), ids = sparse, tokens(1, 20).repeat(1, 3)
    found, expected = (generate(model, cache, ids, 12, **settings) for cache in (OscarCache(model, profile), None))
    assert torch.equal(found.sequences, expected.sequences)


def test_forks_crops_and_files_keep_the_index_keys(sparse, tmp_path):
    (model, profile), ids = sparse, tokens(1, 100)
    cache = OscarCache(model, profile, **SMALL)
    forward(model, cache, ids[:, :90])
    assert Footprint.of(cache).cache_bytes == cache._packed.nbytes + 2 * 90 * 64 * 4
    assert list(cache._index_keys) == indexed_layers(model) == [0, model.config.num_hidden_layers - 1]
    cache.crop(-5)
    cache.save(path := tmp_path / "cache")
    others = cache.fork(), copy.deepcopy(cache), OscarCache.load(path, model, profile)
    forward(model, cache.fork(), tokens(1, 9, seed=1))
    expected = forward(model, cache, ids[:, 85:])
    assert all(torch.equal(forward(model, other, ids[:, 85:]), expected) for other in others)
    cache.reset()
    assert not cache.nbytes

    header, tensors = CACHE_FILE.read(path)
    CACHE_FILE.write(path, header, tensors | {"states.0.index_keys": tensors["states.0.index_keys"][:, 1:].clone()})
    with pytest.raises(OscarError, match="does not hold this model's index keys"):
        OscarCache.load(path, model, profile)


def test_the_caches_that_measure_fidelity(sparse, monkeypatch):
    monkeypatch.setattr("oscar_kv.attention.partial._SCORES", 2048)  # several tiles of queries
    (model, profile), ids = sparse, tokens(1, 80)
    exact = ExactCache(model, 60)
    found = [forward(model, exact, part) for part in ids[:, :60].split(40, 1)]
    found.append(forward(model, ExactCache.after(model, exact.prefix()), ids[:, 60:]))
    assert error(torch.cat(found, 1), forward(model, None, ids)) < CPU.tolerance
    caches = [StepwiseCache(model, profile, **SMALL) for _ in range(2)]
    for cache in caches:
        cache.fill(exact.prefix())
    singly = torch.cat([forward(model, caches[0], token) for token in ids[:, 60:].split(1, 1)], 1)
    assert error(forward(model, caches[1], ids[:, 60:]), singly) < CPU.tolerance


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_stock_cache_stays_sparse_while_attention_is_intercepted(attention):
    model, ids = tiny_model("glm_moe_dsa", attn_implementation=attention), tokens(1, 60)
    with intercepting(model, Interceptor()):
        found = forward(model, DynamicCache(config=model.config), ids)
    assert model.config._attn_implementation == attention
    assert error(found, forward(model, None, ids)) < CPU.tolerance


def test_calibration_replays_the_chosen_tokens(sparse):
    (model, _), layers = sparse, []
    watch(model, tokens(60), layers.append)
    assert len(layers) == model.config.num_hidden_layers
    for seen in layers:
        tile = AttentionTile(seen, Windows(4, 8), torch.arange(60))
        assert error(tile.output.flatten(0, 1).transpose(0, 1), seen.output[0]) < CPU.tolerance


def test_a_calibrated_profile_beats_a_random_one():
    model, ids = tiny_model("glm_moe_dsa", index_topk=256), tokens(1, 300)
    profiles = calibrate(model, tiny_tokenizer(), tokens=2048), random_profile(model)
    fitted, random = (
        error(forward(model, StepwiseCache(model, profile, **SMALL), ids), forward(model, None, ids))
        for profile in profiles
    )
    assert fitted < random


@pytest.mark.gpu
def test_on_a_gpu():
    """With a choice that only the last tokens outgrow, as bfloat16 tips some of the indexer's close calls."""
    model = tiny_model("glm_moe_dsa", dtype=torch.bfloat16, kv_lora_rank=512, index_topk=400).cuda()
    cache, reference = OscarCache(model, profile := random_profile(model)), Reference(model, profile)
    errors = [
        error(forward(model, cache, chunk[None])[0], reference.forward(chunk, cache))
        for chunk in tokens(460).split([380, 1, 60, 1, 1, 17])
    ]
    assert cache.layers[0].store.path == "fused" and torch.tensor(errors).median() < 0.05, errors
