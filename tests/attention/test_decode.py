"""Decode's 8-bit products, against float64 with their rounding (decode_rounding.py) and without it."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch

from oscar_eval.speed.inputs import normal
from oscar_kv.attention import DecodeBatch, Scoring, Store
from oscar_kv.attention.cuda import schedule, variant
from tests.attention import decode_rounding
from tests.attention.reference import Sequences
from tests.attention.test_shapes import LATENT, SMALL_LATENT, TOLERANCE, Case

# A weight of one byte is off by 1 / (255·√12) of its page's largest, so the other 63 add 0.009 of that one's value.
UNROUNDED_TOLERANCE = 0.02
MANY = Case("16 queries", (128, 128), ((1, 2, 4), (4, 1, 2)), heads=3, share=16)
FEW = dataclasses.replace(MANY, name="4 queries", share=4)
GROUPS = Case("groups", (64, 64), (2, 4), share=7, rounding="minmax", group_size=32, softcap=20.0)
SMALLEST = Case("16", (16, 16), (4, 2), share=3)


def on_one_sm(case, device, monkeypatch, architecture=None, **settings):
    """So that a warp's sums are as long as they get."""
    run = case.run(Sequences, path="fused", device=device, rows=1, **settings)
    card = run.store._gpu.card
    card = dataclasses.replace(card, architecture=architecture or card.architecture)
    monkeypatch.setattr(run.store._gpu, "card", dataclasses.replace(run.store._gpu.card, sm_count=1))
    for kind in (variant.Decode, variant.WideDecode, schedule.Prefill):
        monkeypatch.setattr(kind, "choose", lambda *shape, choose=kind.choose: choose(*shape[:-1], card))
    if run.store.pool.is_cpu:
        run.store.write = functools.partial(Store.write, run.store)  # the emulator's is slow
    return run


def check_step(run):
    batch, inputs = run._advance({0: 1}, None)
    columns = torch.tensor([[0], [run.seen[0].shape[2]], [0]], dtype=torch.int32, device=inputs[0].device)
    output = run.store.decode(*inputs, DecodeBatch(run.table, *columns), run.scoring)
    assert run.error(output, inputs[0], batch, [0]) < TOLERANCE
    with mock.patch.object(decode_rounding, "output_errors", return_value=0):
        assert run.error(output, inputs[0], batch, [0]) < UNROUNDED_TOLERANCE


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["emulated", "gpu"])
@pytest.mark.parametrize(
    ("case", "architecture"),
    [(MANY, None), (GROUPS, 80), (SMALLEST, None), (SMALL_LATENT, 80), (SMALL_LATENT, None)],
    ids=str,
)
def test_values_whose_scales_differ_widely(request, monkeypatch, device, case, architecture):
    """Some are at the mean, and so have a scale of zero."""
    if device == "cpu":
        request.getfixturevalue("emulated")
    run, mean = on_one_sm(case, device, monkeypatch, architecture, capacity=1024), case.codec.value.mean
    queries, keys, values = run.draw(900)
    mean = 0 if mean is None else mean.to(values)
    values[130:140] *= 3 if case.latent else 30  # a latent is scored too
    values[300:400] = mean + (values[300:400] - mean) / 30
    values[500:600] = mean
    run.write({0: 900}, (queries, keys, values))
    check_step(run)


def test_many_faint_tokens_outweigh_a_strong_one(emulated, monkeypatch):
    """Each weighs under half a step of the strong one's byte, and their values agree."""
    case = Case("faint", (64, 64), (4, 4), share=8, rounding="absmax")
    run = on_one_sm(case, "cpu", monkeypatch, capacity=4096)
    _, keys, values = inputs = run.draw(4000)
    keys.zero_()
    values += 1
    keys[10, :, 0] = 7 / run.scoring.scale
    run.write({0: 4000}, inputs)
    queries, keys, values = run.draw(1)
    queries.zero_()[..., 0] = 1
    with mock.patch.object(decode_rounding, "output_errors", return_value=0):
        assert run.decode([0], (queries, keys, values)) < UNROUNDED_TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "architecture"), [(FEW, None), (MANY, None), (LATENT, None), (LATENT, 80)], ids=str)
def test_decode_at_128k_matches_float64(monkeypatch, case, architecture):
    run = on_one_sm(case, "cuda", monkeypatch, architecture, capacity=2**17 + 64)
    torch.manual_seed(0)
    keys, values = (normal(2**17, case.heads, size) for size in case.sizes)
    # Values around zero would average to almost nothing, against which the float16 rounding of -mean is large.
    run.write({0: 2**17}, (None, keys, values + case.codec.value.mean.to(values)))
    for sharpness in (0.1, 3.0):
        run.scoring = Scoring(sharpness / sum(case.sizes[: 1 + case.latent]) ** 0.5)
        check_step(run)
