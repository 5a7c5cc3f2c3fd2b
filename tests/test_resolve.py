import dataclasses
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub.constants
import pytest

from oscar_kv import OscarError, defaults, load_profile, methods, resolve
from oscar_kv.models import load_config, load_model
from oscar_kv.resolve import find_profile, resolve_profile
from tests.profile.helpers import cached_profile_path, rotation_states, write_pair
from tests.serving.configs import qwen3_8b
from tests.tiny_models import FAMILIES, random_profile, save_tiny_model, tiny_config, tiny_model

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def calibrations(monkeypatch):
    """The settings of each calibration, which here makes a random profile at once."""
    calls = []

    def calibrate(model, tokenizer, **settings):
        calls.append(settings)
        return random_profile(model)

    monkeypatch.setattr(resolve, "calibrate", calibrate)
    return calls


def test_it_calibrates_once_and_then_needs_no_weights(model_folder, monkeypatch):
    assert find_profile(model_folder) is None
    first = resolve_profile(model_folder, loaded=load_model(model_folder, dtype="bfloat16"))
    monkeypatch.setattr(resolve, "load_model", None)
    for again in (resolve_profile(model_folder + "/", method="Refined", group_size=64), find_profile(model_folder)):
        assert (again.method, again.origin) == ("refined", first.origin)
        assert again.layers[1].key.feedback.equal(first.layers[1].key.feedback)


def test_each_budget_is_calibrated_once(model_folder, calibrations):
    for bits in (3, None, 1.5, 3.0, None):
        resolve_profile(model_folder, bits=bits)
    assert [settings["bits"] for settings in calibrations] == [3, None, 1.5]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"profile": "zoo"}, "its own bits"),
        ({"rotations": ("k", "v")}, "its own bits"),
        ({"method": "Paper"}, "not paper"),
        ({"method": "fp8"}, "not fp8"),
        *(({"bits": bits}, "1.5 to 4") for bits in (0, 1.4, 4.1, float("nan"), "3")),
    ],
)
def test_bits_that_contradict_or_are_out_of_range_are_refused(options, words):
    with pytest.raises(OscarError, match=words):
        find_profile("model", **{"bits": 3} | options)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_key_is_the_same_before_and_after_the_model_is_built(tmp_path, family):
    (model := tiny_model(family)).config.save_pretrained(tmp_path)
    name = str(tmp_path)
    assert cached_profile_path(name, load_config(name)) == cached_profile_path(name, model.config)


