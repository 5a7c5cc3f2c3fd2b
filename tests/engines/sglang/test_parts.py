"""The parts of the plugin that work without SGLang."""

import random
from array import array
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from oscar_kv import OscarError, calibrate
from oscar_kv.attention import LayerSpec, PageTable, PrefillBatch, Span, Windows, open_store
from oscar_kv.cache import budget, drift
from oscar_kv.cache.rows import Rows
from oscar_kv.cache.sinks import SinkStore, sink_key
from oscar_kv.cli import build_app
from oscar_kv.codec.error import relative_error
from oscar_kv.codec.synthetic import random_layer_codec
from oscar_kv.engines.sglang import support
from oscar_kv.engines.sglang.profiles import find_profile
from oscar_kv.engines.sglang.settings import GROUP_SIZE, KEY_ROTATION, METHOD, VALUE_ROTATION, read_settings
from oscar_kv.evaluation.speed.model import compare
from oscar_kv.profile.original import write_original
from tests.engines.sglang.configs import qwen3_8b
from tests.tiny_models import tiny_model, tiny_tokenizer

GIB = 2**30


def request(tokens, row=1, output=(), **fields):
    plain = dict.fromkeys(("extra_key", "cache_salt", "lora_id", "input_embeds", "to_finish", "rid"))
    return SimpleNamespace(
        origin_input_ids=array("q", tokens),
        output_ids=array("q", output),
        kv=SimpleNamespace(req_pool_idx=row),
        finished=lambda: False,
        **{**plain, "skip_radix_cache_insert": False, **fields},
    )


def test_sink_keys_keep_tenants_apart():
    tenants = [{}, {"extra_key": "a"}, {"cache_salt": "a"}, {"lora_id": "a"}, {"extra_key": "None"}]
    tenants += [{"extra_key": "ab", "lora_id": "b"}, {"extra_key": "ab"}, {"extra_key": "a", "cache_salt": "b"}]
    tenants += [{"cache_salt": "\ud800"}]
    assert len({sink_key(request([1, 2, 3], **tenant), 3) for tenant in tenants}) == len(tenants)
    assert sink_key(request([1], output=[2, 3, 4]), 3) == sink_key(request([1, 2, 3, 9]), 3)


@pytest.mark.parametrize("fields", [{"skip_radix_cache_insert": True}, {"input_embeds": [[0.0]]}, {"tokens": [1, 2]}])
def test_no_key_where_the_tokens_do_not_determine_the_sink(fields):
    assert sink_key(request(**{"tokens": [1, 2, 3]} | fields), 3) is None


@pytest.mark.parametrize("entries", [1, 2, 5])
def test_a_hit_always_gets_its_own_sink(entries):
    """Batches that hit, publish and evict at once, on rows that change hands at every step."""
    choose, exact = random.Random(entries), torch.zeros(1, 4, 1)
    rows = Rows(4, Windows(2, 2), SinkStore(exact, entries))
    for generation in range(300):
        batch = [request([choose.randrange(1, 7)] * 9, row) for row in choose.sample(range(4), 3)]
        starts = [rows.longest_prefix(one, 9) for one in batch]
        rows.before_prefill(batch, starts, [9] * 3, [generation] * 3)
        for one, start in zip(batch, starts, strict=True):
            if start:
                assert start == 7 and exact[0, one.kv.req_pool_idx] == one.origin_input_ids[0]
            exact[0, one.kv.req_pool_idx] = one.origin_input_ids[0]
    assert rows.hits > 50 and rows.misses > 50


def test_a_prefix_without_its_sink_is_never_served():
    rows = Rows(2, Windows(2, 2), SinkStore(torch.zeros(1, 2, 1), 1))
    with pytest.raises(RuntimeError, match="sink is not held"):
        rows.before_prefill([request([1] * 9)], [4], [9], [0])


