"""`enable`, `disable`, and the profile that needs no argument."""

import copy
import gc
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig, GenerationMixin, pipeline

import oscar_kv
from oscar_kv import OscarCache, OscarError, resolve
from oscar_kv.calibration.observed import TransformersModel
from oscar_kv.engines.transformers import Footprint
from oscar_kv.models import cache_argument
from tests.engines.transformers.support import error, forward, generate, tokens
from tests.tiny_models import random_profile, save_tiny_model, tiny_model, tiny_tokenizer

_WINDOWS = {"sink": 2, "recent": 4}


def _cache_of(model, **settings):
    result = generate(model, settings.pop("cache", None), tokens(1, 30), 2, **settings)
    return result[next(iter(cache_argument(model, None)))]


def _own_class(model):
    """Other tests' models, alive or not yet collected, have patched the real one."""
    model.__class__ = type("Own", (type(model),), {"__module__": type(model).__module__})
    return model


def test_generate_and_pipelines_get_a_new_cache_for_each_call(model, profile):
    run = pipeline("text-generation", model, tokenizer=(tokenizer := tiny_tokenizer()), device="cpu")
    prompt, settings = "The keeper lit the lamp at dusk", {"max_new_tokens": 12, "do_sample": False}
    native, expected = (
        run(prompt, **settings, **more) for more in ({}, cache_argument(model, OscarCache(model, profile, **_WINDOWS)))
    )
    oscar_kv.enable(model, profile, **_WINDOWS)
    assert run(prompt, **settings) == expected != native
    with warnings.catch_warnings(action="error"):
        model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=2)
    first, second = _cache_of(model), _cache_of(model, num_beams=2)
    assert type(first) is type(second) is OscarCache and first is not second
    oscar_kv.disable(model)
    assert run(prompt, **settings) == native


def test_a_checkpoint_that_turns_its_cache_off_still_gets_ours():
    model = _own_class(tiny_model(use_cache=False))
    profile, ids = random_profile(model), tokens(1, 30)
    # Python finds `generate` before the cache is made, and so before anything is wrapped.
    own = model.generate(ids, max_new_tokens=6, past_key_values=(cache := OscarCache(model, profile, **_WINDOWS)))
    assert cache.get_seq_length() == 35
    oscar_kv.enable(model, profile, **_WINDOWS)
    assert torch.equal(model.generate(ids, max_new_tokens=6), own) and type(_cache_of(model)) is OscarCache
    assert torch.equal(model.generate(ids, generation_config=GenerationConfig(use_cache=False, max_new_tokens=6)), own)


def test_a_checkpoint_that_asks_for_another_cache_still_gets_ours(model, profile):
    model.generation_config.cache_implementation = "static"
    assert _cache_of(model, cache=(own := OscarCache(model, profile))) is own
    oscar_kv.enable(model, profile)
    assert type(_cache_of(model)) is OscarCache
    assert type(_cache_of(model, cache_implementation="static")).__name__ == "StaticCache"


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_an_inference_pass_sees_the_cache_as_decoding_would(family):
    model, ids = tiny_model(family), tokens(2, 24)
    profile, native = random_profile(model), model(ids, labels=ids)
    cache = OscarCache(model, profile, **_WINDOWS)
    decoded = torch.cat([forward(model, cache, token) for token in ids.split(1, 1)], 1)
    oscar_kv.enable(model, profile, **_WINDOWS)
    with torch.no_grad():
        found = model(ids, labels=ids)
        assert error(found.logits, decoded) < 0.1 * error(native.logits.detach(), decoded) and found.loss != native.loss
        assert torch.equal(model.lm_head(model.model(ids)[0]), found.logits)
        for form in ({}, {"return_dict": False}):
            (logits,) = model(ids, None, None, None, use_cache=False, **form)[:]
            assert torch.equal(logits, found.logits)
        _, kept = model(ids[:, :-1], use_cache=True)[:]
    assert isinstance(kept, OscarCache)
    assert error(forward(model, kept, ids[:, -1:]), found.logits[:, -1:]) < 1e-2


def test_training_and_calibration_never_see_the_cache(model, profile):
    def gradient():
        model.zero_grad()
        model(tokens(1, 30), labels=tokens(1, 30)).loss.backward()
        return model.model.layers[0].self_attn.k_proj.weight.grad

    def gains():
        return TransformersModel(model).gains(tokens(30))

    expected, before = gradient(), gains()
    oscar_kv.enable(model, profile, **_WINDOWS)
    assert gains() == before
    with pytest.raises(OscarError, match=r"Call model\.train\(\)"):
        gradient()
    with pytest.raises(OscarError, match="several sequences in one row"):
        model(tokens(1, 8), position_ids=torch.arange(4).repeat(1, 2), use_cache=False)
    model.train()
    assert torch.equal(gradient(), expected)


def test_a_callers_own_choice_of_cache_stands(model, profile, capsys):
    oscar_kv.enable(model, profile)
    assert _cache_of(model, cache=(own := DynamicCache(config=model.config))) is own
    assert type(_cache_of(model, cache_implementation="static")).__name__ == "StaticCache"
    assert "'static' cache, so it is not packed" in capsys.readouterr().err
    assert generate(model, None, tokens(1, 9), 2, use_cache=False).sequences.shape == (1, 11)
    assert type(_cache_of(model, assistant_model=copy.deepcopy(model), eos_token_id=2)) is OscarCache
    with pytest.raises(OscarError, match="would ignore OscarCache"):
        model.generate_batch([[5, 6]], max_new_tokens=2)


