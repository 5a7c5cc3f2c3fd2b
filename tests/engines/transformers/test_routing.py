"""A readied model stays itself, and what the cache cannot do is refused."""

import copy
import threading

import pytest
import torch
from transformers import AttentionInterface, DynamicCache, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from oscar_kv import OscarCache, OscarError
from oscar_kv.models import cache_argument
from tests.engines.transformers.support import error, forward, tokens
from tests.tiny_models import random_profile, tiny_model

_MASK = (torch.arange(30) >= torch.tensor([[0], [9]])).long()


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_readied_model_is_unchanged_with_other_caches(family, implementation):
    model = tiny_model(family, attn_implementation=implementation)

    def behaviour():
        caches = (None, DynamicCache(config=model.config), StaticCache(model.config, max_cache_len=40))
        return [forward(model, cache, tokens(2, 30), _MASK) for cache in caches], model.config.to_dict()

    logits, config = behaviour()
    forward(model, OscarCache(model, random_profile(model)), tokens(2, 30), _MASK)
    assert all(map(torch.equal, behaviour()[0], logits))
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, implementation)


def test_the_implementation_may_change_after_readying(model, profile):
    cache = OscarCache(model, profile)
    model.set_attn_implementation("eager")
    assert error(forward(model, cache, tokens(1, 9)), forward(model, None, tokens(1, 9))) < 1e-4
    assert len(model(tokens(1, 9), output_attentions=True).attentions) == 2


def test_sliding_layers_keep_an_implementation_that_reads_its_own_name():
    names = []

    def custom(module, *args, **kwargs):
        names.append((module.layer_idx, module.config._attn_implementation))
        return sdpa_attention_forward(module, *args, **kwargs)

    AttentionInterface.register("custom_for_test", custom)
    model = tiny_model("gemma3", attn_implementation="custom_for_test")
    forward(model, OscarCache(model, random_profile(model)), tokens(1, 9))
    assert names == [(0, "custom_for_test")]


def test_other_threads_may_use_the_model_during_a_pass(model, profile):
    ids, results = tokens(2, 30), {}
    expected = {name: forward(model, make(), ids, _MASK) for name, make in _caches(model, profile).items()}

    def others():
        results.update({name: forward(model, make(), ids, _MASK) for name, make in _caches(model, profile).items()})

    def between_layers(module, args):
        hook.remove()
        (thread := threading.Thread(target=others)).start()
        thread.join()

    hook = model.model.layers[1].register_forward_pre_hook(between_layers)
    assert torch.equal(forward(model, OscarCache(model, profile), ids, _MASK), expected["oscar"])
    assert all(torch.equal(results[name], logits) for name, logits in expected.items())
    assert model.config._attn_implementation == "sdpa"


def _caches(model, profile):
    return {"native": lambda: DynamicCache(config=model.config), "oscar": lambda: OscarCache(model, profile)}


def test_readying_is_done_once_and_survives_a_copy(model, profile):
    caches = [OscarCache(model, profile) for _ in range(2)]
    assert len(model._forward_pre_hooks) == 1
    assert torch.equal(forward(model, caches[0], tokens(1, 9)), forward(copy.deepcopy(model), caches[1], tokens(1, 9)))


def test_the_inner_model_and_forward_can_be_called_directly(model, profile):
    cache, ids = OscarCache(model, profile), tokens(1, 12)
    model.model(ids[:, :5], **cache_argument(model, cache))
    logits = model.forward(ids[:, 5:], **cache_argument(model, cache)).logits
    assert error(logits.detach(), forward(model, None, ids)[:, 5:]) < 1e-4
    with pytest.raises(OscarError, match="No gradient"):
        logits.sum().backward()