def test_a_long_answer_keeps_its_sink_fresh():
    rows = Rows(3, Windows(2, 2), SinkStore(torch.zeros(1, 3, 1), 1))
    running = request([1] * 9)
    rows.before_prefill([running, request([2] * 9, row=2)], [0, 0], [9, 9], [0, 0])
    assert rows.longest_prefix(running, 100) == 0
    rows.before_decode([running], [64])
    assert rows.longest_prefix(running, 100) == 98


@pytest.mark.parametrize("folded", [False, True])
def test_drift_is_the_error_of_the_latest_tokens_at_a_steady_rate(folded):
    codec, reports = random_layer_codec(32, 2), []
    stored = codec.with_folded_values() if folded else codec
    spec = LayerSpec(stored, 2, Windows(), torch.float32)
    store = open_store(spec, *spec.allocate(8, 2, "cpu"))
    table = PageTable(64 * torch.arange(8, dtype=torch.int32).flip(0).repeat(2, 1), 64)
    sampler = drift.DriftSampler({0: store}, {0: codec}, table, lambda *report: reports.append(report))
    rows = torch.randn(2, 2, 500, 32, generator=torch.Generator().manual_seed(0))
    keys, values = rows[0], rows[1] @ codec.value.forward if folded else rows[1]
    sampler.before_prefill([Span(1, 0, 400)])
    store.write(keys.transpose(0, 1), values.transpose(0, 1), PrefillBatch(table, (Span(1, 0, 500),)))

    for _ in range(3 * drift.INTERVAL):
        sampler.before_decode(torch.tensor([1]), [420])  # too few generated tokens to sample
    sides = zip((codec.key, codec.value), rows[:, :, 336:400], strict=True)
    expected = [float(relative_error(exact, side.decode(*side.encode(exact)))) for side, exact in sides]
    assert reports == [pytest.approx((0, *expected), rel=1e-3)]
    for _ in range(10 * drift.INTERVAL):
        sampler.before_decode(torch.tensor([1]), [500])
    assert len(reports) == 11


@pytest.mark.parametrize(
    ("heads", "ranks", "firsts", "count"), [(8, 2, [0, 4], 4), (2, 2, [0, 1], 1), (2, 8, [0] * 4 + [1] * 4, 1)]
)
def test_heads_of_each_rank(heads, ranks, firsts, count):
    assert [budget.rank_heads(heads, ranks, rank) for rank in range(ranks)] == [(first, count) for first in firsts]


@pytest.mark.parametrize("gib", [4, 20, 50, 100])
def test_the_budget_is_spent_and_not_exceeded(gib):
    windows = Windows()
    codecs = [random_layer_codec(128, 1)] * 36
    cost = budget.costs(codecs, windows, kv_heads=8, query_heads=32, context=40960, chunk=8192)
    plan = budget.divide(gib * GIB, cost, windows)
    assert cost.request // 2**20 == 45 and cost.sink == 9 * 2**20
    spent = (plan.tokens + 64) * cost.token + (plan.requests + 1) * cost.request + plan.sinks * cost.sink + cost.fixed
    assert 0 <= gib * GIB - spent < 64 * cost.token


