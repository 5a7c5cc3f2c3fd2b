"""Steps that vLLM's scheduler seldom makes, without vLLM."""

import numpy as np
import pytest
import torch

from oscar_kv.attention import PAGE, Scoring, Windows
from oscar_kv.cache.budget import decode_scratch
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.engines.vllm.steps import Scheduled, Steps
from oscar_kv.serving.cache import ServerCache
from oscar_kv.serving.weights import Attention
from tests.tiny_models import random_profile, tiny_model

ROWS, BLOCKS = 4, 3


def new_steps(pages, beside):
    """A block has `pages` of ours, and room for `beside` more that are a draft model's. All start as NaN."""
    profile = random_profile(tiny_model(num_hidden_layers=1))
    spec = CacheSpec.of(profile, profile.identity, [0], windows=Windows(4, 14, 2, bits=8), dtype=torch.float32)
    page, layers = spec.page_bytes, {0: Attention(4, Scoring(0.2), None, None, None, None)}
    sizes = {"page_bytes": page, "request_slots": ROWS, "context": BLOCKS * PAGE}
    steps = Steps(ServerCache(spec.paged(page), layers, **sizes, device=torch.device("cpu")))
    memory = torch.full((1 + ROWS * (BLOCKS + 2), (pages + beside) * page), 255, dtype=torch.uint8)
    steps.bind(memory[:, : pages * page])
    assert (steps.cache.spec.windows.sink_pages, steps.cache.spec.windows.ring_pages) == (1, 1)
    for row, blocks in enumerate(np.arange(len(memory) - 1, 0, -1).reshape(ROWS, -1).tolist()):
        steps.admit(row, 0, blocks[BLOCKS:])
        steps.set_blocks(row, 0, blocks[:1])
        steps.set_blocks(row, 1, blocks[1:BLOCKS])
    return steps, memory[:, pages * page :]


def run(steps, tensors, *requests):
    """Each request is a row, a start, a count, and whether it is still in its prompt."""
    rows, starts, counts, prefilling = map(np.array, zip(*requests, strict=True))
    step = steps.begin_step(Scheduled(rows, starts, counts, prefilling, torch.tensor(starts + counts)), False)
    inputs = [torch.cat([x[row, start : start + count] for row, start, count, _ in requests]) for x in tensors]
    steps.attend(0, *inputs, output := torch.full_like(inputs[0], torch.nan), step)
    return output


@pytest.mark.parametrize(("pages", "beside"), [(1, 0), (1, 2), (3, 1)])
def test_prefills_between_decodes_give_what_each_gives_alone(pages, beside):
    draw = torch.Generator().manual_seed(0)
    tensors = [torch.randn(ROWS, BLOCKS * PAGE, heads, 32, generator=draw) for heads in (4, 2, 2)]
    (together, drafts_pages), (alone, _) = new_steps(pages, beside), new_steps(1, 0)
    mixed = [(2, 130, 3, False), (0, 130, 3, True), (3, 130, 1, False), (1, 130, 40, True)]
    for steps in (together, alone):
        run(steps, tensors, *[(row, 0, 130, True) for row in range(ROWS)])
    expected = torch.cat([run(alone, tensors, request) for request in mixed])
    torch.testing.assert_close(run(together, tensors, *mixed), expected)
    assert (drafts_pages == 255).all()


def test_padding_touches_no_page():
    steps, output = new_steps(1, 0)[0], torch.ones(2, 4, 32)
    steps.attend(0, *[torch.randn(2, heads, 32) for heads in (4, 2, 2)], output, steps.padding_step(2, 1))
    assert (steps.cache.pool == 255).all() and not output.any()


@pytest.mark.parametrize("tokens", [1, 512])
def test_vllms_measure_of_memory_sees_the_scratch_of_a_prefill_or_of_a_full_decode(tokens):
    steps, inputs = new_steps(1, 0)[0], [torch.zeros(tokens, heads, 32) for heads in (4, 2, 2, 4)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as seen:
        steps.attend(0, *inputs, None)
    wanted = ROWS * decode_scratch(steps.cache.spec.layers[0], 4) if tokens == 1 else 3 * inputs[0].nbytes
    assert max(event.self_cpu_memory_usage for event in seen.events()) == wanted
