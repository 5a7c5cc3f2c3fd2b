"""Steps that vLLM's scheduler seldom makes, without vLLM."""

import numpy as np
import pytest
import torch

from oscar_kv.attention import PAGE, Scoring, Windows
from oscar_kv.cache.budget import decode_scratch
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.engines.vllm.steps import BlockCache, Scheduled
from oscar_kv.serving.weights import Attention
from tests.tiny_models import random_profile, tiny_model

ROWS, BLOCKS = 4, 3


def new_cache(pages, beside):
    """A block has `pages` of ours, and room for `beside` more that are a draft model's."""
    profile = random_profile(tiny_model(num_hidden_layers=1))
    spec = CacheSpec.of(profile, profile.identity, [0], windows=Windows(4, 16, spare=2), dtype=torch.float32)
    layers = {0: Attention(4, Scoring(0.2), None, None, None, None)}
    cache = BlockCache(spec, layers, ROWS, spec.page_bytes, torch.device("cpu"))
    memory = torch.zeros(1 + ROWS * BLOCKS, (pages + beside) * spec.page_bytes, dtype=torch.uint8)
    cache.bind_history(memory[:, : pages * spec.page_bytes])
    cache.bind_block_tables(torch.arange(ROWS * BLOCKS, 0, -1, dtype=torch.int32).view(ROWS, BLOCKS))
    for row in range(ROWS):
        cache.admit(row, 0, ())
    return cache, memory[:, pages * spec.page_bytes :]


def run(cache, tensors, *requests):
    """Each request is a row, a start, a count, and whether it is still in its prompt."""
    rows, starts, counts, prefilling = map(np.array, zip(*requests, strict=True))
    step = cache.begin_step(Scheduled(rows, starts, counts, prefilling, torch.tensor(starts + counts), rows * 0), None)
    inputs = [torch.cat([x[row, start : start + count] for row, start, count, _ in requests]) for x in tensors]
    cache.attend(0, *inputs, output := torch.full_like(inputs[0], torch.nan), step)
    return output


@pytest.mark.parametrize(("pages", "beside"), [(1, 0), (1, 2), (3, 1)])
def test_prefills_between_decodes_give_what_each_gives_alone(pages, beside):
    draw = torch.Generator().manual_seed(0)
    tensors = [torch.randn(ROWS, BLOCKS * PAGE, heads, 32, generator=draw) for heads in (4, 2, 2)]
    (together, drafts_pages), (alone, _) = new_cache(pages, beside), new_cache(1, 0)
    mixed = [(2, 130, 3, False), (0, 130, 3, True), (3, 130, 1, False), (1, 130, 40, True)]
    for cache in (together, alone):
        run(cache, tensors, *[(row, 0, 130, True) for row in range(ROWS)])
    expected = torch.cat([run(alone, tensors, request) for request in mixed])
    torch.testing.assert_close(run(together, tensors, *mixed), expected)
    assert not drafts_pages.any()


def test_padding_leaves_the_null_block_clean_for_stock_layers():
    cache, _ = new_cache(1, 0)
    inputs = [torch.randn(2, heads, 32) for heads in (4, 2, 2)]
    for cache.shares_null_block in (False, True):
        cache.attend(0, *inputs, torch.empty(2, 4, 32), cache.padding_step(2, 1))
        assert cache.stores[0].pool[0].any() != cache.shares_null_block
        assert not (cache.window_buffer[:ROWS].any() or cache.stores[0].pool[1:].any())


@pytest.mark.parametrize("tokens", [1, 512])
def test_vllms_measure_of_memory_sees_the_scratch_of_a_prefill_or_of_a_full_decode(tokens):
    cache, inputs = new_cache(1, 0)[0], [torch.zeros(tokens, heads, 32) for heads in (4, 2, 2, 4)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as seen:
        cache.attend(0, *inputs, None)
    wanted = ROWS * decode_scratch(cache.spec.layers[0], 4) if tokens == 1 else 3 * inputs[0].nbytes
    assert max(event.self_cpu_memory_usage for event in seen.events()) == wanted