def test_a_readied_model_still_compiles_whole(model, profile):
    OscarCache(model, profile)
    with torch.no_grad():
        logits = torch.compile(model, backend="eager", fullgraph=True)(tokens(1, 9), use_cache=False).logits
    assert error(logits, forward(model, None, tokens(1, 9))) < 1e-5


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_pass_that_fails_midway_asks_for_a_reset(model, profile, failure):
    def fail(module, args):
        raise failure

    cache, expected = OscarCache(model, profile), forward(model, None, tokens(1, 9))
    with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(failure):
        forward(model, cache, tokens(1, 9))
    assert torch.equal(forward(model, None, tokens(1, 9)), expected)
    assert model.config._attn_implementation == "sdpa"
    for use in (lambda: forward(model, cache, tokens(1, 9)), lambda: cache.crop(-1)):
        with pytest.raises(OscarError, match="failed midway"):
            use()
    cache.reset()
    assert error(forward(model, cache, tokens(1, 9)), expected) < 1e-4


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": torch.ones(2, 1, 1, 31, dtype=torch.bool)}, "prepared mask"),
        ({"attention_mask": {"full_attention": None, "sliding_attention": None}}, "prepared mask"),
        ({"attention_mask": torch.ones(2, 1)}, r"Pass \[2, 31\]"),
        ({"attention_mask": torch.ones(2, 31)}, "changes which cached tokens"),
        ({}, "changes which cached tokens"),
        ({"input_ids": tokens(3, 1)}, "holds 2 sequences"),
        ({"use_cache": False}, "use_cache=True"),
        ({"output_attentions": True}, "attention weights"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(inputs, message):
    model = tiny_model("gemma3")
    cache, native = OscarCache(model, random_profile(model)), DynamicCache(config=model.config)
    for each in (cache, native):
        forward(model, each, tokens(2, 30), _MASK)
    with pytest.raises(OscarError, match=message):
        model(**{"input_ids": tokens(2, 1)} | inputs, **cache_argument(model, cache))
    mask = torch.nn.functional.pad(_MASK, (0, 1), value=1)
    assert error(*(forward(model, each, tokens(2, 1), mask) for each in (cache, native))) < 1e-4


def test_a_bidirectional_mask_is_refused(model, profile):
    cache = OscarCache(model, profile)
    model.config.is_causal = False
    with pytest.raises(OscarError, match="causal"):
        forward(model, cache, tokens(1, 9))


def test_a_model_that_was_never_readied_is_refused(model, profile):
    for implementation in ("eager", "sdpa"):
        with pytest.raises(OscarError, match="not the one that the cache was made for"):
            forward(tiny_model(attn_implementation=implementation), OscarCache(model, profile), tokens(1, 9))


def test_a_cache_refuses_another_readied_model(model, profile):
    cache, other = OscarCache(model, profile), tiny_model(seed=1)
    OscarCache(other, random_profile(other))
    with pytest.raises(OscarError, match="not the one that the cache was made for"):
        forward(other, cache, tokens(1, 9))
    assert error(forward(model, cache, tokens(1, 9)), forward(model, None, tokens(1, 9))) < 1e-4


def test_attention_that_ignores_the_cache_is_refused(model, profile):
    cache = OscarCache(model, profile)
    model.model.layers[1].self_attn.forward = lambda hidden_states, **kwargs: (hidden_states, None)
    with pytest.raises(OscarError, match="outside transformers' attention interface"):
        forward(model, cache, tokens(1, 9))


def test_a_dtype_change_needs_a_reset(model, profile):
    cache = OscarCache(model, profile)
    forward(model, cache, tokens(1, 9))
    with pytest.raises(OscarError, match="dtype changed"):
        forward(model.bfloat16(), cache, tokens(1, 1))
    cache.reset()
    assert forward(model, cache, tokens(1, 1)).dtype == torch.bfloat16


def test_bad_arguments(model, profile):
    for arguments, message in [
        ({"model": "Qwen/Qwen3-8B"}, "Expected a transformers model"),
        ({"profile": "file.safetensors"}, "load_profile"),
        ({"sink": -1}, "out of range"),
        ({"attention": "flash"}, "auto, fused, torch"),
    ]:
        with pytest.raises(OscarError, match=message):
            OscarCache(**{"model": model, "profile": profile} | arguments)
    with pytest.raises(OscarError, match="negative"):
        OscarCache(model, profile).crop(5)
    with pytest.raises(OscarError, match="GPU"):
        forward(model, OscarCache(model, profile, attention="fused"), tokens(1, 9))
