"""What is settled before a server starts: the device, its defaults, and where calibration finds the weights."""

import importlib.util
import os
import shutil
import subprocess
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from typer.testing import CliRunner

from oscar_kv import OscarError, resolve
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.cli import build_app
from oscar_kv.engines.sglang import cpu, gpus, profiles
from oscar_kv.engines.sglang.settings import read_settings
from oscar_kv.models import load_config
from tests.engines.sglang.configs import qwen3_8b
from tests.tiny_models import random_profile, save_tiny_model, tiny_config, tiny_model

FIX = r"oscar-kv serve MODEL --device cpu`\.$"


def test_only_the_cards_in_use_must_be_recent(monkeypatch):
    cards = [("A100", (8, 0)), ("V100", (7, 0)), ("H100", (9, 0))]
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: cards[index][0])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: cards[index][1])
    usual = {"tp_size": 1, "dp_size": 1, "nnodes": 1, "base_gpu_id": 0, "gpu_id_step": 1}
    for changes in ({}, {"base_gpu_id": 2}, {"tp_size": 2, "gpu_id_step": 2}, {"tp_size": 2, "nnodes": 2}):
        gpus.require_cards(SimpleNamespace(**usual | changes))
    for changes in ({"base_gpu_id": 1}, {"tp_size": 2}, {"dp_size": 3}):
        with pytest.raises(OscarError, match=f"GPU 1 is V100.*{FIX}"):
            gpus.require_cards(SimpleNamespace(**usual | changes))


def test_what_the_kernels_cannot_serve_is_refused_with_a_servers_fix():
    with pytest.raises(OscarError, match=f"--dtype bfloat16.*{FIX}"):
        gpus.require_model(qwen3_8b(), torch.float32, 1)
    with pytest.raises(OscarError, match=f"not 32. Raise --tp-size above 1.*{FIX}"):
        gpus.require_model(qwen3_8b(num_key_value_heads=1), torch.bfloat16, 1)
    gpus.require_model(qwen3_8b(num_key_value_heads=1), torch.bfloat16, 2)
    with pytest.raises(OscarError, match=f"no 'lloyd' rounding.*{FIX}"):
        gpus.require_profile(baseline_profile("turboquant", tiny_config()), torch.bfloat16)


@pytest.mark.parametrize(("flags", "visible"), [("--device cpu", ""), ("--device=cpu", ""), ("--device cuda", "1")])
def test_serve_hides_the_gpus_from_a_cpu_server(monkeypatch, flags, visible):
    started, find = [], importlib.util.find_spec
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name == "sglang" or find(name, *more))
    monkeypatch.setattr(os, "execve", lambda *call: started.append(call[2]))
    CliRunner().invoke(build_app(), ["serve", "m", *flags.split()], catch_exceptions=False)
    assert started[0]["CUDA_VISIBLE_DEVICES"] == visible


def test_cpu_defaults_fill_only_what_was_left_out():
    unset = ("quantization", "chunked_prefill_size", "mem_fraction_static", "max_total_tokens", "context_length")
    bare = dict.fromkeys(unset) | {"dtype": "auto", "page_size": 64}
    chosen = cpu.defaults(SimpleNamespace(**bare), tiny_config(max_position_embeddings=40_000))
    assert (chosen["dtype"], chosen["chunked_prefill_size"], chosen["max_total_tokens"]) == ("float32", 1024, 40_128)
    assert "dtype" not in cpu.defaults(SimpleNamespace(**bare), qwen3_8b(vocab_size=10**9))
    given = bare | {"dtype": "bfloat16", "chunked_prefill_size": -1, "mem_fraction_static": 0.5}
    assert cpu.defaults(SimpleNamespace(**given), tiny_config()) == {"sleep_on_idle": True}


def test_murmur3_gives_the_known_hashes():
    assert cpu.murmur3([torch.tensor([0, -1, 0x87654321])]).tolist() == [0x2362F9DE, 0x76293B50, 0xF55B516B]


def test_calibration_takes_the_weights_from_the_download_dir(tmp_path, monkeypatch):
    """Both folders as SGLang leaves them: the weights in one, the other files in the Hub's cache."""
    usual, own = (tmp_path / cache / "models--some--model" for cache in ("usual", "own"))
    snapshot = f"snapshots/{'0' * 40}"
    for folder in (usual, own):
        (folder / snapshot).mkdir(parents=True)
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text("0" * 40)
    save_tiny_model(usual / snapshot)
    shutil.move(usual / snapshot / "model.safetensors", own / snapshot)
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(usual.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(resolve, "calibrate", lambda model, *_, **__: random_profile(model))

    def in_this_process(command, **_):
        profiles.calibrate(*command[3:])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(profiles, "subprocess", SimpleNamespace(run=in_this_process, PIPE=None))
    given = {"model_path": "some/model", "revision": None, "device": "cpu", "json_model_override_args": "{}"}
    arguments = SimpleNamespace(**given, download_dir=str(own.parent))
    profile = profiles.prepare_profile(arguments, load_config("some/model"), read_settings({}))
    assert not profile.identity.differences(random_profile(tiny_model()).identity) and profile.identity.fingerprint
