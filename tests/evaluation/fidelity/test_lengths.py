import functools
import math
from dataclasses import replace

import pytest
import torch
from transformers import DynamicCache

from oscar_eval.fidelity import probing
from oscar_eval.fidelity.candidates import Candidate
from oscar_eval.fidelity.figures import mean
from oscar_eval.fidelity.gate import Outcome, gate, questions_for
from oscar_eval.fidelity.haystack import Probe, Probes
from oscar_eval.fidelity.lengths import at_length, recall_change
from oscar_eval.fidelity.lookups import Entries
from oscar_eval.fidelity.measure import measure
from oscar_eval.fidelity.passages import Haystack
from oscar_eval.fidelity.probing import Predictions, ProbeRunner, look_up
from oscar_kv import OscarCache
from oscar_kv.attention import Windows
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.models import cache_argument
from tests.tiny_models import tiny_model, tiny_tokenizer

_IDS = torch.randint(3, 259, (200,), generator=torch.Generator().manual_seed(0)).tolist()
_ANSWERS = [range(3, 6), range(7, 10), range(25, 27)]  # in chunks of 8, one straddles two and one chunk has none


def _probes(context):
    """One starts a token after the other."""
    text = Probe(context - 27, _IDS[context - 27 : context], [range(1, 27)])
    return Probes(context, text, Probe(context - 28, _IDS[160:188], _ANSWERS))


def _entries(length, questions=2):
    asked = [Probe(length, _IDS[130 + 2 * n : 136 + 2 * n], [range(3, 6)]) for n in range(questions)]
    return Entries("json", _IDS[:length], asked)


_HAYSTACK = Haystack(_IDS[:120], [_probes(50), _probes(120)], False, [[_entries(n), _entries(n + 4)] for n in (30, 90)])


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(probing, "_CHUNK", 8)
    monkeypatch.setattr(probing, "PREFILL_CHUNK", 16)


def _measure(model, methods, windows):
    candidates = [Candidate(baseline_profile(method, model.config)) for method in methods]
    return measure(model, [], candidates, windows, haystack=_HAYSTACK, tokenizer=tiny_tokenizer()).results


@pytest.fixture(scope="module")
def report():
    candidates = [Candidate(baseline_profile("naive", (model := tiny_model()).config))]
    return measure(model, [], candidates, Windows(2, 6), haystack=_HAYSTACK, tokenizer=tiny_tokenizer())


def _exact(model, probe):
    logits = model(torch.tensor([_IDS[: probe.start] + probe.ids])).logits[0]
    return logits[[probe.start + at - 1 for at in probe.scored]].double().log_softmax(-1)


def _decoded(model, profile, windows, probe):
    """A prompt of one chunk sees itself exactly, as the prefix does."""
    cache = cache_argument(model, OscarCache(model, profile, sink=windows.sink, recent=windows.recent))
    model(torch.tensor([_IDS[: probe.start]]), **cache)
    logits = torch.cat([model(torch.tensor([[token]]), **cache).logits[0] for token in probe.ids])
    return logits[[at - 1 for at in probe.scored]].double().log_softmax(-1)


def _served(model, profile, windows, probe, chunk=16):
    """The prefix in chunks, and then the question with its answer."""
    cache = cache_argument(model, OscarCache(model, profile, sink=windows.sink, recent=windows.recent))
    for ids in (*torch.tensor([_IDS[: probe.start]]).split(chunk, 1), torch.tensor([probe.ids])):
        logits = model(ids, **cache).logits[0]
    return logits[[at - 1 for at in probe.scored]].double().log_softmax(-1)


def _loss(predict, lookups):
    questions = [probe for entries in lookups for probe in entries.questions]
    losses = (-predict(probe).gather(1, torch.tensor(probe.ids)[probe.scored, None]).sum() for probe in questions)
    return float(sum(losses)) / len(questions)


@pytest.mark.parametrize(
    ("family", "method"), [("llama", "fp8"), ("gpt_oss", "quarot"), ("gemma2", "quarot"), ("qwen3_5", "quarot")]
)
@torch.no_grad()
def test_text_follows_an_exact_prompt_and_look_ups_a_chunked_one(family, method):
    model = tiny_model(family)
    (result,) = _measure(model, [method], Windows(2, 6))
    profile, windows = baseline_profile(method, model.config), Windows(0, 0) if method == "fp8" else Windows(2, 6)
    assert (result.sink, result.recent) == (windows.sink, windows.recent)
    for probes, lookups, found in zip(_HAYSTACK.lengths, _HAYSTACK.lookups, result.lengths, strict=True):
        for probe, kl in ((probes.text, found.text_kl), (probes.calls, found.tool_call_kl)):
            exact, packed = _exact(model, probe), _decoded(model, profile, windows, probe)
            assert kl.value == pytest.approx(float((exact.exp() * (exact - packed)).sum(-1).mean()), rel=0.02)
        served = functools.partial(_served, model, profile, windows)
        assert found.exact_answer_loss == pytest.approx(_loss(functools.partial(_exact, model), lookups), abs=1e-3)
        assert found.answer_loss == pytest.approx(_loss(served, lookups), abs=1e-4)
    if len(profile.layers) > 1:  # else no layer reads another's errors
        assert found.answer_loss != pytest.approx(_loss(functools.partial(served, chunk=200), lookups), abs=1e-4)


