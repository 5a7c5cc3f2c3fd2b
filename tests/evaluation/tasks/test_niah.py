import re

import pytest

from oscar_eval.tasks.suites import Niah
from oscar_eval.tasks.suites.base import Layout
from oscar_kv.errors import OscarError

NEEDLE = re.compile(r"The secret number of the (\w+ \w+) is (\d{7})\.")


def words(text):
    return len(text.split())


def layout(count, *rest):
    return Layout(lambda texts: list(map(count, texts)), *rest)


def asked(prompt):
    return [value for key, value in NEEDLE.findall(prompt) if key in prompt.rpartition("\n")[2]]


@pytest.mark.parametrize("haystack", [None, "One two. " * 50 + "endless " * 300, "Short."])
def test_prompts_fill_their_length_and_keep_needles_out_of_the_exact_windows(haystack):
    task = Niah(layout(words, 20, 40, 200), lengths=[1024, 4096], haystack=haystack)
    for name, (length, _, kind) in task.problems.items():
        prompt = task.prompt(name, 0)
        assert length - 128 - 40 < words(prompt) + 20 <= length - 128
        needles = list(NEEDLE.finditer(prompt))
        assert len(needles) == (1 if kind == "single" else 4)
        assert words(prompt[: needles[0].start()]) >= 40
        assert words(prompt[needles[-1].end() :]) >= 200 + 128


def test_depth_places_the_needle_up_to_128k():
    task = Niah(layout(words), lengths=[131072], depths=[0, 25, 100], kinds=["single"])
    for name, (_, depth, _) in task.problems.items():
        prompt = task.prompt(name, 0)
        assert NEEDLE.search(prompt).start() / len(prompt) == pytest.approx(depth / 100, abs=0.005)


def test_a_prompt_fits_where_tokens_do_not_add_up():
    def count(text):
        return words(text) + text.count(". ")

    task = Niah(layout(count), lengths=[2048], depths=[50], kinds=["single"])
    assert 1800 < count(task.prompt("2048/50/single", 0)) <= 2048 - 128


@pytest.mark.parametrize(("kind", "count"), [("single", 1), ("multikey", 1), ("multivalue", 4), ("multiquery", 4)])
def test_the_score_is_the_share_of_numbers_found(kind, count):
    task, name = Niah(layout(words), lengths=[1024], depths=[50]), f"1024/50/{kind}"
    prompt = task.prompt(name, 3)
    values = asked(prompt)
    others = [value for _, value in NEEDLE.findall(prompt) if value not in values]
    assert len(values) == count
    assert task.grade(name, 3, " ".join(values), None).score == 1
    assert task.grade(name, 3, " ".join(values[1:] + others), None).score == 1 - 1 / count
    assert task.grade(name, 4, " ".join(values), None).score == 0


def test_prompts_are_the_same_in_every_release():
    assert Niah(layout(words), lengths=[1024]).fingerprint() == "02e5bed06c4a6e96"


@pytest.mark.parametrize("wrong", [{"lengths": [512]}, {"lengths": [2**21]}, {"depths": [101]}, {"kinds": ["x"]}])
def test_settings_out_of_range(wrong):
    with pytest.raises(OscarError):
        Niah(layout(words), **wrong)
