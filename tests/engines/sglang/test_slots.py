"""Windows in borrowed pages and shared sinks, under a model of SGLang whose scheduler runs a step ahead."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from oscar_kv.attention import PAGE, Scoring, Windows
from oscar_kv.cache import budget
from oscar_kv.cache.sinks import sink_key
from oscar_kv.engines.sglang.slots import Slots
from oscar_kv.serving.cache import ServerCache
from oscar_kv.serving.weights import Attention
from tests.cache.test_host import on_host, uneven_spec

REQUESTS, LENGTH = 5, 100


class Engine:
    """An allocator, and steps that fill each request's sink pages with its token, and its ring's with its slot."""

    def __init__(self, page_size=PAGE, most_idle=None, host_entries=0, fixed=False, device="cpu"):
        spec, device = uneven_spec(Windows(20, 24, 3, bits=8)), torch.device(device)
        page_bytes = -(-spec.page_bytes // 128) * 128
        cost = budget.costs(spec := spec.paged(page_bytes), page_bytes, query_heads=2, context=LENGTH, chunk=LENGTH)
        plan = budget.divide(
            2**30, cost, page_size=page_size, max_tokens=17 * page_size, requests=REQUESTS, fixed_windows=fixed
        )
        layers = dict.fromkeys(spec.layers, Attention(2, Scoring(1.0), None, None, None, None))
        cache = ServerCache(spec, layers, page_bytes=page_bytes, request_slots=6, context=LENGTH, device=device)
        self.slots, self.each = Slots(cache, plan, True, most_idle), page_size // PAGE
        self.slots.allocator, self.free, self.running = self, list(range(1, plan.tokens // page_size + 1)), {}
        self.cached = set()  # the tokens whose history the prefix cache holds
        if host_entries:
            self.slots.keep_sinks_in(on_host(device, host_entries, self.slots.sink_bytes))

    def borrow(self, tokens):
        count = tokens // (self.each * PAGE)
        self.slots.evict((count - len(self.free)) * self.each * PAGE)
        pages, self.free = self.free[:count], self.free[count:]
        return self.slots.cache.to_device([page * self.each + part for page in pages for part in range(self.each)])

    def give_back(self, pages):
        self.free += (pages[:: self.each] // self.each).tolist()

    def is_cached(self, opening):
        return opening in self.cached

    def admit(self, slot, token):
        return slot, self.slots.longest_prefix(key(token), LENGTH), key(token), lambda: token

    def start(self, tokens):
        """Admit requests by slot, run a step, and return how many tokens each found cached."""
        new = [self.admit(slot, token) for slot, token in tokens.items()]
        self.slots.take(new)
        self.running |= tokens
        self.slots.begin_step(np.array(list(tokens), int), np.full(len(tokens), LENGTH), LENGTH)
        for slot, cached, *_ in new:
            sink, ring = self.pages(slot)
            self.slots.cache.pool[ring] = 100 + slot
            if not cached:
                self.slots.cache.pool[sink] = tokens[slot]
        return [cached for _, cached, *_ in new]

    def end(self, slot):
        self.slots.release(slot)
        del self.running[slot]

    def pages(self, slot):
        return self.slots.window_pages[slot].long().tensor_split([self.slots.windows.sink_pages])


def key(token):
    return lambda: sink_key([token], ())


def check_traffic(**options):
    choose, engine, hits = random.Random(0), Engine(**options), []
    slots, pool = engine.slots, engine.slots.cache.pool
    for _ in range(300):
        vacant = [slot for slot in range(1, REQUESTS + 1) if slot not in engine.running]
        hits += engine.start({slot: choose.randrange(1, 20) for slot in vacant if choose.random() < 0.7})
        for slot, token in list(engine.running.items()):
            sink, ring = engine.pages(slot)
            assert (pool[sink] == token).all() and (pool[ring] == 100 + slot).all()
            if choose.random() < 0.5:
                engine.end(slot)
        lent = slots.used_tokens + slots.idle_tokens
        assert len(set(engine.free)) * slots.budget.page_size + lent == slots.budget.tokens
    assert set(hits) == {0, LENGTH - 24} and 50 < np.count_nonzero(hits) < len(hits) - 50
    for slot in list(engine.running):
        engine.end(slot)
    slots.evict(slots.budget.tokens)
    assert len(engine.free) * slots.budget.page_size == slots.budget.tokens


@pytest.mark.parametrize(
    "options",
    [{}, {"page_size": 128}, {"most_idle": 1}, {"host_entries": 4}, {"host_entries": 4, "fixed": True}],
    ids=str,
)
def test_a_hit_always_gets_its_own_sink_and_no_page_is_lost(options):
    check_traffic(**options)


@pytest.mark.parametrize("host_entries", [0, 2])
def test_requests_on_one_prefix_share_the_sinks_pages(host_entries):
    engine = Engine(host_entries=host_entries)
    assert engine.start({1: 7}) + engine.start({2: 7, 3: 7}) == [0, 76, 76]
    assert len({tuple(engine.pages(slot)[0].tolist()) for slot in (1, 2, 3)}) == 1
    plan = engine.slots.budget
    assert engine.slots.used_tokens == (plan.sink_pages + 3 * plan.ring_pages) * PAGE


def with_idle_sinks(*tokens):
    engine = Engine()
    for token in tokens:
        engine.start({1: token})
        engine.end(1)
    return engine


@pytest.mark.parametrize("cached", [[3, 4], [1, 4], [1, 2, 3, 4]], ids=str)
def test_only_sinks_whose_history_is_gone_leave_before_the_prefix_caches_pages(cached):
    """That cache keeps an old history for a waiting request, and of a hybrid's only what precedes a kept state."""
    engine = with_idle_sinks(1, 2, 3, 4)
    engine.cached = set(cached)
    engine.slots.evict_stale(10**6, cached_tokens=LENGTH)
    assert [token for token in (1, 2, 3, 4) if engine.slots.longest_prefix(key(token), LENGTH)] == cached


