import copy
import threading

import pytest
import torch
from transformers import DynamicCache

from oscar_kv import OscarCache, OscarError, load_profile
from oscar_kv.engines.transformers import cache as cache_module
from tests.engines.transformers.support import both_paths, error, forward, tokens
from tests.tiny_models import FAMILIES, random_profile, tiny_model

_WINDOWS = {"sink": 2, "recent": 4}


def _decoded(model, cache):
    return [forward(model, cache, chunk) for chunk in tokens(1, 110).split([100, 1, 9], 1)][-1]


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("qwen3_5_text", "gemma4_text", "deepseek_v3")]
)
def test_folding_leaves_the_model_the_same_function(family):
    model = tiny_model(family)
    expected, weights = forward(model, None, tokens(1, 30)), copy.deepcopy(model.state_dict())
    cache = OscarCache(model, random_profile(model), fold_values=True)
    assert not all(map(torch.equal, weights.values(), model.state_dict().values()))
    for each in (None, DynamicCache(config=model.config), cache):
        assert error(forward(model, each, tokens(1, 30)), expected) < 1e-4


@pytest.mark.parametrize("rounding", ["feedback", "minmax"])  # matrices for each head, and shared ones
def test_later_caches_of_the_profile_read_the_same_codes(tmp_path, rounding):
    model = tiny_model("qwen2", num_hidden_layers=1)
    profile = random_profile(model, rounding)
    profile.save(tmp_path / "profile")
    expected = _decoded(model, OscarCache(model, profile, **_WINDOWS))
    for fold, each in [(True, profile), (False, profile), (True, load_profile(tmp_path / "profile"))]:
        model = copy.deepcopy(model)
        cache = OscarCache(model, each, fold_values=fold, **_WINDOWS)
        assert error(_decoded(model, cache), expected) < 2e-2
        assert cache.layers[0].store.codec.value.forward is None


@both_paths
def test_folding_costs_no_fidelity(path):
    model = path.model(num_hidden_layers=1)
    profile, exact = random_profile(model), _decoded(model, DynamicCache(config=model.config))
    plain, folded = (
        error(_decoded(model, OscarCache(model, profile, fold_values=fold, **_WINDOWS)), exact)
        for fold in (False, True)
    )
    assert folded < 1.2 * plain


def test_what_a_fold_would_break_is_refused(model, profile):
    other, earlier = random_profile(model, seed=1), OscarCache(model, profile)
    unfolded = copy.deepcopy(model)
    folded = OscarCache(model, profile, fold_values=True)
    for fold in (False, True):
        with pytest.raises(OscarError, match="Another profile"):
            OscarCache(model, other, fold_values=fold)
    for each, cache in [(model, earlier), (unfolded, folded)]:
        with pytest.raises(OscarError, match="Make a new OscarCache"):
            forward(each, cache, tokens(1, 9))
    unfolded.load_state_dict(model.state_dict())  # as saving and loading the folded weights would
    with pytest.raises(OscarError, match="weights differ"):
        OscarCache(unfolded, profile)


def _with_value_norm(attention):
    attention.v_norm = torch.nn.RMSNorm(32)


def _with_8_bit_weights(attention):
    attention.o_proj.to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("qwen3_5", None, "output gate"),
        ("deepseek_v3", None, "latent serves as keys too"),
        ("gemma4", None, "shared with its keys or with other layers"),
        ("llama", _with_value_norm, "norm"),
        ("llama", _with_8_bit_weights, "quantized"),
    ],
)
def test_models_that_cannot_fold_are_left_untouched(family, change, message):
    model = tiny_model(family)
    OscarCache(model, random_profile(model))  # its attention check, which the changed model could not make
    if change:
        change(model.model.layers[1].self_attn)
    profile, before = random_profile(model), [weight.float().clone() for weight in model.parameters()]
    with pytest.raises(OscarError, match=message):
        OscarCache(model, profile, fold_values=True)
    assert all(torch.equal(weight.float(), old) for weight, old in zip(model.parameters(), before, strict=True))
    assert OscarCache(model, profile).get_seq_length() == 0


def test_a_fold_through_the_inner_model_holds_for_the_outer(model, profile):
    before = OscarCache(model, profile)
    OscarCache(model.model, profile, fold_values=True)
    weight = model.model.layers[0].self_attn.v_proj.weight.clone()
    forward(model, OscarCache(model, profile, fold_values=True), tokens(1, 9))
    assert torch.equal(model.model.layers[0].self_attn.v_proj.weight, weight)
    with pytest.raises(OscarError, match="folded after"):
        forward(model, before, tokens(1, 9))


def test_two_threads_fold_a_model_once(model, profile, monkeypatch):
    fold, calls = cache_module.fold_model, []
    other = threading.Thread(target=OscarCache, args=(model, profile), kwargs={"fold_values": True})

    def overtaken(*arguments):
        calls.append(arguments)
        if len(calls) == 1:
            other.start()
            other.join(0.2)
        return fold(*arguments)

    monkeypatch.setattr(cache_module, "fold_model", overtaken)
    OscarCache(model, profile, fold_values=True)
    other.join()
    assert len(calls) == 1


def test_folded_caches_share_their_codecs(model, profile):
    """The GPU keeps one arranged copy of the matrices for each codec object."""
    first, second = (OscarCache(model, profile, fold_values=True) for _ in range(2))
    for cache in (first, second):
        forward(model, cache, tokens(1, 1))
    assert first.layers[0].store.codec is second.layers[0].store.codec
