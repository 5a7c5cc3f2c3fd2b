"""Each revision of a model on the Hub has a profile of its own, for `calibrate` and the servers alike."""

import huggingface_hub.constants
import pytest
from typer.testing import CliRunner

from oscar_eval.tasks.options import Options
from oscar_eval.tasks.runners.profiles import pinned_profile
from oscar_kv import OscarError, resolve
from oscar_kv.cli import build_app
from oscar_kv.models import load_config
from oscar_kv.profile import ModelIdentity
from oscar_kv.serving import profiles
from oscar_kv.serving.settings import read_settings
from tests.tiny_models import save_tiny_model, tiny_model

MODEL, OLD, NEW = "some/model", "a" * 40, "b" * 40
_OLD_MODEL = {"seed": 1, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, empty_cache):
    """The Hub's cache, with the tag v1 and a later main."""
    repository = tmp_path / "hub/models--some--model"
    (repository / "refs").mkdir(parents=True)
    for name, commit, config in (("v1", OLD, _OLD_MODEL), ("main", NEW, {})):
        save_tiny_model(repository / "snapshots" / commit, **config)
        (repository / "refs" / name).write_text(commit)
    for name, value in {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv(name, str(value))


def _calibrate(*arguments):
    CliRunner().invoke(build_app(), ["calibrate", *arguments, "--tokens", "512"], catch_exceptions=False)


def _served(revision):
    where = {"revision": revision, "download_dir": None, "on_cpu": True}
    return profiles.prepare_profile(MODEL, load_config(MODEL, revision), read_settings({}), **where)


def _require_old(profile):
    profile.require_model(ModelIdentity.from_model(tiny_model(**_OLD_MODEL)))
    assert profile.identity.fingerprint and resolve.find_profile(MODEL) is None


def test_a_server_finds_the_calibrated_commit_under_any_name():
    _calibrate(MODEL, "--revision", "v1")
    for revision in ("v1", OLD):
        _require_old(profile := _served(revision))
        assert profile.origin["tokens"] < 1000  # and not a new calibration


@pytest.mark.parametrize("flags", ["--revision v1 -tp 2", "--revision=v1"])
def test_eval_and_replay_take_the_revision_from_the_servers_flags(flags, tmp_path):
    _calibrate(MODEL, "--revision", "v1")
    _require_old(pinned_profile(Options((), MODEL, vllm_args=flags), "refined", tmp_path / "own.safetensors")[0])


@pytest.mark.slow
def test_a_server_calibrates_its_revision_on_first_use():
    _require_old(_served("v1"))


def test_a_revision_that_would_be_ignored_is_refused(model_folder):
    for arguments in ((model_folder, "--revision", "v1"), (MODEL, "--revision", "")):
        with pytest.raises(OscarError, match="--revision takes"):
            _calibrate(*arguments)
