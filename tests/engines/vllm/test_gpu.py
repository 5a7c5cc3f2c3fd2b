"""vLLM on a GPU with its own defaults: the fused kernels, torch.compile, CUDA graphs and asynchronous scheduling.

OSCAR_KV_VLLM_PYTHON must name an interpreter whose vLLM runs there. OSCAR_KV_TEST_MODEL may name a copy of the model.
Only `test_capacity_with_no_other_flag` needs the GPU to itself.
"""

import inspect
import json
import os
import re
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oscar_eval.speed.inputs import synthetic_profile
from oscar_kv import load_profile
from oscar_kv.engines.servers import VLLM
from oscar_kv.engines.transformers import StepwiseCache
from oscar_kv.models import load_model
from oscar_kv.resolve import resolve_profile
from oscar_kv.serving.plan import make_plan
from tests.engines.sglang.drafting import forced, save_eagle3, shortfall
from tests.engines.sglang.families import FAMILIES
from tests.engines.sglang.servers import after_a_hit, random_tokens, replay, server_cache
from tests.engines.vllm.servers import GPU_SERVER, SHARED_GPU, running
from tests.serving.configs import qwen3_8b
from tests.tiny_models import for_any_weights, random_profile, save_adapter, save_tiny_model, tiny_tokenizer

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]

MODEL = os.environ.get("OSCAR_KV_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
FLAGS = [*GPU_SERVER, "--max-num-seqs", 12]
MEAN_ERROR = 0.15  # of bfloat16 log-probabilities against float32, as for SGLang
MEDIAN_ERROR = 0.05  # the same for random weights, where rounding tips codes and experts


@pytest.fixture(scope="module")
def trained():
    model, tokenizer = loaded = load_model(MODEL, dtype="float32", device="cpu")
    profile = resolve_profile(MODEL, profile=os.environ.get("OSCAR_KV_PROFILE"), loaded=loaded)
    return model, profile, tokenizer(inspect.getdoc(statistics))["input_ids"]


def serve(name, profile, folder, *flags):
    profile.save(path := folder / "profile")
    return running(["oscar_kv", "serve", name, "--profile", path, *flags], folder, on_gpu=True, VLLM_SERVER_DEV_MODE=1)


def mean_error(answer, expected):
    return float((answer.logprobs - expected).abs().mean())


def median_error(model, profile, prompt, answer):
    expected = forced(model, server_cache(model, profile, StepwiseCache), prompt, answer.tokens)
    return float((expected[range(len(expected)), answer.tokens] - answer.logprobs).abs().median())


@pytest.mark.model
def test_vllms_own_command_calibrates_on_first_use(trained, tmp_path, monkeypatch):
    monkeypatch.delenv("OSCAR_KV_PROFILE", raising=False)
    model, _, text = trained
    command, prompt = [*VLLM.launcher, MODEL, "--kv-cache-dtype", "int2", *SHARED_GPU], text[:640] + text[100:130]
    with running(command, tmp_path, on_gpu=True, OSCAR_KV_CACHE=tmp_path) as server:
        answer = server.generate(prompt, 32)
        assert "fused attention" in server.log
    (path,) = (tmp_path / "profiles").glob("*.safetensors")
    assert mean_error(answer, replay(model, load_profile(path), prompt, answer, chunk=len(prompt))) < MEAN_ERROR


@pytest.mark.model
@pytest.mark.parametrize("drafts", [None, "ngram", "eagle3"])
def test_trained_weights_under_graphs(trained, tmp_path, drafts):
    (model, profile, text), flags = trained, []
    if drafts:
        own = {"model": str(save_eagle3(tmp_path / "draft", model.config))} if drafts == "eagle3" else {}
        flags = ["--speculative-config", json.dumps({"method": drafts, "num_speculative_tokens": 3, **own})]
    short, first, second = text[:60] + text[:20], text[:640] + text[100:130], text[:400] + text[:280]
    with serve(MODEL, profile, tmp_path, *FLAGS, *flags) as server:
        inside, cold, hit = (server.generate(prompt, 32) for prompt in (short, first, second))
        assert "fused attention" in server.log and re.search(r"Capturing CUDA graphs.*FULL", server.log)
    assert shortfall(model, short, inside) < 0.25  # a logit has eight bits, so near ties may fall either way
    assert mean_error(cold, replay(model, profile, first, cold)) < MEAN_ERROR and hit.cached == 384
    cache = after_a_hit(model, profile, first, 384)
    assert mean_error(hit, replay(model, profile, second, hit, cache=cache)) < MEAN_ERROR


@pytest.mark.model
def test_sleep_and_new_weights(trained, tmp_path):
    """The deeper sleep discards the weights, so they are loaded again."""
    _, profile, text = trained
    with serve(MODEL, profile, tmp_path, *FLAGS, "--enable-sleep-mode") as server:
        before = server.generate(text[:640], 16)
        for level in (1, 2):
            server.http.post("/sleep", params={"level": level}).raise_for_status()
            server.http.post("/wake_up").raise_for_status()
            if level == 2:
                server.http.post("/collective_rpc", json={"method": "reload_weights"}).raise_for_status()
            after = server.generate(text[:640], 16)
            assert after.cached == 0 and after.tokens == before.tokens and mean_error(after, before.logprobs) < 0.01


@pytest.mark.model
def test_hits_aborts_and_preemptions_leak_nothing(trained, tmp_path):
    model, profile, text = trained
    # A request's windows take 20 blocks, and its prompt up to 11.
    small = ["--num-gpu-blocks-override", 160, "--no-scheduler-reserve-full-isl"]
    with serve(MODEL, profile, tmp_path, *FLAGS, *small) as server:

        def ask(number):
            prompt = text[number % 3 : 400 + 11 * number] + text[100:120]
            if number % 6 == 5:
                server.abort_midway(prompt)
            return prompt, server.generate(prompt, 100 + number)

        with ThreadPoolExecutor(12) as clients:
            turns = list(clients.map(ask, range(24)))
        assert server.http.post("/reset_prefix_cache").json()["success"]
        assert min(sum(server.metric(f"{name}_total")) for name in ("vllm:num_preemptions", "oscar_kv:sink_hits")) >= 2
        assert 0 < statistics.mean(server.metric("oscar_kv:error")) < 0.6
    for prompt, answer in turns[3::5]:
        expected = forced(model, server_cache(model, profile, StepwiseCache), prompt, answer.tokens)
        assert mean_error(answer, expected[range(len(expected)), answer.tokens]) < MEAN_ERROR


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "qwen3_5"])
def test_hybrids_with_random_weights(tmp_path, family):
    """Three requests run in a graph for four, whose padding must not disturb the stock layers."""
    linear = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_hidden_layers": 4}
    linear["layer_types"] = ["linear_attention", "full_attention"] * 2
    name = save_tiny_model(tmp_path / "model", family, head_dim=64, **linear if family == "qwen3_5" else {})
    model = load_model(name, dtype="float32", device="cpu")[0]
    profile, prompts = random_profile(model), [random_tokens(600, seed) for seed in range(3)]
    with serve(name, profile, tmp_path, *FLAGS, "--gdn-prefill-backend", "triton") as server:  # needs no FlashInfer
        answers = server.generate_together(prompts, 48)
    assert max(median_error(model, profile, *turn) for turn in zip(prompts, answers, strict=True)) < MEDIAN_ERROR


