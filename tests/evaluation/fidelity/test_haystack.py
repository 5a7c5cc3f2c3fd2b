import re

import pytest

from oscar_eval.fidelity.haystack import plant
from oscar_eval.fidelity.lookups import draw_lookups
from oscar_eval.fidelity.passages import read_haystack
from oscar_eval.tasks.runners.chat import encode, layout
from oscar_eval.tasks.suites.lookups import KINDS, Lookups
from oscar_kv import OscarError
from oscar_kv.attention import Windows
from tests.tiny_models import tiny_config, tiny_tokenizer

_FILLER = ["·"] * 2**15


def _words(text):
    return re.findall(r"\d{1,3}| ?[a-zA-Z]+|.|\n", text)


@pytest.mark.parametrize(
    ("split", "sink", "recent", "asked"),
    [(_words, 64, 256, [4, 8]), (list, 64, 256, [4, 8]), (list, 0, 3300, [2, 8])],
)
def test_every_answer_stands_once_outside_the_windows(split, sink, recent, asked):
    ids, lengths = plant(_FILLER, [4096, 2**15], split, sink, recent)
    assert len(ids) == 2**15 and [len(probes.calls.targets) for probes in lengths] == asked
    for probes in lengths:
        assert all(probe.start + len(probe.ids) == probes.context for probe in probes.all)
        calls = probes.calls
        packed = "".join(ids[max(sink, 1) : calls.start - recent])
        answers = {re.findall(r'/srv/[^"]+', "".join(calls.ids[at.start : at.stop]))[0] for at in calls.targets}
        assert len(answers) == len(calls.targets) and all(packed.count(answer) == 1 for answer in answers)


def test_look_ups_are_evals_prompts_with_answers_that_its_grader_accepts():
    tokenizer = tiny_tokenizer()
    task, drawn = Lookups(layout(tokenizer, Lookups, 4, 16), [4096]), draw_lookups(tokenizer, 4096, Windows(4, 16), 49)
    assert sorted(entries.kind for entries in drawn[:4]) == sorted(KINDS) and len(drawn) == 5
    for problem, (entries, probe) in zip(task.problems, ((e, p) for e in drawn for p in e.questions), strict=False):
        prompt, whole = encode(tokenizer, task, task.prompt(problem, 0)), entries.ids + probe.ids
        assert whole[: len(prompt)] == prompt and probe.start == len(entries.ids) and len(whole) <= 4096
        assert task.grade(problem, 0, tokenizer.decode(whole[len(prompt) :]) + ")", None).score == 1
        assert tokenizer.decode(probe.ids[probe.scored[0] :]) == task.entry(problem, 0).value


def test_look_ups_go_on_to_new_seeds_with_the_kinds_that_fit():
    drawn = draw_lookups(tiny_tokenizer(), 1024, Windows(4, 16), 60)
    assert len({tuple(entries.ids) for entries in drawn}) == 20 and "tools" not in {entries.kind for entries in drawn}
    with pytest.raises(OscarError, match="no room"):
        draw_lookups(tiny_tokenizer(), 1024, Windows(4, 800), 0)


def test_a_longer_context_extends_a_shorter_one():
    (short, [alone]), (long, [first, _]) = (plant(_FILLER, n, _words, 64, 256) for n in ([2048], [2048, 8192]))
    assert long[:2048] == short and [probe.ids for probe in alone.all] == [probe.ids for probe in first.all]


def test_contexts_without_room_are_refused():
    for contexts, recent, message in [
        ([500], 256, "no room"),
        ([4096], 4000, "no room"),
        ([4096, 4500], 256, "too close"),
        (range(2048, 20000, 2048), 256, "at most 8"),
    ]:
        with pytest.raises(OscarError, match=message):
            plant(_FILLER, contexts, _words, 64, recent)


def test_built_in_filler_repeats_and_the_scored_text_does_not():
    tokenizer, config = tiny_tokenizer(), tiny_config(max_position_embeddings=2**16)
    assert not read_haystack([], tokenizer, config, Windows(), []).repeats
    haystack = read_haystack([], tokenizer, config, Windows(), [4096, 2**16])
    whole = tokenizer.decode(haystack.ids)
    assert haystack.repeats and len(haystack.ids) == 2**16
    for probes in haystack.lengths:
        assert all(whole.count(tokenizer.decode(probes.text.ids[at : at + 64])) == 1 for at in range(0, 384, 64))


def test_files_are_joined_in_order(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name * 1100)
    haystack = read_haystack([tmp_path / "a", tmp_path / "b"], tiny_tokenizer(), tiny_config(), Windows(), [2048])
    text = tiny_tokenizer().decode(haystack.ids)
    assert text.startswith("a" * 64) and text.endswith("b" * 384) and not haystack.repeats
