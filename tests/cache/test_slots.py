"""Sinks that outlive their requests."""

import random

import pytest
import torch

from oscar_kv.attention import Windows
from oscar_kv.cache.sinks import SinkStore, sink_key
from oscar_kv.cache.slots import Request, RequestSlots


def key(token):
    return lambda: sink_key([token], ())


def step(slots, requests, new=()):
    slots.settle()
    slots.before_step(requests, new)


@pytest.mark.parametrize("entries", [1, 2, 5])
def test_a_hit_always_gets_its_own_sink(entries):
    """Batches that hit, publish and evict at once, on slots that change hands at every step."""
    choose, exact = random.Random(entries), torch.zeros(2, 4, 1)
    slots = RequestSlots(4, Windows(2, 2), SinkStore(list(exact), entries))
    for _ in range(300):
        tokens = {slot: choose.randrange(1, 7) for slot in choose.sample(range(4), 3)}
        batch = [Request(slot, slots.longest_prefix(key(token), 9), 9, key(token)) for slot, token in tokens.items()]
        step(slots, batch, tokens)
        for slot, start, *_ in batch:
            assert not start or (start == 7 and (exact[:, slot] == tokens[slot]).all())
            exact[:, slot] = tokens[slot]
            slots.release(slot)
    assert slots.hits > 50 and slots.misses > 50


def test_a_prefix_without_its_sink_is_never_served():
    slots = RequestSlots(2, Windows(2, 2), SinkStore([torch.zeros(2, 1)], 1))
    with pytest.raises(RuntimeError, match="sink is not held"):
        step(slots, [Request(1, 4, 9, key(1))], [1])


def test_requests_that_just_ended_can_hit_though_more_run_than_the_store_holds():
    exact = torch.arange(40.0)[:, None]
    slots = RequestSlots(40, Windows(2, 2), SinkStore([exact], 4))
    step(slots, [Request(slot, 0, 9, key(slot)) for slot in range(40)], range(40))
    for slot in range(3):
        slots.release(slot)
    for end in range(10, 200):
        step(slots, [Request(slot, end - 1, end, key(slot)) for slot in range(3, 40)])
    assert [slots.longest_prefix(key(slot), 100) for slot in range(3)] == [98] * 3
    step(slots, [Request(0, 98, 100, key(2))], [0])
    assert exact[0] == 2
