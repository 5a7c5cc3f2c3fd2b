import concurrent.futures
import json

import pytest
from typer.testing import CliRunner

from oscar_kv import OscarError
from oscar_kv.cli import build_app
from tests.tiny_models import random_profile, tiny_model


def _bench(*arguments):
    return CliRunner().invoke(build_app(), ["bench", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture
def named(model_folder, tmp_path):
    random_profile(tiny_model("qwen3")).save(tmp_path / "profile")
    return [model_folder, "--profile", tmp_path / "profile"]


def test_forks_add_their_windows_and_the_file_is_no_larger_than_the_cache(named):
    row = json.loads(_bench("cache", *named, "--context", 500, "--device", "cpu", "--json"))
    assert row["fork_bytes"] == row["window_bytes"] == 8 * 320 * 2 * 2 * 2 * 32 * 4
    assert 0.9 * row["cache_bytes"] < row["file_bytes"] < row["cache_bytes"] + 10_000
    assert row["speedup"] == row["read_seconds"] / row["load_seconds"]
    assert "8 add 2,621,440 bytes" in _bench("cache", *named, "--context", 9, "--device", "cpu")


def test_generate_is_measured_with_both_caches(named, monkeypatch):
    # Threads in place of processes, which would each import PyTorch again.
    monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", lambda *_: concurrent.futures.ThreadPoolExecutor(1))
    sizes = ["--context", 1000, "--new-tokens", 3, "--device", "cpu"]
    packed, stock = json.loads(_bench("generate", "--shapes", "small", "--layers", 1, *sizes, "--json"))
    assert stock["cache_bytes"] == 1002 * 2 * 2 * 128 * 4 > 2 * packed["cache_bytes"]
    assert all(row["new_tokens"] == 3 and row["peak_process_bytes"] > 2**26 for row in (packed, stock))
    assert "stock" in _bench("generate", *named, *sizes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "Give one model"), (["--shapes", "huge"], "qwen3-8b, small"), (["model", "--layers", 2], "goes with")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(OscarError, match=message):
        _bench("generate", *arguments)
