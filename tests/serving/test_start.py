"""What is settled before a server starts: the device, its defaults, and where calibration finds the weights."""

import importlib.util
import os
import shutil

import huggingface_hub
import pytest
import torch
from typer.testing import CliRunner

from oscar_kv import OscarError, resolve
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.cli import build_app
from oscar_kv.models import load_config
from oscar_kv.serving import checks, profiles
from oscar_kv.serving.settings import read_settings
from tests.tiny_models import random_profile, save_tiny_model, tiny_config, tiny_model

FIX = r"oscar-kv serve MODEL --device cpu`\.$"


def test_only_the_cards_in_use_must_be_recent(monkeypatch):
    cards = [("A100", (8, 0)), ("V100", (7, 0)), ("H100", (9, 0))]
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: cards[device.index][0])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: cards[device.index][1])
    for first_step_count in ((0, 1, 1), (2, 1, 1), (0, 2, 2)):
        checks.require_cards(*first_step_count)
    for first_step_count in ((1, 1, 1), (0, 1, 2), (0, 1, 3)):
        with pytest.raises(OscarError, match=f"GPU 1 is V100.*{FIX}"):
            checks.require_cards(*first_step_count)


def test_what_the_kernels_cannot_serve_is_refused_with_a_servers_fix():
    with pytest.raises(OscarError, match=f"--dtype bfloat16.*{FIX}"):
        checks.require_gpu_dtype(torch.float32)
    with pytest.raises(OscarError, match=f"no 'lloyd' rounding.*{FIX}"):
        checks.require_gpu_profile(baseline_profile("turboquant", tiny_config()), torch.bfloat16)


@pytest.mark.parametrize(("flags", "visible"), [("--device cpu", ""), ("--device=cpu", ""), ("--device cuda", "1")])
def test_serve_hides_the_gpus_from_a_cpu_server(monkeypatch, flags, visible):
    started, find = [], importlib.util.find_spec
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name == "sglang" or find(name, *more))
    monkeypatch.setattr(os, "execve", lambda *call: started.append(call[2]))
    CliRunner().invoke(build_app(), ["serve", "m", *flags.split()], catch_exceptions=False)
    assert started[0]["CUDA_VISIBLE_DEVICES"] == visible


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

    def in_this_process(model, *, on_cpu, fix, **options):
        return resolve.resolve_profile(model, **options)

    monkeypatch.setattr(resolve, "calibrate_apart", in_this_process)
    where = {"revision": None, "download_dir": str(own.parent), "on_cpu": True}
    profile = profiles.prepare_profile("some/model", load_config("some/model"), read_settings({}), **where)
    assert not profile.identity.differences(random_profile(tiny_model()).identity) and profile.identity.fingerprint


def test_ranks_must_agree():
    checks.require_agreement(["64 sinks"] * 2)
    with pytest.raises(OscarError, match=r"rank 2 has \[8 sinks\]"):
        checks.require_agreement(["64 sinks", "64 sinks", "8 sinks"])
