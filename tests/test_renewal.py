"""A cached profile of an older recipe is renewed, and what was stored with it still opens."""

import dataclasses
import json
import os
import subprocess
import types
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from typer.testing import CliRunner

from oscar_eval.tasks.runners.profiles import pinned_profile, verify_profile
from oscar_kv import OscarCache, OscarError, defaults, resolve
from oscar_kv.cli import build_app
from oscar_kv.methods import REFINED
from oscar_kv.models import load_config, load_model
from oscar_kv.resolve import ProfileRequest, find_profile, resolve_profile
from oscar_kv.serving import profiles
from oscar_kv.serving.settings import read_settings
from tests.tiny_models import random_profile, tiny_model

pytestmark = pytest.mark.usefixtures("empty_cache")


def _made(seed, /, **origin):
    origin = {"recipe": 3, "seed": 0, "text": "default", "tokens": 8192} | origin
    return dataclasses.replace(random_profile(tiny_model("qwen3"), seed=seed), origin=origin)


def _cache_old(name, asked=None, **origin):
    (old := _made(1, **origin)).save(ProfileRequest(name, bits=asked).cache_entry().path)
    return old


@pytest.fixture
def calibrations(monkeypatch):
    """The bits, tokens and seed of each calibration, which here makes a random profile at once."""
    calls = []

    def calibrate(*_, bits, tokens, seed, **__):
        calls.append((bits, tokens, seed))
        return _made(2, recipe=REFINED.recipe, tokens=tokens, **({"bits": bits} if bits else {}))

    monkeypatch.setattr(resolve, "calibrate", calibrate)
    monkeypatch.setattr(profiles, "calibrate_served", lambda _, __, settings: calibrate(**vars(settings)))
    return calls


def _in_a_command(name):
    return resolve_profile(name)


def _in_transformers(name):
    return resolve.default_profile(load_model(name)[0])


def _in_a_server(name):
    config, request = load_config(name), ProfileRequest(name)
    where = {"revision": None, "download_dir": None, "on_cpu": True}
    if profiles.prepare_profile(name, config, read_settings({}), inside=True, **where).method == "naive":
        profiles.make_profile(request, types.SimpleNamespace(config=config), lambda *_: None)
    return profiles.require_profile(request, config)


@pytest.mark.parametrize("use", [_in_a_command, _in_transformers, _in_a_server])
@pytest.mark.parametrize("chosen", [{}, {"bits": 3, "tokens": 600, "seed": 5}], ids=["default", "chosen"])
def test_it_is_renewed_once_with_its_settings_and_kept(model_folder, calibrations, capsys, use, chosen):
    old = _cache_old(model_folder, **chosen)
    assert find_profile(model_folder).digest == old.digest  # what only looks, as `profile show`, renews nothing
    assert use(model_folder).digest == use(model_folder).digest != old.digest
    assert calibrations == [tuple(chosen.values()) or (None, defaults.TOKENS, 0)]
    assert capsys.readouterr().err.count("older recipe") == 1
    assert [kept.digest for kept in ProfileRequest(model_folder).kept(None)][1:] == [old.digest]


def test_the_default_entry_still_serves_its_budget_after_the_renewal(model_folder, calibrations):
    bits = _cache_old(model_folder).budget
    new = resolve_profile(model_folder, bits=bits)
    assert find_profile(model_folder, bits=bits).digest == find_profile(model_folder).digest == new.digest
    assert len(calibrations) == 1


@pytest.mark.parametrize("origin", [{"text": "given"}, {"text": "dump"}, {"recipe": REFINED.recipe + 1}], ids=str)
def test_a_users_own_profile_and_a_newer_one_go_on_serving(model_folder, calibrations, origin):
    assert _cache_old(model_folder, **origin).digest == resolve_profile(model_folder).digest


@pytest.mark.parametrize("use", [_in_a_command, _in_transformers, _in_a_server])
def test_a_read_only_cache_goes_on_serving(model_folder, calibrations, monkeypatch, use):
    old = _cache_old(model_folder)
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)  # root may write whatever the modes say
    assert use(model_folder).digest == old.digest


def test_it_goes_on_serving_where_calibration_is_not_possible(model_folder, monkeypatch, capsys):
    model, old = tiny_model("qwen3"), _cache_old(model_folder)
    old.save(ProfileRequest(resolve.cached_name(model)).cache_entry(model.config).path)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 1, b"No memory."))
    assert resolve.default_profile(model).digest == resolve.calibrate_apart(model_folder).digest == old.digest
    said = capsys.readouterr().err
    assert "cannot be renewed. Calibration failed. No memory." in said and "Pass tokenizer=" in said


@pytest.mark.parametrize("writable", [True, False])
def test_ranks_never_serve_different_recipes(model_folder, tmp_path, monkeypatch, writable):
    entry, barrier, values = ProfileRequest(model_folder).cache_entry(), Barrier(2, timeout=30), [None, None]
    entries = [dataclasses.replace(entry, path=tmp_path / str(rank) / "profile") for rank in range(2)]
    _made(2, recipe=REFINED.recipe).save(entries[0].path)
    _made(1).save(entries[1].path)
    monkeypatch.setattr(os, "access", lambda path, mode: writable)

    def run(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        profiles.hand_round(types.SimpleNamespace(is_cached=True, cache_entry=lambda: entries[rank]), rank, gather)

    with ThreadPoolExecutor(2) as pool:
        errors = [job.exception() for job in [pool.submit(run, rank) for rank in range(2)]]
    assert all(error is None if writable else "Only some machines" in str(error) for error in errors)
    assert (entries[0].read().digest == entries[1].read().digest) == writable


@pytest.mark.parametrize("bits", [None, 3])
def test_a_saved_cache_opens_before_and_after_the_renewal(model_folder, calibrations, tmp_path, bits):
    old = _cache_old(model_folder, bits, **({"bits": bits} if bits else {}))
    model, path = load_model(model_folder, dtype="float32", device="cpu")[0], tmp_path / "saved"
    model(torch.arange(5, 25)[None], past_key_values=(cache := OscarCache(model, old, attention="torch")))
    cache.save(path)
    command = ["generate", model_folder, "--load-cache", path, "--prompt", "a", "--raw", "--max-new-tokens", 1]
    command += ["--json", "--dtype", "float32", "--device", "cpu", "--attention", "torch"]
    for renewals in (0, 1):
        assert OscarCache.load(path, model, bits=bits).get_seq_length() == 20
        result = CliRunner().invoke(build_app(), list(map(str, command + (["--bits", bits] if bits else []))))
        assert json.loads(result.stdout)["reused_tokens"] == 20
        assert len(calibrations) == renewals
        new = resolve_profile(model_folder, bits=bits)
    with pytest.raises(OscarError, match="another profile"):
        OscarCache.load(path, model, new)


def test_a_run_resumes_with_its_own_copy(model_folder, calibrations, tmp_path):
    """`eval` and `replay` both resume by these two calls."""
    options = types.SimpleNamespace(model=model_folder, profile=None, bits=None, revision=None)
    (old := _cache_old(model_folder)).save(own := tmp_path / "run" / "profiles" / "refined.safetensors")
    for renewals in (0, 1):
        verify_profile(options, "refined", own)
        assert (pinned_profile(options, "refined", own)[0].digest, len(calibrations)) == (old.digest, renewals)
        resolve_profile(model_folder)
    for chosen in ({"text": "given"}, {"bits": 3}):
        _made(2, recipe=REFINED.recipe, **chosen).save(ProfileRequest(model_folder).cache_entry().path)
        with pytest.raises(OscarError, match="of another profile"):
            verify_profile(options, "refined", own)
