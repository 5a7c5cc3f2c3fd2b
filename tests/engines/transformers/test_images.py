"""Vision wrappers: text through the commands' loader, and images where their mask is causal."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from oscar_kv import OscarCache, OscarError, calibrate
from oscar_kv.models import load_model
from tests.engines.transformers.support import CPU, error, forward, generate, rewrite_as_version_1, tokens
from tests.tiny_models import random_profile, tiny_config, tiny_tokenizer

_IMAGE = 258
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 4}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}


def _wrapper(family):
    if family == "mistral3":
        text, own = tiny_config("mistral"), {"image_token_index": _IMAGE}
        tower = {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
    else:
        text, own = tiny_config(f"{family}_text", **_SECTIONS), {"image_token_id": _IMAGE}
        tower = {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
        tower |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {}
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=_TOWER | tower, **own)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForImageTextToText.from_config(config).eval()


def _image(family, ids, seed):
    """It stands for four tokens."""
    generator = torch.Generator().manual_seed(seed)
    if family == "mistral3":
        return {"pixel_values": torch.randn(1, 3, 16, 16, generator=generator), "image_sizes": torch.tensor([[16, 16]])}
    pixels, grid = torch.randn(16, 96, generator=generator), torch.tensor([[1, 4, 4]])
    return {"pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": (ids == _IMAGE).int()}


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl", "qwen3_5"])
def test_a_second_image_under_the_same_prompt_is_read_anew(family):
    model, ids = _wrapper(family), tokens(1, 40).clamp_max(_IMAGE - 1)
    ids[0, 5:9] = _IMAGE
    cache, answers = OscarCache(model, random_profile(model)), []
    for seed, length in enumerate((30, 30, 40)):  # the last prompt goes on from all that the cache holds
        prompt, count = ids[:, :length], 1 if seed == 1 else 4
        found, expected = (
            torch.stack(generate(model, each, prompt, count, output_logits=True, **_image(family, prompt, seed)).logits)
            for each in (cache, None)
        )
        assert error(found, expected) < CPU.tolerance
        answers.append(found[0])
    assert error(answers[0], answers[1]) > 10 * CPU.tolerance


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_a_wrapper_loads_by_name_and_calibrates(family, tmp_path):
    for part in (_wrapper(family), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    model, tokenizer = load_model(str(tmp_path))
    profile = calibrate(model, tokenizer, tokens=512)
    found, expected = (generate(model, each, tokens(1, 30), 3) for each in (OscarCache(model, profile), None))
    assert list(profile.layers) == [0, 1] and torch.equal(found.sequences, expected.sequences)


def test_a_cache_keeps_its_own_positions_whatever_the_model_has_read_since(tmp_path):
    model, text = _wrapper("qwen3_vl"), tokens(1, 40).clamp_max(_IMAGE - 1)
    ids = text.clone()
    ids[0, 20:24] = _IMAGE
    profile, image = random_profile(model), _image("qwen3_vl", ids, 0)

    def logits(cache, prompt, **more):
        return torch.stack(generate(model, cache, prompt, 3, output_logits=True, **more).logits)

    with_image, without = logits(None, ids, **image), logits(None, text)
    logits(cache := OscarCache(model, profile), ids[:, :30], **_image("qwen3_vl", ids[:, :30], 0))
    assert error(logits(cache.fork(), text), without) < CPU.tolerance  # rolled back to before the image
    assert error(logits(cache.fork(), ids), with_image) < CPU.tolerance
    cache.save(tmp_path / "cache")
    loaded = OscarCache.load(tmp_path / "cache", model, profile)
    with pytest.raises(OscarError, match="positions after this cache's images"):
        logits(loaded, ids)
    assert error(logits(loaded, ids, **image), with_image) < CPU.tolerance


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_a_file_of_version_1_is_checked_by_the_text_before_its_image(family, tmp_path):
    model, ids = _wrapper(family), tokens(1, 30).clamp_max(_IMAGE - 1)
    ids[0, 20:24] = _IMAGE
    generate(model, cache := OscarCache(model, profile := random_profile(model)), ids, 1, **_image(family, ids, 0))
    cache.save(path := tmp_path / "cache")
    rewrite_as_version_1(path)
    assert OscarCache.load(path, model, profile).get_seq_length() == 30
    model.get_decoder().layers[0].mlp.down_proj.weight.data *= 2
    with pytest.raises(OscarError, match="other weights or adapters"):
        OscarCache.load(path, model, profile)


def test_an_images_id_in_plain_text_is_text():
    model, ids = _wrapper("qwen3_vl"), tokens(1, 30)
    ids[0, [4, 12]] = _IMAGE
    cache = OscarCache(model, random_profile(model))
    found = torch.cat([forward(model, cache, chunk) for chunk in ids.split(10, 1)], 1)
    assert error(found, forward(model, None, ids)) < CPU.tolerance