def test_the_prefix_cache_is_asked_only_about_the_oldest_sinks():
    engine, asked = with_idle_sinks(1, 2, 3, 4), []
    engine.is_cached = lambda opening: asked.append(opening) or True
    engine.slots.evict_stale(10**6, cached_tokens=3 * LENGTH)
    assert asked == [1]


@pytest.mark.parametrize("is_preempting", [False, True])
def test_an_eviction_keeps_the_sinks_of_admitted_requests(is_preempting):
    engine = with_idle_sinks(1, 2)
    admitted = [engine.admit(token, token) for token in (1, 2)]
    engine.slots.is_preempting = is_preempting
    engine.slots.evict(10**6) if is_preempting else engine.slots.evict_stale(10**6, 0)
    engine.slots.take(admitted)
    engine.slots.begin_step(np.array([1, 2]), np.full(2, LENGTH), LENGTH)
    assert all((engine.slots.cache.pool[engine.pages(slot)[0]] == slot).all() for slot in (1, 2))


def test_a_transfer_waits_for_the_steps_that_may_still_write_its_slot(monkeypatch):
    engine, waits = Engine(fixed=True, host_entries=4), []
    for slot in (1, 2, 3):
        engine.start({slot: slot})
    engine.slots.cache = SimpleNamespace(device=torch.device("cuda"))
    for slot in (1, 2, 3, 4):
        monkeypatch.setattr(torch.cuda, "synchronize", lambda _, slot=slot: waits.append(slot))
        engine.slots.await_steps([slot])
    assert waits == [2, 3]


def test_a_request_that_just_ended_can_hit_though_more_run_than_the_host_holds():
    engine = Engine(host_entries=2)
    engine.start({slot: slot for slot in range(1, 6)})
    engine.end(1)
    assert engine.start({1: 1}) == [76] and (engine.slots.cache.pool[engine.pages(1)[0]] == 1).all()


def test_a_prefix_without_its_sink_is_never_served():
    with pytest.raises(RuntimeError, match="sink is not held"):
        Engine().slots.take([(1, 64, key(1), lambda: 1)])
