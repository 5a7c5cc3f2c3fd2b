"""Mixed traffic against a pool that is too small for it.

The model has one layer, so a token's keys and values depend on nothing before it. Whatever hits, chunks and
retractions a request goes through, each of its decode steps then has one right answer. With drafts it has one for
each place in a chain, because a token sees those before it in its chain beside the first one's window.
"""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oscar_kv.cache.budget import Budget
from oscar_kv.engines.transformers import StepwiseCache
from oscar_kv.models import load_model
from tests.engines.sglang.drafting import forced
from tests.engines.sglang.servers import (
    DRAFTING,
    LEAK_CHECKS,
    SERVER,
    folded,
    random_tokens,
    replay,
    running,
    server_cache,
)
from tests.tiny_models import random_profile, save_tiny_model

pytestmark = pytest.mark.sglang

POOL, CLIENTS = 64 * 140, 12
LENGTHS = [1, 20, 62, 63, 64, 65, 128, 300, 318, 319, 320, 321, 384, 385, 500, 700]
TOLERANCE = 5e-3


def abort_midway(server, prompt, rid, salt):
    sampling = {"temperature": 0, "max_new_tokens": 300, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "stream": True, "rid": rid, "cache_salt": salt}
    with server.http.stream("POST", "/generate", json=body) as reply:
        lines = reply.iter_lines()
        next(lines)
        server.http.post("/abort_request", json={"rid": rid}).raise_for_status()
        return '"abort"' in "".join(lines)


def converse(server, number):
    """Three turns on one of a few shared openings. Returns the prompts with their answers, and the aborts."""
    choose, turns, aborts = random.Random(number), [], 0
    length, salt = choose.choice(LENGTHS), choose.choice([None, None, "a", "b"])
    shared = choose.choice([length, length, length // 2, 0])
    prompt = random_tokens(700, choose.randrange(3))[:shared] + random_tokens(length - shared, 100 + number)
    for turn in range(3):
        if choose.random() < 0.1:
            aborts += abort_midway(server, prompt, f"abort-{number}-{turn}", salt)
            continue
        answer = server.generate(prompt, choose.choice([2, 6, 12, 70]), cache_salt=salt)
        turns.append((prompt, answer))
        prompt = prompt + answer.tokens + random_tokens(choose.choice([1, 30, 200]), 1000 + 3 * number + turn)
    return turns, aborts


def decode_errors(model, profile, prompt, answer, drafts, **options):
    errors = torch.full((len(answer.tokens),), torch.inf)
    for ahead in range(drafts):
        if errors[1:].max() >= TOLERANCE:
            cache = StepwiseCache(model, profile, recent=256 + ahead, **options)
            expected = forced(model, cache, prompt, answer.tokens)
            errors = errors.minimum((expected[range(len(errors)), answer.tokens] - answer.logprobs).abs())
    return errors[1:]


@pytest.mark.parametrize(("drafts", "conversations", "bits", "pool"), [(1, 56, 8, POOL), (3, 48, 16, 5 * POOL // 2)])
@pytest.mark.slow
def test_soak(tmp_path, drafts, conversations, bits, pool):
    name = save_tiny_model(tmp_path / "model", "llama", num_hidden_layers=1)
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model, "minmax")).save(path := tmp_path / "profile.safetensors")
    command = ["oscar_kv", "serve", name, "--enable-mixed-chunk"]
    if drafts > 1:
        command = [*DRAFTING, "--model-path", name, "--speculative-algorithm", "NGRAM"]
        command += ["--speculative-num-draft-tokens", drafts]
    command += [*SERVER, "--enable-metrics", "--max-total-tokens", pool, "--max-running-requests", 6]
    command += ["--schedule-conservativeness", 0.1]
    variables = LEAK_CHECKS | {"SGLANG_TEST_RETRACT": 1, "SGLANG_TEST_RETRACT_INTERVAL": 23}
    variables |= {"OSCAR_KV_PROFILE": path, "OSCAR_KV_WINDOW_BITS": bits}
    if limits_sinks := drafts > 1:  # otherwise only a full pool evicts them
        variables["OSCAR_KV_SINK_ENTRIES"] = 3
    with running(command, tmp_path, **variables) as server, ThreadPoolExecutor(CLIENTS) as clients:
        results = []
        for half in (range(conversations // 4), range(conversations // 4, conversations)):
            results += clients.map(lambda number: converse(server, number), half)
            server.http.post("/flush_cache", params={"timeout": 60}).raise_for_status()
        hits, misses = (server.metric(f"oscar_kv:sink_{kind}_total")[0] for kind in ("hits", "misses"))
        fullest = max(map(float, re.findall(r"token usage: ([\d.]+)", server.log)))
        if drafts == 1:  # as many run at once as `plan` would say
            seen = len(server.log)
            list(clients.map(lambda seed: server.generate(random_tokens(1848, seed), 200), range(5)))
            most = max(map(int, re.findall(r"Decode batch, #running-req: (\d+)", server.log[seen:])))
            assert "windows take 1,280 of those tokens" in server.log
            assert most == Budget(POOL + 1280, 6, 64, 4, 16).running(2048) == 3
        assert server.process.poll() is None and "hit an exception" not in server.log

    turns = [turn for turns, _ in results for turn in turns]
    aborts, retractions = sum(aborts for _, aborts in results), sum(answer.retractions for _, answer in turns)
    accepted = sum(len(answer.tokens) - 1 - answer.retractions - answer.steps for _, answer in turns)
    print(f"{len(turns)} answers, {aborts=}, {retractions=}, {hits=}, {misses=}, {fullest=}, {accepted=}")
    assert len(turns) >= 2.5 * conversations and min(aborts, retractions, hits, accepted) >= 5 and fullest >= 0.9
    assert misses >= 5 if limits_sinks else misses == 0
    model = folded(model, profile)
    for prompt, answer in turns:
        # The step after each retraction is a prefill, which reads its own chunk exactly.
        if bits == 8:  # step by step, as a step reads its own token before it is rounded
            cache = server_cache(model, profile, window_bits=8)
            errors = (replay(model, profile, prompt, answer, cache=cache) - answer.logprobs)[1:].abs()
        else:
            errors = decode_errors(model, profile, prompt, answer, drafts)
        errors = errors.sort(descending=True).values
        assert (errors[answer.retractions :] < TOLERANCE).all(), (len(prompt), answer, errors)
