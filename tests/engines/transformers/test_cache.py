"""Forward passes and the cache's own operations."""

import copy
import gc
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from oscar_kv import OscarCache, OscarError
from oscar_kv.attention import PAGE, Store
from oscar_kv.codec import Codec
from oscar_kv.engines.transformers import StepwiseCache
from tests.engines.transformers.support import Reference, assert_follows_reference, both_paths, error, forward, tokens
from tests.tiny_models import random_profile, tiny_model


@both_paths
def test_logits_match_the_native_cache_while_everything_fits_the_windows(path):
    model = path.model()
    cache, native = OscarCache(model, random_profile(model)), DynamicCache(config=model.config)
    for chunk in tokens(2, 320).split([30, 1, 200, 87, 1, 1], 1):
        assert error(forward(model, cache, chunk), forward(model, native, chunk)) < path.tolerance
    assert cache.get_seq_length() == 320


@both_paths
def test_chunks_and_decoding_read_old_tokens_from_codes(path):
    model = path.model()
    profile = random_profile(model)
    cache, chunks = OscarCache(model, profile), tokens(900).split([400, 1, 46, 1, 1, 450, 1])
    assert_follows_reference(path, model, cache, Reference(model, profile), chunks)


@pytest.mark.parametrize(("sink", "recent"), [(0, 0), (0, 5), (7, 0), (100, 3)])
def test_any_windows(model, profile, sink, recent):
    cache, reference = OscarCache(model, profile, sink=sink, recent=recent), Reference(model, profile, sink, recent)
    for chunk in tokens(140).split([1, 1, 60, 1, 76, 1]):
        assert error(forward(model, cache, chunk[None])[0], reference.forward(chunk, cache)) < 1e-4


@both_paths
@pytest.mark.parametrize("head_dim", [80, 96])
def test_head_sizes_that_are_no_power_of_two_are_packed(path, head_dim):
    model = path.model(head_dim=head_dim)
    profile = random_profile(model)
    cache = OscarCache(model, profile)
    assert_follows_reference(path, model, cache, Reference(model, profile), tokens(448).split([400, 1, 46, 1]))
    store = cache.layers[0].store
    assert 8 * store.pool.nbytes / (448 * 2 * store.kv_heads * head_dim) == pytest.approx(2 + 16 / head_dim)


@both_paths
@pytest.mark.parametrize("first_chunks", [[700], [300, 400]])
def test_each_row_of_a_left_padded_batch_matches_its_run_alone(path, first_chunks):
    model = path.model(num_hidden_layers=1)  # a second layer would turn rounding into other codes
    profile, ids = random_profile(model), tokens(3, 703)
    mask = (torch.arange(703) >= 700 - torch.tensor([[5], [70], [700]])).long()
    cache, alone = OscarCache(model, profile), [OscarCache(model, profile) for _ in ids]
    for columns in torch.arange(703).split([*first_chunks, 1, 1, 1]):
        logits = forward(model, cache, ids[:, columns], mask[:, : columns[-1] + 1])
        assert logits.isfinite().all()
        for row, real in enumerate(mask[:, columns].bool()):
            if real.any():
                expected = forward(model, alone[row], ids[row, columns][real][None])[0]
                assert error(logits[row, real], expected) < max(path.tolerance, 5e-3)
    assert len(cache.layers[0].store.pool) == 1 + 2 + 11  # padding takes no pages


