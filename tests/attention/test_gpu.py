"""What only a real GPU can show."""

import functools
import os

import pytest
import torch

import oscar_kv
from oscar_eval.speed.inputs import filled_store, normal, server_windows
from oscar_kv import models
from oscar_kv.attention import DecodeBatch, PrefillBatch, QueryRange, Scoring, Store, Windows
from oscar_kv.attention.cuda.schedule import Prefill
from oscar_kv.attention.cuda.variant import Card, Decode, WideDecode
from oscar_kv.calibration.capture import watch
from oscar_kv.codec.synthetic import random_layer_codec
from oscar_kv.engines.transformers.answer import DEMO_PROMPT
from tests.attention.reference import INT8_TOLERANCE, Sequences, worst_error
from tests.attention.test_decode import on_one_sm
from tests.attention.test_shapes import LATENT, UNEQUAL, WIDE, Case

pytestmark = pytest.mark.gpu
on_gpu = functools.partial(Sequences, path="fused", device="cuda")
USUAL = Case("128", (128, 128), ((1, 4), (2, 4)), heads=2)


def in_pytorch(store):
    return Store(store.spec, store.pool.clone(), store.window_buffer.clone())


@pytest.mark.parametrize(("case", "count"), [(USUAL, 1), (USUAL, 4), (UNEQUAL, 8), (WIDE, 4), (LATENT, 8)], ids=str)
def test_a_graph_replays_with_other_rows_and_lengths(case, count):
    run = case.run(on_gpu, rows=4, capacity=4096, windows=server_windows("refined", count - 1))
    run.write({1: 3000, 2: 318, 3: 900})
    inputs, columns = run.draw(2 * count), torch.tensor([[0, 0], [1, 1], [0, 0]], dtype=torch.int32).cuda()
    for build in run.store.kernel_loaders(case.heads * case.share, run.scoring).values():
        build()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run.store.decode(*inputs, DecodeBatch(run.table, *columns, count), run.scoring)

    def replay(queries, keys, values, batch, scoring):
        for static, new in zip(inputs, (queries, keys, values), strict=True):
            static.copy_(new)
        columns.copy_(torch.stack([batch.request_slots, batch.seq_lens, batch.exact_from]))
        graph.replay()
        return output

    for rows in ([1, 2], [2, 3], [3, 1], [0, 2], [2, 1]):
        assert run.decode(rows, run=replay, count=count) < 1e-2


def test_a_pool_past_two_gibibytes():
    run = on_gpu(random_layer_codec(128, 2, bits=((1, 4), (2, 1))), spare_slots=2**25)
    assert run.store.pool.nbytes > 2**32
    assert max(run.prefill({0: 700, 2: 400}), run.decode([2, 0]), run.prefill({0: 30})) < 1e-2


@pytest.mark.parametrize("lengths", [[102400], [102400] * 6, [102400] + [2048] * 31, [700] * 300])
@pytest.mark.parametrize("sharpness", [0.1, 3.0], ids=["flat", "peaked"])
@pytest.mark.parametrize(
    "bits", [(2, 2), ((1, 1, 2, 2, 4, 4, 2, 1), (1, 4, 2, 1, 4, 2, 4, 2))], ids=["even", "by head"]
)
def test_long_decode_matches_pytorch_and_repeats_exactly(lengths, sharpness, bits):
    torch.manual_seed(0)
    store, table = filled_store(random_layer_codec(128, 8, bits=bits), 8, lengths, Windows(page_size=8))
    count, plain = len(lengths), in_pytorch(store)
    batch = DecodeBatch(table, *torch.tensor([range(count), lengths, [0] * count], dtype=torch.int32).cuda())
    step = (normal(count, 32, 128), normal(count, 8, 128), normal(count, 8, 128), batch, Scoring(sharpness / 128**0.5))
    output = store.decode(*step)
    assert worst_error(output, plain.decode(*step).double().cpu()) < 1e-2
    assert all(torch.equal(store.decode(*step), output) for _ in range(20))
    assert torch.equal(store.window_buffer, plain.window_buffer)


@pytest.mark.parametrize("lengths", [[102400], [32768] * 15 + [90], [102400] * 40, [700] * 300], ids=len)
@pytest.mark.parametrize("case", [UNEQUAL, WIDE, LATENT], ids=str)
def test_long_steps_of_other_shapes_match_pytorch_and_repeat_exactly(case, lengths):
    torch.manual_seed(0)
    store, table = filled_store(case.codec, case.heads, lengths, Windows())
    plain, size = in_pytorch(store), sum(case.sizes[: 1 + case.latent])
    columns = torch.tensor([range(len(lengths)), lengths, [0] * len(lengths)], dtype=torch.int32).cuda()
    chunk = PrefillBatch(table, (QueryRange(0, lengths[0] - 300, 300),))
    for batch, count, sharpness in ((DecodeBatch(table, *columns), len(lengths), 0.1), (chunk, 300, 3.0)):
        queries = normal(count, case.heads * case.share, size)
        step = (*(normal(count, case.heads, own) for own in case.sizes), batch, Scoring(sharpness / size**0.5))
        output = store.attend(queries, *step)
        assert worst_error(output, plain.attend(queries.float(), *step).double().cpu()) < 1e-2
        assert torch.equal(store.window_buffer, plain.window_buffer)
        for _ in range(10 if batch is not chunk else 0):  # a chunk replaces the ring that it reads
            assert torch.equal(store.attend(queries, *step), output)


