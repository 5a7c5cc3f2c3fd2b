"""The ways of `generate`."""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, CpuOffload, add_hook_to_module
from transformers import AutoModelForCausalLM, DynamicCache

from oscar_kv import OscarCache, calibrate, defaults
from oscar_kv.engines.transformers import Footprint
from oscar_kv.profile import ModelIdentity
from tests.engines.transformers.support import GPU, both_paths, error, forward, generate, tokens
from tests.tiny_models import random_profile, save_tiny_model, tiny_model, tiny_tokenizer

_PADDED = (torch.arange(40) >= torch.tensor([[0], [33]])).long()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"attention_mask": _PADDED},
        {"attention_mask": _PADDED, "prefill_chunk_size": 16},
        {"attention_mask": _PADDED, "do_sample": True, "num_return_sequences": 2},
        {"attention_mask": _PADDED, "num_beams": 3},
    ],
    ids=["greedy", "padded", "chunked", "sampled", "beams"],
)
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_tokens_match_the_native_cache_inside_the_windows(family, settings):
    model, results = tiny_model(family), []
    for cache in (None, OscarCache(model, random_profile(model))):
        torch.manual_seed(0)
        results.append(generate(model, cache, tokens(2, 40), 8, **settings).sequences)
    assert torch.equal(*results)


@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_drafts_are_verified_and_rolled_back(family, drafter):
    model, ids = tiny_model(family), tokens(1, 150).repeat(1, 2)[:, :170]
    settings = {"prompt_lookup_num_tokens": 4} if drafter == "lookup" else {"assistant_model": tiny_model(seed=1)}
    cache = OscarCache(model, random_profile(model))
    found = generate(model, cache, ids, 12, eos_token_id=2, **settings).sequences
    assert torch.equal(found, generate(model, None, ids, 12, eos_token_id=2).sequences)
    assert cache.get_seq_length() == found.shape[1] - 1


@both_paths
def test_drafts_past_the_windows_leave_only_the_accepted_tokens(path):
    model = path.model(num_hidden_layers=1)
    profile, ids = random_profile(model), tokens(1, 400).repeat(1, 2)[:, :450]
    drafted, plain = OscarCache(model, profile), OscarCache(model, profile)
    found = generate(model, drafted, ids, 20, prompt_lookup_num_tokens=4, eos_token_id=2).sequences
    forward(model, plain, found[:, :-1])
    for cache in (drafted, plain):  # a whole window more, so that both have the same tokens exact
        forward(model, cache, tokens(1, 256, seed=1))
    last = [forward(model, cache, tokens(1, 8)) for cache in (drafted, plain)]
    assert error(*last) < (5e-3 if path.name == "cpu" else 0.1)


@both_paths
def test_beams_past_the_windows_never_cross(path):
    """Each beam's logits must be what its own tokens give in a cache of their own."""
    model = path.model(num_hidden_layers=1)
    profile, prompt, count = random_profile(model), 310, 30
    settings = {"sink": 64, "recent": 8}  # the beams' own tokens reach the codes
    for windows in ({}, settings):
        cache = OscarCache(model, profile, **windows)
        beams = generate(
            model, cache, tokens(1, prompt), count, num_beams=3, num_return_sequences=3, output_logits=True
        )
        assert cache.get_seq_length() == prompt + count - 1
        assert beams.beam_indices[:, 1:].diff().count_nonzero() >= 3  # they did change places
        alone = OscarCache(model, profile, **windows)
        for step, chunk in enumerate(beams.sequences[:, :-1].split([prompt] + [1] * (count - 1), 1)):
            found = beams.logits[step][beams.beam_indices[:, step].long()]
            assert error(found, forward(model, alone, chunk)[:, -1]) < max(path.tolerance, 1e-2)


def test_several_turns_on_one_cache_with_padding_between_them(model, profile):
    results = []
    for cache in (DynamicCache(config=model.config), OscarCache(model, profile)):
        ids, mask = tokens(2, 0), _PADDED[:, :0]
        for turn in range(3):
            ids, mask = torch.cat([ids, tokens(2, 40, seed=turn)], 1), torch.cat([mask, _PADDED.roll(turn, 0)], 1)
            ids = generate(model, cache, ids, 4, attention_mask=mask).sequences
            mask = torch.nn.functional.pad(mask, (0, 4), value=1)
        results.append(ids)
    assert torch.equal(*results)