def test_windows_that_cover_everything_change_nothing():
    model = tiny_model()
    model.config.dtype = torch.bfloat16  # so the prefix is kept in 16 bits
    for found in _measure(model, ["naive"], Windows(4, 120))[0].lengths:
        assert max(found.text_kl.value, found.tool_call_kl.value, abs(found.answer_loss_change.value)) < 1e-5
        assert (found.recalled, found.recall_change.lost, found.examples) == (found.exact_recalled, 0, [])


def test_differences_are_paired_with_the_first_method():
    first, same, finer = (r.lengths[-1] for r in _measure(tiny_model(), ["naive", "naive", "saw-int4"], Windows(2, 6)))
    assert first.against_first is None and same.against_first.text_kl.value == 0
    assert same.against_first.tool_call_kl.interval == same.against_first.answer_loss.interval == (0, 0)
    assert finer.against_first.text_kl.value == pytest.approx(finer.text_kl.value - first.text_kl.value)
    assert finer.against_first.answer_loss.value == pytest.approx(finer.answer_loss - first.answer_loss)


@torch.no_grad()
def test_longrope_keeps_one_set_of_frequencies():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_theta": 1e4}
    model = tiny_model("phi3", hidden_size=128, original_max_position_embeddings=64, rope_parameters=rope)
    entries, calls = _HAYSTACK.lookups[-1][0], _HAYSTACK.lengths[-1].calls
    found = ProbeRunner(model, _HAYSTACK).exact | look_up(model, entries, 120, DynamicCache(), "exact")
    for probe in (calls, entries.questions[0]):
        expected = -_exact(model, probe).gather(1, torch.tensor(probe.ids)[probe.scored, None])[:, 0]
        assert found[probe].loss.tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_an_answer_is_recalled_only_if_every_token_is():
    probes, lookups, tokenizer = _probes(50), [_entries(30, 3)], tiny_tokenizer()
    questions = lookups[0].questions

    def predictions(*wrong):
        tops = {probe: torch.tensor(probe.ids)[probe.scored] for probe in (*probes.all, *questions)}
        for index in wrong:
            tops[questions[index // 3]][index % 3] = tokenizer.convert_tokens_to_ids("x")
        return {probe: Predictions(top, torch.ones(len(top)), torch.ones(len(top))) for probe, top in tops.items()}

    found = at_length(probes, lookups, predictions(0, 1), predictions(4, 7), predictions(), tokenizer)
    assert (found.facts, found.exact_recalled, found.recalled) == (3, 2, 1)
    assert (found.recall_change.lost, found.recall_change.gained, found.against_first.recall.lost) == (2, 1, 2)
    assert found.recall_change.points.value == pytest.approx(-100 / 3)
    assert [(example.probe, example.packed) for example in found.examples] == [("fact", "x")] * 2
    assert found.examples[0].before == tokenizer.decode(questions[1].ids[:4])


@pytest.mark.parametrize(
    ("questions", "right", "lost", "gained", "outcome", "words"),
    [
        (questions_for(2), 0.36, 0.06, 0.02, Outcome.FAILED, "Failed: the loss of recall is 4.0 points"),
        (questions_for(2), 0.36, 0.04, 0.04, Outcome.PASSED, "within the limit"),
        (100, 0.36, 0.06, 0.02, Outcome.UNDECIDED, "100 questions are too few"),
        (100, 0.96, 0.01, 0, Outcome.UNDECIDED, "100 questions are too few"),
        (2000, 0.01, 0.01, 0, Outcome.UNDECIDED, "only 20 of 2,000"),
    ],
)
def test_the_gate_decides_only_what_its_questions_show(report, questions, right, lost, gained, outcome, words):
    ranks = (torch.randperm(questions, generator=torch.Generator().manual_seed(0)) + 0.5) / questions
    before, after = ranks < right, (lost < ranks) & (ranks < right + gained)
    change = recall_change([_entries(30, 25)] * (questions // 25), before, after)
    found = replace(report.results[0].lengths[0], facts=questions, exact_recalled=before.sum(), recall_change=change)
    decided, (verdict,) = gate(replace(report, results=[replace(report.results[0], lengths=[found])]), None, 2)
    assert decided is outcome and words in verdict


def test_intervals():
    values = torch.tensor([1.0, 2, 4, 8, 3, 5, 7, 0, 6, 9, 10]).double()
    reach = 2.228 * float(values.std()) / math.sqrt(11)
    assert mean(values.split(1)).interval == pytest.approx((5 - reach, 5 + reach), abs=0.01)
    assert mean([value.repeat(32) for value in values]).interval == pytest.approx((5 - reach, 5 + reach), abs=0.01)
    assert mean([values]).interval is None
    right, lookups = torch.ones(100, dtype=torch.bool), [_entries(30, 5)] * 20
    together = recall_change(lookups, right, torch.arange(100) >= 10).points
    apart = recall_change(lookups, right, torch.arange(100) % 10 > 0).points
    assert together.value == apart.value == -10 and together.interval[0] < apart.interval[0] - 5
    assert recall_change(lookups, right, right).points.interval == pytest.approx((-2.9, 2.9), abs=0.1)
    generator, covered = torch.Generator().manual_seed(0), 0
    for _ in range(200):
        low, high = recall_change(lookups, right, torch.rand(100, generator=generator) > 0.1).points.interval
        covered += low < -10 < high
    assert covered >= 180
