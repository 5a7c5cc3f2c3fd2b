import re

import pytest

from oscar_eval.fidelity.haystack import plant
from oscar_eval.fidelity.passages import read_haystack
from oscar_kv import OscarError
from oscar_kv.attention import Windows
from tests.tiny_models import tiny_config, tiny_tokenizer

_FILLER = ["·"] * 2**15


def _words(text):
    return re.findall(r"\d{1,3}| ?[a-zA-Z]+|.|\n", text)


@pytest.mark.parametrize(
    ("encode", "sink", "recent", "asked"),
    [(_words, 64, 256, [32, 100]), (list, 64, 256, [16, 100]), (_words, 0, 3300, [16, 100])],
)
def test_every_answer_stands_once_outside_the_windows(encode, sink, recent, asked):
    ids, lengths = plant(_FILLER, [4096, 2**15], encode, sink, recent)
    assert len(ids) == 2**15 and [len(probes.facts.targets) for probes in lengths] == asked
    for probes in lengths:
        assert all(probe.start + len(probe.ids) == probes.context for probe in probes.all)
        for probe, pattern in ((probes.facts, r"\d{9}"), (probes.calls, r'/srv/[^"]+')):
            packed = "".join(ids[max(sink, 1) : probe.start - recent])
            answers = {re.findall(pattern, "".join(probe.ids[at.start : at.stop]))[0] for at in probe.targets}
            assert len(answers) == len(probe.targets) and all(packed.count(answer) == 1 for answer in answers)


def test_a_longer_context_extends_a_shorter_one():
    (short, [alone]), (long, [first, _]) = (plant(_FILLER, n, _words, 64, 256) for n in ([2048], [2048, 8192]))
    assert long[:2048] == short and [probe.ids for probe in alone.all] == [probe.ids for probe in first.all]


def test_contexts_without_room_are_refused():
    for contexts, recent, message in [
        ([700], 256, "no room"),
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