@pytest.mark.parametrize("method", ["refined", "paper"])
def test_many_segments(method):
    """So many that each one's windows are a single tile."""
    rows = -(-7 * torch.cuda.get_device_properties().multi_processor_count // 8)
    codec = random_layer_codec(128, 8, bits=((1, 1, 2, 2, 4, 4, 2, 1), (1, 4, 2, 1, 4, 2, 4, 2)))
    run = on_gpu(codec, heads=8, rows=rows, capacity=1024, windows=server_windows(method))
    run.write({row: 1000 if row % 7 == 0 else 30 + 5 * row for row in range(rows)})
    assert max(run.decode(range(rows)), run.decode(range(rows))) < 1e-2


@pytest.mark.parametrize(("start", "count"), [(0, 5000), (8192, 2048), (45000, 2048), (45000, 100), (45000, 2)])
def test_long_prefill_matches_pytorch(start, count):
    torch.manual_seed(0)
    store, table = filled_store(random_layer_codec(128, 2), 2, [start + count], Windows())
    plain, batch = in_pytorch(store), PrefillBatch(table, (QueryRange(0, start, count),))
    queries, *step = (*normal(count, 12, 128).split([8, 2, 2], 1), batch, Scoring(128**-0.5))
    got, want = store.prefill(queries, *step), plain.prefill(queries.float(), *step).double().cpu()
    assert worst_error(got, want) < (INT8_TOLERANCE if start else 1e-2)
    assert torch.equal(store.window_buffer, plain.window_buffer)


@pytest.mark.parametrize("architecture", [None, 80])
@pytest.mark.parametrize(("sharpness", "centre", "most"), [(0.1, 0.04, 0.01), (3.0, 0, 0.15)], ids=["flat", "peaked"])
def test_prefill_at_128k_matches_float64(monkeypatch, architecture, sharpness, centre, most):
    """Each head's whole history goes to one block, so that its sums are as long as they get.

    Flat, the output is the values' `centre`, and the sums are that less the codec's mean. Rotating them back in float16
    costs 0.0004 of the mean at any length, which would be 0.04 of the average of values around zero. A centre of an
    eighth of the mean's size is clear of that, and still magnifies an error in the sums eight times.

    Peaked, INT8's rounding costs the worst query 0.09. Its queries alone cost 0.04. The rest comes from weights that
    round to zero: their tokens count as the codec's mean, which here is larger than the output.
    """
    length, case = 2**17, Case("128", (128, 128), ((4, 2), (4, 1)), heads=2, share=2)
    run = on_one_sm(case, "cuda", monkeypatch, architecture, windows=Windows(), capacity=length + 64)
    run.scoring = Scoring(sharpness / 128**0.5)
    queries, keys, values = run.draw(length)
    run.write({0: length}, (queries, keys, values + centre))
    rounded, unrounded = run.prefill_errors({0: 12})
    assert rounded < 1e-2 and unrounded < most


def test_scratch_does_not_grow_with_the_prefix():
    store, table = filled_store(random_layer_codec(128, 8), 8, [410_000], server_windows("refined"))
    inputs, peaks = [normal(8192, heads, 128) for heads in (32, 8, 8)], []
    for start in (102_400, 397_312):
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        store.prefill(*inputs, PrefillBatch(table, (QueryRange(0, start, 8192),)), Scoring(0.1))
        peaks.append(torch.cuda.max_memory_allocated() - held)
    assert peaks[1] <= 1.01 * peaks[0] < 2**28


@pytest.mark.model
@pytest.mark.parametrize("method", ["paper", "refined"])
def test_real_activations(method):
    name = os.environ.get("OSCAR_KV_TEST_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = models.load_model(name, device="cuda", dtype="bfloat16")
    profile, seen = oscar_kv.calibrate(model, tokenizer, method=method, tokens=2048), []
    watch(model, torch.tensor(tokenizer(DEMO_PROMPT.read_text()).input_ids[:1100]), seen.append)
    for layer in (seen[0], seen[11], seen[29]):
        codec = profile.layers[layer.layer]
        tokens = torch.cat([layer.queries, layer.keys, layer.values]).transpose(0, 1).bfloat16()
        run = on_gpu(codec, heads=3, share=3, rows=1, capacity=len(tokens), windows=server_windows(method))
        run.scoring = layer.scoring
        first, second, rest = tokens.split([900, len(tokens) - 916, 16])
        errors = [run.prefill({0: len(chunk)}, chunk.split([9, 3, 3], 1)) for chunk in (first, second)]
        errors += [run.decode([0], token.split([9, 3, 3], 1)) for token in rest.split(1)]
        assert max(errors) < 1e-2, errors
        for side, exact, stored in zip((codec.key, codec.value), run.seen[0], run.stored(0), strict=True):
            ideal = side.decode(*side.encode(exact))
            assert (stored - exact).norm() / (ideal - exact).norm() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("case", [Case("128-even", (128, 128), (2, 2), heads=2), USUAL, UNEQUAL, WIDE, LATENT], ids=str)
def test_the_build_for_ampere(monkeypatch, case):
    """Its settings and its way of fetching pages, on whatever card is here."""
    card = Card(86, 0, 101376)
    for kind in (Decode, WideDecode, Prefill):
        monkeypatch.setattr(kind, "choose", lambda *shape, choose=kind.choose: choose(*shape[:-1], card))
    length = 49_000 if case.sizes == (128, 128) else 3000
    run = case.run(on_gpu, capacity=length + 1000, windows=server_windows("refined"))
    run.write({0: length, 1: 500})
    assert max(run.decode([0, 1, 2]), run.prefill({0: 40, 1: 200, 2: 9})) < 1e-2
