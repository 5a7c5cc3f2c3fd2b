"""Sparse attention in vLLM against `OscarCache`. Prompts are many times longer than the number of chosen tokens."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from oscar_eval.speed.inputs import synthetic_profile
from oscar_kv import OscarCache, OscarError
from oscar_kv.models import load_config, load_model
from oscar_kv.profile import load_profile
from tests.engines.latent_models import FULL_SIZE, save_latent
from tests.engines.sglang.drafting import forced
from tests.engines.sglang.servers import random_tokens, replay, server_cache
from tests.engines.sglang.test_soak import TOLERANCE, decode_errors
from tests.engines.vllm import servers
from tests.engines.vllm.relay import INSIDE
from tests.engines.vllm.servers import GPU_SERVER, SERVER, check_cold_and_hit, long, running
from tests.engines.vllm.test_inside import FIRST, NGRAM, SECOND, check_cold_and_hits, evict, outside_ci
from tests.engines.vllm.test_inside import tiny as tiny
from tests.engines.vllm.test_latent import error
from tests.tiny_models import random_profile

if INSIDE:
    from vllm.engine.arg_utils import EngineArgs

    from oscar_kv.engines.vllm import patches, upstream
    from tests.engines.vllm.engine import GRAPHS, OPTIONS, engine, imitate_graphs
    from tests.engines.vllm.on_cpu import indexer

pytestmark = pytest.mark.vllm
inside = pytest.mark.usefixtures("relay")


def save_sparse(folder, family, **config):
    """With index keys that the CPU's stand-in for the indexer can hold."""
    interleave = {"indexer_rope_interleave": family == "glm_moe_dsa"}
    name = save_latent(folder, family, **interleave | config)
    weights = load_file(path := folder / "model.safetensors")
    for key in weights:
        if key.endswith("indexer.k_norm.weight"):
            weights[key][32:] = 0
    save_file(weights, path, {"format": "pt"})
    return name


@pytest.fixture
def sparse(tiny, monkeypatch):
    if INSIDE:
        indexer.install(monkeypatch.setattr)
    return lambda family, **config: tiny(family, save=save_sparse, **config)


@inside
@pytest.mark.parametrize("family", ["glm_moe_dsa", *outside_ci("deepseek_v32")])
def test_the_stock_cache_inside_the_windows_and_hits_outside(sparse, family):
    tiny = sparse(family)
    tiny.keep_16_bits()
    with engine(tiny.name) as vllm:
        assert vllm.pool.num_gpu_blocks == 2**23 // (vllm.cache.page_bytes + 2 * 64 * 132)
        (short,) = vllm.generate([FIRST[:250]], 8)
        check_cold_and_hits(tiny, vllm)
    exact = forced(tiny.model, None, FIRST[:250], short.tokens)
    torch.testing.assert_close(short.logprobs, exact[range(8), short.tokens], atol=2e-4, rtol=0)
    for flag, value in {"block_size": 128, "pipeline_parallel_size": 2}.items():
        with pytest.raises((OscarError, SystemExit), match=f"Leave out --{flag.replace('_', '-')}"):
            EngineArgs(model=tiny.name, **OPTIONS, **{flag: value}).create_engine_config()


