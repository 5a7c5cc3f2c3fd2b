"""Attention to chosen tokens, against the float64 reference. Contexts are longer than the number that are chosen."""

import dataclasses
import functools
import os

import pytest
import torch

from oscar_eval.speed.inputs import filled_store, normal, server_windows
from oscar_kv import OscarError
from oscar_kv.attention import DecodeBatch, PrefillBatch, QueryRange, Scoring, Store, Windows
from oscar_kv.attention.cuda import compiler, sparse
from oscar_kv.attention.cuda.variant import Format, Sparse
from tests.attention.reference import Sequences, worst_error
from tests.attention.test_build import CARDS, needs_nvrtc
from tests.attention.test_shapes import FUSED, LATENT, SMALL, SMALL_LATENT, UNEQUAL, Case

TOLERANCE = 1e-2
PAGED = Windows(5, 20, spare=2, bits=8, page_size=4)
LATENTS = [case for case in FUSED if case.latent and case.heads == 1]
LATENTS.append(Case("minmax", (16, 128), (2, 4), share=20, rounding="minmax", group_size=32, latent=True, softcap=3.0))


def choose(run, batch, count):
    """For each token its own position or the first, and others at random: some past it, and some left out."""
    rows = []
    for position in batch.tokens[1].tolist():
        order = torch.randperm(max(position + 4, count), generator=run.random)[:count]
        order[torch.rand(count, generator=run.random) < 0.1] = -1
        if not (order == (wanted := position * (len(rows) % 2))).any():
            order[len(rows) % count] = wanted
        rows.append(order)
    return torch.stack(rows).to(run.store.pool.device, torch.int32)


def step(run, counts, kind="prefill", count=48, attend=None):
    batch, inputs = run._advance(counts, None)
    chosen, given = choose(run, batch, count), batch
    if kind == "decode":
        columns = [(seq.request_slot, seq.start + seq.query_len, seq.exact_from) for seq in batch.ranges]
        columns = torch.tensor(columns, dtype=torch.int32).T.contiguous().to(chosen.device)
        given = DecodeBatch(run.table, *columns, batch.ranges[0].query_len)
    attend = attend or functools.partial(run.store.attend_chosen, stepwise=kind == "stepwise")
    output = attend(*inputs, given, run.scoring, chosen)
    if kind == "stepwise":
        steps = (
            QueryRange(s.request_slot, s.start + i, 1, s.exact_from) for s in batch.ranges for i in range(s.query_len)
        )
        batch = PrefillBatch(run.table, tuple(steps))
    return run.error(output, inputs[0], batch, chosen=chosen, all_held=kind == "stepwise" and run.store.path != "fused")


def check_every_step(run, tolerance):
    run.write({2: 130})
    errors = [step(run, {2: 26, 0: 3, 1: 7}), step(run, dict.fromkeys([0, 2, 1], 1), "decode")]
    errors += [step(run, {2: 3, 0: 3}, "decode"), step(run, {1: 1, 2: 2}, count=150)]
    run.crop(2, 9)
    errors += [step(run, {2: 1}, "decode", 150), step(run, {2: 3 if run.store.path == "fused" else 30}, "stepwise")]
    run.write({2: 25})  # so that what the decode steps wrote is read as codes
    errors.append(step(run, {2: 1}, "decode", 200))
    assert max(errors) < tolerance, errors
    for side, exact, stored in zip(run.store.spec.sides, run.seen[2], run.stored(2), strict=True):
        exact, stored = exact[..., : side.head_dim], stored[..., : side.head_dim]
        best = (side.decode(*side.encode(exact)) - exact).norm(dim=2)
        assert ((stored - exact).norm(dim=2) < 1.6 * best).all(), "a slot lacks its token's codes"


@pytest.mark.parametrize("windows", [SMALL, PAGED], ids=["16-bit", "8-bit paged"])
def test_prefill_decode_and_drafts(sequences, windows):
    check_every_step(SMALL_LATENT.run(sequences, windows=windows, sinks=windows is PAGED), TOLERANCE)


