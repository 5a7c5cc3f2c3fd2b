"""Mixed traffic against a pool that is too small for it.

The model has one layer, so each decode step has one right answer, whatever hits, chunks and preemptions came before.
Any read of another request's windows or pages shows in it.
"""

import collections
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from oscar_kv.models import load_model
from tests.engines.sglang.servers import random_tokens
from tests.engines.sglang.test_soak import LENGTHS, TOLERANCE, decode_errors
from tests.engines.vllm.servers import SERVER, long, running
from tests.tiny_models import random_profile, save_tiny_model

pytestmark = pytest.mark.vllm

WINDOW_BLOCKS, CLIENTS = 20, 8
BLOCKS = 4 * (WINDOW_BLOCKS + 6)


def converse(server, number):
    """Three turns on one of a few shared openings. An aborted turn has no answer."""
    choose, turns = random.Random(number), []
    # Most end just before a block does, so that they soon need another.
    length = choose.choice([*LENGTHS, *[64 * blocks - 2 for blocks in (4, 6, 7, 9)] * 4])
    salt = choose.choice([None, None, "a", "b", f"only {number}"])
    shared = choose.choice([length, length, length // 2, 0])
    prompt = random_tokens(700, choose.randrange(3))[:shared] + random_tokens(length - shared, 100 + number)
    for turn in range(3):
        if choose.random() < 0.1:
            server.abort_midway(prompt, cache_salt=salt)
            turns.append((prompt, salt, None))
            continue
        answer = server.generate(prompt, choose.choice([3, 6, 10]), cache_salt=salt)
        turns.append((prompt, salt, answer))
        more = choose.choice([1, 30, 200, (-2 - len(prompt) - len(answer.tokens)) % 64])
        prompt = prompt + answer.tokens + random_tokens(more, 10_000 + 3 * number + turn)
    return turns


def total(server, name):
    return sum(server.metric(name))


@pytest.mark.parametrize(
    ("drafts", "conversations", "offload"),
    [(1, 20, False), *(pytest.param(*case, marks=long) for case in [(1, 667, False), (3, 100, False), (3, 200, True)])],
)
@pytest.mark.slow
def test_soak(tmp_path, drafts, conversations, offload):
    name = save_tiny_model(tmp_path / "model", "llama", num_hidden_layers=1)
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model, "minmax")).save(path := tmp_path / "profile.safetensors")
    command = ["vllm.entrypoints.cli.main", "serve", name, "--kv-cache-dtype", "int2", *SERVER]
    command += ["--num-gpu-blocks-override", BLOCKS, "--max-num-seqs", 6, "--no-scheduler-reserve-full-isl"]
    if drafts > 1:
        command += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}']
    if offload:  # about three times the pool, so that the host evicts too
        command += ["--kv-offloading-size", 2**-10]
    with running(command, tmp_path, OSCAR_KV_PROFILE=path, OSCAR_KV_WINDOW_BITS=8, VLLM_SERVER_DEV_MODE=1) as server:
        with ThreadPoolExecutor(CLIENTS) as clients:
            talks = list(clients.map(lambda number: converse(server, number), range(conversations)))
        while total(server, "vllm:num_requests_running") + total(server, "vllm:num_requests_waiting"):
            time.sleep(0.2)
        # vLLM refuses this if a single block is still held.
        assert server.http.post("/reset_prefix_cache").json()["success"]
        names = ("vllm:num_preemptions", "oscar_kv:sink_hits", "vllm:spec_decode_num_accepted_tokens")
        preemptions, hits, accepted = (total(server, f"{name}_total") for name in names)
        loaded = total(server, "vllm:external_prefix_cache_hits_total")
        assert server.process.poll() is None and " ERROR " not in server.log
        (tokens,) = set(re.findall(r"(?:KV cache size:|an element:) ([\d,]+) tokens", server.log))  # vLLM's, and ours
        assert int(tokens.replace(",", "")) == BLOCKS * 1280 // (20 + WINDOW_BLOCKS + (drafts > 1))

    answers, seen = [turn for talk in talks for turn in talk if turn[2]], collections.Counter()
    for talk in talks:  # a salt of its own finds nothing at first, though others have sent the same opening
        _, salt, answer = talk[0]
        if answer and (salt or "").startswith("only"):
            seen["alone"] += 1
            assert answer.cached == 0
    for prompt, _, answer in answers:
        errors = decode_errors(model, profile, prompt, answer, drafts, window_bits=8, fold_values=True)
        seen["steps"] += len(errors)
        seen["off"] += int((~(errors < TOLERANCE)).sum())
        assert errors.max() < 1 and (errors[-1] < TOLERANCE or (errors >= TOLERANCE).sum() <= 2), (len(prompt), errors)
    aborts = 3 * conversations - len(answers)
    print(f"{3 * conversations} requests, {aborts=}, {preemptions=}, {hits=}, {accepted=}, {loaded=}, {dict(seen)}")
    # The step after a preemption is a prefill, which reads its own chunk exactly.
    assert seen["off"] <= preemptions and min(aborts, preemptions, hits, seen["alone"]) >= 2
    assert (drafts == 1 or accepted >= 20) and (loaded > 2000) == offload
