import dataclasses
import os
import subprocess
from pathlib import Path

import pytest
import torch

from oscar_kv import OscarCache, OscarError, calibrate, load_profile
from oscar_kv.codec import SIDES
from oscar_kv.models import cache_argument
from oscar_kv.profile.original import read_original, write_original
from oscar_kv.resolve import adapt_profile, resolve_profile
from tests.cli.helpers import run
from tests.profile.helpers import KEY_FILE, VALUE_FILE, assert_identical, rotation_states, write_pair
from tests.tiny_models import random_profile, tiny_model, tiny_tokenizer


def assert_round_trip(folder, scratch):
    run(f"profile import {folder} -o {scratch}/p.safetensors")
    run(f"profile export {scratch}/p.safetensors -o {scratch}/out")
    names = sorted(path.name for path in folder.glob("*.pt"))
    assert sorted(os.listdir(scratch / "out")) == names
    for name in names:
        assert_identical(*(torch.load(place / name, weights_only=True) for place in (scratch / "out", folder)))


def later_states():
    """Rotations for each of two KV heads that are not orthogonal, and a key mean."""
    generator, states = torch.Generator().manual_seed(1), rotation_states()
    for state, inverse in zip(states, ("q_rotation", "o_rotation"), strict=True):
        state.update(format_version=3, objective="oscar2", source_grouping="head", calibration={"model_path": "a/b"})
        for entry in state["layers"].values():
            entry["rotation"] = (0.3 * torch.randn(2, 32, 1, generator=generator)).exp() * entry["rotation"]
            entry[inverse] = entry["rotation"].inverse().mT.contiguous()
            entry["eigenvalues"] = entry["eigenvalues"].repeat(2, 1)
            if inverse == "q_rotation":
                entry["k_mean"] = torch.randn(2, 32, generator=generator)
    return states


def logit_error(model, profile, length=400):
    """Relative error of the last token's logits, with most of the history packed."""
    ids = torch.randint(3, 259, (1, length), generator=torch.Generator().manual_seed(0))
    profile = dataclasses.replace(profile, origin={})  # or rotations that are not the model's own would be refused
    cache = OscarCache(model, profile, sink=4, recent=16)
    with torch.no_grad():
        exact = model(ids).logits[0, -1]
        model(ids[:, :-1], **cache_argument(model, cache))
        packed = model(ids[:, -1:], **cache_argument(model, cache)).logits[0, -1]
    return ((packed - exact).norm() / exact.norm()).item()


def test_a_folder_loads_as_the_papers_recipe(tmp_path):
    states = rotation_states(layers=(3, 7), size=128)
    profile = load_profile(write_pair(tmp_path, states))
    assert (profile.method, profile.bits_per_element, list(profile.layers)) == ("paper", 2.25, [3, 7])
    for codec, state, clip in zip(vars(profile.layers[7]).values(), states, (0.96, 0.92), strict=True):
        assert (codec.rounding, codec.clip) == ("minmax", clip)
        assert torch.equal(codec.forward[0], state["layers"][7]["rotation"])
        assert torch.equal(codec.backward[0], state["layers"][7]["rotation"].T)


def test_two_paths_with_settings_and_ids_as_text(tmp_path):
    states = [
        state | {"layers": {str(i): e for i, e in state["layers"].items()}} for state in rotation_states(size=128)
    ]
    write_pair(tmp_path, states, ("a", "b"))
    layer = read_original(tmp_path / "a", tmp_path / "b", key_clip=1.0, value_clip=0.5, group_size=64).layers[1]
    assert (layer.key.clip, layer.value.clip, layer.key.group_size) == (1.0, 0.5, 64)


def test_import_and_export_keep_every_bit(tmp_path):
    assert_round_trip(write_pair(tmp_path / "first"), tmp_path / "a")
    assert_round_trip(
        write_pair(tmp_path / "later", later_states(), ("k_rotation.pt", "v_rotation.pt")), tmp_path / "b"
    )


def test_a_calibrated_profile_exports_in_the_originals_schema(tmp_path):
    profile = calibrate(tiny_model("gemma3"), tiny_tokenizer(), method="paper", tokens=2048)
    for path, side, objective in zip(write_original(profile, tmp_path), SIDES, ("qqt", "sst"), strict=True):
        rotation = getattr(profile.layers[1], side).forward[0]
        entry = {"layer_id": 1, "rotation": rotation, "eigenvalues": profile.statistics[f"layers.1.{side}.eigenvalues"]}
        header = {"format_version": 1, "objective": f"{objective}_r_h_pbr", "source_grouping": "layer"}
        assert path.name == f"{side[0]}_rotation_{objective}_r_h_pbr.pt"
        assert_identical(torch.load(path, weights_only=True), header | {"layers": {1: entry}})


def test_later_fields_act_as_the_original_defines_them(tmp_path):
    states = later_states()
    profile = load_profile(write_pair(tmp_path, states))
    assert (profile.identity.name, profile.identity.kv_heads) == ("a/b", 2)
    layer = profile.layers[0]
    keys, values = (state["layers"][0] for state in states)
    q, k, weights = (
        torch.randn(2, 9, n, generator=torch.Generator().manual_seed(s)) for s, n in enumerate((32, 32, 9))
    )
    stored = layer.key.dequantize(*layer.key.encode(k))
    rotated = (k - keys["k_mean"][:, None]) @ keys["rotation"]
    assert (stored - rotated).norm() < 0.5 * rotated.norm()
    theirs, ours = q @ keys["q_rotation"] @ stored.mT, q @ layer.key.restore(stored).mT
    torch.testing.assert_close(ours.softmax(-1), theirs.softmax(-1), atol=1e-4, rtol=0)
    torch.testing.assert_close(weights @ layer.value.restore(stored), weights @ stored @ values["o_rotation"].mT)


