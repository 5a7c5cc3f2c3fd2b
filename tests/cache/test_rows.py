"""Sinks that outlive their requests."""

import random

import pytest
import torch

from oscar_kv.attention import Windows
from oscar_kv.cache.rows import Request, Rows
from oscar_kv.cache.sinks import SinkStore, sink_key


def key(token):
    return lambda: sink_key([token], ())


def step(rows, requests, new=()):
    rows.settle()
    rows.before_step(requests, new)


@pytest.mark.parametrize("entries", [1, 2, 5])
def test_a_hit_always_gets_its_own_sink(entries):
    """Batches that hit, publish and evict at once, on rows that change hands at every step."""
    choose, exact = random.Random(entries), torch.zeros(2, 4, 1)
    rows = Rows(4, Windows(2, 2), SinkStore(list(exact), entries))
    for _ in range(300):
        tokens = {row: choose.randrange(1, 7) for row in choose.sample(range(4), 3)}
        batch = [Request(row, rows.longest_prefix(key(token), 9), 9, key(token)) for row, token in tokens.items()]
        step(rows, batch, tokens)
        for row, start, *_ in batch:
            assert not start or (start == 7 and (exact[:, row] == tokens[row]).all())
            exact[:, row] = tokens[row]
            rows.release(row)
    assert rows.hits > 50 and rows.misses > 50


def test_a_prefix_without_its_sink_is_never_served():
    rows = Rows(2, Windows(2, 2), SinkStore([torch.zeros(2, 1)], 1))
    with pytest.raises(RuntimeError, match="sink is not held"):
        step(rows, [Request(1, 4, 9, key(1))], [1])


def test_requests_that_just_ended_can_hit_though_more_run_than_the_store_holds():
    exact = torch.arange(40.0)[:, None]
    rows = Rows(40, Windows(2, 2), SinkStore([exact], 4))
    step(rows, [Request(row, 0, 9, key(row)) for row in range(40)], range(40))
    for row in range(3):
        rows.release(row)
    for end in range(10, 200):
        step(rows, [Request(row, end - 1, end, key(row)) for row in range(3, 40)])
    assert [rows.longest_prefix(key(row), 100) for row in range(3)] == [98] * 3
    step(rows, [Request(0, 98, 100, key(2))], [0])
    assert exact[0] == 2
