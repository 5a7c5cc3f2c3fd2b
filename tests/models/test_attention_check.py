"""The trial pass finds what a model's attention does beside plain attention, and leaves the model alone."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from oscar_kv import OscarError
from oscar_kv.models.attention_check import require_plain_attention
from tests.tiny_models import tiny_model

_STOCK = modeling_llama.eager_attention_forward


def _with_a_bias(module, queries, keys, values, mask, **options):
    return _STOCK(module, queries, keys, values, mask - 0.5 * torch.arange(keys.shape[2]), **options)


def _with_a_cap_of_its_own(module, queries, keys, values, mask, scaling, **options):
    keys, values = (modeling_llama.repeat_kv(side, 2) for side in (keys, values))
    weights = (torch.tanh(queries @ keys.mT * scaling / 50) * 50 + mask).softmax(-1)
    return (weights @ values).transpose(1, 2), weights


def _with_another_scale(module, *tensors, scaling, **options):
    return _STOCK(module, *tensors, scaling=1.2 * scaling, **options)


def _with_a_sink_of_its_own(module, queries, keys, values, mask, **options):
    keys, values = (torch.nn.functional.pad(side, (0, 0, 0, 1)) for side in (keys, values))
    return _STOCK(module, queries, keys, values, torch.nn.functional.pad(mask, (0, 1)), **options)


@pytest.mark.parametrize(
    "attention", [_with_a_bias, _with_a_sink_of_its_own, _with_a_cap_of_its_own, _with_another_scale]
)
def test_what_the_cache_would_ignore_is_refused(attention, monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", attention)
    with pytest.raises(OscarError, match="layer 0 has a bias or a mask of its own, or is not softmax attention"):
        require_plain_attention(tiny_model())


def test_a_config_that_misstates_a_shape_is_refused():
    model = tiny_model()
    model.config.num_key_value_heads = 4
    with pytest.raises(OscarError, match=r"\(2, 32, 32\), and its config says \(4, 32, 32\)"):
        require_plain_attention(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "gemma4"])
def test_it_runs_once_and_leaves_no_trace(family, dtype):
    model, passes = tiny_model(family, dtype=dtype, attention_dropout=0.5).train(), []
    model.model.register_forward_hook(lambda *_: passes.append(1))
    before = model.config._attn_implementation, torch.random.get_rng_state()
    for _ in range(2):
        require_plain_attention(model)
    assert (passes, model.training, model.config._attn_implementation) == ([1], True, before[0])
    assert torch.equal(torch.random.get_rng_state(), before[1])
