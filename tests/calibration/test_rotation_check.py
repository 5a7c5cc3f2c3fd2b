"""The original's files name no model, so whether they fit one is measured."""

from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from oscar_kv import OscarCache, OscarError, calibrate, load_profile
from oscar_kv.calibration.rotation_check import needs_check, require_matching_weights
from oscar_kv.cli import build_app
from oscar_kv.profile.original import write_original
from oscar_kv.resolve import resolve_profile
from oscar_kv.serving import start
from oscar_kv.serving.weights import Attention, identify
from tests.profile.helpers import rotation_states, write_pair
from tests.tiny_models import tiny_model, tiny_tokenizer

_SIZES = {"num_hidden_layers": 8, "head_dim": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    profile = calibrate(tiny_model(**_SIZES), tiny_tokenizer(), method="paper", tokens=512)
    return write_original(profile, tmp_path_factory.mktemp("zoo") / "tiny")[0].parent


@pytest.mark.parametrize(("from_zoo", "method"), [(False, None), (False, "refined"), (True, None)])
def test_rotations_serve_their_model_and_no_other_of_its_shape(folder, empty_cache, from_zoo, method):
    CliRunner().invoke(build_app(), ["zoo", "pull", "tiny", "--from", str(folder)], catch_exceptions=False)
    asked = {"profile": "zoo" if from_zoo else folder, "method": method}
    assert resolve_profile("tiny", **asked, loaded=(tiny_model(**_SIZES), None)).method == (method or "paper")
    with pytest.raises(OscarError, match="rotations are for another model"):
        resolve_profile("tiny", **asked, loaded=(tiny_model(seed=1, **_SIZES), None))


def test_a_rank_without_readable_weights_judges_by_the_others(folder, capsys):
    profile, sent = load_profile(folder), []
    layers = tiny_model(seed=1, **_SIZES).model.layers
    weights = {index: layer.self_attn.v_proj.weight for index, layer in enumerate(layers)}
    for own, gather in ((weights, lambda part: sent.append(part) or sent), ({}, lambda part: [part, *sent])):
        with pytest.raises(OscarError, match="another model"):
            require_matching_weights(profile, own, gather)
    require_matching_weights(profile, {})
    assert "cannot be read" in capsys.readouterr().err


def test_rotations_of_another_form_are_not_judged(tmp_path):
    states = [state | {"objective": "hadamard"} for state in rotation_states()]
    assert not needs_check(load_profile(write_pair(tmp_path, states)))


def _start_server(model, profile):
    blocks = {index: layer.self_attn for index, layer in enumerate(model.model.layers)}
    layers = {i: Attention(4, None, each.k_proj.weight, each.v_proj.weight, None, None) for i, each in blocks.items()}
    loaded = {"config": model.config, "identity": identify(model.config, None, layers), "dtype": model.dtype}
    start.rank_specs(
        SimpleNamespace(model="tiny", layers=layers, ranks=1, decode_len=1, gather=lambda x: [x], **loaded)
    )


@pytest.mark.parametrize("use", [OscarCache, _start_server])
def test_every_engine_measures_them(folder, monkeypatch, use):
    monkeypatch.setenv("OSCAR_KV_PROFILE", str(folder))
    use(tiny_model(**_SIZES), profile := load_profile(folder))
    with pytest.raises(OscarError, match="rotations are for another model"):
        use(tiny_model(seed=1, **_SIZES), profile)
