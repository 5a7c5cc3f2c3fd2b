"""Pages and sinks in host memory, and in files."""

import os
import random
import shutil
import stat
from pathlib import Path

import pytest
import torch

from oscar_kv import OscarError
from oscar_kv.attention import BlockTable, LayerSpec, Store, Windows
from oscar_kv.cache import host, stored
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.codec.synthetic import random_layer_codec
from oscar_kv.profile import ModelIdentity, load_profile

FIXTURES = Path(__file__).parent / "fixtures"


def on_host(device, *shape):
    return torch.zeros(shape, dtype=torch.uint8, pin_memory=device.type == "cuda")


def uneven_spec(windows, dtype=torch.bfloat16):
    """Layer 0 is absent, and the others differ in heads, head size and widths."""
    shapes = {1: (32, 2, (2, 2)), 3: (64, 1, (4, 2)), 4: (32, 2, ((1, 4), 2))}
    codecs = {index: random_layer_codec(size, heads, bits=bits) for index, (size, heads, bits) in shapes.items()}
    return CacheSpec({i: LayerSpec(codec, shapes[i][1], windows, dtype) for i, codec in codecs.items()}, codecs)


def check_pages(device):
    choose, pool = random.Random(0), torch.zeros(17, 32, dtype=torch.int64, device=device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "STAGING_BYTES", 3 * 256)
        pages = host.HostPages(pool, on_host(device, 12, 256))
    for _ in range(20):
        first, second, hosts = (choose.sample(range(1, count), 8) for count in (17, 17, 12))
        written = pool.random_()[first]
        pages.save(torch.tensor(first), torch.tensor(hosts))
        pool.zero_()
        pages.load(torch.tensor(second), torch.tensor(hosts))
        assert torch.equal(pool[second], written)


def check_sinks(device):
    choose, pool, files = random.Random(0), torch.zeros(6, 128, dtype=torch.uint8, device=device), {}
    sinks = host.HostSinks(pool, torch.tensor([[0, 0], [5, 2], [1, 4]], device=device).int(), on_host(device, 2, 256))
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
            assert (pool[1] == number).all() and (pool[4] == 10 * number).all()
        pool[5], pool[2] = number, 10 * number
        sinks.publish(key, 1)
    assert adopted > 20 and all((sink[0] == key[0]).all() for key, written in files.items() for sink in written)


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


@pytest.mark.parametrize(("bits", "tolerance"), [(16, 0), (8, 0.05)])
def test_a_sinks_file_is_version_1s_whatever_the_windows(bits, tolerance):
    check_sink_files(bits, tolerance, torch.device("cpu"))


def check_sink_files(bits, tolerance, device):
    spec = uneven_spec(Windows(20, 24, bits=bits))
    spec, page_bytes, first = spec.paged(spec.page_bytes), spec.page_bytes, 0
    shapes = [(layer.kv_heads, 20, side.head_dim) for layer in spec.layers.values() for side in layer.sides]
    sides = [
        torch.randn(shape, generator=torch.Generator().manual_seed(at)).bfloat16() for at, shape in enumerate(shapes)
    ]
    contents = torch.cat([side.flatten() for side in sides])
    assert contents.nbytes == stored.sink_bytes(spec)

    pages = stored.import_sink(spec, contents.view(torch.uint8).to(device), page_bytes).cpu()
    table = BlockTable(torch.zeros(1, 1), 64, torch.arange(spec.windows.pages)[None])
    for layer, keys, values in zip(spec.layers.values(), sides[::2], sides[1::2], strict=True):
        store = Store(layer, pages[:, : layer.page_bytes], pages.narrow(1, first, layer.window_bytes))
        for got, wanted in zip(store.read_windows(table, 0, torch.arange(20)), (keys, values), strict=True):
            torch.testing.assert_close(got.transpose(0, 1).float(), wanted.float(), atol=tolerance, rtol=0)
        first += layer.window_bytes
    torch.testing.assert_close(stored.export_sink(spec, pages).view(torch.bfloat16), contents, atol=tolerance, rtol=0)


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


@pytest.mark.parametrize("windows", [Windows(8, 24), Windows(8, 24, bits=8, page_size=16)], ids=str)
def test_the_namespace_is_release_1s(windows):
    """Or its files could not be adopted."""
    profile = load_profile(FIXTURES.parents[1] / "profile/fixtures/profile-v3.safetensors")
    spec = CacheSpec.of(profile, profile.identity, profile.layers, windows=windows, dtype=torch.bfloat16)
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
