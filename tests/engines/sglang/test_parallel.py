"""Two ranks as a pipeline, and attending side by side, give what one rank's `OscarCache` gives."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from oscar_kv import calibrate
from oscar_kv.models import load_model
from oscar_kv.profile import load_profile
from tests.engines.latent_models import LATENT, save_latent
from tests.engines.sglang.servers import (
    CLOSE,
    CUT_ELSEWHERE,
    FORKING,
    LEAK_CHECKS,
    LONG,
    SERVER,
    folded,
    random_tokens,
    replay,
    require_cold_and_hit,
    running,
    two_ranks,
)
from tests.engines.sglang.test_hierarchy import FILES, HIT, HOST, alike, go_round, same
from tests.engines.sglang.test_soak import abort_midway
from tests.profile.helpers import cached_profile_path
from tests.tiny_models import random_profile, save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.sglang

PIPELINE = ["--pp-size", 2]
WHOLE_DENSE = ["--tp-size", 2, "--moe-dense-tp-size", 1]
SIDE_BY_SIDE = ["--tp-size", 2, "--attn-dp-size", 2, "--chunked-prefill-size", 2 * 192]  # which the groups divide


def require_one_ranks_answers(server, model, profile, groups):
    """Cold, after a hit, and in a crowd with aborts, in which one group decodes while another reads or idles."""
    for group in range(groups):  # each has a cache of its own
        require_cold_and_hit(server, model, profile, **{"routed_dp_rank": group} if groups > 1 else {})

    def ask(seed):
        """A prompt this short stays in the windows, in whatever chunks. Its answer then leaves the windows."""
        if seed % 3 == 2:
            assert abort_midway(server, random_tokens(400, seed), f"abort-{seed}", None)
        return (prompt := random_tokens(300 + seed, seed)), server.generate(prompt, 40 + 3 * seed)

    with ThreadPoolExecutor(4) as clients:
        for prompt, answer in list(clients.map(ask, range(6))):
            torch.testing.assert_close(answer.logprobs, replay(model, profile, prompt, answer), **CUT_ELSEWHERE)
    server.http.post("/flush_cache", params={"timeout": 60}).raise_for_status()
    assert "hit an exception" not in server.log


@pytest.mark.parametrize(
    ("family", "flags", "variables"),
    [
        pytest.param("qwen2", PIPELINE, two_ranks(), id="pipeline"),
        pytest.param("qwen3", SIDE_BY_SIDE, two_ranks(), id="side by side", marks=LONG),
        pytest.param("qwen3_moe", PIPELINE, two_ranks(), id="pipeline of experts", marks=LONG),
        pytest.param("qwen3_moe", SIDE_BY_SIDE, two_ranks(), id="experts side by side", marks=LONG),
        pytest.param("deepseek_v3", PIPELINE, two_ranks(), id="pipeline of latents", marks=LONG),
        pytest.param("deepseek_v3", SIDE_BY_SIDE, two_ranks(), id="latents side by side", marks=LONG),
        pytest.param("qwen3", SIDE_BY_SIDE, two_ranks() | {"TEST_EVEN_RANKS": 1}, id="padded", marks=LONG),
        pytest.param("deepseek_v3", WHOLE_DENSE, two_ranks(), id="whole dense layers", marks=LONG),
        pytest.param("qwen3", [*PIPELINE, "--tp-size", 2], two_ranks(2), id="pipeline of two by two", marks=LONG),
        pytest.param("qwen3", [*SIDE_BY_SIDE, "--tp-size", 4], two_ranks(2), id="two beside two", marks=LONG),
    ],
)
def test_two_ranks_give_one_ranks_answers(family, flags, variables, tmp_path):
    """Three layers make stages of two sizes. DeepSeek takes all its experts, or a tipped code could swap two."""
    save = functools.partial(save_latent, num_experts_per_tok=4) if family in LATENT else save_tiny_model
    name = save(tmp_path / "model", family, num_hidden_layers=3)
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model, bits=2 if family in LATENT else (1, 4))).save(path := tmp_path / "profile")
    command = [*FORKING, "--model-path", name, *SERVER, "--max-running-requests", 4, "--enable-metrics", *flags]
    command += ["--max-total-tokens", 32768]
    variables = variables | {"TEST_MODELS": {"qwen3_moe": family, "deepseek_v3": "deepseek_v2"}.get(family, "")}
    with running(command, tmp_path, OSCAR_KV_PROFILE=path, **variables, **LEAK_CHECKS) as server:
        model = folded(model, profile) if "values folded" in server.log else model
        require_one_ranks_answers(server, model, profile, 2 if "--attn-dp-size" in flags else 1)
        assert set(server.metric("oscar_kv:sink_hits_total")) == {1}
        assert server.log.count("bits an element") == 1 and ("values folded" in server.log or family in LATENT)


@LONG
@pytest.mark.parametrize("flags", [PIPELINE, SIDE_BY_SIDE], ids=["pipeline", "side by side"])
def test_a_missing_profile_is_calibrated_as_on_one_rank(flags, tmp_path, monkeypatch):
    name = save_tiny_model(tmp_path / "model", "qwen3")
    model, _ = load_model(name, dtype="float32", device="cpu")
    prompt, answers = random_tokens(700, seed=0), []
    for place, more in (("one", []), ("two", flags)):
        monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / place))
        with running([*FORKING, "--model-path", name, *SERVER, *more], tmp_path, **two_ranks()) as server:
            answers.append(answer := server.generate(prompt, 8))
        profile = load_profile(cached_profile_path(name, model.config))
        torch.testing.assert_close(answer.logprobs, replay(model, profile, prompt, answer), **CLOSE)
        answers[-1] = {key: float(value) for key, value in profile.statistics.items() if key.endswith(".error")}
    assert answers[0] and answers[1] == pytest.approx(answers[0], rel=0.05)


@LONG
def test_ranks_that_share_out_the_tokens_calibrate_on_any_number_of_them(tmp_path, monkeypatch):
    """Three ranks divide neither the trial's tokens nor any of the calibration's sequences."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 6, "intermediate_size": 96, "first_k_dense_replace": 2}
    name = save_latent(tmp_path / "model", "deepseek_v3", vocab_size=384, **sizes)
    model, _ = load_model(name, dtype="float32", device="cpu")
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path))
    variables = {key: value.rsplit("|", 1)[0] for key, value in two_ranks(2).items()} | {"TEST_MODELS": "deepseek_v2"}
    command = [*FORKING, "--model-path", name, *SERVER, *WHOLE_DENSE, "--tp-size", 3, "--max-running-requests", 3]
    with running(command, tmp_path, **variables) as server:
        answer = server.generate(prompt := random_tokens(700, seed=0), 8)
    inside, outside = load_profile(cached_profile_path(name, model.config)), calibrate(model, tiny_tokenizer())
    torch.testing.assert_close(answer.logprobs, replay(model, inside, prompt, answer), **CLOSE)
    for (*place, ours), (*_, theirs) in zip(inside.codecs(), outside.codecs(), strict=True):
        assert ours.widths() == theirs.widths(), place
        torch.testing.assert_close(ours.mean, theirs.mean, atol=1e-5, rtol=1e-4)