@pytest.mark.parametrize("case", [LATENT, UNEQUAL, LATENTS[-1]], ids=str)
def test_pytorch_in_float32(case):
    run = dataclasses.replace(case, dtype=torch.float32).run(functools.partial(Sequences, path="torch", device="cpu"))
    check_every_step(run, 1e-4)
    assert step(run, {0: 200}) < 1e-4  # more than one band of queries


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", LATENTS, ids=str)
def test_the_kernels_at_each_shape(request, case, device):
    if device == "cpu":
        if case is not LATENTS[-1] and not os.environ.get("OSCAR_KV_TEST_LONG"):
            pytest.skip("each shape is a build of its own; the GPU and OSCAR_KV_TEST_LONG=1 run them all")
        request.getfixturevalue("emulated")
    check_every_step(case.run(functools.partial(Sequences, path="fused", device=device), windows=PAGED), TOLERANCE)


def test_more_tokens_than_one_block_or_launch_takes(sequences, monkeypatch):
    monkeypatch.setattr(sparse, "SPARSE_QUERIES", 8 * SMALL_LATENT.share)
    run = SMALL_LATENT.run(sequences, rows=1, capacity=2304)
    run.write({0: 100})
    assert step(run, {0: 19}, count=4100) < TOLERANCE


@pytest.mark.parametrize("splits", [1, 18])
def test_scores_that_keep_rising(sequences, monkeypatch, splits):
    """They rise by 40 bits over the codes and again over the ring, so one split must rescale its sums on the way."""
    monkeypatch.setattr(sparse, "_CODE_BLOCKS_PER_SM", 100)
    monkeypatch.setattr(sparse, "_MOST_SPLITS", splits)
    run = SMALL_LATENT.run(sequences, rows=1, capacity=448, windows=Windows(5, 200))
    queries, keys, values = run.draw(400)
    keys[:, 0, 0] = torch.linspace(-30, 30, 200).repeat(2).to(keys)
    run.write({0: 400}, (queries, keys, values))
    batch, inputs = run._advance({0: 1}, None)
    inputs[0][..., -SMALL_LATENT.sizes[0]] = 0.46 / run.scoring.scale
    chosen = torch.arange(401, dtype=torch.int32, device=keys.device)[None]
    output = run.store.attend_chosen(*inputs, batch, run.scoring, chosen)
    assert run.error(output, inputs[0], batch, chosen=chosen) < TOLERANCE


def test_padding_and_an_empty_choice_give_zeros(sequences):
    run = SMALL_LATENT.run(sequences)
    run.write({0: 90, 1: 40})
    store, device = run.store, run.store.pool.device
    before = run.stored(1), store.window_buffer[1].clone()
    columns = torch.tensor([[1, 0, 1], [0, 92, 0], [0, 0, 0]], dtype=torch.int32, device=device)
    chosen = torch.tensor([[0, 1]] * 2 + [[-1, 91], [30, 91]] + [[0, 1]] * 2, dtype=torch.int32, device=device)
    output = store.attend_chosen(*run.draw(6), DecodeBatch(run.table, *columns, 2), run.scoring, chosen)
    assert output.flatten(1).any(1).tolist() == [False, False, False, True, False, False]
    assert torch.equal(before[0], run.stored(1)) and torch.equal(before[1], store.window_buffer[1])


def test_a_request_reads_what_another_writes_in_the_same_step(sequences):
    run = SMALL_LATENT.run(sequences, windows=PAGED)
    run.table.first_slots[1, 0] = run.table.first_slots[0, 0]
    run.table.window_pages[1, : PAGED.sink_pages] = run.table.window_pages[0, : PAGED.sink_pages]
    inputs = run.draw(68)
    run._advance({1: 64}, [part[2:66] for part in inputs])
    run.exact_from[1] = 64
    batch, _ = run._advance({1: 2, 0: 66}, inputs)
    output = run.store.attend_chosen(*inputs, batch, run.scoring, chosen := choose(run, batch, 40))
    assert run.error(output, inputs[0], batch, chosen=chosen) < TOLERANCE


