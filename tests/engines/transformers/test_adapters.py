"""PEFT's adapters and changed weights: a cache serves only the model that filled it."""

import copy

import peft
import pytest
import torch
from transformers import DynamicCache

import oscar_kv
from oscar_kv import OscarCache, OscarError
from oscar_kv.engines.transformers import StepwiseCache
from tests.engines.transformers.support import error, forward, generate, rewrite_as_version_1, tokens
from tests.tiny_models import random_profile, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:Position ids are not supported")

IDS, WINDOWS = tokens(1, 60), {"sink": 2, "recent": 4}


def _lora(*targets):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False)


def _with_two_adapters(model):
    tuned = peft.get_peft_model(model, _lora("down_proj"))
    tuned.add_adapter("other", _lora("down_proj"))
    return tuned.eval()


def _logits(model, cache=None, ids=IDS, **settings):
    return torch.stack(generate(model, cache, ids, 3, output_logits=True, **settings).logits)


def test_generate_reads_the_prompt_again_after_each_switch_of_adapters(model, profile):
    tuned, cache = _with_two_adapters(model), OscarCache(model, profile)
    seen = []

    def check(**settings):
        seen.append(_logits(tuned, cache, **settings))
        assert error(seen[-1], _logits(tuned, **settings)) < 1e-4

    check()
    tuned.set_adapter("other")
    check()
    with tuned.disable_adapter():
        check()
    check(adapter_names=["default"])
    check(adapter_names=["other"])
    assert min(error(seen[at], seen[at + 1]) for at in range(4)) > 0.01


@pytest.mark.parametrize("change", ["switch", "scale", "step", "merge"])
def test_a_pass_or_a_save_after_a_change_is_refused(model, profile, change, tmp_path):
    tuned = model if change == "merge" else _with_two_adapters(model)
    forward(model, cache := OscarCache(model, profile), IDS)
    if change == "switch":
        tuned.set_adapter("other")
    elif change == "scale":
        model.model.layers[0].mlp.down_proj.scale_layer(2)
    elif change == "step":
        with torch.no_grad():
            model.model.layers[0].mlp.up_proj.weight[1, 1] += 1
    else:
        peft.get_peft_model(model, _lora("down_proj")).merge_and_unload()
    step = tokens(1, 2 if change == "merge" else 1)
    for use in (lambda: forward(model, cache, step), lambda: cache.save(tmp_path / "cache")):
        with pytest.raises(OscarError, match="weights or adapters have changed"):
            use()


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_cache_needs_the_adapter_that_filled_it(model, profile, tmp_path, version):
    def saved(name):
        forward(model, cache := OscarCache(model, profile), IDS)
        cache.save(path := tmp_path / name)
        if version == 1:
            rewrite_as_version_1(path)
        return path

    def opens(path):
        try:
            return OscarCache.load(path, tuned, profile).get_seq_length() == 60
        except OscarError as refusal:
            assert "adapters" in str(refusal) or "weights" in str(refusal)
            return False

    plain, tuned = saved("plain"), _with_two_adapters(model)
    files = plain, saved("adapted")
    assert list(map(opens, files)) == [False, True]
    with tuned.disable_adapter():
        assert list(map(opens, files)) == [True, False]
    tuned.set_adapter("other")
    assert list(map(opens, files)) == [False, False]


@pytest.mark.parametrize("first", [70, 90], ids=["short frequencies", "long frequencies"])
def test_a_file_of_version_1_is_checked_past_longropes_switch(tmp_path, first):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 80}
    model = tiny_model(rope_parameters=rope | {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16})
    cache = OscarCache(model, profile := random_profile(model))
    for count in (first, 100 - first):
        forward(model, cache, tokens(1, count))
    cache.save(path := tmp_path / "cache")
    rewrite_as_version_1(path)
    assert OscarCache.load(path, model, profile).get_seq_length() == 100
    model.model.layers[0].mlp.down_proj.weight.data *= 2
    with pytest.raises(OscarError, match="other weights or adapters"):
        OscarCache.load(path, model, profile)


