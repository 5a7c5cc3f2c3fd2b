"""MLA's expanded prefill, against the absorbed one in float64."""

import functools

import pytest
import torch

from oscar_kv.attention import PrefillBatch, QueryRange, Windows
from oscar_kv.cache.budget import QUERY_COPIES
from oscar_kv.codec import LayerCodec
from oscar_kv.codec.synthetic import random_codec
from oscar_kv.models.latent import Expansion
from oscar_kv.serving.expanded import Expanded
from tests.attention import reference

DEEPSEEK = (512, 64, 128, 128)  # the latent, the rotary key, and a head's other key channels and its values


def build(sizes, device, heads=16, dtype=torch.bfloat16, **settings):
    (rank, rotary, *own), random = sizes, torch.Generator().manual_seed(0)
    codec = LayerCodec(random_codec(rotary, 1, "feedback", bits=4), random_codec(rank, 1, "feedback", bits=2, seed=1))
    options = {"path": "auto", "device": device, "heads": 1, "share": heads, "latent": True, "dtype": dtype}
    expansion = Expansion(*(torch.randn(heads, size, rank, generator=random) / size**0.5 for size in own))
    return reference.Sequences(codec, **options | settings), expansion


def expanded_error(sequences, expansion, counts, monkeypatch):
    """Outputs are compared as the model uses them: after each head's value matrix."""
    queries, keys, latent = sequences.draw(sum(counts.values()))
    size, rank = expansion.keys.shape[1:]
    own = torch.cat([queries[..., :size], queries[..., rank:]], 2)
    absorbed = expansion.absorb(own.transpose(0, 1)[None].float())[0].transpose(0, 1).to(queries.dtype).contiguous()
    store, compare = sequences.store, reference.worst_error
    on_device = Expansion(expansion.keys.to(queries.device), expansion.values.to(queries.device))
    with monkeypatch.context() as patch:
        patch.setattr(store, "prefill", functools.partial(Expanded(on_device, queries.dtype).prefill, store))
        patch.setattr(
            reference, "worst_error", lambda *both: compare(*(expansion.restore(x[None].double().cpu()) for x in both))
        )
        return sequences.prefill(counts, (absorbed, keys, latent))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sizes", [DEEPSEEK, (256, 32, 64, 64), (128, 32, 32, 96)])
def test_prompts_chunks_and_hits(sizes, device, monkeypatch):
    sequences, expansion = build(sizes, device, heads=4, windows=Windows(8, 24, bits=8), capacity=512)
    errors = [expanded_error(sequences, expansion, counts, monkeypatch) for counts in ({0: 200, 1: 5}, {0: 40, 1: 60})]
    sequences.crop(0, 100)
    errors.append(expanded_error(sequences, expansion, {2: 2, 0: 130, 1: 3}, monkeypatch))
    assert max(errors) < 0.02 and sequences.decode([0, 1, 2]) < 0.01


def test_matrices_of_any_scale_and_rank(monkeypatch):
    sequences, expansion = build((128, 32, 64, 160), "cpu", heads=4, dtype=torch.float32, windows=Windows(8, 24))
    expansion.keys[0], expansion.keys[1, 1:] = 0, expansion.keys[1, 0].clone()
    expansion.keys[2, ::2] *= 1e-3
    expansion.values[3] *= 1e-6
    assert max(expanded_error(sequences, expansion, {0: 70}, monkeypatch) for _ in range(2)) < 1e-4


@pytest.mark.parametrize(
    ("sizes", "heads", "requests", "pays"),
    [
        (DEEPSEEK, 16, [(32768, 8192)], True),
        (DEEPSEEK, 16, [(32768, 8000), (0, 100), (500, 92)], True),
        (DEEPSEEK, 128, [(0, 8192)], True),
        (DEEPSEEK, 16, [(32768, 5000)], False),
        (DEEPSEEK, 16, [(32768, 320)] * 16, False),
        (DEEPSEEK, 128, [(32768, 100)], False),
        (DEEPSEEK, 128, [(0, 500)] * 16, False),
        ((512, 64, 256, 128), 128, [(32768, 8192)], False),
    ],
)
def test_only_long_chunks_are_expanded(sizes, heads, requests, pays):
    sequences, expansion = build(sizes, "cpu", heads, path="torch", capacity=64)
    batch = PrefillBatch(sequences.table, tuple(QueryRange(0, *request) for request in requests))
    assert Expanded(expansion, torch.bfloat16).pays(sequences.store, batch) == pays


@pytest.mark.gpu
@pytest.mark.parametrize(("sizes", "heads"), [(DEEPSEEK, 16), (DEEPSEEK, 128), ((512, 64, 192, 256), 20)])
def test_its_scratch_is_within_what_servers_set_aside(sizes, heads):
    sequences, expansion = build(sizes, "cuda", heads, rows=1, capacity=16384)
    expanded = Expanded(Expansion(expansion.keys.cuda(), expansion.values.cuda()), torch.bfloat16)
    inputs = [
        torch.randn(4096, *shape, dtype=torch.bfloat16, device="cuda") for shape in ((heads, 576), (1, 64), (1, 512))
    ]
    for start in range(0, 16384, 4096):
        torch.cuda.reset_peak_memory_stats()
        held, batch = torch.cuda.memory_allocated(), PrefillBatch(sequences.table, (QueryRange(0, start, 4096),))
        assert expanded.prefill(sequences.store, *inputs, batch, sequences.scoring).sum().isfinite()
    assert torch.cuda.max_memory_allocated() - held <= QUERY_COPIES * 4096 * heads * 512 * 2
