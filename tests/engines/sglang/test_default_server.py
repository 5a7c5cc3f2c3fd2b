"""`oscar-kv serve` on a machine without a GPU or a compiler, with no flag for that, and with a small pool."""

import re

import pytest

from tests.engines.sglang.servers import NO_WATCHDOG, random_tokens, running
from tests.tiny_models import random_profile, save_tiny_model, tiny_model

pytestmark = pytest.mark.sglang

POOL, LIMIT = 1024, 896


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    name = save_tiny_model(folder / "model")
    random_profile(tiny_model()).save(folder / "profile")
    command = ["oscar_kv", "serve", name, "--profile", folder / "profile", "--max-total-tokens", POOL, *NO_WATCHDOG]
    with running(command, folder, CXX=folder / "no-compiler") as server:
        yield server


def ask(server, length, **sampling):
    return server.http.post("/generate", json={"input_ids": random_tokens(length, length), "sampling_params": sampling})


def test_it_says_that_it_runs_on_the_cpu(server):
    assert "oscar-kv: PyTorch sees no GPU, so this server runs on the CPU" in server.log


@pytest.mark.parametrize("ignore_eos", [False, True])
@pytest.mark.parametrize("length", [LIMIT - 64, LIMIT - 63, LIMIT - 1])
def test_a_request_up_to_the_limit_gets_all_its_tokens(server, length, ignore_eos):
    count = LIMIT - length
    reply = ask(server, length, temperature=0, max_new_tokens=count, min_new_tokens=count, ignore_eos=ignore_eos)
    assert reply.json()["meta_info"]["completion_tokens"] == count


@pytest.mark.parametrize(("length", "count"), [(POOL - 68, 1), (POOL - 58, 1), (LIMIT, 1), (833, 100), (10, 1000)])
def test_a_longer_one_is_refused(server, length, count):
    reply = ask(server, length, max_new_tokens=count)
    assert reply.status_code == 400 and "maximum context length" in reply.text


def test_an_answer_without_a_length_ends_at_the_limit(server):
    reply = ask(server, LIMIT - 63, max_new_tokens=None, ignore_eos=True)
    assert reply.json()["meta_info"]["completion_tokens"] == 63


def chat(server, **options):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 1, **options}
    return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9, "top_k": 50, "min_p": 0.001}, {"n": 2}])
def test_a_seed_decides_the_answer(server, options):
    first, again, other = (chat(server, seed=seed, **options) for seed in (7, 7, -(2**63)))
    assert first == again != other


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
        {"top_p": 0.5, "logit_bias": {"5": 2}, "logprobs": True, "top_logprobs": 3},
    ],
)
def test_other_sampling_options_are_served(server, options):
    assert chat(server, ignore_eos=True, **options)[0]["finish_reason"] == "length"


def test_a_grammar_is_followed(server):
    assert re.fullmatch("[a-c]{3}", chat(server, regex="[a-c]{3}")[0]["message"]["content"])