def test_a_saved_cache_notices_one_weight_or_one_setting(model, profile, tmp_path):
    forward(model, cache := OscarCache(model, profile), IDS)
    cache.save(path := tmp_path / "cache")
    for name in ("layers.0.mlp.down_proj", "layers.0.input_layernorm", "embed_tokens"):
        (other := copy.deepcopy(model)).model.get_submodule(name).weight.data.view(-1)[-3] *= 1.02
        with pytest.raises(OscarError, match="differs in its weights"):
            OscarCache.load(path, other, profile)
    with pytest.raises(OscarError, match="differs in its rms_norm_eps"):
        OscarCache.load(path, tiny_model(rms_norm_eps=0.1), profile)
    (other := tiny_model(use_cache=False, eos_token_id=7).half()).lm_head.weight.data.zero_()
    assert OscarCache.load(path, other, profile).get_seq_length() == 60


def test_a_saved_cache_opens_on_weights_that_their_first_pass_repacks(profile, tmp_path):
    """As those of bitsandbytes' 4-bit layers on a CPU."""

    def fresh():
        def repack(layer, arguments):
            layer.weight.data = layer.weight.data.flip(0)
            hook.remove()

        hook = (model := tiny_model()).model.layers[0].mlp.up_proj.register_forward_pre_hook(repack)
        return model

    forward(model := fresh(), cache := OscarCache(model, profile), IDS)
    cache.save(tmp_path / "cache")
    assert OscarCache.load(tmp_path / "cache", fresh(), profile).get_seq_length() == 60


def test_a_lora_is_packed_for_inference_and_trains_as_before(model, profile):
    tuned = _with_two_adapters(model)
    native, expected = tuned(IDS).logits, forward(model, StepwiseCache(model, profile, **WINDOWS), IDS)
    answer = _logits(tuned, OscarCache(model, profile, **WINDOWS))
    oscar_kv.enable(tuned, profile, **WINDOWS)
    assert torch.equal(tuned(IDS).logits, expected) and torch.equal(_logits(tuned), answer)
    (output := tuned.train()(IDS, labels=IDS)).loss.backward()
    assert torch.equal(output.logits, native)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize("kind", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
def test_learned_prompts_go_into_the_packed_cache(kind, family):
    model, ids = tiny_model(family), tokens(2, 40)
    profile = random_profile(model)
    tuned = peft.get_peft_model(model, kind(task_type="CAUSAL_LM", num_virtual_tokens=5)).eval()
    native, scores = _logits(tuned, ids=ids), tuned(ids).logits.detach()
    forward(model, cache := OscarCache(model, profile), ids[:, :30])  # without the learned prompt
    assert error(_logits(tuned, cache, ids), native) < 1e-4 and cache.get_seq_length() == 5 + 40 + 2
    for windows in ({}, WINDOWS):
        oscar_kv.enable(tuned, profile, **windows)
        errors = error(_logits(tuned, ids=ids), native), error(tuned(ids).logits.detach(), scores)
        assert min(errors) > 0.01 if windows else max(errors) < 1e-4
    assert torch.equal(tuned.train()(ids).logits, scores)


@pytest.mark.parametrize("disabled", [False, True])
def test_after_a_fold_whatever_was_made_for_the_old_values_is_refused(model, profile, disabled, tmp_path):
    forward(model, earlier := DynamicCache(config=model.config), IDS[:, :50])
    expected, weights = forward(model, None, IDS)[:, 50:], copy.deepcopy(model.state_dict())
    OscarCache(model, profile, fold_values=True)
    if disabled:
        oscar_kv.disable(model)
    with pytest.raises(OscarError, match="not filled by the model with its values folded"):
        forward(model, earlier, IDS[:, 50:])
    with torch.no_grad():
        later = model(IDS[:, :50])[1]
    assert error(forward(model, copy.deepcopy(later), IDS[:, 50:]), expected) < 1e-4
    with pytest.raises(OscarError, match="Load the model again, and save"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())

    adapted, merged, reloaded = (copy.deepcopy(model) for _ in range(3))
    peft.get_peft_model(adapted, _lora("v_proj"))
    peft.get_peft_model(merged, _lora("o_proj")).merge_and_unload()
    reloaded.load_state_dict(weights)
    for changed in (adapted, merged, reloaded):
        with pytest.raises(OscarError, match="after the values were folded"):
            forward(changed, None, IDS)
    assert peft.get_peft_model(model, _lora("q_proj"))(IDS).logits.isfinite().all()