@pytest.mark.parametrize("states", [later_states(), [s | {"objective": "hadamard"} for s in rotation_states()]])
def test_only_the_papers_objective_can_be_upgraded(tmp_path, model_folder, states):
    with pytest.raises(OscarError, match="eigenvalues"):
        resolve_profile(model_folder, profile=write_pair(tmp_path, states), method="refined")


class RunsCode:
    def __reduce__(self):
        return subprocess.call, (["touch", "ran"],)


def entry(**changes):
    return lambda key, _: key["layers"][1].update(changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (entry(rotation=torch.eye(32) * 1.02), "layer 1: `rotation` is not orthogonal"),
        (entry(q_rotation=torch.eye(32)), "not undone by `q_rotation`"),
        (entry(rotation=torch.eye(32) / 0), "finite"),
        (entry(rotation=torch.eye(32).long()), "finite"),
        (entry(rotation=torch.eye(32).to_sparse()), "finite"),
        (entry(rotation=[[1.0]]), "not a tensor"),
        (entry(rotation=None), "no `rotation`"),
        (entry(rotation=torch.tensor(1.0)), r"shape \[\]"),
        (entry(rotation=torch.eye(32)[:16]), r"shape \[16, 32\]"),
        (entry(rotation=torch.eye(64), eigenvalues=None), "mix head sizes"),
        (entry(rotation=torch.eye(32).repeat(2, 1, 1), k_mean=torch.ones(3, 32)), "different numbers of KV heads"),
        (entry(eigenvalues=torch.ones(5)), r"`eigenvalues` has the shape \[5\]"),
        (entry(layer_id=0), "calls itself layer 0"),
        (entry(k_scale=torch.ones(32)), "'k_scale'"),
        (entry(o_rotation=torch.eye(32)), "'o_rotation', which is unknown for keys"),
        (lambda _, value: value["layers"][0].update(k_mean=torch.ones(32)), "'k_mean', which is unknown for values"),
        (lambda key, _: key.update(mean=torch.ones(32)), "unknown field 'mean'"),
        (lambda key, _: key.update(format_version=4), "format_version 4"),
        (lambda key, value: key.update(value), "Swap"),
        (lambda key, _: key.pop("layers"), "not a rotation file"),
        (lambda key, _: key["layers"].pop(1), "Only one of .* has layer 1"),
        (lambda key, _: key["layers"].update({"1": key["layers"][1]}), "repeated layer id '1'"),
        (lambda key, _: key["layers"].update({-1: key["layers"][1]}), "layer id -1"),
        (lambda key, _: key.update(objective=RunsCode()), "unsafe"),
    ],
)
def test_unsound_files_are_refused_by_name(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    change(*(states := rotation_states()))
    with pytest.raises(OscarError, match=message):
        load_profile(write_pair(tmp_path, states))
    assert not (tmp_path / "ran").exists()


def test_damaged_files(tmp_path):
    states = rotation_states()
    content = (write_pair(tmp_path, states) / KEY_FILE).read_bytes()
    place = content.index(states[0]["layers"][0]["eigenvalues"].numpy().tobytes())
    flipped = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
    for damaged, message in [(content[:-100], "cut short"), (b"", "cut short"), (flipped, "checksum")]:
        (tmp_path / KEY_FILE).write_bytes(damaged)
        with pytest.raises(OscarError, match=message):
            load_profile(tmp_path)


def test_finding_the_pair_in_a_folder(tmp_path):
    inner = write_pair(tmp_path / "model" / "seq1", rotation_states(seed=1), ("K_Rotation.PT", "v_rotation.pt"))
    other = load_profile(inner).layers[0].key.forward
    with pytest.raises(OscarError, match=f"Use {inner}"):
        load_profile(tmp_path)
    assert not torch.equal(load_profile(write_pair(inner)).layers[0].key.forward, other)  # the paper's names win
    (inner / VALUE_FILE).rename(inner / "v_rotation_vtv.pt")
    with pytest.raises(OscarError, match="exactly one"):
        load_profile(inner)


def test_export_refuses_what_the_original_would_misread(tmp_path):
    model = tiny_model()
    for profile, message in [(random_profile(model), "'refined'"), (random_profile(model, "minmax", bits=4), "4-bit")]:
        with pytest.raises(OscarError, match=message):
            write_original(profile, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(OscarError, match="already holds"):
        write_original(random_profile(model, "minmax"), write_pair(tmp_path / "out"))


@pytest.mark.parametrize(("states", "method"), [(None, None), (None, "refined"), (later_states(), None)])
def test_the_files_drive_a_model(tmp_path, states, method):
    model = tiny_model("qwen3")
    profile = adapt_profile(load_profile(write_pair(tmp_path, states)), model.config, method=method)
    assert profile.method == (method or "paper")
    assert 1e-3 < logit_error(model, profile) < 0.6


def test_the_authors_qwen3_4b_files(tmp_path):
    if not (folder := os.environ.get("OSCAR_KV_TEST_ROTATIONS")):
        pytest.skip("set OSCAR_KV_TEST_ROTATIONS to a folder with the Zoo's two files for Qwen3-4B-Thinking-2507")
    assert_round_trip(Path(folder), tmp_path)
    geometry = {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    model = tiny_model("qwen3", **geometry, initializer_range=0.02)
    for method in ("paper", "refined"):
        with pytest.raises(OscarError, match="for another model"):
            resolve_profile("random", profile=folder, method=method, loaded=(model, None))
        profile = adapt_profile(load_profile(folder), model.config, method=method)
        error = logit_error(model, profile, length=160)
        print(f"{method}: relative error of the logits {error:.3f}")
        assert 1e-3 < error < 0.6