def test_a_model_with_offloaded_layers(tmp_path, model, profile):
    placement = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    placement |= dict.fromkeys(["model.embed_tokens", "model.layers.1"], "disk")
    offloaded = AutoModelForCausalLM.from_pretrained(
        save_tiny_model(tmp_path), device_map=placement, offload_folder=tmp_path / "offload"
    )
    assert offloaded.model.layers[1].self_attn.k_proj.weight.is_meta
    assert ModelIdentity.from_model(offloaded).fingerprint == profile.identity.fingerprint
    assert list(calibrate(offloaded, tiny_tokenizer(), tokens=512).layers) == [0, 1]
    results = []
    for each in (model, offloaded):
        cache = OscarCache(each, profile, sink=2, recent=4)
        with torch.no_grad():
            results.append([each(ids, past_key_values=cache).logits for ids in tokens(2, 41).split(40, 1)][-1])
    assert torch.equal(*results)
    cache.save(tmp_path / "cache")
    loaded = OscarCache.load(tmp_path / "cache", offloaded, profile)
    with torch.no_grad():
        assert torch.equal(*(offloaded(tokens(2, 1), past_key_values=each).logits for each in (cache, loaded)))


def test_hooks_that_move_a_layers_arguments_leave_the_cache_alone(model, profile):
    expected = generate(model, OscarCache(model, profile), tokens(1, 9), 3).sequences
    for part in (model, model.model.layers[1]):
        add_hook_to_module(part, AlignDevicesHook("cpu", io_same_device=True))
    assert torch.equal(generate(model, OscarCache(model, profile), tokens(1, 9), 3).sequences, expected)


def _steps(model):
    read = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, vectors: read.append(vectors.shape[1]))
    return read


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_long_prompts_are_read_in_chunks_also_after_cached_tokens(family, monkeypatch):
    monkeypatch.setattr(defaults, "CHUNK", 16)
    model, ids, mask = tiny_model(family), tokens(2, 90), torch.nn.functional.pad(_PADDED, (0, 50), value=1)
    expected = generate(model, None, ids, 2, attention_mask=mask, output_logits=True)
    cache, read = OscarCache(model, random_profile(model)), _steps(model)
    generate(model, cache, ids[:, :40], 1, attention_mask=_PADDED)
    found = generate(model, cache, ids, 2, attention_mask=mask, output_logits=True, prefill_chunk_size=30)
    assert read == [16, 16, 8, 30, 20, 1]
    assert error(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-4


@pytest.mark.parametrize(
    ("rope", "chunks"),
    [
        ({"rope_type": "dynamic"}, [70]),
        ({"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}, [41, 16, 13]),
    ],
)
def test_every_chunk_gets_the_rope_of_the_whole_prompt(rope, chunks, monkeypatch):
    monkeypatch.setattr(defaults, "CHUNK", 16)
    rope = rope | {"rope_theta": 1e4, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 40} if "long_factor" in rope else {}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=160 if "long_factor" in rope else 40)
    caches = OscarCache(model, random_profile(model)), None
    read = _steps(model)
    found, expected = (generate(model, cache, tokens(1, 70), 1, output_logits=True).logits[0] for cache in caches)
    assert read[:-1] == chunks and error(found, expected) < 1e-4


@pytest.mark.gpu
def test_a_model_spread_over_two_devices():
    model = GPU.model()
    add_hook_to_module(model.model.layers[1].cpu(), AlignDevicesHook("cpu", io_same_device=True))
    cache, native = OscarCache(model, random_profile(model)), DynamicCache(config=model.config)
    mask = torch.ones(2, 42, dtype=torch.long)
    for columns in torch.arange(42).split([40, 1, 1]):
        logits = [
            forward(model, each, tokens(2, 42)[:, columns], mask[:, : columns[-1] + 1]) for each in (cache, native)
        ]
        assert error(*logits) < GPU.tolerance
        for each in (cache, native):
            each.reorder_cache(torch.tensor([1, 1], device="cuda"))
    assert Footprint.of(cache).attention == "cpu+fused"


@pytest.mark.parametrize("hook", [AlignDevicesHook, CpuOffload])
def test_accelerate_never_moves_the_cache(hook, monkeypatch):
    model = tiny_model("llama")
    cache = OscarCache(model, random_profile(model))
    for module in (model, model.model.layers[1]):
        add_hook_to_module(module, hook(execution_device="cpu"))
    monkeypatch.setattr("oscar_kv.engines.transformers.cache.named_device", lambda device: pytest.fail("moved"))
    for call in (model, model.forward):  # PEFT calls the second
        call(tokens(1, 9), past_key_values=cache)
    assert cache.get_seq_length() == 18


def test_a_cache_moves_after_an_interrupt():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = tiny_model("llama")
    forward(model, cache := OscarCache(model, random_profile(model)), tokens(1, 9))
    with model.model.embed_tokens.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        forward(model, cache, tokens(1, 1))
    assert cache.to("cpu")._moved