def test_disable_removes_every_hook_and_patch(model, profile):
    def state():
        parts = [
            {name: len(item) if isinstance(item, dict) else None for name, item in vars(part).items()}
            for part in model.modules()
        ]
        return parts, dict(vars(type(model))), model.config.to_dict(), model.config._attn_implementation

    generate(_own_class(model), None, tokens(1, 9), 1)  # what transformers adds on first use
    before = state()
    oscar_kv.enable(model, profile)
    oscar_kv.enable(model, profile, **_WINDOWS)
    assert _cache_of(model)._packed.spec.windows.recent == 4 and state() != before
    for _ in range(2):
        oscar_kv.disable(model)
        assert state() == before


@pytest.mark.parametrize("settings", [{}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_a_cache_that_is_loaded_inside_the_first_call_is_compared_too(model, profile, settings, tmp_path):
    forward(model, cache := OscarCache(model, profile), tokens(1, 20))
    cache.save(path := tmp_path / "cache")
    other, ids = tiny_model(), torch.cat([tokens(1, 10), tokens(1, 20, seed=1)], 1)
    native = GenerationMixin.generate  # as Python finds it before anything is wrapped
    found = native(other, ids, max_new_tokens=6, past_key_values=OscarCache.load(path, other, profile), **settings)
    assert torch.equal(found, model.generate(ids, max_new_tokens=6))


def test_a_copy_stays_enabled_until_it_is_disabled_itself(model, profile):
    oscar_kv.enable(_own_class(model), profile)
    twin = copy.deepcopy(model)
    oscar_kv.disable(model)
    assert (type(_cache_of(model)), type(_cache_of(twin))) == (DynamicCache, OscarCache)
    oscar_kv.disable(twin)
    gc.collect()
    assert "generate" not in vars(type(twin)) and not twin._forward_pre_hooks and not twin.model._forward_hooks


@pytest.mark.parametrize("name", ["_prepare_cache_for_generation", "_sample", "_prefill"])
def test_a_missing_or_changed_target_is_named_and_nothing_is_patched(model, profile, name, monkeypatch):
    _own_class(model)
    monkeypatch.setattr(GenerationMixin, name, lambda self, other: None)
    if name == "_prefill":
        monkeypatch.delattr(GenerationMixin, name)
    with pytest.raises(OscarError, match=rf"could not hook into transformers.*GenerationMixin\.{name}: "):
        OscarCache(model, profile)
    assert "generate" not in vars(type(model)) and not model._forward_pre_hooks


def test_a_subclass_may_override_loosely_and_call_by_keyword(model, profile):
    class Own(type(model)):
        __module__ = type(model).__module__

        def _sample(self, *args, **kwargs):
            return super()._sample(input_ids=args[0], **kwargs)

    OscarCache(tiny_model(), profile)  # so that the base class is wrapped too
    model.__class__ = Own
    oscar_kv.enable(model, profile)
    assert _cache_of(model).get_seq_length() == 31
    model._prepare_cache_for_generation(generation_config=GenerationConfig(), model_kwargs=(inputs := {}))
    assert [type(value) for value in inputs.values()] == [OscarCache]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_cache_is_refused_whole_after_disable(family, tmp_path):
    model = tiny_model(family)
    forward(model, cache := OscarCache(model, profile := random_profile(model)), tokens(1, 40))
    expected = forward(model, cache.fork(), tokens(1, 3))
    oscar_kv.disable(model)
    with pytest.raises(OscarError, match="disable"):
        forward(model, cache, tokens(1, 3))
    cache.save(tmp_path / "cache")
    assert torch.equal(forward(model, OscarCache.load(tmp_path / "cache", model, profile), tokens(1, 3)), expected)


def test_bits_choose_the_profile_that_is_made_on_first_use(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(resolve.defaults, "TOKENS", 512)
    model = AutoModelForCausalLM.from_pretrained(name := save_tiny_model(tmp_path / "model"))
    oscar_kv.enable(model, bits=3, fold_values=True)
    cache = _cache_of(model)
    assert Footprint.of(cache).history_bits_per_element == 3
    assert resolve.find_profile(name) is None
    cache.save(tmp_path / "saved")
    assert OscarCache.load(tmp_path / "saved", AutoModelForCausalLM.from_pretrained(name), bits=3).get_seq_length()
    with pytest.raises(OscarError, match="3 bits is folded"):
        OscarCache(model, bits=2)
    with pytest.raises(OscarError, match="its own bits"):
        OscarCache(model, resolve.find_profile(name, bits=3), bits=3)


def test_the_default_profile_is_the_one_that_the_commands_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / "cache"))
    made = []
    monkeypatch.setattr(
        resolve, "calibrate", lambda model, tokenizer, **_: made.append(tokenizer) or random_profile(model)
    )
    model = AutoModelForCausalLM.from_pretrained(name := save_tiny_model(tmp_path / "model"))
    with pytest.raises(OscarError, match="out of range"):
        oscar_kv.enable(model, sink=-1)
    assert not made
    oscar_kv.enable(model, fold_values=True)
    assert resolve.find_profile(name) is not None
    _cache_of(model).save(tmp_path / "saved")
    for each in (model, AutoModelForCausalLM.from_pretrained(name)):
        assert OscarCache.load(tmp_path / "saved", each).get_seq_length() == 31
    assert [tokenizer.chat_template for tokenizer in made] == [tiny_tokenizer().chat_template]

    with pytest.raises(OscarError, match="Pass tokenizer="):
        OscarCache(tiny_model())
    OscarCache(tiny_model(), tokenizer=(tokenizer := tiny_tokenizer()))
    OscarCache(tiny_model())
    assert made[1:] == [tokenizer]
