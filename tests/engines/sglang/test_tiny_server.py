"""One small random model through `oscar-kv serve`, alone and on two ranks, and the original's launch line."""

import pytest
import torch

from oscar_eval.speed import traffic
from oscar_kv import calibrate
from oscar_kv.models import load_model
from oscar_kv.profile import load_profile
from oscar_kv.profile.original import read_original, write_original
from tests.engines.sglang.servers import (
    CLOSE,
    SERVER,
    after_a_hit,
    folded,
    random_tokens,
    replay,
    require_cold_and_hit,
    running,
    two_ranks,
)
from tests.profile.helpers import cached_profile_path
from tests.tiny_models import random_profile, save_tiny_model

pytestmark = pytest.mark.sglang

ADMIN_KEY = "test"


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "qwen2")  # it has biases, which folding must turn too


@pytest.fixture(scope="module")
def model(name):
    return load_model(name, dtype="float32", device="cpu")[0]


@pytest.fixture(scope="module")
def server(name, tmp_path_factory):
    command = ["oscar_kv", "serve", name, *SERVER, "--enable-metrics", "--admin-api-key", ADMIN_KEY]
    command += ["--enable-cache-report"]  # as `bench serve` starts it
    with running(command, tmp_path_factory.mktemp("log"), OSCAR_KV_SINK_ENTRIES=4) as server:
        yield server


@pytest.fixture(scope="module")
def profile(server, name, model):
    """The one that the server calibrated, since there was none."""
    return load_profile(cached_profile_path(name, model.config))


def test_start_up_line_and_address(server, profile):
    (line,) = [line for line in server.log.splitlines() if "bits an element" in line]
    assert f"refined cache at {profile.bits_per_element:.2f} bits an element" in line and "x BF16" in line
    assert line.endswith("values folded")
    assert "running on http://127.0.0.1:" in server.log


@pytest.mark.parametrize("length", [5, 63, 64, 65, 319, 320, 321, 900])
def test_agrees_with_oscar_cache(server, model, profile, length):
    prompt = random_tokens(length, seed=length)
    answer = server.generate(prompt, 8)
    torch.testing.assert_close(answer.logprobs, replay(model, profile, prompt, answer), **CLOSE)


def test_prefix_hit_restores_the_sink_and_refills_the_ring(server, model, profile):
    """A tipped code moves only some hits. A sink that lacks one token moves all, but by less than `CLOSE`."""
    errors, model = [], folded(model, profile)
    for seed in (100, 200, 300):
        first = random_tokens(960, seed)
        second = first[:520] + random_tokens(300, seed + 1)
        server.generate(first, 1)
        server.generate(random_tokens(400, seed + 2), 1)  # takes the request slot that `first` had
        answer = server.generate(second, 8)
        assert answer.cached == 512
        cache = after_a_hit(model, profile, first, 512)
        errors.append(float((answer.logprobs - replay(model, profile, second, answer, cache=cache)).abs().max()))
    assert min(errors) < 1e-4 and max(errors) < CLOSE["atol"], errors


def test_generated_tokens_are_cached_even_after_a_prompt_shorter_than_the_sink(server):
    prompt = random_tokens(20, seed=4)
    answer = server.generate(prompt, 330)
    assert server.generate(prompt + answer.tokens + random_tokens(260, seed=5), 1).cached == 320


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_tenants_share_nothing(server, field):
    prompt = random_tokens(600, seed=6)
    cached = [server.generate(prompt, 1, **{field: tenant}).cached for tenant in ("a", "b", "a", "b")]
    assert cached == [0, 0, 320, 320]


def test_an_evicted_sink_is_a_counted_miss(server):
    prompt = random_tokens(600, seed=7)
    first = server.generate(prompt, 4)
    for seed in range(10, 14):
        server.generate(random_tokens(320, seed), 1)
    (before,) = server.metric("oscar_kv:sink_misses_total")
    again = server.generate(prompt, 4)
    assert (again.cached, again.tokens) == (0, first.tokens)
    assert server.metric("oscar_kv:sink_misses_total") == [before + 1]
    assert server.generate(prompt, 1).cached == 320


