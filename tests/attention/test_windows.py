"""Paged and 8-bit windows on every path, against the float64 reference."""

import dataclasses
import functools
import random

import pytest
import torch

from oscar_kv.attention import DecodeBatch, PrefillBatch, QueryRange, Store, Windows
from oscar_kv.codec import LayerCodec
from oscar_kv.codec.synthetic import random_codec, random_layer_codec
from tests.attention.reference import as_in_windows
from tests.attention.test_store import TOLERANCE, skip_emulated


def uneven(size, heads=2, **options):
    """A codec whose keys' channels differ in spread, so that their gains do."""
    codec = random_layer_codec(size, heads, **options)
    spread = 4.0 ** torch.randint(0, 2, (heads, size), generator=torch.Generator().manual_seed(1))
    forward, backward = codec.key.forward / spread[..., None], codec.key.backward * spread[:, None]
    return LayerCodec(dataclasses.replace(codec.key, forward=forward, backward=backward), codec.value)


@pytest.mark.parametrize(
    ("seed", "bits", "page_size"), [(0, 8, 16), (1, 8, None), (2, 16, 8), (3, 8, 2), (4, 16, 1), (5, 8, 32)]
)
def test_random_steps(sequences, seed, bits, page_size):
    draw = random.Random(seed)
    windows = Windows(draw.choice([0, 5, 16, 70]), draw.choice([0, 20, 75]), 2, bits, page_size)
    run = sequences(uneven(64), windows=windows)
    for _ in range(8):
        rows, kind = draw.sample(range(3), draw.randint(1, 3)), draw.random()
        if kind < 0.4:
            assert run.prefill({row: draw.choice([1, 2, 30, 90]) for row in rows}) < TOLERANCE
        elif kind < 0.8:
            assert run.decode(rows) < TOLERANCE
        else:
            assert run.decode(rows, count=3) < TOLERANCE
            run.crop(rows[0], 2)


@pytest.mark.parametrize(
    ("key", "value", "share", "dtype", "options"),
    [
        (128, 128, 4, torch.bfloat16, {}),
        (80, 80, 12, torch.float16, {"softcap": 3.0, "sinks": True}),
        (64, 512, 16, torch.bfloat16, {"latent": True}),
        (192, 128, 2, torch.bfloat16, {}),
        (256, 256, 4, torch.bfloat16, {}),
        (256, 256, 16, torch.float16, {}),
        (512, 512, 8, torch.bfloat16, {}),
        (32, 32, 2, torch.float16, {}),
    ],
)
def test_shapes_at_8_bits(sequences, key, value, share, dtype, options):
    skip_emulated(sequences, key not in (128, 80, 64))
    codec = LayerCodec(uneven(key).key, random_codec(value, 2))
    run = sequences(codec, share=share, dtype=dtype, windows=Windows(20, 50, 0, 8, 16), capacity=256, **options)
    assert run.prefill({0: 100, 2: 10}) < TOLERANCE
    assert run.decode([2, 1, 0]) < TOLERANCE
    assert run.prefill({0: 9, 2: 5}) < TOLERANCE

    positions, spec = torch.arange(16, device=run.store.pool.device), run.store.spec
    wanted = as_in_windows(spec, run.seen[2])
    for got, want, size in zip(run.store.read_windows(run.table, 2, positions), wanted, run.sizes, strict=True):
        assert torch.isclose(got.cpu().double().transpose(0, 1), want[..., :size], atol=1e-5).double().mean() > 0.995


@pytest.mark.parametrize("bits", [8, 16])
def test_a_hit_reads_the_sink_and_pages_that_another_request_writes_in_the_same_step(sequences, bits):
    run = sequences(uneven(64), windows=Windows(20, 10, 0, bits, 8))
    run.table.window_pages[1, :3], run.table.first_slots[1, 0] = (
        run.table.window_pages[0, :3],
        run.table.first_slots[0, 0],
    )
    inputs, batch = run.draw(112), PrefillBatch(run.table, (QueryRange(1, 64, 12, 64), QueryRange(0, 0, 100)))
    new = torch.stack(inputs[1:]).transpose(1, 2).cpu()
    run.seen[:2] = new[:, :, 12:], torch.cat([new[:, :, 12:76], new[:, :, :12]], 2)
    assert run.error(run.store.prefill(*inputs, batch, run.scoring), inputs[0], batch) < TOLERANCE


def test_a_key_bias_and_a_few_large_channels_cost_the_others_little_precision(sequences):
    codec, spread = random_layer_codec(64, 2), torch.ones(64).index_fill(0, torch.tensor([3, 40]), 16)
    forward, backward, mean = (
        codec.key.forward / spread[:, None],
        codec.key.backward * spread,
        20 * spread.expand(2, -1),
    )
    key = dataclasses.replace(codec.key, forward=forward, backward=backward, mean=mean)
    run = sequences(LayerCodec(key, codec.value), dtype=torch.float16, windows=Windows(30, 1, 0, 8, 16))
    queries, keys, values = run.draw(30)
    keys = (keys + 20) * spread.to(keys)
    run.write({0: 30}, (queries, keys, values))
    read, _ = run.store.read_windows(run.table, 0, torch.arange(30, device=keys.device))
    assert ((read - keys).cpu() / spread).square().mean().sqrt() < 0.02


@pytest.mark.parametrize("real", [0, 1])
@pytest.mark.parametrize("bits", [8, 16])
def test_padding_touches_no_page_and_gives_zeros(sequences, bits, real):
    run = sequences(uneven(64), windows=Windows(5, 20, 0, bits, 8))
    run.write({0: 90, 1: 90})
    buffers, pages = (run.store.pool, run.store.window_buffer), (run.table.first_slots // 64, run.table.window_pages)
    before = [buffer[own[1].long()] for buffer, own in zip(buffers, pages, strict=True)]
    columns = torch.tensor([[1, 0, 1], [0, 91 * real, 0], [0, 0, 0]], dtype=torch.int32, device=buffers[0].device)
    output = run.store.decode(*run.draw(3), DecodeBatch(run.table, *columns), run.scoring)
    assert output.flatten(1).any(1).tolist() == [False, bool(real), False]
    assert all(torch.equal(buffer[own[1].long()], old) for buffer, own, old in zip(buffers, pages, before, strict=True))


@pytest.mark.parametrize(("rows", "heads", "share", "bits"), [(150, 3, 4, 8), (1100, 1, 2, 8), (140, 3, 20, 16)])
def test_hundreds_of_ragged_requests(sequences, rows, heads, share, bits):
    """Enough for several buckets in the schedule, and for more than 32 passes in one."""
    skip_emulated(sequences, rows != 150)
    codec = random_layer_codec(64, heads, bits=((4, 1, 2)[:heads], (1, 2, 2)[:heads]))
    run = sequences(codec, heads=heads, share=share, rows=rows, capacity=640, windows=Windows(4, 12, 0, bits, 4))
    draw = random.Random(0)
    if run.store.pool.is_cpu:  # the emulator's write is slow
        run.store.write = functools.partial(Store.write, run.store)
    run.write({row: draw.choice([0, 9, 17, 70, 600 if row % 7 == 0 else 0]) for row in range(rows)})
    for _ in range(2):
        assert run.decode(draw.sample(range(rows), rows)) < TOLERANCE
