"""Latent attention in real servers. `test_inside.py` has each family on one rank, and drafts."""

import json
import re

import pytest
import torch

from oscar_kv.models import load_model
from oscar_kv.profile import load_profile
from tests.engines.latent_models import FULL_SIZE, LATENT, save_latent
from tests.engines.sglang.drafting import forced
from tests.engines.sglang.servers import after_a_hit, replay
from tests.engines.vllm.servers import CLOSE, FIRST, GPU_SERVER, SECOND, SERVER, check_cold_and_hit, long, running
from tests.tiny_models import random_profile

pytestmark = pytest.mark.vllm


def error(model, cache, prompt, answer):
    return (
        forced(model, cache, prompt, answer.tokens)[range(len(answer.tokens)), answer.tokens] - answer.logprobs
    ).abs()


@long
@pytest.mark.parametrize(
    "family", [family for family in (*LATENT, "minicpm3", "mistral4") if family != "glm4_moe_lite"]
)
def test_two_ranks_calibrate_on_first_use(family, tmp_path):
    """Without experts, for which vLLM's usual build has no operator on a CPU. It builds no GLM without them."""
    name = save_latent(tmp_path / "model", family, first_k_dense_replace=2, **{"mlp_layer_types": ["dense"] * 2})
    model, _ = load_model(name, dtype="float32", device="cpu")
    flags = ["-tp", 2, *["--model-impl", "transformers"] * (family == "mistral4")]
    with running(["oscar_kv", "serve", name, *SERVER, *flags], tmp_path, OSCAR_KV_CACHE=tmp_path) as server:
        inside, cold, hit = (server.generate(prompt, 6) for prompt in (SECOND[-250:], FIRST, SECOND))
        assert len(server.metric("oscar_kv:drift", tp_rank=1)) == 4
        (path,) = (tmp_path / "profiles").glob("*.safetensors")
        profile = load_profile(path)
        assert server.metric("oscar_kv:info", profile=profile.digest) == [1, 1]
    torch.testing.assert_close(inside.logprobs, replay(model, profile, SECOND[-250:], inside), **CLOSE)
    check_cold_and_hit(model, profile, cold, hit)


@pytest.mark.gpu
def test_on_a_gpu_under_graphs_and_with_drafts(tmp_path):
    """The reference is float32 on the CPU. In bfloat16 many of a latent's codes tip, so they are fine ones here."""
    name = save_latent(tmp_path / "model", "deepseek_v3", mtp=True, **FULL_SIZE)
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model, bits=4)).save(path := tmp_path / "profile")
    command = ["oscar_kv", "serve", name, "--profile", path, *GPU_SERVER, "--max-num-seqs", 4]
    command += ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2})]
    short = [SECOND[-count:] for count in (250, 70, 3)]  # three requests, in a graph for four
    with running(command, tmp_path, on_gpu=True) as server:
        inside, cold, hit = server.generate_together(short, 32), server.generate(FIRST, 32), server.generate(SECOND, 32)
        assert "fused attention" in server.log and re.search(r"Capturing CUDA graphs.*FULL", server.log)
    assert (cold.cached, hit.cached) == (0, 448)
    errors = [error(model, None, prompt, answer) for prompt, answer in zip(short, inside, strict=True)]
    errors.append((replay(model, profile, FIRST, cold) - cold.logprobs).abs())
    errors.append(
        (replay(model, profile, SECOND, hit, cache=after_a_hit(model, profile, FIRST, 448)) - hit.logprobs).abs()
    )
    print(medians := [float(each.median()) for each in errors])
    assert max(medians) < 0.05