def test_what_does_not_fit_is_refused(emulated):
    run = UNEQUAL.run(functools.partial(Sequences, path="fused", device="cpu"))
    with pytest.raises(OscarError, match="only for MLA"):
        step(run, {0: 2})
    with pytest.raises(ValueError, match="int32 positions"):
        run.store.attend_chosen(*run.draw(1), PrefillBatch(run.table, ()), run.scoring, torch.zeros(1, 4).long())
    with pytest.raises(ValueError, match="Cannot decode 4"):
        step(run, {0: 4}, "decode")


@needs_nvrtc
@pytest.mark.parametrize(("card", "heads"), [(CARDS[2], 128), (CARDS[1], 16)], ids=["90", "89"])
def test_the_kernels_compile(card, heads):
    case = LATENT if card.architecture == 90 else SMALL_LATENT
    build = Sparse.choose(Format.of(case.codec, torch.bfloat16, 8), heads, False, card)
    image = compiler.build(build.source, build.defines, card.architecture)
    assert all(name.encode() in image for name in build.kernels) and b"__cuda_syscall" not in image
    assert build.shared_bytes <= min(card.shared_bytes for card in CARDS)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 3])
def test_a_graph_replays_with_other_requests_and_choices(count):
    on_gpu = functools.partial(Sequences, path="fused", device="cuda")
    run = LATENT.run(on_gpu, rows=4, capacity=4096, windows=server_windows("refined", count - 1))
    run.write({1: 3000, 2: 318, 3: 900})
    columns, chosen = (torch.zeros(shape, dtype=torch.int32).cuda() for shape in ((3, 2), (2 * count, 2048)))
    inputs, graph = run.draw(2 * count), torch.cuda.CUDAGraph()
    for build in run.store.kernel_loaders(LATENT.share, run.scoring, sparse=True).values():
        build()
    with torch.cuda.graph(graph):
        output = run.store.attend_chosen(*inputs, DecodeBatch(run.table, *columns, count), run.scoring, chosen)

    def replay(queries, keys, values, batch, scoring, positions):
        own = torch.stack([batch.request_slots, batch.seq_lens, batch.exact_from])
        for static, new in zip((*inputs, columns, chosen), (queries, keys, values, own, positions), strict=True):
            static.copy_(new)
        graph.replay()
        return output

    for rows in ([1, 2], [2, 3], [3, 1], [0, 2], [2, 1]):
        assert step(run, dict.fromkeys(rows, count), "decode", 2048, replay) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "requests", "count"), [(16, 16, 1), (128, 16, 1), (64, 1, 600)])
def test_long_contexts_match_pytorch_and_repeat_exactly(heads, requests, count):
    torch.manual_seed(0)
    length, tokens = 102400, requests * count
    store, table = filled_store(LATENT.codec, 1, [length] * requests, server_windows("refined"))
    plain = Store(store.spec, store.pool.clone(), store.window_buffer.clone())
    batch = PrefillBatch(table, tuple(QueryRange(slot, length - count, count) for slot in range(requests)))
    if count == 1:
        ((batch, _),) = batch.parts
    recency = torch.rand(tokens, length, device="cuda") + 0.5 * (torch.arange(length, device="cuda") > length - 900)
    inputs = normal(tokens, heads, 576), normal(tokens, 1, 64), normal(tokens, 1, 512)
    call = (*inputs, batch, Scoring(1.5 / 24), recency.topk(2048).indices.int())
    output = store.attend_chosen(*call)
    assert worst_error(output, plain.attend_chosen(*call).double().cpu()) < TOLERANCE
    assert count > 1 or all(torch.equal(store.attend_chosen(*call), output) for _ in range(20))
