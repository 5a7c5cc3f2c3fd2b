import dataclasses
import json
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from oscar_kv import OscarError, Profile, load_profile
from oscar_kv.codec.synthetic import random_layer_codec
from oscar_kv.profile import ModelIdentity, checks, file
from tests.profile.helpers import KEY_FILE, assert_identical, write_pair


def make_profile(**changes):
    identity = ModelIdentity("a/b", "llama", 4, 4, 2, 16, {"rope_theta": 1e4}, {"embedding": [0.5, -1.0]})
    layers = {1: random_layer_codec(16, 2, bits=(4, 2)), 3: random_layer_codec(16, 2, "minmax")}
    statistics = {"layers.1.key.error": torch.tensor(0.1), "layers.3.key.eigenvalues": torch.arange(16.0)}
    return dataclasses.replace(Profile("refined", identity, layers, {"seed": 0, "tokens": 9}, statistics), **changes)


@pytest.fixture
def path(tmp_path):
    make_profile().save(path := tmp_path / "p.safetensors")
    return path


def rewrite(path, change):
    """Edit a file as another program might, checksum included."""
    with safetensors.safe_open(path, "pt") as opened:
        header = json.loads(opened.metadata()["oscar_kv"])
    del header["checksum"]
    tensors = safetensors.torch.load(path.read_bytes())
    change(header, tensors)
    file.PROFILE_FILE.write(path, header, tensors)


def test_everything_survives_a_round_trip(path):
    saved, loaded = make_profile(), load_profile(str(path))
    assert (loaded.method, loaded.identity, loaded.origin) == (saved.method, saved.identity, saved.origin)
    assert_identical(dict(loaded.statistics), saved.statistics)
    for (*ours, codec), (*theirs, expected) in zip(loaded.codecs(), saved.codecs(), strict=True):
        assert ours == theirs
        assert_identical(vars(codec), vars(expected))


def test_the_same_content_gives_the_same_bytes(path, tmp_path):
    profile = make_profile()
    backwards = {name: dict(reversed(getattr(profile, name).items())) for name in ("layers", "origin", "statistics")}
    for same in (make_profile(**backwards), load_profile(path)):
        same.save(tmp_path / "again")
        assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_the_digest_names_the_codecs_alone(path):
    profile = make_profile()
    assert profile.digest == load_profile(path).digest == make_profile(origin={}, statistics={}).digest
    key = profile.layers[3].key
    changes = {"clip": 0.5}, {"bits": 4}, {"forward": -key.forward}
    others = [dataclasses.replace(profile.layers[3], key=dataclasses.replace(key, **change)) for change in changes]
    assert len({profile.digest, *(make_profile(layers=profile.layers | {3: other}).digest for other in others)}) == 4


def test_a_loaded_profile_does_not_depend_on_its_file(path):
    loaded = load_profile(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(loaded.layers[1].key.forward, make_profile().layers[1].key.forward)


@pytest.mark.parametrize("keep", [0, 1, 8, 9, 500, -5000, -1])
def test_a_file_cut_short(path, keep):
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(OscarError, match="cut short"):
        load_profile(path)


def test_any_flipped_bit_is_noticed(path):
    content, chooser = path.read_bytes(), random.Random(0)
    header_end = 8 + int.from_bytes(content[:8], "little")
    places = [*range(12), *chooser.sample(range(header_end), 400), *chooser.sample(range(header_end, len(content)), 40)]
    for place in places:
        path.write_bytes(content[:place] + bytes([content[place] ^ 1 << chooser.randrange(8)]) + content[place + 1 :])
        with pytest.raises(OscarError, match=r"corrupted|not a profile|cut short|format version"):
            load_profile(path)


def setting(**changes):
    return lambda header, _: header["layers"]["1"]["key"].update(changes)


def tensor(name, change):
    return lambda _, tensors: tensors.update({name: change(tensors.get(name)).contiguous()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, _: h.update(version=4, layers="anything"), "format version 4.*Upgrade"),
        (lambda h, _: h["identity"].update(shapes={"0": [4, 2, 32]}), "no valid shape for layer '0'"),
        (lambda h, _: h["identity"].update(shapes={"1": [4, 2, 48, 48]}), "layers.1.key is for another head size"),
        (lambda h, _: h.update(version=0), ">= 1.*version"),
        (lambda h, _: h.update(windows=3), "`windows`.*Upgrade"),
        (lambda h, _: h.pop("method"), "missing required field `method`"),
        (lambda h, _: h.update(method="\x1b[2J"), "matching regex.*method"),
        (lambda h, _: h.update(layers={}), "length >= 1.*layers"),
        (lambda h, _: h["identity"].update(vocabulary=1), "'vocabulary'.*Upgrade"),
        (lambda h, _: h["identity"].update(layer_count=3), "no layer 3"),
        (lambda h, _: h["identity"].update(layer_count="4"), "got `str`.*layer_count"),
        (lambda h, _: h["identity"].update(kv_heads=4), "another number of KV heads"),
        (lambda h, _: h["identity"].update(head_dim=32), "another head size"),
        (lambda h, _: h["identity"].update(fingerprint={"embedding": "x"}), "fingerprint"),
        (lambda h, _: h["layers"].update({"-1": h["layers"]["1"]}), ">= 0.*layers"),
        (lambda h, _: h["layers"].update({"01": h["layers"]["1"]}), "Expected `int`.*layers"),
        (lambda h, _: h["layers"]["1"].pop("value"), "missing required field `value`"),
        (setting(dither=True), "unknown field `dither`"),
        (setting(bits="4"), "got `str`.*bits"),
        (setting(bits=[2, "4"]), "got `str`.*bits"),
        (setting(bits=[2, 4, 2]), "do not match the matrices' heads"),
        (setting(bits=5), "layers.1.key: There is no 5-bit"),
        (setting(step=float("nan")), "step"),
        (tensor("layers.1.key.bias", lambda _: torch.ones(1)), "'layers.1.key.bias'.*Upgrade"),
        (tensor("layers.2.key.mean", lambda _: torch.ones(1, 16)), "'layers.2.key.mean'"),
        (tensor("layers.1.key.mean", lambda t: t / 0), "finite"),
        (tensor("layers.1.key.mean", lambda t: t[0, 0]), "wrong shape"),
        (tensor("layers.1.key.mean", lambda t: t[:0]), "wrong shape"),
        (tensor("layers.1.key.feedback", lambda t: t[:, :8]), "wrong shape"),
        (tensor("layers.1.key.forward", lambda t: t.half()), "wrong shape or type"),
        (tensor("layers.1.value.backward", lambda t: t.mT), "backward does not undo forward"),
        (tensor("layers.1.value.backward", lambda t: t * 2), "backward does not undo forward"),
        (tensor("layers.1.value.backward", lambda t: -t), "backward does not undo forward"),
        (tensor("layers.3.key.backward", lambda t: t.mT), "backward does not undo forward"),
        (tensor("statistics.layers.3.key.eigenvalues", lambda t: t[:3]), "wrong shape"),
        (lambda _, t: t.pop("layers.1.key.feedback"), "matrices do not match"),
    ],
)
def test_unsound_content_is_refused_by_name(path, change, message):
    rewrite(path, change)
    with pytest.raises(OscarError, match=message):
        load_profile(path)


