"""Widths for each head: the look-ups that reveal the need, the layers' gains, and the allocation."""

import itertools
import random
import re

import pytest
import torch

from oscar_kv import OscarError, calibrate
from oscar_kv.attention import Windows
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.calibration.allocation import allocate
from oscar_kv.calibration.gains import layer_gains
from oscar_kv.calibration.lookups import with_lookups
from tests.tiny_models import tiny_model

WIDTHS = torch.tensor([1, 2, 4])
IDS = torch.randint(3, 259, (64,), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("budget", [2.0, 2.2, 3.0, 4.0])
def test_each_head_keeps_its_budget_and_no_choice_of_as_many_bits_is_much_better(seed, budget):
    sizes = (2 * torch.randn(6, 3, 1, generator=torch.Generator().manual_seed(seed))).exp().double()
    harm = sizes * torch.tensor([4, 1, 0.08])
    every = torch.tensor(list(itertools.product(range(3), repeat=6)))
    for own, chosen in zip(harm.transpose(0, 1), allocate(harm, [1, 2, 4], budget, [64] * len(harm)).T, strict=True):
        spent = int(WIDTHS[chosen].sum())
        assert int(6 * budget) - 1 <= spent <= 6 * budget
        rivals = own[range(6), every].sum(1)[WIDTHS[every].sum(1) <= spent]
        assert own[range(6), chosen].sum() <= 1.3 * rivals.min()


def test_a_long_vector_pays_more_for_its_bits():
    harm = torch.tensor([[1.5, 0.0], [1.0, 0.0], [1.0, 0.0]]).double()[:, None]
    assert allocate(harm, [2, 4], 3.0, [128, 64, 64])[:, 0].tolist() == [0, 1, 1]


def test_the_default_spends_the_papers_bits_on_the_heads_that_are_heard(tokenizer):
    model = tiny_model(head_dim=128, num_hidden_layers=4).requires_grad_(False)
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight.unflatten(1, (2, -1))[:, index % 2] *= 0.01
    profile = calibrate(model, tokenizer, tokens=512)
    assert 2.125 <= profile.bits_per_element <= 2.25
    for index, _, codec in profile.codecs():
        assert codec.bits[index % 2] < codec.bits[1 - index % 2] or codec.bits == (2, 2)
    assert sum(codec.bits[1 - index % 2] for index, _, codec in profile.codecs()) >= 24


def test_a_gain_sees_a_norm_after_the_projection():
    """OLMo 2 normalizes attention's output, so a projection ten times as large is no louder."""
    model = tiny_model("olmo2").requires_grad_(False)
    before = layer_gains(model, IDS, [0, 1])
    model.model.layers[1].self_attn.o_proj.weight.mul_(10)
    after = layer_gains(model, IDS, [0, 1])
    assert [after[index] / before[index] for index in (0, 1)] == pytest.approx([1, 0.01], rel=0.02)


@pytest.mark.parametrize(("length", "seed"), [(1280, 0), (2048, 1), (2048, 2), (4096, 3)])
def test_lookups_use_one_of_several_look_alikes_from_outside_the_windows(tokenizer, length, seed):
    windows, ids = Windows(16, 64), torch.tensor(tokenizer("~" * length).input_ids[-length:])
    text = tokenizer.decode(planted := with_lookups(ids, tokenizer, random.Random(seed), windows))
    assert len(planted) == length and text.startswith("~" * 16)
    end = text.rindex("~" * 64)
    history, ending = text[:end].lower(), text[end:].lower()
    entries = [line for line in history.replace("~", "").split("\n") if line]
    stems = {stem for stem in re.findall(r"(?=((?:[bdfgklmnprstvz][aeiou]){3}))", ending) if history.count(stem) == 3}
    assert len(entries) >= 9 and len(stems) >= len(entries) // 3


def test_a_sequence_too_short_for_a_lookup_is_left_alone(tokenizer):
    assert torch.equal(with_lookups(IDS, tokenizer, random.Random(0), Windows(8, 16)), IDS)


def test_without_logits_to_weigh_layers_by_no_head_gets_one_bit(tokenizer):
    model = tiny_model().requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.weight.mul_(1e-3)
    assert {codec.bits for *_, codec in calibrate(model.model, tokenizer, tokens=512).codecs()} == {(2, 2)}
    with pytest.raises(OscarError, match="needs 1-bit codes"):
        calibrate(model.model, tokenizer, tokens=512, bits=2)


def test_the_least_budget_is_kept_and_its_pages_hold_paged_windows(tokenizer):
    model = tiny_model(head_dim=64)
    profile = calibrate(model, tokenizer, tokens=512, bits=1.5)
    assert profile.bits_per_element == 1.5
    for bits, dtype, positions in ((8, torch.bfloat16, 8), (16, torch.bfloat16, 4), (16, torch.float32, 2)):
        spec = CacheSpec.of(profile, profile.identity, profile.layers, windows=Windows(bits=bits), dtype=dtype)
        paged = spec.paged(spec.page_bytes)
        assert paged.windows.page_size == positions and paged.window_bytes <= spec.page_bytes