@LONG
def test_an_idle_groups_padding_may_be_longer_than_the_context(tmp_path):
    name = save_tiny_model(tmp_path / "model", "qwen3")
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model)).save(path := tmp_path / "profile")
    command = [*FORKING, "--model-path", name, *SERVER, *SIDE_BY_SIDE, "--context-length", 384]
    command += ["--chunked-prefill-size", 4096]
    prompts = [random_tokens(300, seed) for seed in range(4)]
    with running(command, tmp_path, OSCAR_KV_PROFILE=path, TEST_EVEN_RANKS=1, **two_ranks()) as server:
        with ThreadPoolExecutor(4) as clients:
            answers = list(clients.map(lambda prompt: server.generate(prompt, 4, routed_dp_rank=0), prompts))
        assert max(map(int, re.findall(r"#new-token: (\d+)", server.log))) >= 600
    model = folded(model, profile)
    for prompt, answer in zip(prompts, answers, strict=True):
        torch.testing.assert_close(answer.logprobs, replay(model, profile, prompt, answer, chunk=len(prompt)), **CLOSE)


@LONG
def test_a_model_without_such_attention_is_refused(tiny, tmp_path):
    with (
        pytest.raises(pytest.fail.Exception),
        running([*FORKING, "--model-path", tiny.name, *SERVER, *SIDE_BY_SIDE], tmp_path, **two_ranks()),
    ):
        pass
    assert "has no data-parallel attention" in next(tmp_path.glob("*.log")).read_text()


@LONG
def test_each_group_has_its_own_host_memory_and_all_share_the_files(tmp_path):
    name = save_tiny_model(tmp_path / "model", "qwen3")
    random_profile(load_model(name, dtype="float32", device="cpu")[0]).save(path := tmp_path / "profile")
    command = [*FORKING, "--model-path", name, *SERVER, *SIDE_BY_SIDE, *HOST, *FILES]
    command += ["--file-storage-path", tmp_path / "files"]
    with running(command, tmp_path, OSCAR_KV_PROFILE=path, **two_ranks(), **LEAK_CHECKS) as server:
        hit, back = go_round(server, prompt := random_tokens(700, seed=0), routed_dp_rank=0)
        read = server.generate(prompt, 8, routed_dp_rank=1)
    assert same(back, hit) and alike(read, hit) and read.tiers == (0, 0, HIT)


@LONG
def test_a_newer_sglang_sends_no_token_if_any_rank_fails_the_self_test(tmp_path):
    name = save_tiny_model(tmp_path / "model", "qwen3")
    random_profile(load_model(name, dtype="float32", device="cpu")[0]).save(path := tmp_path / "profile")
    command = [*FORKING, "--model-path", name, *SERVER, "--tp-size", 2]
    with running(command, tmp_path, OSCAR_KV_PROFILE=path, TEST_NEWER=1, **two_ranks()) as server:
        with pytest.raises(httpx.HTTPError):
            server.generate(random_tokens(100, seed=1), 1)
        assert "failed its self-test: layer 0" in server.log
