"""Who calibrates a server's profile, and how it reaches every rank."""

import pytest

from oscar_kv import OscarError, resolve
from oscar_kv.models import load_config
from oscar_kv.serving import profiles
from oscar_kv.serving.settings import read_settings
from tests.tiny_models import random_profile, save_tiny_model, tiny_model

_WHERE = {"revision": None, "download_dir": None, "on_cpu": True}


@pytest.fixture
def apart(model_folder, empty_cache, monkeypatch):
    """The calls for a calibration in a process of its own."""
    calls = []

    def calibrate(model, **options):
        calls.append(model)
        random_profile(tiny_model("qwen3")).save(resolve.ProfileRequest(model).cache_entry().path)

    monkeypatch.setattr(resolve, "calibrate_apart", calibrate)
    return calls


@pytest.mark.parametrize(("inside", "theta", "calls"), [(True, None, 0), (False, None, 1), (True, 1e6, 1)])
def test_workers_calibrate_only_the_checkpoint_itself(model_folder, apart, inside, theta, calls):
    config = load_config(model_folder)
    config.rope_parameters |= {"rope_theta": theta} if theta else {}
    profile = profiles.prepare_profile(model_folder, config, read_settings({}), inside=inside, **_WHERE)
    assert (len(apart), list(profile.layers)) == (calls, [0, 1])
    assert resolve.ProfileRequest(model_folder).cache_entry().path.exists() == bool(calls)


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("change", [{"rope_theta": 1e3}, {"factor": 2.0}, {"factor": 8.0}], ids=str)
def test_the_checkpoints_profile_serves_only_a_slower_rope(tmp_path, empty_cache, calibrated, change):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
    request = resolve.ProfileRequest(save_tiny_model(tmp_path / "model", rope_parameters=yarn))
    if calibrated:
        random_profile(tiny_model(rope_parameters=yarn)).save(request.cache_entry().path)
    config = load_config(request.model)
    config.rope_parameters |= change
    if change == {"factor": 8.0}:
        assert (request.find(served=config) is not None) == calibrated
    else:
        with pytest.raises(OscarError, match=f"lower RoPE's {min(change)}"):
            request.find(served=config)


def test_a_cache_that_cannot_be_written_is_refused_before_the_weights_load(model_folder, empty_cache):
    empty_cache.write_text("a file")
    with pytest.raises(OscarError, match="OSCAR_KV_CACHE"):
        profiles.prepare_profile(model_folder, load_config(model_folder), read_settings({}), inside=True, **_WHERE)


def test_a_rank_on_another_machine_gets_a_copy(model_folder, tmp_path, monkeypatch):
    sent, paths = [], []

    def first(value):
        sent.append(value)
        return [value, (True, None, False)[len(sent) - 1]]

    for rank, gather in enumerate((first, lambda value: [sent.pop(0), value])):
        monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / str(rank)))
        paths.append(resolve.ProfileRequest(model_folder).cache_entry().path)
        if not rank:
            random_profile(tiny_model("qwen3")).save(paths[0])
        profiles.hand_round(resolve.ProfileRequest(model_folder), rank, gather)
    assert paths[0] != paths[1] and paths[0].read_bytes() == paths[1].read_bytes()
