"""The original's files name no model, so whether they fit one is measured."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from oscar_kv import OscarCache, OscarError, calibrate, load_profile
from oscar_kv.calibration.rotation_check import require_matching_weights
from oscar_kv.cli import build_app
from oscar_kv.codec.rotation import hadamard
from oscar_kv.models import load_model
from oscar_kv.profile.original import write_original
from oscar_kv.resolve import resolve_profile
from oscar_kv.serving import start
from oscar_kv.serving.weights import Attention, identify
from tests.profile.helpers import rotation_states, write_pair
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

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


def _value_weights(model):
    return {index: layer.self_attn.v_proj.weight.detach() for index, layer in enumerate(model.model.layers)}


def test_a_rank_without_readable_weights_judges_by_the_others(folder, capsys):
    profile, sent, weights = load_profile(folder), [], _value_weights(tiny_model(seed=1, **_SIZES))
    for own, gather in ((weights, lambda part: sent.append(part) or sent), ({}, lambda part: [part, *sent])):
        with pytest.raises(OscarError, match="another model"):
            require_matching_weights(profile, "tiny", profile.layers, own, gather)
    require_matching_weights(profile, "tiny", profile.layers, {})
    assert "cannot be read" in capsys.readouterr().err
    named = dataclasses.replace(profile, identity=dataclasses.replace(profile.identity, name="org/Tiny"))
    require_matching_weights(named, "/models/tiny", named.layers, {})
    with pytest.raises(OscarError, match="for org/Tiny"):
        require_matching_weights(named, "other", named.layers, {})


def _for_each_head(folder, objective, stretch):
    """As the authors fit them: each head's axes, in descending order, and a Hadamard matrix."""
    states = rotation_states(range(8), 64)
    for index, weight in _value_weights(tiny_model(**_SIZES)).items():
        values = weight.unflatten(0, (-1, 64)) @ torch.randn(weight.shape[1], 256)
        rotation = torch.linalg.eigh(values @ values.mT)[1].flip(-1) @ hadamard(64).float()
        states[1]["layers"][index] = {"rotation": rotation * stretch, "o_rotation": rotation / stretch}
    return write_pair(folder, [state | {"objective": objective} for state in states])


@pytest.mark.parametrize(("objective", "stretch"), [("cov_eig_hadamard_perhead", 1), ("new", torch.linspace(1, 2, 64))])
def test_rotations_for_each_head_are_measured_on_any_number_of_ranks(tmp_path, monkeypatch, objective, stretch):
    monkeypatch.setenv("OSCAR_KV_PROFILE", str(_for_each_head(tmp_path, objective, stretch)))
    for use in (OscarCache, _start_server, functools.partial(_start_server, rank=1, ranks=2)):
        use(tiny_model(**_SIZES), profile := load_profile(tmp_path))
        with pytest.raises(OscarError, match="Use this model's own files"):
            use(tiny_model(seed=1, **_SIZES), profile)


def test_rotations_that_show_no_fit_need_the_models_name_unless_they_are_fixed(tmp_path):
    model = load_model(name := save_tiny_model(tmp_path / "model", **_SIZES))[0]
    states = [state | {"objective": "learned"} for state in rotation_states(range(8), 64)]
    with pytest.raises(OscarError, match="profile import"):
        OscarCache(model, load_profile(pair := write_pair(tmp_path / "pair", states)))
    command = ["profile", "import", str(pair), "--model", name, "-o", str(tmp_path / "named")]
    CliRunner().invoke(build_app(), command, catch_exceptions=False)
    OscarCache(model, load_profile(tmp_path / "named"))
    fixed = {"objective": "hadamard", "layers": {index: {"rotation": hadamard(64)} for index in range(8)}}
    OscarCache(model, load_profile(write_pair(pair, [fixed, fixed])))


def _start_server(model, profile, rank=0, ranks=1):
    blocks = {index: layer.self_attn for index, layer in enumerate(model.model.layers)}
    halves = {i: [side.weight.chunk(ranks)[rank] for side in (each.k_proj, each.v_proj)] for i, each in blocks.items()}
    layers = {index: Attention(4, None, *pair, None, None) for index, pair in halves.items()}
    loaded = {"config": model.config, "identity": identify(model.config, None, layers), "dtype": model.dtype}
    loaded |= {"rank": rank, "ranks": ranks, "gather": lambda own: [own]}
    start.rank_spec(SimpleNamespace(model="tiny", revision=None, layers=layers, decode_len=1, **loaded))


@pytest.mark.parametrize("use", [OscarCache, _start_server])
def test_every_engine_measures_them(folder, monkeypatch, use):
    monkeypatch.setenv("OSCAR_KV_PROFILE", str(folder))
    use(tiny_model(**_SIZES), profile := load_profile(folder))
    with pytest.raises(OscarError, match="rotations are for another model"):
        use(tiny_model(seed=1, **_SIZES), profile)