def test_the_traffic_of_bench_serve(server):
    root = str(server.http.base_url).rstrip("/")
    rows = traffic.run(root, "2-bit", traffic.Load(1, 1, 1024, 259, answer=4), traffic.QUICK)
    assert {row.traffic: row.requests for row in rows} == {"answer": 1, "chats": 1, "read": 1, "turns": 6, "short": 1}
    assert all(0 < row.first_token_seconds < row.seconds for row in rows)
    assert rows[1].cached_share == 0 and rows[3].cached_share > 0.7


def test_weights_cannot_be_swapped_under_the_profile(server, name):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    reply = server.http.post("/update_weights_from_disk", json={"model_path": name}, headers=headers).json()
    assert not reply["success"] and "Restart it with the new ones" in reply["message"]


def test_folded_weights_are_not_handed_out(server):
    asked = {"name": "model.layers.0.self_attn.o_proj.weight"}
    reply = server.http.post("/get_weights_by_name", json=asked, headers={"Authorization": f"Bearer {ADMIN_KEY}"})
    assert reply.is_error and "no longer the checkpoint's" in server.log


@pytest.mark.slow
def test_two_ranks_whose_heads_differ_in_width(name, model, tmp_path):
    (profile := random_profile(model, bits=(1, 4))).save(path := tmp_path / "widths.safetensors")
    command = ["oscar_kv", "serve", name, "--profile", path, *SERVER, "--tp-size", "2"]
    with running(command, tmp_path, **two_ranks()) as sharded:
        require_cold_and_hit(sharded, model, profile)


def test_the_originals_launch_line_with_a_replicated_kv_head(tmp_path):
    name = save_tiny_model(tmp_path / "model", "qwen3", num_key_value_heads=1, head_dim=64)
    model, tokenizer = load_model(name, dtype="float32", device="cpu")
    keys, values = write_original(calibrate(model, tokenizer, method="paper", tokens=2048), tmp_path)
    variables = {
        "SGLANG_ENABLE_MIXED_KV_WINDOWS": 1,
        "SGLANG_OSCAR_K_ROTATION_PATH": keys,
        "SGLANG_OSCAR_V_ROTATION_PATH": values,
        "SGLANG_OSCAR_K_CLIP_RATIO": 0.96,
        "SGLANG_OSCAR_V_CLIP_RATIO": 0.92,
        "SGLANG_OSCAR_ABSORB_V_ROTATION": 1,
        "SGLANG_MIXED_KV_PREFIX_TOKENS": 64,
        "SGLANG_MIXED_KV_RECENT_TOKENS": 256,
        "SGLANG_MIXED_KV_HP_MAX_SPLITS": 8,
        "SGLANG_MIXED_KV_HP_DTYPE": "bfloat16",
        "SGLANG_MIXED_KV_SCALE_DTYPE": "float32",
    }
    line = (
        f"sglang.launch_server --model-path {name} --tensor-parallel-size 2 --kv-cache-dtype int2 "
        "--kv-cache-quant-group-size 32 --prefill-attention-backend fa3 --decode-attention-backend triton "
        "--trust-remote-code"
    )
    with running([*line.split(), *SERVER], tmp_path, **variables, **two_ranks()) as server:
        prompt = random_tokens(700, seed=30)
        answer = server.generate(prompt, 8)
        assert "paper cache at 3.00 bits" in server.log
        (notice,) = [line for line in server.log.splitlines() if "have no effect" in line]
    assert all(word in notice for word in ("fa3", "triton", "HP_MAX_SPLITS", "HP_DTYPE", "SCALE_DTYPE"))
    profile = read_original(keys, values, key_clip=0.96, value_clip=0.92, group_size=32)
    torch.testing.assert_close(answer.logprobs, replay(model, profile, prompt, answer), **CLOSE)
