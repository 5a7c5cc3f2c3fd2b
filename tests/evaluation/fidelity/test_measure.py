import math

import pytest
import torch

from oscar_eval.fidelity import measure as measuring
from oscar_eval.fidelity.candidates import Candidate
from oscar_eval.fidelity.figures import compare, summarize
from oscar_eval.fidelity.measure import FAR, measure
from oscar_eval.fidelity.passages import Passage, read_passages
from oscar_kv import OscarCache, calibrate
from oscar_kv.attention import Windows
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.models import cache_argument
from tests.tiny_models import tiny_model, tiny_tokenizer

_IDS = torch.randint(3, 259, (80,), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5"])
@torch.no_grad()
def test_the_figures_are_those_of_decoding_token_by_token(family, monkeypatch):
    monkeypatch.setattr(measuring, "_CHUNK", 32)
    model = tiny_model(family)
    profile = baseline_profile("quarot", model.config)
    (result,) = measure(model, [Passage("text", _IDS, 40)], [Candidate(profile)], Windows(2, 6)).results
    for offset, found in ((0, result.near), (FAR, result.far)):
        positions, cache = torch.arange(80)[None] + offset, OscarCache(model, profile, sink=2, recent=6)
        steps = zip(_IDS[None].split(1, 1), positions.split(1, 1), strict=True)
        logits = [model(ids, position_ids=at, **cache_argument(model, cache)).logits[0] for ids, at in steps]
        packed = torch.cat(logits)[40:].double().log_softmax(-1)
        exact = model(_IDS[None], position_ids=positions).logits[0, 40:].double().log_softmax(-1)
        kl = (exact.exp() * (exact - packed)).sum(-1)
        losses = [float(torch.nn.functional.nll_loss(side[:-1], _IDS[41:]).exp()) for side in (packed, exact)]
        assert [found.kl, found.kl_p99] == pytest.approx([float(kl.mean()), float(kl.quantile(0.99))], rel=0.02)
        assert [found.perplexity, found.reference_perplexity] == pytest.approx(losses, rel=2e-3)
        assert found.top_token_agreement == pytest.approx(int(sum(packed.argmax(1) == exact.argmax(1))) / 40, abs=0.03)
    assert result.near.kl != result.far.kl
    assert result.bits_per_element == 3.0
    assert result.bits_per_element_with_windows == pytest.approx((128 * 3 + 8 * 32) / 80)


def test_intervals_cover_the_truth_when_neighbours_err_together():
    generator, covered = torch.Generator().manual_seed(0), 0
    for _ in range(10):
        rows = torch.rand(20, 4, generator=generator).repeat_interleave(32, 0).double()
        low, high = summarize([("text", rows)]).kl_interval
        covered += low < 0.5 < high
        assert 0.08 < high - low < 0.4  # 0.25 in theory; resampling single tokens would give 0.045
    assert covered >= 8


def test_tokens_that_a_model_rules_out_add_nothing():
    exact, packed = torch.tensor([[[0.5, 0.5, 0.0]], [[0.25, 0.75, 0.0]]]).log()
    kl, _, loss, reference_loss = compare(exact, packed, torch.tensor([0]))[0].tolist()
    assert [kl, loss, reference_loss] == pytest.approx([math.log(4 / 3) / 2, math.log(4), math.log(2)])


def test_layer_errors_single_out_a_wrong_codec():
    model = tiny_model(num_hidden_layers=3)
    profile = calibrate(model, tiny_tokenizer(), tokens=2048, bits=4.5)  # so that all layers have one width
    wrong = type(profile)("refined", profile.identity, {**profile.layers, 2: profile.layers[1]})
    passages = read_passages([], tiny_tokenizer(), model.config, Windows(4, 16), context=256, count=1)
    report = measure(model, passages, [Candidate(profile), Candidate(wrong)], Windows(4, 16), far=False)
    right, mismatched = (result.layers for result in report.results)
    assert right[2].calibrated_value_error == float(profile.statistics["layers.2.value.error"])
    assert mismatched[2].calibrated_value_error is None
    assert mismatched[1].attention_error == right[1].attention_error
    assert mismatched[2].attention_error > 2 * right[2].attention_error
    assert mismatched[2].value_error > 2 * right[2].value_error