def test_the_key_covers_identity_revision_and_settings_but_not_the_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def path(name="org/model", commit="a", config=None, **settings):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        for file, content in {"refs/main": commit * 40, f"snapshots/{commit * 40}/config.json": "{}"}.items():
            (repository / file).parent.mkdir(parents=True, exist_ok=True)
            (repository / file).write_text(content)
        return cached_profile_path(name, tiny_config(**{"head_dim": 128} | (config or {})), **settings)

    paths = [
        path(),
        path(name="other/model"),
        path(commit="b"),
        path(config={"num_key_value_heads": 4}),
        path(config={"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}),
        path(group_size=64),
        path(bits=1.5),
        path(bits=3),
        path(method="paper"),
        path(method="paper", key_clip=0.9),
        path(method="paper", value_clip=0.9),
    ]
    assert path(method="paper", key_clip=0.96) == path(method="paper")
    monkeypatch.setitem(methods.ALL, "refined", dataclasses.replace(methods.REFINED, recipe=methods.REFINED.recipe + 1))
    monkeypatch.setattr(defaults, "TOKENS", 2 * defaults.TOKENS)
    assert len(set(paths)) == len(paths) and path() == paths[0]


def test_profiles_that_release_0_1_cached_are_found():
    assert cached_profile_path("org/model", qwen3_8b()).name == "model-refined-5441378f63bfb791.safetensors"
    other = cached_profile_path("org/model", qwen3_8b(), method="paper", key_clip=0.9, group_size=64)
    assert other.name == "model-paper-39b8a7ef50d1677c.safetensors"


def test_a_models_name_cannot_steer_the_terminal(tmp_path, calibrations, capsys):
    resolve_profile(save_tiny_model(tmp_path / "red\x1b[31m"))
    assert "Calibrating" in (said := capsys.readouterr().err) and "red\x1b" not in said


def test_new_weights_in_the_same_folder_are_calibrated_again(tmp_path, calibrations):
    for seed in (0, 1):
        name = save_tiny_model(tmp_path / "model", seed=seed)
        resolve_profile(name)
        resolve_profile(name)
    assert len(calibrations) == 2
    resolve_profile(name, loaded=(tiny_model(seed=2), None))  # changed in memory: only the fingerprint shows it
    assert len(calibrations) == 3


def test_a_damaged_cached_profile_is_replaced(model_folder, calibrations, capsys):
    resolve_profile(model_folder)
    os.truncate(path := cached_profile_path(model_folder, load_config(model_folder)), 5000)
    assert find_profile(model_folder) is None
    resolve_profile(model_folder)
    assert "cut short" in capsys.readouterr().err
    assert (len(calibrations), load_profile(path).method) == (2, "refined")


def test_two_calibrations_at_once_share_one(model_folder, monkeypatch):
    model, waiting, calls = tiny_model("qwen3"), threading.Event(), []

    def calibrate(*_, **__):
        calls.append(waiting.wait(60))  # goes on only once the other has met the lock
        return random_profile(model, seed=len(calls))

    monkeypatch.setattr(resolve, "calibrate", calibrate)
    monkeypatch.setattr(resolve, "say", lambda message: message.startswith("Waiting") and waiting.set())
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: resolve_profile(model_folder, loaded=(model, None)), range(2))
    assert calls == [True]
    assert first.layers[0].key.forward.equal(second.layers[0].key.forward)


def test_an_interrupted_calibration_blocks_nobody(model_folder, monkeypatch, calibrations):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(resolve, "calibrate", interrupt)
        resolve_profile(model_folder)
    assert resolve_profile(model_folder).method == "refined"


def test_an_unwritable_cache_is_refused_before_calibrating(model_folder, empty_cache, calibrations):
    empty_cache.touch()
    with pytest.raises(OscarError, match="OSCAR_KV_CACHE"):
        resolve_profile(model_folder)
    assert not calibrations


def test_baselines_and_settings_need_no_calibration(tmp_path, calibrations):
    tiny_config(head_dim=128).save_pretrained(tmp_path)
    codec = resolve_profile(str(tmp_path), method="quarot", group_size=32, key_clip=0.9).layers[0].key
    assert (codec.group_size, codec.clip) == (32, 0.9)
    pair = write_pair(tmp_path / "pair", rotation_states(size=128))
    layer = resolve_profile(str(tmp_path), profile=pair, group_size=64, value_clip=1).layers[0]
    assert (layer.key.group_size, layer.key.clip, layer.value.clip) == (64, 0.96, 1)
    upgraded = resolve_profile(str(tmp_path), profile=pair, method="refined", group_size=64)
    assert not upgraded.layers[0].key.feedback[:, :64, 64:].any()  # fitted to those groups, not cut into them
    with pytest.raises(OscarError, match="fitted to groups of 64"):
        upgraded.with_settings(group_size=32)
    assert not calibrations


def test_other_settings_drop_the_error_that_calibration_measured(model_folder):
    profile = resolve_profile(model_folder, method="paper").with_settings(key_clip=0.5, value_clip=0.92)
    assert ["layers.0.key.error" in profile.statistics, "layers.0.value.error" in profile.statistics] == [False, True]


def test_refusals(model_folder, tmp_path, calibrations):
    random_profile(tiny_model("qwen3", seed=1)).save(tmp_path / "other")
    random_profile(loaded := tiny_model("qwen3")).save(tmp_path / "own")
    for options, message in [
        ({"method": "fancy"}, "no method 'fancy'.*refined"),
        ({"group_size": 48}, "group size 48"),
        ({"key_clip": 0.9}, "does not clip"),
        ({"method": "paper", "key_clip": 1.5}, "1.5 is out of range"),
        ({"profile": tmp_path / "own", "key_clip": 0.9}, "does not clip"),
        ({"profile": tmp_path / "own", "method": "paper"}, "cannot serve"),
        ({"profile": tmp_path / "own", "method": "naive"}, "cannot serve"),
        ({"profile": tmp_path / "other", "loaded": (loaded, None)}, "weights differ"),
        ({"profile": write_pair(tmp_path / "a", rotation_states(size=64))}, "head_dim is 64 in the profile and 32"),
        ({"profile": write_pair(tmp_path / "b", rotation_states(range(3)))}, "has layers 0-2, .* are 0-1"),
        ({"profile": ""}, "--profile` is empty"),
    ]:
        with pytest.raises(OscarError, match=message):
            resolve_profile(model_folder, **options)
    assert not calibrations


def test_a_failure_in_the_calibrating_process_is_one_line(model_folder, tmp_path):
    """A test of `eval`'s SGLang runner has it succeed."""
    os.remove(shutil.copytree(model_folder, tmp_path / "model") / "model.safetensors")
    with pytest.raises(OscarError, match=r"^Calibration failed\. Cannot load the weights .* Ask again\.$"):
        resolve.calibrate_apart(str(tmp_path / "model"), on_cpu=True, fix="Ask again.")


def test_no_process_starts_for_a_cached_profile(model_folder, calibrations, monkeypatch):
    cached = resolve_profile(model_folder)
    monkeypatch.setattr(resolve.subprocess, "run", None)
    assert resolve.calibrate_apart(model_folder).layers[0].key.forward.equal(cached.layers[0].key.forward)


@pytest.mark.parametrize(
    ("family", "sizes"), [("deepseek_v3", {"kv_lora_rank": 512}), ("mimo_v2_flash", {"v_head_dim": 128})]
)
def test_a_group_size_that_changes_only_the_values_has_its_own_cached_profile(family, sizes):
    config = tiny_config(family, **sizes)
    assert len({cached_profile_path("model", config, group_size=size) for size in (32, 64, 128)}) == 3


@pytest.mark.parametrize(("text", "files"), [("given", 2), ("default", 1)])
def test_other_weights_under_one_name_do_not_destroy_a_users_own_profile(model_folder, calibrations, text, files):
    path = cached_profile_path(model_folder, load_config(model_folder))
    origin = {"recipe": methods.REFINED.recipe, "seed": 0, "text": text, "tokens": defaults.TOKENS}
    dataclasses.replace(random_profile(tiny_model("qwen3")), origin=origin).save(path)
    resolve_profile(model_folder, loaded=(tiny_model("qwen3", seed=2), None))
    assert (len(calibrations), len(list(path.parent.glob("*.safetensors")))) == (1, files)