def test_mimos_values_are_of_another_size_than_its_keys(tmp_path):
    family = FAMILIES["mimo_v2"]
    name = save_tiny_model(tmp_path / "model", family.kind, **family.config)
    model = load_model(name, dtype="float32", device="cpu")[0]
    profile, prompts = random_profile(model, bits=4), [random_tokens(600, seed) for seed in range(3)]
    window = {"sliding_window_size": model.config.sliding_window}  # transformers adds the query to this field
    with serve(name, profile, tmp_path, *FLAGS, "--hf-overrides", json.dumps(window)) as server:
        answers = server.generate_together(prompts, 48)
    assert max(median_error(model, profile, *turn) for turn in zip(prompts, answers, strict=True)) < MEDIAN_ERROR


def test_a_lora_adapter_beside_the_plain_model(tmp_path):
    name, prompt = save_tiny_model(tmp_path / "model", "qwen3", head_dim=64), random_tokens(700, seed=0)
    model = load_model(name, dtype="float32", device="cpu")[0]
    merged, profile = save_adapter(tmp_path / "adapter", model), for_any_weights(random_profile(model, bits=4))
    flags = ["--enable-lora", "--max-lora-rank", 8, "--lora-modules", f"tuned={tmp_path / 'adapter'}"]
    with serve(name, profile, tmp_path, *FLAGS, *flags) as server:
        plain, cold, hit = (server.generate(prompt, 48, model=own) for own in (name, "tuned", "tuned"))
    assert (plain.cached, cold.cached, hit.cached) == (0, 0, 384)
    for own, answer in ((model, plain), (merged, cold), (merged, hit)):
        assert median_error(own, profile, prompt, answer) < MEDIAN_ERROR
    assert median_error(model, profile, prompt, cold) > 2 * MEDIAN_ERROR


def test_capacity_with_no_other_flag(tmp_path):
    if (gib := torch.cuda.get_device_properties(0).total_memory / 2**30) < 75:
        pytest.skip("needs a GPU of 80 GB")
    name, config, tokens = tmp_path / "model", qwen3_8b(), []
    config.save_pretrained(name)
    tiny_tokenizer().save_pretrained(name)
    synthetic_profile(config).save(path := tmp_path / "profile")
    for dtype in ("auto", "int2"):
        command = [*VLLM.launcher, name, "--load-format", "dummy", "--kv-cache-dtype", dtype]
        with running(command, tmp_path, on_gpu=True, OSCAR_KV_PROFILE=path) as server:
            tokens.append(int(re.findall(r"KV cache size: ([\d,]+) tokens", server.log)[-1].replace(",", "")))
    planned = [cache.tokens for cache in make_plan(config, gpu_gib=gib, for_vllm=True).caches[::2]]
    print(f"{tokens[1]:,} tokens against BF16's {tokens[0]:,}; plan says {planned[1]:,} and {planned[0]:,}")
    assert planned == pytest.approx(tokens, rel=0.05) and f"an element: {tokens[1]:,} tokens" in server.log
    assert tokens[1] >= 6.5 * tokens[0] and "fused attention" in server.log
