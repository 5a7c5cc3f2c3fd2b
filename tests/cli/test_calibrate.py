import json

import pytest
import torch
from typer.testing import CliRunner

from oscar_kv import OscarError, calibrate, load_profile, models
from oscar_kv.calibration.capture import watch
from oscar_kv.calibration.run import CalibrationText
from oscar_kv.calibration.settings import Settings
from oscar_kv.cli import build_app
from oscar_kv.resolve import find_profile
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def folder(model_folder):
    return model_folder


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3")


@pytest.fixture(scope="module")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture(scope="module")
def dump(tmp_path_factory, model, tokenizer):
    root = tmp_path_factory.mktemp("dump")
    for chunk, ids in enumerate(CalibrationText(model.config, tokenizer, None, Settings("paper", 1025)), 1):

        def save(seen, chunk=chunk):
            for part, vectors in zip("qkv", (seen.queries, seen.keys, seen.values), strict=True):
                (root / f"layer_{seen.layer}" / part).mkdir(parents=True, exist_ok=True)
                torch.save(vectors.transpose(0, 1).clone(), root / f"layer_{seen.layer}" / part / f"{chunk}.pt")

        watch(model, ids, save)
    return root


def _run(*arguments):
    command = ["calibrate", *map(str, arguments), "--device", "cpu"]
    return CliRunner().invoke(build_app(), command, catch_exceptions=False)


def test_the_profile_lands_where_other_commands_look(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path))
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(300))))
    result = _run(folder, "--data", tmp_path / "text.txt", "--bits", 3, "--json")
    assert json.loads(result.stdout).items() >= {"bits_per_element": 3.0, "tokens": 1091}.items()
    assert "only 1,091 of the 8,192 tokens" in result.stderr
    assert find_profile(folder).origin == find_profile(folder, bits=3).origin and find_profile(folder).budget == 3
    assert find_profile(folder, bits=2.25) is None


@pytest.mark.parametrize("method", ["paper", "refined"])
def test_a_dump_gives_what_the_model_gives(folder, dump, model, tokenizer, tmp_path, method):
    assert "1,025 tokens" in _run(folder, "--from-dump", dump, "--method", method, "-o", tmp_path / "profile").stdout
    dumped, live = load_profile(tmp_path / "profile"), calibrate(model, tokenizer, method=method, tokens=1025)
    assert dumped.statistics.keys() == live.statistics.keys()
    for name, figure in live.statistics.items():  # `refined` also uses look-ups and the model, which a dump lacks
        torch.testing.assert_close(dumped.statistics[name], figure, atol=0, rtol=1e-4 if method == "paper" else 0.3)


@pytest.mark.parametrize(
    ("config", "message"), [({"num_key_value_heads": 4}, "head size are"), ({"num_hidden_layers": 3}, "layers 0-1")]
)
def test_the_dump_of_another_model_is_refused(dump, tmp_path, config, message):
    with pytest.raises(OscarError, match=message):
        _run(save_tiny_model(tmp_path, **config), "--from-dump", dump)


def test_mistakes_are_refused_before_the_weights_load(folder, dump, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "load_model", None)
    (short := tmp_path / "short.txt").write_text("Hello.")
    for arguments, message in [
        (["--data", short], "8 tokens"),
        (["--data", short, "-o", short], "also an input"),
        (["-o", f"{folder}/model.safetensors"], "taken for weights"),
        (["-o", tmp_path], "is a folder"),
        (["-o", short / "profile"], "not a writable folder"),
        (["--bits", 1.4], "too small"),
        (["--from-dump", dump, "--bits", 2], "needs 1-bit codes"),
        (["--tokens", 0], "at least 512"),
        (["--from-dump", dump, "--data", short], "in place of text"),
        (["--from-dump", dump, "--method", "paper", "--bits", 3], "gradients"),
    ]:
        with pytest.raises(OscarError, match=message):
            _run(folder, *arguments)
    assert short.read_text() == "Hello."


def test_an_unwritable_cache_is_found_before_the_weights_load(folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(models, "load_model", None)
    with pytest.raises(OscarError, match="Set OSCAR_KV_CACHE"):
        _run(folder)


def test_a_cached_profile_of_the_users_own_is_kept_when_it_is_replaced(folder, dump, empty_cache):
    _run(folder, "--from-dump", dump, "--method", "paper")
    (path,) = (empty_cache / "profiles").glob("*.safetensors")
    own = path.read_bytes()
    said = _run(folder, "--method", "paper", "--tokens", 512).stderr
    (kept,) = set(path.parent.glob("*.safetensors")) - {path}
    assert kept.read_bytes() == own != path.read_bytes() and str(kept) in said
