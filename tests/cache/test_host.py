"""Pages and sinks in host memory, and in files."""

import os
import random
import shutil
import stat
from pathlib import Path

import pytest
import torch

from oscar_kv import OscarError
from oscar_kv.attention import LayerSpec, Windows
from oscar_kv.cache import host, stored
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.profile import ModelIdentity, load_profile
from tests.cache.test_arena import small_arena, uneven_spec

FIXTURES = Path(__file__).parent / "fixtures"


def on_host(device, *shape):
    return torch.zeros(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")


def contents(arena, page):
    place = int(arena.translate(torch.tensor(64 * page, device=arena.device))) // 64
    return [store.pool[place] for store in arena.stores.values()]


def check_pages(device):
    choose, arena = random.Random(0), small_arena(device=device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "STAGING_BYTES", 3 * (size := arena._words[0].nbytes))
        pages = host.HostPages(arena, on_host(device, 12, size))
    for round_ in range(20):
        first, second, hosts = (choose.sample(range(1, count), 8) for count in (17, 17, 12))
        written = [[part.random_(128).clone() for part in contents(arena, page)] for page in first]
        pages.save(torch.tensor(first), torch.tensor(hosts))
        arena.take(slot := 1 + round_ % 3, None)  # which moves pages
        arena.release(slot)
        arena.settle()
        pages.load(torch.tensor(second), torch.tensor(hosts))
        for page, parts in zip(second, written, strict=True):
            assert all(map(torch.equal, contents(arena, page), parts))


def check_sinks(device):
    choose, arena, files = random.Random(0), small_arena(device=device), {}
    views = arena.sinks()
    sinks = host.HostSinks(views, on_host(device, 2, arena.sink_bytes))
    sinks.write = lambda key, sink: files.setdefault(key, []).append(sink.clone())
    adopted = 0
    for _ in range(200):
        key = bytes([number := choose.randrange(1, 6)])
        if key not in sinks and key in files and choose.random() < 0.5:
            sinks.adopt(key, files[key][0], ())
            adopted += 1
        sinks.settle()
        if key in sinks:
            sinks.restore(key, 2)
            assert all((view[2] == number).all() for view in views)
        [view[1].fill_(number) for view in views]
        sinks.publish(key, 1)
    assert adopted > 20 and all((sink == key[0]).all() for key, written in files.items() for sink in written)


def test_pages_come_back_wherever_they_are_wanted():
    check_pages(torch.device("cpu"))


def test_sinks_are_written_out_and_adopted_under_their_own_keys():
    check_sinks(torch.device("cpu"))


def test_a_file_of_version_1_is_still_written_and_read(tmp_path):
    file = torch.frombuffer(bytearray((FIXTURES / "stored-v1.bin").read_bytes()), dtype=torch.uint8)
    page = torch.arange(200, dtype=torch.uint8)
    stored.write(tmp_path / "name.bin", page)
    assert (tmp_path / "name.bin").read_bytes() == (FIXTURES / "stored-v1.bin").read_bytes()
    assert torch.equal(stored.unseal("name", file), page)
    assert stored.unseal("other", file) is None
    for at in range(len(file)):
        assert stored.unseal("name", file[:at]) is None
        assert stored.unseal("name", file ^ (torch.arange(len(file)) == at)) is None


def test_every_byte_of_every_weight_is_in_the_digest(monkeypatch):
    weights = {"mlp": torch.ones(6, 5).bfloat16().T, "fp8": torch.ones(7, 3).to(torch.float8_e4m3fn)}
    weights |= {"scale": torch.tensor(0.5), "unused": torch.empty(0, 4)}
    usual = stored.digest(weights, "config")
    monkeypatch.setattr(stored, "_HASHED_BYTES", 8)
    assert stored.digest({name: weights[name].contiguous() for name in reversed(weights)}, "config") == usual
    others = {stored.digest(weights, "other"), stored.digest(weights | {"mlp": weights["mlp"].T}, "config")}
    for name, weight in weights.items():
        for at in range(weight.numel()):
            changed = weight.float().flatten().index_fill(0, torch.tensor(at), 2).view(weight.shape).to(weight.dtype)
            others.add(stored.digest(weights | {name: changed}, "config"))
    assert len(others - {usual}) == 2 + 30 + 21 + 1


def test_a_file_of_release_1_is_adopted_whole_and_only_by_its_own_format(tmp_path):
    page = torch.arange(200, dtype=torch.uint8)
    for name in ("key_oscar1-a_0_1", "key_oscar1-b_0_1", "key_oscar1-a-older_0_1"):
        stored.write(tmp_path / f"{name}.bin", page)
    shutil.copy(FIXTURES / "stored-v1.bin", tmp_path / "renamed_oscar1-a_0_1.bin")
    before, new = {path.stem for path in tmp_path.iterdir()}, "key_oscar1-a-new_0_1"
    assert stored.adopt(tmp_path, "oscar1-a-new") == 1
    assert {path.stem for path in tmp_path.iterdir()} ^ before == {"key_oscar1-a_0_1", new}
    file = torch.frombuffer(bytearray((path := tmp_path / f"{new}.bin").read_bytes()), dtype=torch.uint8)
    assert torch.equal(stored.unseal(new, file), page) and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_default_folder_is_the_users_own(empty_cache):
    (folder := empty_cache / f"pages-{os.getuid()}").mkdir(0o755, parents=True)
    assert stored.open_folder(None) == folder and stat.S_IMODE(folder.stat().st_mode) == 0o700
    (folder / "file").touch()
    with pytest.raises(OscarError, match="Change --file-storage-path"):
        stored.open_folder(str(folder / "file"))


def test_the_namespace_is_release_1s():
    """Or its files could not be adopted."""
    profile = load_profile(FIXTURES.parents[1] / "profile/fixtures/profile-v3.safetensors")
    spec = CacheSpec.of(profile, profile.identity, profile.layers, windows=Windows(8, 24), dtype=torch.bfloat16)
    assert stored.namespace(spec, profile.identity, page=64) == "oscar1-d2dfe45479ab76cd533b39f310ce94eb"


def test_whatever_changes_the_bytes_changes_the_namespace(monkeypatch):
    spec, model = uneven_spec(Windows(8, 24)), ModelIdentity("here", fingerprint={"embedding": [1.0]})
    usual = stored.namespace(spec, model, page=64)
    assert usual == stored.namespace(uneven_spec(Windows(8, 24)), ModelIdentity(**vars(model) | {"name": "x"}), page=64)
    codecs = {**spec.codecs, 1: spec.codecs[1].with_folded_values()}
    layers = {i: LayerSpec(codecs[i], one.kv_heads, one.windows, one.dtype) for i, one in spec.layers.items()}
    specs = [CacheSpec(layers, codecs), uneven_spec(Windows(4, 24)), spec.with_folded_values()]
    others = [stored.namespace(other, model, page=64) for other in (*specs, spec.with_dtype(1, torch.float32))]
    others += [stored.namespace(spec, ModelIdentity(fingerprint={"embedding": [1.001]}), page=64)]
    others += [stored.namespace(spec, ModelIdentity(**vars(model) | {"rope": {"factor": 4.0}}), page=64)]
    others += [stored.namespace(spec, model, page=128)]
    for version in ("oscar_kv.cache.spec.VERSION", "oscar_kv.cache.stored.VERSION"):
        monkeypatch.setattr(version, 1000)
        others.append(stored.namespace(spec, model, page=64))
    assert len({usual, *others}) == 10
