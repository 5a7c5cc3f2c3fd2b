"""Speculative decoding in real servers. On a CPU they need `stand_ins`; `test_gpu` runs SGLang's own operators."""

import inspect
import statistics

import pytest
import torch

from oscar_kv.models import load_model
from oscar_kv.resolve import resolve_profile
from tests.engines.sglang.drafting import forced, save_eagle3, save_with_mtp, shortfall, top_kl
from tests.engines.sglang.servers import (
    DRAFTING,
    SERVER,
    folded,
    random_tokens,
    replay,
    running,
    server_cache,
    stepwise,
)
from tests.tiny_models import random_profile

pytestmark = pytest.mark.sglang

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = [*SERVER, "--max-running-requests", 2, "--max-total-tokens", 2048]
WINDOWS = {"SGLANG_MIXED_KV_PREFIX_TOKENS": 16, "SGLANG_MIXED_KV_RECENT_TOKENS": 48}  # so that short texts leave them


@pytest.fixture(scope="module")
def loaded():
    return load_model(MODEL, dtype="float32", device="cpu")


@pytest.mark.model
@pytest.mark.parametrize("algorithm", ["NGRAM", "EAGLE3"])
@pytest.mark.slow
def test_trained_weights_answer_as_without_drafts(loaded, algorithm, tmp_path):
    (model, tokenizer), profile = loaded, resolve_profile(MODEL, loaded=loaded)
    model = folded(model, profile)
    command = [*DRAFTING, "--model-path", MODEL, *FLAGS, "--speculative-algorithm", algorithm]
    if algorithm == "EAGLE3":
        command += ["--speculative-draft-model-path", save_eagle3(tmp_path / "draft", model.config)]
    short = tokenizer("The cat sat on the mat. The dog sat on the log. " * 2)["input_ids"]
    text = tokenizer(inspect.getdoc(statistics))["input_ids"]
    long = text[:150] + text[:30]  # what comes next is in the packed history
    with running(command, tmp_path, HF_HUB_OFFLINE=1, **WINDOWS) as server:
        inside, outside = server.generate(short, 12), server.generate(long, 24, top_logprobs_num=20)
    assert shortfall(model, short, inside) == 0
    assert algorithm == "EAGLE3" or inside.steps + outside.steps < 25  # a random draft is never right

    exact = forced(model, None, long, outside.tokens)
    plain = stepwise(model, server_cache(model, profile, sink=16, recent=48), long, outside.tokens)
    drafted, expected = (top_kl(exact, outside.top_ids, x) for x in (outside.top, plain.gather(1, outside.top_ids)))
    print(f"{algorithm}: KL {drafted:.5f} with drafts, {expected:.5f} without; {inside.steps=}, {outside.steps=}")
    assert expected > 1e-4 and drafted == pytest.approx(expected, rel=0.01 if algorithm == "EAGLE3" else 0.25)


def test_mtp_through_a_prefix_hit(tmp_path):
    name = save_with_mtp(tmp_path / "model")
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model)).save(path := tmp_path / "profile.safetensors")
    command = [*DRAFTING, "--model-path", name, *FLAGS, "--speculative-algorithm", "NEXTN"]
    short, long = random_tokens(50, seed=0), random_tokens(600, seed=1)
    with running(command, tmp_path, OSCAR_KV_PROFILE=path, TEST_EXPERTS=1) as server:
        inside, outside, again = server.generate(short, 24), server.generate(long, 24), server.generate(long, 4)
    assert shortfall(model, short, inside) == 0 and inside.steps > 0 and again.cached == 320
    torch.testing.assert_close(
        outside.logprobs, replay(folded(model, profile), profile, long, outside), atol=0.02, rtol=0
    )
