"""`test_soak`'s traffic at length, with drafts, through the device, the host and files, all of them too small.

    OSCAR_KV_TEST_SOAK=10000 pytest -s tests/engines/sglang/test_long_soak.py

Tenants use the same openings, so that a read across them would show as a hit that a tenant's own past cannot explain.
"""

import collections
import os
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from oscar_kv.models import load_model
from tests.engines.sglang.servers import DRAFTING, LEAK_CHECKS, SERVER, folded, random_tokens, running
from tests.engines.sglang.test_soak import CLIENTS, LENGTHS, POOL, TOLERANCE, abort_midway, decode_errors
from tests.tiny_models import random_profile, save_tiny_model

REQUESTS = int(os.environ.get("OSCAR_KV_TEST_SOAK", 0))
DRAFTS, CONVERSATIONS, TENANTS, FILE_BYTES = 3, 100, 6, 12_000_000
LIMIT = 3 * TOLERANCE  # the reference rounds a step's own tokens to 8 bits, and the server does not
TIERS = "device hits", "host hits", "file hits"

pytestmark = [pytest.mark.sglang, pytest.mark.skipif(not REQUESTS, reason="slow: set OSCAR_KV_TEST_SOAK=10000")]


def opening(choose, number):
    """A tenant and a prompt. Old tenants leave, new ones come, and some come only once."""
    length, tenant = choose.choice(LENGTHS), str(number // 200 + choose.randrange(TENANTS))
    tenant = tenant if choose.random() < 0.7 else f"only-{number}"
    shared = choose.choice([length, length, length // 2, 0])
    return tenant, random_tokens(700, choose.randrange(3))[:shared] + random_tokens(length - shared, 100 + number)


def page_hashes(tokens):
    return [hash(tuple(tokens[:end])) for end in range(64, len(tokens) + 1, 64)]


def test_long_soak(tmp_path):
    name = save_tiny_model(tmp_path / "model", "llama", num_hidden_layers=1)
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model, "minmax")).save(path := tmp_path / "profile.safetensors")
    command = [*DRAFTING, "--model-path", name, *SERVER, "--max-total-tokens", POOL, "--max-running-requests", 6]
    command += ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", DRAFTS, "--enable-metrics"]
    command += ["--speculative-ngram-capacity", 20000]  # or the drafts' own memory would grow for the whole run
    command += ["--enable-hierarchical-cache", "--hicache-ratio", 1.5, "--hicache-storage-backend", "file"]
    command += ["--file-storage-path", tmp_path / "files", "--schedule-conservativeness", 0.1]
    variables = LEAK_CHECKS | {"SGLANG_TEST_RETRACT": 1, "SGLANG_TEST_RETRACT_INTERVAL": 23}
    variables |= {"OSCAR_KV_PROFILE": path, "OSCAR_KV_WINDOW_BITS": 8, "OSCAR_KV_SINK_ENTRIES": 24}
    variables |= {"SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE": FILE_BYTES}
    choose, counts = random.Random(0), collections.Counter()
    conversations, pages = [None] * CONVERSATIONS, collections.defaultdict(set)  # by the tenants that have sent them
    history, model = [], folded(model, profile)

    def ask(number, tenant, prompt, count):
        if not count:
            return abort_midway(server, prompt, f"abort-{number}", tenant)
        return server.generate(prompt, count, cache_salt=tenant)

    with running(command, tmp_path, **variables) as server, ThreadPoolExecutor(CLIENTS) as clients:
        for first in range(0, REQUESTS, CONVERSATIONS):
            order = choose.sample(range(CONVERSATIONS), min(CONVERSATIONS, REQUESTS - first))
            turns = [
                (number, *(conversations[at] or opening(choose, number)), choose.choice([0, *[2, 6, 12] * 3, 40]))
                for number, at in enumerate(order, first)
            ]
            answers = list(clients.map(ask, *zip(*turns, strict=True)))
            own = collections.Counter()
            for (_, tenant, prompt, count), answer in zip(turns, answers, strict=True):
                own.update((tenant, page) for page in page_hashes(prompt + (answer.tokens if count else [])))
            for at, (number, tenant, prompt, count), answer in zip(order, turns, answers, strict=True):
                if not count:
                    counts["aborts"] += answer
                    conversations[at] = None
                    continue
                hashes = page_hashes(prompt)
                known = sum(tenant in pages[page] or own[tenant, page] > 1 for page in hashes)
                assert answer.cached <= 64 * known, (number, tenant, answer)
                counts["only others' pages"] += not known and len(prompt) >= 320 and bool(pages[hashes[0]])
                # The step after each retraction is a prefill, which reads its own chunk exactly.
                errors = (
                    decode_errors(model, profile, prompt, answer, DRAFTS, window_bits=8).sort(descending=True).values
                )
                assert (errors[answer.retractions :] < LIMIT).all(), (number, len(prompt), answer, errors)
                counts.update(tier for tier, tokens in zip(TIERS, answer.tiers, strict=True) if tokens)
                accepted = len(answer.tokens) - 1 - answer.retractions - answer.steps
                counts.update(answers=1, retractions=answer.retractions, accepted=accepted)
                more = random_tokens(choose.choice([1, 30, 200]), 10**6 + number)
                goes_on = choose.random() < 0.75 and len(prompt) < 1000
                conversations[at] = (tenant, prompt + answer.tokens + more) if goes_on else None
            for tenant, page in own:
                pages[page].add(tenant)
            history.append(counts.copy())
            memory = sum(each.memory_info().rss for each in psutil.Process(server.process.pid).children(True))
            print(first + len(turns), dict(counts), f"{memory / 2**20:.0f} MiB", flush=True)
        server.http.post("/flush_cache", params={"timeout": 60}).raise_for_status()
        assert server.process.poll() is None and "hit an exception" not in server.log and "damaged" not in server.log

    # A tier that leaked would have stopped hitting by the last quarter.
    late = counts - history[len(history) * 3 // 4 - 1]
    assert set(late) == set(counts) and len(late) == 8, late
    assert sum(file.stat().st_size for file in (tmp_path / "files").iterdir()) <= FILE_BYTES
