"""How a server's memory is divided."""

import dataclasses

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from oscar_kv import OscarError
from oscar_kv.attention import DecodeBatch, LayerSpec, Windows
from oscar_kv.attention.cuda import gpu, store
from oscar_kv.cache import budget
from oscar_kv.cache.budget import GIB
from oscar_kv.cache.spec import CacheSpec, rank_heads
from oscar_kv.codec.synthetic import random_layer_codec
from tests.attention.emulator import EmulatedGpu
from tests.attention.reference import Sequences
from tests.attention.test_shapes import FUSED, LATENT, Case


@pytest.fixture(scope="module")
def spec():
    """Qwen3-8B's."""
    codecs = dict.fromkeys(range(36), random_layer_codec(128, 1))
    layers = {index: LayerSpec(codec, 8, Windows(bits=8), torch.bfloat16) for index, codec in codecs.items()}
    return CacheSpec(layers, codecs)


def costs(spec, query_heads=32, context=40960, chunk=8192, **more):
    paged = spec.paged(spec.page_bytes)
    return budget.costs(paged, spec.page_bytes, query_heads=query_heads, context=context, chunk=chunk, **more)


@pytest.mark.parametrize(
    ("heads", "ranks", "firsts", "count"), [(8, 2, [0, 4], 4), (2, 2, [0, 1], 1), (2, 8, [0] * 4 + [1] * 4, 1)]
)
def test_heads_of_each_rank(heads, ranks, firsts, count):
    assert [rank_heads(heads, ranks, rank) for rank in range(ranks)] == [(first, count) for first in firsts]


@pytest.mark.parametrize(("gib", "page_size", "draft"), [(4, 64, 0), (20, 256, 0), (50, 64, 4096), (100, 64, 0)])
def test_the_budget_is_spent_and_not_exceeded(spec, gib, page_size, draft):
    plan = budget.divide(gib * GIB, cost := costs(spec, unpacked_token=draft), page_size=page_size)
    assert (plan.sink_pages, plan.ring_pages) == (4 * 64 // page_size, 16 * 64 // page_size)
    spent = (plan.tokens + page_size) * (cost.token + draft)
    spent += (plan.requests + 1) * cost.table + cost.with_scratch(plan.requests)
    assert 0 <= gib * GIB - spent < 0.002 * gib * GIB
    assert plan.running(plan.longest) == 1 and plan.running(plan.longest + 1) == 0
    assert plan.running(page_size) < plan.requests  # the pool fills before the request slots run out


def test_a_cap_on_tokens_leaves_out_one_requests_windows(spec):
    plan = budget.divide(50 * GIB, costs(spec), max_tokens=64_000)
    assert (plan.tokens, plan.longest, plan.running(640)) == (64_000 + 1280, 64_000 - 128, 33)


def test_fixed_windows_are_set_aside_for_every_request(spec):
    plan = budget.divide(50 * GIB, cost := costs(spec), requests=500, fixed_windows=True)
    assert (plan.window_tokens, plan.running(640)) == (0, 500)
    assert 0.98 * 50 * GIB < plan.tokens * cost.token + 501 * cost.windows + cost.fixed < 50 * GIB


def test_a_pool_without_room_for_a_request_is_refused():
    cost = budget.Costs(token=100, bf16_token=800, windows=12800, table=10, sink=6400, fixed=0)
    assert budget.divide(GIB, cost, max_tokens=192).longest == 64
    with pytest.raises(OscarError, match="at least 192"):
        budget.divide(GIB, cost, max_tokens=191)


@pytest.mark.parametrize("megabytes", [30, 2000])
def test_native_states_are_kept_for_as_many_requests_as_the_pool_holds(spec, megabytes):
    native = budget.NativeStates(request=megabytes * 2**20, fixed=GIB)
    cost = costs(spec, native=native)
    plan = budget.divide(50 * GIB, cost)
    assert plan.native_bytes == GIB + plan.requests * native.request
    assert 0.96 * 50 * GIB < plan.native_bytes + plan.tokens * cost.token + cost.fixed < 50 * GIB
    assert plan.running(32768) >= 0.95 * plan.requests
    assert plan.tokens < 32768 * 1.2 * (plan.requests + 1)
    with pytest.raises(OscarError, match=r"native states of 2000 requests.*Lower --max-running-requests"):
        budget.divide(50 * GIB, cost, requests=2000)


@pytest.mark.parametrize("windows", [Windows(), Windows(spare=7), Windows(0, 1, spare=2)], ids=str)
@pytest.mark.parametrize(
    "case", [*FUSED, Case("64", (64, 64), (2, 2), share=1), Case("128", (128, 128), (2, 2))], ids=str
)
def test_the_bound_on_decodes_scratch_is_what_the_kernels_are_given(case, windows, monkeypatch):
    """No kernel is built or launched. The card is so large that the windows are cut into the most tiles."""
    card = EmulatedGpu()
    card.card = dataclasses.replace(card.card, sm_count=1024)
    card.kernel = card.launch = lambda *_, **__: None
    monkeypatch.setattr(gpu, "gpu_of", lambda device: card)
    monkeypatch.setattr(store, "_require_subnormals", lambda *_: None)
    run, count = case.run(Sequences, path="fused", device="cpu", windows=windows), windows.spare + 1

    def allocated(requests):
        inputs = [each.contiguous() for each in run.draw(requests * count)]
        batch = DecodeBatch(run.table, *torch.zeros(3, requests, dtype=torch.int32), count)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
            run.store.decode(*inputs, batch, run.scoring)
        return sum(max(0, event.self_cpu_memory_usage) for event in seen.events())

    bound = 16 * budget.decode_scratch(run.store.spec, case.heads * case.share)
    assert 0.3 * bound < allocated(32) - allocated(16) <= bound


@pytest.mark.parametrize(("spare", "requests"), [(0, None), (3, None), (3, 1000), (0, 5000)])
def test_decodes_scratch_is_counted_where_it_outgrows_the_prefills(spare, requests):
    """DeepSeek-V3's, with all its heads on one rank, as under data-parallel attention."""
    codecs, windows = dict.fromkeys(range(61), LATENT.codec), Windows(spare=spare)
    spec = CacheSpec({index: LayerSpec(codec, 1, windows, torch.bfloat16) for index, codec in codecs.items()}, codecs)
    cost = costs(spec, query_heads=128, context=163840, chunk=2048)
    plan = budget.divide(46 * GIB, cost, requests=requests)
    scratch = plan.requests * budget.decode_scratch(spec.layers[0], 128)
    assert scratch > 2 * cost.prefill and plan.requests > 150
    assert plan.tokens * cost.token + cost.fixed - cost.prefill + scratch <= 46 * GIB
    assert plan.tokens * cost.token > (40 if requests is None else 30) * GIB
