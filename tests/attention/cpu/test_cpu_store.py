"""The CPU kernels against the PyTorch store on the same bytes, to float32 accuracy."""

import concurrent.futures
import copy
import dataclasses

import pytest
import torch

from oscar_kv.attention import (
    PAGE,
    BlockTable,
    DecodeBatch,
    LayerSpec,
    PrefillBatch,
    QueryRange,
    Scoring,
    Store,
    Windows,
    open_store,
)
from oscar_kv.attention.cpu import tables
from oscar_kv.codec import LayerCodec
from oscar_kv.codec.synthetic import random_codec, random_layer_codec

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


class Layer:
    """Two KV heads and three request slots, in buffers with gaps, on shuffled pages."""

    def __init__(self, codec, share=4, inputs=F32, windows=F32, page_size=PAGE, layout=(), capacity=512):
        self.random, self.share, self.inputs = torch.Generator().manual_seed(0), share, inputs
        spec, pages = LayerSpec(codec, 2, Windows(5, 70, 7, *layout), windows), capacity // page_size
        entries = 3 * (spec.windows.pages if spec.windows.page_size else 1)
        self.buffers = [
            torch.full((count, size + 64), 255, dtype=torch.uint8)
            for count, size in ((3 * capacity // PAGE, spec.page_bytes), (entries, spec.window_bytes))
        ]
        self.store = open_store(spec, *(buffer[:, 32:-32] for buffer in self.buffers))
        order = torch.randperm(3 * pages, generator=self.random, dtype=torch.int32)
        window_pages = torch.randperm(entries, generator=self.random, dtype=torch.int32).view(3, -1)
        self.table = BlockTable(order.view(pages, 3).T * page_size, page_size, window_pages)
        self.scoring = Scoring(0.15)

    def draw(self, count):
        key, value = (side.head_dim for side in self.store.spec.sides)
        shapes = (2 * self.share, key), (2, key), (2, value)
        return [
            torch.randn(n, count, size, generator=self.random).to(self.inputs).transpose(0, 1) for n, size in shapes
        ]

    def spans(self, *spans):
        return PrefillBatch(self.table, tuple(QueryRange(*span) for span in spans))

    def step(self, lengths, count=1):
        columns = torch.tensor([range(len(lengths)), lengths, [0] * len(lengths)], dtype=torch.int32)
        return DecodeBatch(self.table, *columns, count)

    def check(self, batch, count):
        twin, inputs = (
            Store(self.store.spec, self.store.pool.clone(), self.store.window_buffer.clone()),
            self.draw(count),
        )
        inputs[0] = inputs[0].float()  # so that the output is not rounded
        got, want = (store.attend(*inputs, batch, self.scoring) for store in (self.store, twin))
        assert ((got - want).norm(dim=-1) / want.norm(dim=-1)).max() < 2e-5
        assert torch.equal(self.store.window_buffer, twin.window_buffer)
        differing = (self.store.pool != twin.pool).sum()  # near-ties may round the other way
        assert differing <= 0.01 * count * self.store.spec.page_bytes / PAGE + 16
        assert all((buffer[:, :32] == 255).all() and (buffer[:, -32:] == 255).all() for buffer in self.buffers)


# head size, rounding, bits, group size, query heads a KV head, inputs, windows, page size, their bits and pages
CASES = [
    (128, "feedback", ((1, 4), (2, 1)), 128, 4, F32, F32, 64),
    (128, "feedback", ((2, 1), (4, 2)), 32, 1, BF16, BF16, 128),
    (64, "feedback", ((4, 2), (1, 4)), 64, 3, F16, F16, 1),
    (16, "feedback", (2, 4), 32, 2, F32, BF16, 16),
    (32, "feedback", (1, 1), 32, 5, F32, F16, 64),
    (224, "feedback", ((1, 2), (1, 4)), 128, 6, BF16, F32, 256),
    (80, "minmax", (2, 2), 128, 7, F32, F32, 64),
    (256, "minmax", (4, 2), 32, 2, F16, BF16, 32),
    (128, "absmax", (2, 4), 64, 17, F32, F32, 64),
    (128, "feedback", (2, 2), 128, 4, BF16, BF16, 64, (8, 16)),
    (80, "minmax", (2, 4), 128, 3, F32, F16, 128, (8, None)),
    (16, "feedback", (2, 2), 32, 1, F16, F16, 64, (8, 1)),
    (64, "feedback", (2, 2), 64, 2, F32, BF16, 64, (16, 4)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_every_format_matches_pytorch(case):
    size, rounding, bits, group_size, *settings = case
    layer = Layer(random_layer_codec(size, 2, rounding, bits=bits, group_size=group_size), *settings)
    layer.check(layer.spans((1, 0, 3), (0, 0, 300), (2, 0, 0)), 303)
    layer.check(layer.step([301, 4, 1]), 3)
    layer.check(layer.step([309, 12], count=8), 16)
    layer.scoring = Scoring(0.15, 3.0, torch.randn(2 * layer.share, generator=layer.random) + 2)
    layer.check(layer.spans((0, 290, 70, 250), (1, 12, 0), (2, 1, 2)), 72)
    layer.check(layer.step([363], count=3), 3)


@pytest.mark.parametrize("rounding", ["lloyd", "fp8"])
def test_a_rounding_that_stays_in_pytorch_says_so(rounding):
    side = random_codec(64, 2, rounding, bits=3 if rounding == "lloyd" else 8)
    assert Layer(LayerCodec(side, side)).store.path == "torch"
    assert Layer(random_layer_codec(64, 2)).store.path == "cpu"


def test_keys_and_values_may_differ_in_size():
    layer = Layer(LayerCodec(random_codec(96, 2, bits=(1, 4)), random_codec(64, 2, "minmax", group_size=32)))
    (_, keys, values), (query, key, value) = layer.draw(200), layer.draw(1)
    layer.store.write(keys, values, layer.spans((0, 0, 200)))
    got = layer.store.decode(query, key, value, layer.step([201]), layer.scoring)
    packed = layer.store.read_packed(layer.table.slots(0, torch.arange(5, 131)))
    keys, values = (
        torch.cat([old[:5], codes.transpose(0, 1), old[131:], new]).transpose(0, 1)
        for old, codes, new in zip((keys, values), packed, (key, value), strict=True)
    )
    want = (query.reshape(2, 4, 96) @ keys.mT * 0.15).softmax(-1) @ values
    torch.testing.assert_close(got, want.view(1, 8, 64))


def test_half_floats_are_read_exactly():
    layer = Layer(random_layer_codec(16, 2), share=1, inputs=F16, windows=F16)
    queries, keys, values = layer.draw(1)
    values[0, 0, :7] = torch.tensor([6e-8, -3e-5, 65504, -0.0, 1, torch.inf, -torch.inf])
    got, finite = layer.store.decode(queries, keys, values, layer.step([1]), layer.scoring), values.isfinite()
    assert got.isfinite().equal(finite) and got[finite].equal(values[finite])


@pytest.fixture
def long():
    """Requests with several splits, with one, and with none."""
    layer = Layer(random_layer_codec(32, 2, bits=((1, 4), (2, 2))), capacity=2 * tables.SPLIT + 512)
    layer.store.write(*layer.draw(4700)[1:], layer.spans((0, 0, 4400), (1, 0, 300)))
    return layer


def test_several_splits_and_a_batch_that_changes_in_place(long):
    step = long.step([4401, 301, 1])
    for _ in range(2):
        long.check(step, 3)
        step.seq_lens.add_(1)


def test_bits_depend_on_neither_threads_nor_the_batch_nor_the_pages(long):
    inputs, before = long.draw(3), torch.get_num_threads()

    def decode(threads, rows=3, table=long.table, order=slice(None)):
        torch.set_num_threads(threads)
        store = copy.deepcopy(long.store)
        store.bind(store.pool[order], store.window_buffer)
        step = dataclasses.replace(long.step([4401, 301, 1][:rows]), table=table)
        return store.decode(*(tensor[:rows] for tensor in inputs), step, long.scoring), store.pool

    try:
        want, pool = decode(1)
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            assert all(got.equal(want) and own.equal(pool) for got, own in threads.map(decode, [2, 3, 2, 5]))
        assert decode(2, rows=1)[0].equal(want[:1])
        mirrored = BlockTable((len(pool) - 1) * PAGE - long.table.first_slots, PAGE)
        assert decode(2, table=mirrored, order=torch.arange(len(pool)).flip(0))[0].equal(want)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("count", [100, 200], ids=["short", "long"])
def test_a_request_reads_the_pages_and_the_sink_that_a_later_one_writes(count):
    layer = Layer(random_layer_codec(32, 2), layout=(8, 8))
    layer.table.first_slots[1, 0] = layer.table.first_slots[0, 0]
    layer.table.window_pages[1, 0] = layer.table.window_pages[0, 0]
    inputs, batch = layer.draw(2 + count), layer.spans((1, 64, 2, 64), (0, 0, count))
    first, again = (layer.store.prefill(*inputs, batch, layer.scoring) for _ in range(2))
    assert first.equal(again)  # unwritten pages hold NaN


def test_8_bit_windows_keep_zeros_and_show_a_nan():
    layer = Layer(random_layer_codec(16, 2), layout=(8, 4))
    _, keys, values = layer.draw(2)
    values[0], values[1, 0, 11] = 0, torch.nan
    layer.store.write(keys, values, layer.spans((0, 0, 2)))
    _, read = layer.store.read_windows(layer.table, 0, torch.arange(2))
    assert not read[0].any() and read[1, 0].isnan().all() and read[1, 1].isfinite().all()


def test_a_window_page_outside_the_buffer_is_refused():
    layer = Layer(random_layer_codec(16, 2), layout=(8, 4))
    layer.table.window_pages[0, 0] = len(layer.store.window_buffer)
    with pytest.raises(IndexError, match="outside the pool"):
        layer.store.decode(*layer.draw(1), layer.step([1]), layer.scoring)
    layer.table = BlockTable(layer.table.first_slots, PAGE)
    with pytest.raises(ValueError, match="a table of 22 pages"):
        layer.store.decode(*layer.draw(1), layer.step([1]), layer.scoring)
    assert (layer.buffers[1] == 255).all()


def test_a_step_that_does_not_fit_is_refused_and_changes_nothing(long):
    before = [buffer.clone() for buffer in long.buffers]
    long.table.first_slots[0, 4400 // PAGE] = len(long.store.pool) * PAGE
    for lengths, count, error, message in [
        ([4401], 1, IndexError, "outside the pool"),
        ([9999], 1, IndexError, "lacks room"),
        ([1, 1, 1, 1], 4, IndexError, "lacks room"),
        ([1], 2, ValueError, "Expected"),
    ]:
        with pytest.raises(error, match=message):
            long.store.decode(*long.draw(count), long.step(lengths), long.scoring)
    assert all(map(torch.equal, before, long.buffers))
    long.table.first_slots[1, 1] = -PAGE  # in the history
    with pytest.raises(IndexError, match="outside the pool"):
        long.store.decode(*long.draw(2), long.step([7, 301]), long.scoring)
    assert torch.equal(before[1], long.buffers[1])
