"""The hierarchical cache on a GPU, where its copies run on other streams than the steps."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oscar_kv.models import load_model
from tests.cache.test_host import check_pages, check_sink_files, check_sinks
from tests.engines.sglang.servers import CHUNK, LEAK_CHECKS, random_tokens, running
from tests.tiny_models import random_profile, save_tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.sglang]


def test_copies_to_and_from_pinned_memory():
    check_pages(torch.device("cuda", 0))
    check_sinks(torch.device("cuda", 0))
    check_sink_files(8, 0.05, torch.device("cuda", 0))


def test_a_crowd_gets_its_prefixes_back_from_the_host(tmp_path):
    """A page may hold windows between two of its copies."""
    name = save_tiny_model(tmp_path / "model", "qwen3", head_dim=64)
    random_profile(load_model(name, dtype="float32", device="cpu")[0]).save(tmp_path / "profile")
    command = ["oscar_kv", "serve", name, "--profile", tmp_path / "profile", "--dtype", "bfloat16"]
    command += ["--chunked-prefill-size", CHUNK, "--max-total-tokens", 8192, "--max-running-requests", 4]
    command += ["--sampling-backend", "pytorch", "--grammar-backend", "none", "--skip-server-warmup"]
    command += ["--mem-fraction-static", 0.9, "--enable-hierarchical-cache", "--hicache-ratio", 8]
    variables = LEAK_CHECKS | {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", 0)}
    prompts = [random_tokens(1500, seed) for seed in range(16)]
    with running(command, tmp_path, OSCAR_KV_SINK_ENTRIES=32, **variables) as server, ThreadPoolExecutor(6) as clients:
        hits = [[server.generate(part, 4) for part in (prompt[:1216], prompt)][1] for prompt in prompts]
        alone = [server.generate(prompt, 4) for prompt in prompts]
        together = list(clients.map(lambda prompt: server.generate(prompt, 4), prompts * 3))
        after = [server.generate(prompt, 1) for prompt in prompts]
        assert "hit an exception" not in server.log
    assert {answer.tiers for answer in hits} == {(1216, 0, 0)}
    for answers in (alone, together, after):
        assert {answer.cached for answer in answers} == {1216} and sum(each.tiers[1] > 0 for each in answers) >= 8
    for answer, later, hit in zip(alone, after, hits, strict=True):
        assert answer.tokens == hit.tokens and torch.equal(answer.logprobs, hit.logprobs)
        assert later.logprobs[0] == hit.logprobs[0]  # the crowd cut its chunks elsewhere, but left the prefix alone
