"""The commands one after another, as a user runs them, on each path."""

import json

import pytest
from typer.testing import CliRunner

from oscar_kv.cli import build_app
from tests.tiny_models import save_tiny_model


def run(*arguments):
    result = CliRunner().invoke(build_app(), [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(params=[("cpu", "cpu"), pytest.param(("auto", "fused"), marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def setting(request, tmp_path):
    device, path = request.param
    model = save_tiny_model(tmp_path / "model", "qwen3", head_dim=128, max_position_embeddings=32768)
    return model, ["--device", device, "--dtype", "bfloat16"], path


def test_generate_calibrates_and_packs(setting):
    model, flags, path = setting
    result = run("generate", model, "--prompt", "The lamp turns. " * 200, "--max-new-tokens", 8, *flags)
    assert (result["attention"], result["history_bits_per_element"]) == (path, 2.125)
    assert result["cache_bytes"] < result["bf16_bytes"] / 3


def test_more_bits_diverge_less(setting, tmp_path):
    model, flags, path = setting
    recipes = {"two": [], "mixed": ["--bits", 3.625], "paper": ["--method", "paper", "--fit-clips"]}
    for name, recipe in recipes.items():
        run("calibrate", model, "--tokens", 1024, *recipe, "-o", tmp_path / f"{name}.safetensors", *flags)
    profiles = [f"--profile={tmp_path / name}.safetensors" for name in recipes]
    report = run("check", model, *profiles, "--method", "turboquant", "--context", 768, "--sequences", 1, *flags)
    two, mixed, *_ = results = report["results"]
    assert [result["bits_per_element"] for result in results] == [2.125, 3.625, 2.25, 3.125]
    assert [result["attention"] for result in results] == [path, path, path, "torch"]
    assert 0 < mixed["near"]["kl"] < two["near"]["kl"]