@inside
@long
def test_the_self_test_of_a_newer_vllm_follows_the_chosen_tokens(sparse, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    with engine(sparse("glm_moe_dsa").name) as vllm:
        assert vllm.llm.llm_engine.engine_core.engine_core.oscar_kv_tested


@inside
def test_index_keys_are_offloaded_with_their_blocks(sparse):
    tiny = sparse("deepseek_v32")
    with engine(tiny.name, kv_offloading_size=2**-6) as vllm:
        vllm.generate([FIRST], 1)
        evict(vllm, 0, 1)
        for name, layer in vllm.runner.vllm_config.compilation_config.static_forward_context.items():
            if name.endswith("k_cache"):
                layer.kv_cache.zero_()
        (hit,) = vllm.generate([SECOND], 4)
        assert hit.cached == vllm.counted("external_prefix_cache_hits") == 384
        assert all(vllm.cache.stores[index].windows.bits == 8 for index in (0, 1))
    tiny.expect(SECOND, hit, earlier=FIRST)


@inside
@long
def test_drafts_in_graphs(sparse, monkeypatch):
    tiny, replays = sparse("deepseek_v32", num_hidden_layers=1), imitate_graphs(monkeypatch)
    tiny.keep_16_bits()
    prompts = [FIRST, SECOND, random_tokens(310, seed=4)]
    with engine(tiny.name, speculative_config=dict(NGRAM), **GRAPHS) as vllm:
        vllm.warm_up()
        answers = vllm.generate(prompts, 30)
        assert vllm.counted("spec_decode_num_draft_tokens") > 0 and (4, 4) in replays
    for prompt, answer in zip(prompts, answers, strict=True):
        assert decode_errors(tiny.model, tiny.profile, prompt, answer, 4).max() < TOLERANCE


@inside
@pytest.mark.parametrize("family", ["deepseek_v32", *outside_ci("glm_moe_dsa")])
def test_beside_its_own_draft_layer(sparse, family, monkeypatch):
    """The draft layer keeps a stock cache. On a CPU it attends densely, which changes only what it proposes."""
    patches.install()  # first, as it compares signatures
    create = upstream.MLAAttention.__init__
    monkeypatch.setattr(upstream.MLAAttention, "__init__", lambda own, use_sparse, **given: create(own, **given))
    monkeypatch.setattr("on_cpu.latent.Impl.record_logical_topk_ready", lambda _: None, raising=False)
    tiny = sparse(family, mtp=True)
    tiny.set_windows(4, 16)
    with engine(tiny.name, speculative_config={"method": "mtp", "num_speculative_tokens": 2}) as vllm:
        # An accepted draft is read with a longer window. The first two tokens never follow one.
        check_cold_and_hits(tiny, vllm, FIRST[:70], FIRST[:65] + SECOND[-20:], 64, compared=2)
        assert vllm.counted("spec_decode_num_draft_tokens") > 0


@long
def test_two_ranks_calibrate_on_first_use_and_report_drift(tmp_path, monkeypatch):
    """With 16-bit windows, as sums in another order tip some 8-bit codes."""
    monkeypatch.setattr("tests.engines.sglang.servers.server_cache", OscarCache)
    name = save_sparse(tmp_path / "model", "glm_moe_dsa", first_k_dense_replace=3)  # no experts run on a CPU
    model, _ = load_model(name, dtype="float32", device="cpu")
    command = ["oscar_kv", "serve", name, *SERVER, "-tp", 2]
    with running(command, tmp_path, OSCAR_KV_CACHE=tmp_path, OSCAR_KV_WINDOW_BITS=16, TEST_INDEXER=1) as server:
        cold, hit = server.generate(servers.FIRST, 6), server.generate(servers.SECOND, 6)
        drift = server.metric("oscar_kv:drift", tp_rank=1)
    assert len(drift) == 6 and 0.3 < min(drift) <= max(drift) < 5  # random tokens are unlike the calibration's text
    check_cold_and_hit(model, load_profile(*(tmp_path / "profiles").glob("*.safetensors")), cold, hit)


@long
def test_the_log_has_more_than_two_and_a_half_times_fp8s_tokens(tmp_path):
    """At DeepSeek-V3.2's sizes and context, with a default profile's widest layout: 162 bytes a token and layer."""
    name = save_sparse(tmp_path / "model", "deepseek_v32", **FULL_SIZE, max_position_embeddings=163840)
    synthetic_profile(load_config(name)).save(path := tmp_path / "profile")
    command = ["oscar_kv", "serve", name, "--profile", path, "--enforce-eager", "--dtype", "bfloat16"]
    command += ["--kv-cache-memory-bytes", 2**28, "--max-num-batched-tokens", 64, "--max-num-seqs", 2]
    with running(command, tmp_path, TEST_INDEXER=1) as server:
        print(line := re.search(r".*running requests.*|.*their windows.*", server.log)[0])
    assert int(re.search(r"([\d,]+) tokens", line)[1].replace(",", "")) > 2.5 * 2**28 / (2 * (656 + 132))


def save_topical(folder, family):
    """At the GPU indexer's sizes, with logits that show what attention has read. Each 16 tokens in a row are a topic.

    With plain random weights, the answer repeats one token, and rounding moves it as far as a random choice does.
    """
    sizes = FULL_SIZE | {"index_topk": 2048, "index_n_heads": 64, "indexer_rope_interleave": family == "glm_moe_dsa"}
    name = save_latent(folder, family, mtp=True, **sizes | {"first_k_dense_replace": 4})
    weights = load_file(path := folder / "model.safetensors")
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    # The first 128 channels hold the token, so loudly that no layer's rounding reaches the next one's choice.
    topics = embedding[-16:].clone()
    embedding.copy_(200 * (topics[torch.arange(len(embedding)) // 16 % 16] + 0.3 * embedding))
    embedding[:, 128:] = 0
    # They lead an answer from each topic to the next. The others hold only what the layers add.
    head[:, :128] = 0
    head[8::16, :128] = 0.42 * topics.roll(1, 0)[:, :128]
    head[:, 128:] *= 6
    # A draft hears the last two tokens equally, so only some are accepted.
    next(value for key, value in weights.items() if "eh_proj" in key).mul_(10)
    save_file({key: value.bfloat16().float() for key, value in weights.items()}, path, {"format": "pt"})
    return name


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_on_a_gpu_under_graphs_and_with_drafts(tmp_path, family):
    """The prompt is sorted by topic, so FP8 swaps a few chosen tokens for their like, where a fault swaps topics."""
    name = save_topical(tmp_path / "model", family)
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model, bits=4)).save(path := tmp_path / "profile")
    command = ["oscar_kv", "serve", name, "--profile", path, *GPU_SERVER, "--max-num-seqs", 4, "--max-model-len", 4096]
    command += ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 2})]
    first = sorted(random_tokens(3072, seed=20))
    second, short = first[:2820] + random_tokens(280, seed=21), [random_tokens(count, count) for count in (250, 70, 3)]
    with running(command, tmp_path, on_gpu=True) as server:
        exact, cold, hit = server.generate_together(short, 32), server.generate(first, 32), server.generate(second, 32)
        assert "fused attention" in server.log and re.search(r"Capturing CUDA graphs.*FULL", server.log)
        accepted, drafted = (server.metric(f"vllm:spec_decode_num_{n}_tokens_total")[0] for n in ("accepted", "draft"))
    assert cold.cached == 0 and hit.cached > 2048
    errors = [error(model, None, prompt, answer) for prompt, answer in zip(short, exact, strict=True)]
    cache = server_cache(model, profile)
    errors.append((replay(model, profile, first, cold, cache=cache) - cold.logprobs).abs())
    cache.crop(hit.cached - cache.get_seq_length())
    errors.append((replay(model, profile, second, hit, cache=cache) - hit.logprobs).abs())
    print(means := [float(each.mean()) for each in errors], accepted, drafted)
    # Rounding gives about 0.015. Dense attention, a random choice or the indexer's other RoPE layout give 0.08 or more.
    assert max(means) < 0.04
    assert 0 < accepted < drafted