@both_paths
@pytest.mark.parametrize("count", [1, 300, 460, 500])
def test_crop_then_going_on(path, count):
    model = path.model()
    profile = random_profile(model)
    cache, reference = OscarCache(model, profile), Reference(model, profile)
    assert_follows_reference(path, model, cache, reference, [tokens(500)])
    cache.crop(0)
    cache.crop(-count)
    reference.crop(count)
    assert cache.get_seq_length() == 500 - count
    assert_follows_reference(path, model, cache, reference, tokens(303, seed=1).split([1, 1, 300, 1]))
    assert cache.get_seq_length() == 803 - count


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_padding_forks_crops_copies_and_files(model, profile, seed, tmp_path):
    dice, windows = random.Random(seed), {"sink": 3, "recent": 9}
    cache, mask = OscarCache(model, profile, **windows), torch.zeros(2, 0, dtype=torch.long)
    references = [Reference(model, profile, **windows) for _ in mask]
    for turn in range(25):
        count = dice.choice([1, 1, 1, 5, 63, 70])
        ids = tokens(len(mask), count, seed=turn)
        real = torch.tensor([[dice.random() < share for _ in range(count)] for share in (1, 0.6, 0.9, 0.1)])
        real = real[dice.sample(range(4), len(mask))]
        mask = torch.cat([mask, real], 1)
        logits = forward(model, cache, ids, mask)
        for row, reference in enumerate(references):
            if real[row].any():
                assert error(logits[row, real[row]], reference.forward(ids[row, real[row]], cache, row)) < 1e-4
        action = dice.random()
        if action < 0.4:
            order = dice.choices(range(len(mask)), k=dice.randint(1, 4))
            dice.choice([cache.reorder_cache, cache.batch_select_indices])(torch.tensor(order))
            mask, references = mask[order], [references[row].fork() for row in order]
        elif action < 0.7:
            count = dice.randint(1, min(40, mask.shape[1]))
            cache.crop(-count)
            for reference, dropped in zip(references, mask[:, -count:].sum(1).tolist(), strict=True):
                reference.crop(dropped)
            mask = mask[:, :-count]
        elif action < 0.8:
            cache = copy.deepcopy(cache)
        elif action < 0.9:
            cache.save(tmp_path / "cache")
            cache = OscarCache.load(tmp_path / "cache", model, profile)
        if dice.random() < 0.3:  # a relative that goes another way, and stays for a while
            cache, relative = dice.sample([cache, cache.fork()], 2)
            relative.crop(-(dropped := dice.choice([0, 0, 30])))
            kept = torch.nn.functional.pad(mask[:, : max(0, mask.shape[1] - dropped)], (0, 70), value=1)
            forward(model, relative, tokens(len(mask), 70, seed=99), kept)
        assert cache.get_seq_length() == mask.shape[1]


@both_paths
def test_a_reset_cache_is_as_good_as_new(path):
    model = path.model()
    profile = random_profile(model)
    used, fresh = OscarCache(model, profile), OscarCache(model, profile)
    forward(model, used, tokens(3, 400, seed=1))
    used.crop(-30)
    used.reset()
    assert (used.nbytes, used.get_seq_length()) == (0, 0)
    for chunk in tokens(1, 402).split([400, 1, 1], 1):
        assert torch.equal(forward(model, used, chunk), forward(model, fresh, chunk))
    assert used.nbytes == fresh.nbytes


@both_paths
def test_deep_copies_are_independent(path):
    model = path.model()
    profile, prompt = random_profile(model), tokens(1, 400)
    original = OscarCache(model, profile)
    forward(model, original, prompt)
    caches = [copy.deepcopy(original), copy.deepcopy(original), original]
    fresh = [OscarCache(model, profile) for _ in caches]
    for cache in fresh:
        forward(model, cache, prompt)
    for step, count in enumerate([1, 300, 1]):
        for index, (cache, expected) in enumerate(zip(caches, fresh, strict=True)):
            ids = tokens(1, count, seed=10 * step + index)
            assert torch.equal(forward(model, cache, ids), forward(model, expected, ids))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_hybrid_cache_filled_with_gradients_on_is_copied(family):
    model = tiny_model(family)
    cache = OscarCache(model, random_profile(model))
    model(tokens(1, 30), past_key_values=cache)
    twin = copy.deepcopy(cache)
    assert torch.equal(forward(model, twin, tokens(1, 1)), forward(model, cache, tokens(1, 1)))


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy])
def test_other_copies_are_refused(model, profile, duplicate):
    with pytest.raises(OscarError, match="deepcopy"):
        duplicate(OscarCache(model, profile))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_cropping_a_hybrid_model_names_its_fix(family):
    model, ids = tiny_model(family), tokens(1, 41)
    cache = OscarCache(model, random_profile(model))
    forward(model, cache, ids[:, :40])
    with pytest.raises(OscarError, match="activate_past_recording"):
        cache.crop(-3)
    if family == "gemma3":
        cache.activate_past_recording()
        forward(model, cache, tokens(1, 3, seed=1))
        cache.crop(-3)
    assert error(forward(model, cache, ids[:, 40:]), forward(model, None, ids)[:, 40:]) < 1e-4


