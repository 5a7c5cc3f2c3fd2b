"""The growing cache without an engine, on layers of different shapes."""

import torch

from oscar_kv.attention import LayerSpec, Scoring, Windows
from oscar_kv.cache import snapshot
from oscar_kv.cache.file import read_snapshot, write_snapshot
from oscar_kv.cache.growing import GrowingCache
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.codec.synthetic import random_layer_codec
from oscar_kv.profile import ModelIdentity

_CPU = torch.device("cpu")
_SHAPES = {1: (2, 32, (2, 2), torch.float32), 4: (1, 64, (4, 1), torch.bfloat16)}  # heads, their size, bits, dtype


def _spec():
    codecs = {index: random_layer_codec(size, heads, bits=bits) for index, (heads, size, bits, _) in _SHAPES.items()}
    layers = {index: LayerSpec(codecs[index], shape[0], Windows(70, 5), shape[3]) for index, shape in _SHAPES.items()}
    return CacheSpec(layers, codecs)


def _step(cache, count, seed):
    generator, outputs = torch.Generator().manual_seed(seed), []
    step = cache.begin(count, [()])
    for index, (heads, size, _, dtype) in _SHAPES.items():
        if index not in cache.window_buffers:
            cache.allocate(index, _CPU, dtype)
        tensors = torch.randn(3, count, heads, size, generator=generator).to(dtype)
        outputs.append(cache.attend(index, *tensors, Scoring(0.2)).float().flatten())
    cache.commit(step, None)
    return torch.cat(outputs)


def test_forks_copies_and_files_go_on_as_an_untouched_cache_does(tmp_path):
    untouched, cache, loaded = (GrowingCache(_spec()) for _ in range(3))
    for each in (untouched, cache):
        _step(each, 200, 0)
        each.crop(150)
    fork, copy = cache.fork(), cache.fork()
    copy.move(copy.devices)
    _step(cache, 300, 1)
    write_snapshot(snapshot.export(fork, ModelIdentity(), {}), tmp_path / "cache")
    snapshot.restore(read_snapshot(tmp_path / "cache"), loaded, dict.fromkeys(_SHAPES, _CPU), None)
    assert loaded.nbytes == copy.nbytes == 3 * cache.spec.page_bytes + cache.spec.window_bytes
    for count in (1, 100, 1):
        expected = _step(untouched, count, count)
        assert all(torch.equal(_step(each, count, count), expected) for each in (fork, copy, loaded))