def test_the_widest_rank_is_the_one_with_the_most_bytes_over_all_layers():
    layers = [random_layer_codec(32, 4, bits=bits) for bits in (((4, 4, 1, 1), 2), ((1, 1, 2, 4), (1, 2, 4, 2)))]

    def widths(ranks):
        return [codec.widths(max(1, 4 // ranks)) for codec in budget.widest_rank(layers, 4, ranks)]

    assert widths(1) == [codec.widths(4) for codec in layers]
    assert widths(2) == [[(1, 2), (1, 2)], [(2, 4), (4, 2)]]
    assert widths(4) == widths(8) == [[(4, 2)], [(1, 2)]]


def test_a_pool_without_room_for_a_request_is_refused():
    cost = budget.Costs(token=100, plain_token=800, request=1000, sink=100, fixed=0)
    assert budget.divide(GIB, cost, Windows(), max_tokens=192).tokens == 192
    with pytest.raises(OscarError, match="at least 192"):
        budget.divide(GIB, cost, Windows(), max_tokens=191)


def test_ranks_must_agree():
    support.require_agreement(["64 sinks"] * 2)
    with pytest.raises(OscarError, match=r"rank 2 has \[8 sinks\]"):
        support.require_agreement(["64 sinks", "64 sinks", "8 sinks"])


def test_sliding_windows_and_other_versions_are_refused():
    with pytest.raises(OscarError, match="sliding windows"):
        support.require_model(qwen3_8b(use_sliding_window=True, max_window_layers=30))
    with pytest.raises(OscarError, match=r"this is 1\.0\.10"):
        support.require_version("1.0.10")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"SGLANG_OSCAR_K_ROTATION_PATH": "k.pt"}, "both or neither"),
        (
            {"SGLANG_OSCAR_K_ROTATION_PATH": "k", "SGLANG_OSCAR_V_ROTATION_PATH": "v", "OSCAR_KV_PROFILE": "p"},
            "Keep one",
        ),
        ({"SGLANG_MIXED_KV_RECENT_TOKENS": "-1"}, "a number of tokens"),
        ({"SGLANG_OSCAR_ABSORB_V_ROTATION": "maybe"}, "0 or 1"),
        ({"OSCAR_KV_PROFILE": ""}, "is empty"),
        ({KEY_ROTATION: "", VALUE_ROTATION: " "}, "is empty"),
        ({"SGLANG_OSCAR_K_CLIP_RATIO": ""}, "is empty"),
        ({"OSCAR_KV_SINK_ENTRIES": "0"}, "from 1 up"),
        ({"SGLANG_LLOYD_MAX": "1"}, "does not have"),
    ],
)
def test_bad_variables(variables, words):
    with pytest.raises(OscarError, match=words):
        read_settings(variables)


@pytest.mark.parametrize("method", ["paper", "refined"])
def test_the_originals_files_take_the_group_size_with_either_method(tmp_path, method):
    model = tiny_model("qwen3", head_dim=64)
    keys, values = write_original(calibrate(model, tiny_tokenizer(), method="paper", tokens=1024), tmp_path)
    variables = {KEY_ROTATION: str(keys), VALUE_ROTATION: str(values), GROUP_SIZE: "32", METHOD: method}
    profile = find_profile(SimpleNamespace(model_path=str(tmp_path)), model.config, read_settings(variables))
    assert (profile.method, profile.layers[0].key.group_size, profile.layers[0].key.clip) == (method, 32, 1.0)


def test_the_originals_ways_to_say_off():
    off = dict.fromkeys(("SGLANG_ENABLE_MIXED_KV_WINDOWS", "SGLANG_OSCAR_K_CLIP_RATIO", "SGLANG_LLOYD_MAX"), "0")
    settings = read_settings(off)
    assert (settings.sink, settings.recent, settings.key_clip) == (0, 0, 1.0)


@pytest.mark.parametrize("flags", [["m", "--kv-cache-dtype", "auto"], ["m", "--kv-cache-d=auto"], ["--tp", "2", "m"]])
def test_serve_refuses_flags_that_would_change_the_cache_or_the_model(flags):
    with pytest.raises(OscarError, match=r"itself|come before"):
        CliRunner().invoke(build_app(), ["serve", *flags], catch_exceptions=False)


def test_bench_compares_with_the_fastest_stock_setting_of_each_case():
    def run(tokens, one, batch, full):
        timings = [("batch 1", 9, 1, one), ("full", 9, batch, full)]
        timings = [dict(zip(("case", "context", "batch", "milliseconds"), row, strict=True)) for row in timings]
        return {"device": "CPU", "tokens": tokens, "timings": timings, "drift_milliseconds_a_step": 0.1}

    result = compare({"2-bit": run(70, 10, 14, 20), "few": run(10, 30, 2, 20), "many": run(10, 20, 2, 40)})
    assert [(row.bf16_setting, row.speedup) for row in result.rows] == [("many", 2), ("few", pytest.approx(7))]
    assert result.drift_share == 0.01
