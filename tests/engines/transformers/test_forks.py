"""Caches that share pages, and caches that move."""

import copy
import threading
import weakref

import pytest
import torch

from oscar_kv import OscarCache, OscarError
from oscar_kv.attention import PAGE
from oscar_kv.cache import growing
from oscar_kv.engines.transformers import Footprint
from tests.engines.transformers.support import GPU, both_paths, forward, tokens
from tests.tiny_models import random_profile


def _filled(model, length=400):
    forward(model, cache := OscarCache(model, random_profile(model)), tokens(1, length))
    return cache


def _continued(model, cache, seed):
    return torch.cat(
        [forward(model, cache, chunk) for chunk in tokens(1, 132, seed=seed).split([1, 65, 1, 64, 1], 1)], 1
    )


@both_paths
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_forks_go_on_as_copies_do(path, family):
    model = path.model(family)
    original = _filled(model)
    forks, copies = [original.fork(), original.fork(), original], [copy.deepcopy(original) for _ in range(3)]
    for turn in range(2):
        for seed, pair in enumerate(zip(forks, copies, strict=True)):
            assert torch.equal(*(_continued(model, cache, 3 * turn + seed) for cache in pair))


@both_paths
def test_forks_run_side_by_side_in_threads(path):
    model, found = path.model(), {}
    original = _filled(model)
    expected = [_continued(model, copy.deepcopy(original), seed) for seed in range(4)]

    def branch(seed):
        found[seed] = _continued(model, original.fork(), seed)

    threads = [threading.Thread(target=branch, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(found[seed], logits) for seed, logits in enumerate(expected))


def test_forks_add_only_their_windows_and_give_their_pages_back(model):
    original = _filled(model)
    spec, before = original._packed.spec, original.nbytes
    forks = [original.fork() for _ in range(8)]
    assert Footprint.together([original, *forks]) == before + 8 * spec.window_bytes
    assert {fork.nbytes for fork in forks} == {before}
    for leave in (lambda: forks.pop(0), lambda: forks[0].reset(), lambda: None):
        forward(model, forks[0] if forks[0].get_seq_length() else forks[1], tokens(1, 2 * PAGE))
        assert original.nbytes == before + 3 * spec.page_bytes  # two new pages, and a copy of the last
        leave()
    assert forks[0].nbytes == 0


def test_a_shared_pool_grows_a_layer_at_a_time(model, monkeypatch):
    original, grow, replaced = _filled(model), growing._grown, []
    forward(model, fork := original.fork(), tokens(1, 1))

    def watched(buffer, entries):
        if len(buffer) < entries:
            assert not any(old() is not None for old in replaced)
            replaced.append(weakref.ref(buffer))
        return grow(buffer, entries)

    monkeypatch.setattr(growing, "_grown", watched)
    forward(model, fork, tokens(1, 200))
    assert [old() for old in replaced] == [None, None]


def test_a_copy_takes_only_its_own_pages(model):
    original = _filled(model)
    before = original.nbytes
    forward(model, original.fork(), tokens(1, 300))
    assert copy.deepcopy(original).nbytes == before < original.nbytes


def test_an_empty_cache_forks_and_moves(model, profile):
    cache = OscarCache(model, profile)
    assert cache.to("cpu") is cache and cache.to(model) is cache
    assert torch.equal(*(forward(model, each, tokens(1, 9)) for each in (cache.fork(), cache)))
    for device in ("gpu", "meta", "cuda:99", torch.float16):
        with pytest.raises(OscarError, match="no device"):
            cache.to(device)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_cache_waits_on_the_cpu_and_comes_back(family):
    model = GPU.model(family)
    forward(model, cache := OscarCache(model, random_profile(model), attention="fused"), tokens(1, 400))
    fork = cache.fork()
    assert cache.to("cpu") is cache
    assert {buffer.device.type for buffer in cache._packed.buffers} == {"cpu"}
    expected = _continued(model, fork, 0)
    with pytest.raises(OscarError, match=r"cache\.to\(model\)"):
        forward(model, cache, tokens(1, 1))
    for back in ("cuda", model):
        assert torch.equal(_continued(model, cache.fork().to(back), 0), expected)
