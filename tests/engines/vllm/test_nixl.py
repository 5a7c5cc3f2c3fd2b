"""A prefill and a decode server, over the real NIXL on loopback. On a GPU, both are on one card."""

import contextlib
import inspect
import json
import os
import signal
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oscar_kv.models import load_model, load_tokenizer
from tests.engines.latent_models import save_latent
from tests.engines.sglang import patience
from tests.engines.sglang.servers import CHUNK, random_tokens
from tests.engines.vllm.servers import CLOSE, GPU_SERVER, SERVER, completion, long, running
from tests.tiny_models import random_profile, save_tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MODEL = os.environ.get("OSCAR_KV_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
# A decode server computes a prompt's last token alone. At these lengths, so does one server's last chunk.
FIRST = random_tokens(4 * CHUNK + 1, seed=20)
SECOND = FIRST[:448] + random_tokens(2 * CHUNK + 1, seed=21)
REFUSAL = "as its prefill server has other weights"


def side(role, arguments, folder, lease=600, stores=(), **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_connector_extra_config": {"kv_lease_duration": lease}}
    both = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [nixl, *stores]}}
    transfer = json.dumps(nixl | (both if stores else {}) | {"kv_load_failure_policy": "recompute"})
    variables |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": port}
    command = ["oscar_kv", "serve", *arguments, "--kv-transfer-config", transfer]
    return running(command, folder, UCX_NET_DEVICES="lo", **variables)


@contextlib.contextmanager
def started(*sides):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        yield list(threads.map(stack.enter_context, sides))


def pair(arguments, folder, **options):
    return started(*(side(role, arguments, folder, **options) for role in ("kv_producer", "kv_consumer")))


def tiny(folder, family="qwen3", seed=0):
    name = (save_latent if family == "deepseek_v3" else save_tiny_model)(folder / "model", family)
    random_profile(load_model(name, dtype="float32", device="cpu")[0], seed=seed).save(
        path := folder / f"profile{seed}"
    )
    return [name, "--profile", path, *SERVER]


def prefilled(prefill, prompt, count=1, **fields):
    """What a router would pass on to the decode server."""
    body = completion(prompt, count, kv_transfer_params={"do_remote_decode": True}, **fields)
    return prefill.http.post("/v1/completions", json=body).raise_for_status().json()["kv_transfer_params"]


def decoded(decode, prompt, params, count=6, **fields):
    """The answer, and how many tokens came from the prefill server."""
    before = sum(decode.metric("vllm:external_prefix_cache_hits_total"))
    answer = decode.generate(prompt, count, kv_transfer_params=params, **fields)
    return answer, sum(decode.metric("vllm:external_prefix_cache_hits_total")) - before


def check_alike(answer, expected, atol=CLOSE["atol"]):
    assert answer.tokens == expected.tokens
    torch.testing.assert_close(answer.logprobs, expected.logprobs, atol=atol, rtol=0)


def check_all_blocks_come_back(server):
    def is_empty():
        time.sleep(0.2)
        return server.metric("vllm:kv_cache_usage_perc") == [0]

    assert patience.wait_for(is_empty, server.process.pid)


def kill(server):
    os.killpg(server.process.pid, signal.SIGKILL)
    server.process.wait()


def test_a_pair_answers_as_one_server_and_outlives_its_prefill_server(tmp_path):
    with pair(tiny(tmp_path), tmp_path) as (prefill, decode):
        for prompt in (FIRST, [5], random_tokens(CHUNK + 1, seed=1), random_tokens(640, seed=2)):
            answer, loaded = decoded(decode, prompt, prefilled(prefill, prompt))
            assert loaded == len(prompt)
            atol = CLOSE["atol"] if len(prompt) % CHUNK == 1 else 0.2  # in a chunk, a token reads the others exactly
            check_alike(answer, prefill.generate(prompt, 6, cache_salt="alone"), atol)
        answer, loaded = decoded(decode, SECOND, prefilled(prefill, SECOND))  # a prefix hit on both sides
        assert loaded == len(SECOND) - 448
        check_alike(answer, prefill.generate(SECOND, 6, cache_salt="alone"))

        alone = prefill.generate(FIRST, 6, cache_salt="cold")
        strays = {
            "another salt": prefilled(prefill, FIRST, cache_salt="a tenant"),
            "another prompt": prefilled(prefill, FIRST[::-1], cache_salt="another prompt"),
            "a ring that moved on": prefilled(prefill, FIRST, 3, cache_salt="a ring that moved on"),
        }
        for salt, params in strays.items():
            answer, loaded = decoded(decode, FIRST, params, cache_salt=salt)
            assert loaded == answer.cached == 0
            check_alike(answer, alone)
        assert decode.log.count(REFUSAL) == len(strays)
        check_all_blocks_come_back(prefill)

        params = prefilled(prefill, FIRST, cache_salt="orphan")
        kill(prefill)
        check_alike(decoded(decode, FIRST, params, cache_salt="orphan")[0], alone)
        check_all_blocks_come_back(decode)


