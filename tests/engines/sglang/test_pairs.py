"""Disaggregation: one server reads the prompt, and another answers from its pages and windows."""

import contextlib
import inspect
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from oscar_kv.models import load_model
from oscar_kv.resolve import resolve_profile
from tests.engines.latent_models import save_latent
from tests.engines.sglang.pairs import peers, router, side
from tests.engines.sglang.servers import (
    CLOSE,
    CUT_ELSEWHERE,
    FORKING,
    LONG,
    SERVER,
    random_tokens,
    replay,
    require_cold_and_hit,
    running,
    two_ranks,
)
from tests.engines.sglang.test_hierarchy import FILES, HIT, HOST, MODEL, alike, files, flush, go_round, same
from tests.tiny_models import random_profile

pytestmark = pytest.mark.sglang

RETRACTING = {"SGLANG_TEST_RETRACT": 1, "SGLANG_TEST_RETRACT_INTERVAL": 7}


@contextlib.contextmanager
def pair(model, profile, folder, *flags, prefill=(), **variables):
    with (
        side("prefill", model, profile, folder, *flags, *prefill, **variables) as first,
        side("decode", model, profile, folder, *flags, **variables) as second,
        router(first, second, folder) as front,
    ):
        front.prefill = first
        yield front
        assert peers(first, second, front) == {"127.0.0.1"}
        for server in (first, second):
            flush(server)
            assert "hit an exception" not in server.log


def require_right_answers(front, tiny):
    """Cold, after a hit, and in a crowd that needs every request slot."""
    for length in (5, 64, 321):
        answer = front.generate(prompt := random_tokens(length, seed=length), 8)
        torch.testing.assert_close(answer.logprobs, replay(tiny.model, tiny.profile, prompt, answer), **CLOSE)
    require_cold_and_hit(front, tiny.model, tiny.profile)
    prompts = [random_tokens(304 + seed, seed) for seed in range(14)]  # inside the windows, in whatever chunks
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = list(clients.map(lambda prompt: front.generate(prompt, 24), prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        torch.testing.assert_close(answer.logprobs, replay(tiny.model, tiny.profile, prompt, answer), **CUT_ELSEWHERE)
    return answers


@pytest.mark.slow
def test_a_pair_answers_as_oscar_cache_even_through_retractions(tiny, tmp_path):
    with pair(tiny.name, tiny.path, tmp_path, **RETRACTING) as front:
        assert sum(answer.retractions for answer in require_right_answers(front, tiny)) >= 2


@LONG
def test_two_ranks_on_each_side(tiny, tmp_path):
    with pair(tiny.name, tiny.path, tmp_path, "--tp-size", 2, **two_ranks()) as front:
        require_right_answers(front, tiny)


@LONG
@pytest.mark.parametrize("latent", [False, True], ids=["heads", "latents"])
def test_a_prefill_server_sends_what_came_back_from_its_host_and_its_files(tiny, latent, tmp_path):
    name, model, profile, variables = tiny.name, tiny.model, tiny.profile, {}
    if latent:
        name, variables = save_latent(tmp_path / "model", "deepseek_v3"), {"TEST_MODELS": "deepseek_v2"}
        profile = random_profile(model := load_model(name, dtype="float32", device="cpu")[0])
    profile.save(path := tmp_path / "profile")
    offload = [*HOST, *FILES, "--file-storage-path", tmp_path / "files"]
    with pair(name, path, tmp_path, prefill=offload, **variables) as front:
        cold = front.generate(other := random_tokens(700, seed=1), 8)
        hit, back = go_round(front, prompt := random_tokens(700, seed=0))
        files(tmp_path, 10 + 10 + 13 + 3)
        flush(front.prefill)
        read = front.generate(prompt, 8)
    torch.testing.assert_close(cold.logprobs, replay(model, profile, other, cold), **CLOSE)
    assert same(back, hit) and alike(read, hit) and read.tiers == (0, 0, HIT)


@LONG
@pytest.mark.model
def test_trained_weights_give_a_single_servers_tokens(tmp_path):
    loaded = load_model(MODEL, dtype="float32", device="cpu")
    resolve_profile(MODEL, loaded=loaded).save(path := tmp_path / "profile")
    text = loaded[1](inspect.getdoc(statistics))["input_ids"]
    prompts = text[:40], text[:700], text[:500] + text[100:300]
    with running(
        [*FORKING, "--model-path", MODEL, *SERVER], tmp_path, OSCAR_KV_PROFILE=path, HF_HUB_OFFLINE=1
    ) as single:
        expected = [single.generate(prompt, 24) for prompt in prompts]
    with pair(MODEL, path, tmp_path) as front:
        answers = [front.generate(prompt, 24) for prompt in prompts]
    assert all(map(same, answers, expected)) and answers[2].cached == HIT


@LONG
@pytest.mark.parametrize("other", ["profile", "ranks"])
def test_servers_whose_caches_differ_refuse_to_pair(tiny, other, tmp_path):
    given = (tiny.folder / "other", tmp_path) if other == "profile" else (tiny.path, tmp_path, "--tp-size", 2)
    with (
        side("prefill", tiny.name, tiny.path, tmp_path) as prefill,
        side("decode", tiny.name, *given, **two_ranks() if other == "ranks" else {}) as decode,
        router(prefill, decode, tmp_path) as front,
    ):
        for seed in range(2):
            with pytest.raises(httpx.HTTPStatusError) as refusal:
                front.generate(random_tokens(400, seed), 8)
            assert "2-bit caches differ" in refusal.value.response.text
        flush(prefill), flush(decode)


@LONG
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_side_dies_in_mid_transfer(tiny, victim, tmp_path):
    """Pages leave after each chunk. SGLang stops if a page or a request slot is unaccounted for once it is idle."""
    pool = ["--max-total-tokens", 24576]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(3) as clients:

        def start(mode):
            return stack.enter_context(side(mode, tiny.name, tiny.path, tmp_path, *pool))

        sides = {mode: start(mode) for mode in ("prefill", "decode")}
        with router(*sides.values(), tmp_path) as front:
            front.generate(random_tokens(100, seed=99), 2)
            asked = [clients.submit(front.generate, random_tokens(7000, 100 + seed), 8) for seed in range(3)]
            while sides["prefill"].log.count("#new-token: 192") < 6:
                assert not any(request.done() for request in asked)
                time.sleep(0.01)
            os.killpg(sides[victim].process.pid, signal.SIGKILL)
            assert all(isinstance(request.exception(), httpx.HTTPStatusError) for request in asked)
        (survivor,) = [server for mode, server in sides.items() if mode != victim]
        flush(survivor)  # which waits until it is idle
        sides[victim] = start(victim)
        with router(*sides.values(), tmp_path) as front:
            require_right_answers(front, tiny)
        flush(survivor)
        assert survivor.process.poll() is None and "hit an exception" not in survivor.log