def test_a_cache_filled_in_inference_mode_goes_on_outside_it(model, profile):
    cache = OscarCache(model, profile)
    with torch.inference_mode():
        forward(model, cache, tokens(1, 10))
        twin = copy.deepcopy(cache)
    assert torch.equal(forward(model, cache, tokens(1, 1)), forward(model, twin, tokens(1, 1)))


def test_autocast_does_not_reach_the_store(model, profile):
    cache, native = OscarCache(model, profile), DynamicCache(config=model.config)
    with torch.autocast("cpu", torch.bfloat16):
        for chunk in tokens(1, 41).split(40, 1):
            assert error(forward(model, cache, chunk), forward(model, native, chunk)) < 3e-2


def test_stepwise_cache_gives_what_decoding_gives():
    model, ids = tiny_model(num_hidden_layers=1), tokens(2, 60)
    settings = {"profile": random_profile(model), "sink": 3, "recent": 9}
    decoding, stepwise = OscarCache(model, **settings), StepwiseCache(model, **settings)
    expected = torch.cat([forward(model, decoding, token) for token in ids.split(1, 1)], 1)
    assert error(torch.cat([forward(model, stepwise, chunk) for chunk in ids.split(35, 1)], 1), expected) < 5e-3
    assert error(forward(model, OscarCache(model, **settings), ids), expected) > 0.1


def test_memory_grows_by_pages_and_forks_share_them(model, profile):
    cache = OscarCache(model, profile)
    forward(model, cache, tokens(1, 10 * PAGE - 1))
    store, before = cache.layers[0].store, cache.nbytes
    forward(model, cache, tokens(1, 1))
    assert cache.nbytes == before
    forward(model, cache, tokens(1, 1))
    assert cache.nbytes == before + 2 * store.pool[0].nbytes
    cache.batch_repeat_interleave(4)
    for step in range(20):
        forward(model, cache, tokens(4, 1, seed=step))
        cache.reorder_cache(torch.tensor([1, 1, 0, 1]))
    assert (len(store.pool), len(store.window_buffer)) == (10 + 4, 4)


def _held_bytes(root):
    """Of every array that can be reached from `root`, other than through a codec."""
    seen, buffers, pending = set(), {}, [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, Codec | type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            buffers[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, np.ndarray):
            buffers[id(item)] = item.nbytes
        else:
            pending += gc.get_referents(item)
    return sum(buffers.values())


@pytest.mark.parametrize("rounding", ["minmax", "feedback"])
def test_128k_tokens_take_at_most_2_30_bits_an_element(monkeypatch, rounding):
    """One layer of one head is the worst case for the page table. A square mask would take 17 GB here."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
    model = tiny_model(dtype=torch.bfloat16, num_hidden_layers=1, hidden_size=8, intermediate_size=8, **heads)
    cache, length = OscarCache(model, random_profile(model, rounding)), 128 * 1024
    mask = (torch.arange(length + 4) >= 3).long()[None]
    with monkeypatch.context() as patch:
        patch.setattr(Store, "prefill", lambda store, queries, *rest: queries)  # its arithmetic would take minutes
        forward(model, cache, tokens(1, length + 3), mask[:, :-1])
    forward(model, cache, tokens(1, 1), mask)
    ids = 4 * (length + 4)  # held once for all layers and heads
    assert cache.nbytes <= _held_bytes(cache) - ids <= 2.30 / 8 * length * 2 * 128
    assert cache.nbytes > 2.125 / 8 * length * 2 * 128


class _LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.nbytes = max(self.nbytes, tensor.nbytes)
        return result


def test_an_8k_chunk_on_a_100k_prefix_takes_bounded_scratch(monkeypatch):
    """No tensor is larger than the packed pool. The prefix's keys, unpacked, would be six times that."""
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    model = tiny_model(num_hidden_layers=1, hidden_size=8, intermediate_size=8, **heads).model
    cache = OscarCache(model, random_profile(model))
    with torch.no_grad():
        with monkeypatch.context() as patch:
            patch.setattr(Store, "prefill", lambda store, queries, *rest: queries)  # its arithmetic would take minutes
            model(tokens(1, 102_400), past_key_values=cache)
        with _LargestTensor() as largest:
            model(tokens(1, 8192), past_key_values=cache)
    assert 8192 * 32 * 4 <= largest.nbytes <= cache.layers[0].store.pool.nbytes