@long
def test_a_prefill_server_outlives_a_decode_server_that_dies_in_a_transfer(tmp_path):
    with pair(tiny(tmp_path), tmp_path, lease=18) as (prefill, decode), ThreadPoolExecutor() as threads:
        alone = prefill.generate(FIRST, 6, cache_salt="alone")
        decoded(decode, SECOND, prefilled(prefill, SECOND, cache_salt="met"), cache_salt="met")
        params = prefilled(prefill, FIRST)
        os.killpg(prefill.process.pid, signal.SIGSTOP)  # so that the transfer cannot end
        reply = threads.submit(decoded, decode, FIRST, params)
        while not reply.done() and decode.metric("vllm:kv_cache_usage_perc") == [0]:
            time.sleep(0.1)
        kill(decode)
        os.killpg(prefill.process.pid, signal.SIGCONT)
        assert reply.exception() is not None
        check_all_blocks_come_back(prefill)
        check_alike(prefill.generate(FIRST, 6, cache_salt="later"), alone)


@long
def test_a_peer_with_another_profile_is_a_miss(tmp_path):
    sides = side("kv_producer", tiny(tmp_path), tmp_path), side("kv_consumer", tiny(tmp_path, seed=1), tmp_path)
    with started(*sides) as (prefill, decode):
        answer, loaded = decoded(decode, FIRST, prefilled(prefill, FIRST))
        assert loaded == 0 and REFUSAL in decode.log
        check_alike(answer, decode.generate(FIRST, 6, cache_salt="alone"))
        check_all_blocks_come_back(prefill)


@long
@pytest.mark.parametrize("case", ["sliding", "linear", "latent", "drafts", "two ranks", "offloading"])
def test_other_pairs(case, tmp_path):
    family = {"sliding": "gemma3", "linear": "qwen3_5", "latent": "deepseek_v3"}.get(case, "qwen3")
    arguments, prompt, options = tiny(tmp_path, family), FIRST, {"TEST_STAND_INS": 1}
    if case == "linear":
        arguments += ["--no-enable-prefix-caching"]  # which would cut the prompt elsewhere
    elif case == "sliding":  # whose stock attention is slow in Triton's interpreter
        arguments, prompt = [*arguments, "--sink", 4, "--recent", 16, "--max-num-batched-tokens", 32], FIRST[:65]
    elif case == "drafts":
        arguments += [
            "--speculative-config",
            '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 5}',
        ]
    elif case == "two ranks":
        arguments += ["-tp", 2]
    elif case == "offloading":
        memory = {"cpu_bytes_to_use": 2**24}
        store = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": memory}
        arguments, options = [*arguments, "--num-gpu-blocks-override", 48], {"stores": [store]}
    with pair(arguments, tmp_path, **options) as (prefill, decode):
        answer, loaded = decoded(decode, prompt, prefilled(prefill, prompt))
        assert loaded == len(prompt) - (case == "linear")  # a recurrent state stops before the last token
        check_all_blocks_come_back(prefill)
        check_alike(answer, prefill.generate(prompt, 6, cache_salt="alone"))
        if case == "offloading":  # what the decode server received has gone on to its host
            ordinary = prefill.generate(SECOND, 6, cache_salt="alone")
            for seed in (1, 2):
                decode.generate(random_tokens(1000, seed), 1)
            answer, loaded = decoded(decode, SECOND, None)
            assert loaded == 448
            check_alike(answer, ordinary)


@pytest.mark.model
@pytest.mark.parametrize("on_gpu", [pytest.param(False, marks=long), pytest.param(True, marks=pytest.mark.gpu)])
def test_a_pair_with_trained_weights(on_gpu, tmp_path):
    text = load_tokenizer(MODEL)(inspect.getdoc(statistics))["input_ids"]
    profile = {name: os.environ[name] for name in ["OSCAR_KV_PROFILE"] if name in os.environ}
    arguments = [MODEL, *(GPU_SERVER if on_gpu else SERVER), "--max-num-seqs", 4]
    with (
        side("kv_producer", arguments, tmp_path, on_gpu=on_gpu, **profile) as prefill,  # it may calibrate
        side("kv_consumer", arguments, tmp_path, on_gpu=on_gpu, **profile) as decode,
    ):
        for prompt, expected in ((text[: 3 * CHUNK + 1], 577), (text[:384] + text[: 2 * CHUNK + 1], 385)):
            answer, loaded = decoded(decode, prompt, prefilled(prefill, prompt), 8)
            assert loaded == expected
            check_alike(answer, prefill.generate(prompt, 8, cache_salt="alone"), atol=0.05 if on_gpu else 1e-3)
        check_all_blocks_come_back(prefill)