def test_a_small_gain_a_key_filter_and_new_notes_are_accepted(path):
    rewrite(path, tensor("layers.1.key.backward", lambda t: t * torch.linspace(0.1, 1, 16)))
    rewrite(path, tensor("layers.1.value.backward", lambda t: t * 1.1))
    rewrite(path, tensor("statistics.counts", lambda _: torch.tensor([3])))
    rewrite(path, lambda header, _: header["origin"].update(note="new"))
    loaded = load_profile(path)
    assert (loaded.origin["note"], loaded.statistics["counts"].tolist()) == ("new", [3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"architectures": ["LlamaForCausalLM"]}', "not a profile"),
        (safetensors.torch.save({"weight": torch.ones(2)}), "holds tensors, but is not a profile"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
    ],
    ids=["json", "weights", "lfs"],
)
def test_other_files(path, content, message):
    path.write_bytes(content)
    with pytest.raises(OscarError, match=message):
        load_profile(path)


def test_other_paths(path, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.chdir(tmp_path)
    for wrong, message in [
        (write_pair(tmp_path / "pair") / KEY_FILE, "give their folder"),
        ("absent", "No such file"),
        ("pipe", "not a regular file"),
        ("zoo", "zoo pull MODEL"),
    ]:
        with pytest.raises(OscarError, match=message):
            load_profile(wrong)
    os.truncate(path, checks.MAX_BYTES + 1)  # sparse
    with pytest.raises(OscarError, match="limit of 4 GiB"):
        load_profile(path)


def test_what_could_not_be_loaded_is_not_saved(path):
    before = path.read_bytes()
    with pytest.raises(OscarError, match=r"was not written.*finite"):
        make_profile(statistics={"layers.1.key.error": torch.tensor(torch.nan)}).save(path)
    assert path.read_bytes() == before


def test_an_interrupt_while_saving_leaves_the_old_file(path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_profile(method="paper").save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_a_file_replaced_just_before_it_is_opened(path, tmp_path, monkeypatch):
    make_profile(origin={"note": "x" * 999}).save(longer := tmp_path / "longer")
    real_open = Path.open

    def replace_then_open(self, *arguments):
        if longer.exists():
            longer.replace(path)
        return real_open(self, *arguments)

    monkeypatch.setattr(Path, "open", replace_then_open)
    assert load_profile(path).origin == {"note": "x" * 999}


def test_a_reader_among_two_writers_sees_only_whole_files(path):
    def write(profile):
        for _ in range(15):
            profile.save(path)

    profiles = [make_profile(origin={"writer": "x" * length}) for length in (1, 999)]
    writers = [threading.Thread(target=write, args=[profile]) for profile in profiles]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert load_profile(path).method == "refined"
    assert load_profile(path).origin in [profile.origin for profile in profiles]


@pytest.mark.parametrize("write", [safetensors.torch.save_file, torch.save])
def test_a_models_weights_are_never_replaced(tmp_path, write):
    write({"lm_head.weight": torch.ones(4)}, weights := tmp_path / "model.safetensors")
    before = weights.read_bytes()
    with pytest.raises(OscarError, match="would destroy it"):
        make_profile().save(weights)
    assert weights.read_bytes() == before


def test_a_damaged_profile_may_be_replaced(path):
    whole = path.read_bytes()
    for damaged in (b"", whole[:5], whole[:40], whole[:-1]):
        path.write_bytes(damaged)
        make_profile().save(path)
        assert path.read_bytes() == whole


def test_a_clip_may_be_a_numpy_number(path):
    make_profile(layers={3: make_profile().layers[3]}).with_settings(key_clip=np.float64(0.5)).save(path)
    assert load_profile(path).layers[3].key.clip == 0.5


def test_a_profile_is_checked_on_one_thread(path, monkeypatch):
    """More take minutes on a busy host. vLLM's launcher reads it in a new thread, where PyTorch sets up OpenMP anew."""
    real, threads = file._assemble, []
    monkeypatch.setattr(file, "_assemble", lambda *parts: threads.append(torch.get_num_threads()) or real(*parts))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        (reader := threading.Thread(target=load_profile, args=[path])).start()
        reader.join()
    finally:
        torch.set_num_threads(before)
    assert threads == [1]
