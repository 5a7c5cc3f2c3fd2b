import math
import random

import pytest

from oscar_eval.replay.answers import Answer
from oscar_eval.replay.changes import ends_in_a_loop, json_value, tool_calls
from oscar_eval.replay.divergence import TOP, kl, probabilities
from oscar_eval.statistics import pooled


def answer(text, cut_off=False, calls=()):
    return Answer(text, [1], cut_off, 1, "", list(calls))


def softmax(logits):
    total = sum(map(math.exp, logits))
    return [math.exp(logit) / total for logit in logits]


def top(shares):
    return probabilities((str(token), math.log(p)) for token, p in sorted(enumerate(shares), key=lambda x: -x[1])[:TOP])


def test_kl_of_the_likeliest_tokens_is_a_close_lower_bound():
    draw, found, whole = random.Random(0), 0, 0
    for _ in range(300):
        logits, noise = [draw.gauss(0, 4) for _ in range(300)], draw.choice([0.05, 0.3, 1, 5])
        p, q = softmax(logits), softmax([logit + draw.gauss(0, noise) for logit in logits])
        exact = sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))
        assert 0 <= kl(top(p), top(q)) <= exact + 1e-5 and kl(top(p), top(p)) == 0
        found, whole = found + (noise < 5) * kl(top(p), top(q)), whole + (noise < 5) * exact
    assert found > 0.9 * whole


def test_kl_is_large_where_the_lists_share_nothing_or_one_is_no_number():
    assert kl({"a": 0.99}, {"b": 0.99, "c": 1e-4}) > 8
    assert 10 < kl({"a": 0.99}, probabilities([("a", math.nan), ("b", -math.inf), ("c", None)])) < math.inf


def test_the_interval_over_clusters_covers_the_mean():
    draw, covered = random.Random(0), 0
    for _ in range(400):
        sizes = [draw.randint(2, 6) for _ in range(20)]
        found = pooled([size * draw.gauss(1, 1) for size in sizes], sizes)
        covered += found.low < 1 < found.high
    assert 0.91 < covered / 400 < 0.98


@pytest.mark.parametrize(
    "given",
    [
        answer('<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": {"name": "x", "arguments": 2}}}\n</tool_call>'),
        answer(
            '<think>{"name": "g", "arguments": {}}</think>'
            '{"parameters":{"b":{"name":"x","arguments":2},"a":1.0},"name":"f"}'
        ),
        answer('<function=f>{"a": 1, "b": {"name": "x", "arguments": 2}}</function>'),
        answer("", calls=[("f", '{"b": {"name": "x", "arguments": 2}, "a": 1}')]),
    ],
)
def test_a_tool_call_is_the_same_however_it_is_written(given):
    assert tool_calls(given) == [("f", '{"a": 1, "b": {"arguments": 2, "name": "x"}}')]


def test_json_is_compared_by_value():
    assert json_value(answer('Here:\n```json\n{"b": 1.0, "a": [true]}\n```')) == json_value(
        answer('{"a":[true],"b":1}')
    )
    assert json_value(answer('{"a": true}')) != json_value(answer('{"a": 1}'))
    assert not any(json_value(answer(text)) for text in ('{"a": 1', '{"a": NaN}', "7", '<think>{"a": 1}', "[" * 10**5))
    assert not tool_calls(answer('{"name": "Ada"}'))


def test_loops():
    draw = random.Random(0)
    for turn in range(1, 100):
        start, repeated = (draw.sample(range(10**6), count) for count in (50, turn))
        assert ends_in_a_loop(start + repeated * max(3, math.ceil(32 / turn)))
        assert not ends_in_a_loop(start + repeated * 2)
