"""Mixed traffic against a pool that is too small for it.

The model has one layer, so a token's keys and values depend on nothing before it. Whatever hits, chunks and
retractions a request goes through, each of its decode steps then has one right answer.
"""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oscar_kv.engines.transformers import StepwiseCache
from oscar_kv.models import cache_argument, load_model
from tests.engines.sglang.servers import SERVER, random_tokens, running
from tests.tiny_models import random_profile, save_tiny_model

pytestmark = pytest.mark.sglang

POOL, CLIENTS, CONVERSATIONS = 2560, 12, 96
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


@torch.no_grad()
def decode_errors(model, profile, prompt, answer):
    cache, count = StepwiseCache(model, profile), len(answer.tokens)
    tokens = torch.tensor([prompt + answer.tokens[:-1]])
    logits = model(tokens, logits_to_keep=count, **cache_argument(model, cache)).logits[0]
    return (logits.log_softmax(-1)[range(count), answer.tokens] - answer.logprobs).abs()[1:]


def test_soak(tmp_path):
    name = save_tiny_model(tmp_path / "model", "llama", num_hidden_layers=1)
    model, _ = load_model(name, dtype="float32", device="cpu")
    profile = random_profile(model, "minmax")
    profile.save(tmp_path / "profile.safetensors")
    command = ["oscar_kv", "serve", name, "--profile", tmp_path / "profile.safetensors", *SERVER, "--enable-metrics"]
    command += ["--max-total-tokens", POOL, "--max-running-requests", 6, "--schedule-conservativeness", 0.1]
    # SGLang stops if a slot or a row is unaccounted for whenever it is idle.
    variables = {"SGLANG_TEST_RETRACT": 1, "SGLANG_TEST_RETRACT_INTERVAL": 23, "OSCAR_KV_SINK_ENTRIES": 14}
    variables |= {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": 1}
    with running(command, tmp_path, **variables) as server, ThreadPoolExecutor(CLIENTS) as clients:
        results = list(clients.map(lambda number: converse(server, number), range(CONVERSATIONS)))
        time.sleep(1)
        nearly_all = random_tokens(POOL - 130, seed=0)
        assert len(server.generate(nearly_all, 2).tokens) == 2  # so every page came back
        hits, misses = (server.metric(f"oscar_kv:sink_{kind}_total")[0] for kind in ("hits", "misses"))
        fullest = max(map(float, re.findall(r"token usage: ([\d.]+)", server.log.rsplit("#new-seq", 20)[0])))
        assert server.process.poll() is None and "hit an exception" not in server.log

    turns = [turn for turns, _ in results for turn in turns]
    aborts, retractions = sum(aborts for _, aborts in results), sum(answer.retractions for _, answer in turns)
    print(f"{len(turns)} answers, {aborts=}, {retractions=}, {hits=}, {misses=}, {fullest=}")
    assert len(turns) >= 200 and min(aborts, retractions, hits, misses) >= 5 and fullest >= 0.9
    for prompt, answer in turns:
        # The step after each retraction is a prefill, which reads its own chunk exactly.
        errors = decode_errors(model, profile, prompt, answer).sort(descending=True).values[answer.retractions :]
        assert (errors < TOLERANCE).all(), (len(prompt), answer, errors)
