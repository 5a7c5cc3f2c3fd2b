"""Offloading and LMCache in real servers, with the tests' own copies on a CPU. `test_inside.py` has corner cases."""

import contextlib
import inspect
import json
import os
import socket
import statistics
import subprocess
import uuid
from pathlib import Path

import pytest
import torch

from oscar_kv.models import load_model, load_tokenizer
from tests.engines.latent_models import save_latent
from tests.engines.sglang import patience
from tests.engines.sglang.servers import random_tokens
from tests.engines.vllm.servers import (
    FIRST,
    GPU_SERVER,
    SECOND,
    SERVER,
    check_cold_and_hit,
    environment,
    long,
    running,
    vllm_python,
)
from tests.tiny_models import random_profile, save_tiny_model

pytestmark = pytest.mark.vllm

MODEL = os.environ.get("OSCAR_KV_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
SMALL = ["--kv-offloading-size", 0.25, "--num-gpu-blocks-override", 48]
LMCACHE = {"TEST_LMCACHE_BRIDGE": 1, "LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": 1}
ON_GPU = [*GPU_SERVER, "--max-num-seqs", 4]


def from_the_host(server):
    return sum(server.metric("vllm:external_prefix_cache_hits_total"))


@pytest.mark.model
@pytest.mark.parametrize("on_gpu", [pytest.param(False, marks=long), pytest.param(True, marks=pytest.mark.gpu)])
def test_a_prefix_that_left_the_pool_comes_back_as_an_ordinary_hit(on_gpu, tmp_path):
    text = load_tokenizer(MODEL)(inspect.getdoc(statistics))["input_ids"]
    first, second = text[:640], text[:400] + text[:280]
    profile = {name: os.environ[name] for name in ["OSCAR_KV_PROFILE"] if name in os.environ}
    command = ["oscar_kv", "serve", MODEL, *(ON_GPU if on_gpu else SERVER), *SMALL]
    with running(command, tmp_path, on_gpu=on_gpu, **profile) as server:
        server.generate(first, 1, cache_salt="near")
        ordinary = server.generate(second, 16, cache_salt="near")
        assert not server.generate(first, 1, cache_salt="far").cached and not from_the_host(server)
        for start in (1, 2, 3):  # with their windows, these are more than the pool
            server.generate(text[start : start + 640], 1)
        restored = server.generate(second, 16, cache_salt="far")
        assert ordinary.cached == restored.cached == from_the_host(server) == 384
    assert restored.tokens == ordinary.tokens and torch.equal(restored.logprobs, ordinary.logprobs)


@contextlib.contextmanager
def on_disk(folder):
    tiers = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [{"type": "fs", "root_dir": str(folder / "kv")}]}
    transfer = {"engine_id": (name := uuid.uuid4().hex), "kv_connector_extra_config": tiers}
    try:
        yield ["--kv-offloading-size", 0.25, "--kv-transfer-config", json.dumps(transfer)]
    finally:
        for path in Path("/dev/shm").glob(f"vllm_offload_{name}*"):  # the host memory of a server that was stopped
            path.unlink()


@contextlib.contextmanager
def in_lmcache(folder):
    """Its real server and connector, which vLLM's environment has only if they were installed by hand."""
    variables = environment(**LMCACHE)
    if patience.run([vllm_python(), "-c", "import lmcache"], env=variables).returncode:
        pytest.skip("needs lmcache beside vLLM")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [vllm_python(), "-m", "lmcache.v1.multiprocess.server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--l1-size-gb", "0.25", "--no-l1-use-lazy", "--eviction-policy", "LRU", "--disable-observability"]
    command += ["--chunk-size", "128", "--supported-transfer-mode", "auto"]
    extra = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    transfer = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    with (
        (folder / "lmcache.log").open("wb") as log,
        subprocess.Popen(command, env=variables, stdout=log, stderr=log) as store,
    ):
        try:
            yield ["--kv-transfer-config", json.dumps(transfer)]
        finally:
            store.kill()


@pytest.mark.model
@pytest.mark.parametrize(
    ("store", "on_gpu"),
    [
        pytest.param(on_disk, False, marks=long),
        pytest.param(on_disk, True, marks=pytest.mark.gpu),
        pytest.param(in_lmcache, False, marks=long),
    ],
)
def test_a_stored_prefix_is_an_ordinary_hit_after_a_restart(store, on_gpu, tmp_path):
    text = load_tokenizer(MODEL)(inspect.getdoc(statistics))["input_ids"]
    first, second = text[:640], text[:400] + text[:280]
    variables = {name: os.environ[name] for name in ["OSCAR_KV_PROFILE"] if name in os.environ}
    variables |= LMCACHE if store is in_lmcache else {}
    with store(tmp_path) as flags:
        command = ["oscar_kv", "serve", MODEL, *(ON_GPU if on_gpu else SERVER), *flags]
        with running(command, tmp_path, on_gpu=on_gpu, **variables) as server:
            server.generate(first, 1, cache_salt="tenant")
            ordinary = server.generate(second, 16, cache_salt="tenant")
            server.process.terminate()
            server.process.wait()
        with running(command, tmp_path, on_gpu=on_gpu, **variables) as server:
            assert not server.generate(second, 1, cache_salt="another").cached
            restored = server.generate(second, 16, cache_salt="tenant")
            assert ordinary.cached == restored.cached == from_the_host(server) == 384
    assert restored.tokens == ordinary.tokens and torch.equal(restored.logprobs, ordinary.logprobs)


@long
@pytest.mark.parametrize("latent", [False, True])
def test_two_ranks(latent, tmp_path):
    """They share one copy of a latent."""
    folder = tmp_path / "model"
    name = save_latent(folder, "deepseek_v3", first_k_dense_replace=2) if latent else save_tiny_model(folder, "qwen3")
    model, _ = load_model(name, dtype="float32", device="cpu")
    (profile := random_profile(model, bits=2 if latent else (1, 4))).save(path := tmp_path / "profile")
    with running(
        ["oscar_kv", "serve", name, "--profile", path, *SERVER, *SMALL, "-tp", 2], tmp_path, OSCAR_KV_CACHE=tmp_path
    ) as server:
        cold = server.generate(FIRST, 6)
        for seed in (1, 2, 3):
            server.generate(random_tokens(1000, seed), 1)
        check_cold_and_hit(model, profile, cold, server.generate(SECOND, 6))
        assert from_the_host(server) == 448 and len(list(tmp_path.glob("host-*"))) == latent
