import base64
import json
import re
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from oscar_kv import OscarError, calibrate, models
from oscar_kv.cli import build_app
from oscar_kv.evaluation.fidelity.candidates import requests
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

_QUICK = ["--device", "cpu", "--context", 256, "--sink", 4, "--recent", 16]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder)
    for method in ("refined", "paper"):
        calibrate(tiny_model(), tiny_tokenizer(), method=method, tokens=1024).save(folder / method)
    return folder


def _run(*arguments):
    return CliRunner().invoke(build_app(), ["check", *map(str, arguments)], catch_exceptions=False)


def test_json_has_every_figure_and_the_gate_sets_the_status(folder):
    arguments = [folder, *_QUICK, "--profile", folder / "refined", "--method", "saw-int4", "--json", "--max-kl"]
    passed = _run(*arguments, 1)
    report = json.loads(passed.stdout)
    assert (passed.exit_code, report["passed"], report["scored_tokens"]) == (0, True, 3 * 128)
    ours, four_bits = report["results"]
    assert (ours["method"], ours["bits_per_element"], four_bits["bits_per_element"]) == ("refined", 2.5, 5)
    assert [layer["layer"] for layer in ours["layers"]] == [0, 1]
    for figures in (ours["near"], ours["far"]):
        assert list(figures["kl_by_text"]) == ["prose", "code", "mathematics"]
        for name in ("kl", "kl_p99", "top_token_agreement", "perplexity", "perplexity_ratio"):
            assert figures[f"{name}_interval"][0] <= figures[name] <= figures[f"{name}_interval"][1]
    failed = _run(*arguments, (ours["near"]["kl"] + ours["far"]["kl"]) / 2)  # near or far alone is enough
    assert (failed.exit_code, json.loads(failed.stdout)["results"]) == (3, report["results"])
    assert "Failed" in failed.stderr


def test_the_page_is_self_contained_and_names_stay_text(folder, tmp_path):
    name = "<b>[red]$x_$\x1b[2J"
    (tmp_path / f"{name}.txt").write_text(" ".join(map(str, range(200))))
    (tmp_path / name).write_bytes((folder / "refined").read_bytes())
    profiles = ["--profile", tmp_path / name, "--profile", folder / "refined"]
    result = _run(folder, *_QUICK, *profiles, "--text", tmp_path / f"{name}.txt", "--report", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert r"<b>[red]$x_$\x1b[2J.txt" in result.stdout and "\x1b" not in result.stdout + page
    assert "&lt;b&gt;[red]" in page and not re.search("<b>|<script|<link|https?:", page)
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    assert len(images) == page.count("src=") == 2
    assert all(ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg") for image in images)


def test_profiles_and_methods_combine(folder):
    ours, paper = str(folder / "refined"), str(folder / "paper")
    for sources, methods, expected in [
        ([], [], [(None, None)]),
        ([], ["Paper", "naive", "paper"], [(None, "paper"), (None, "naive")]),
        ([ours], ["refined", "paper"], [(ours, "refined"), (None, "paper")]),
        ([paper], [], [(paper, "paper")]),
        ([paper], ["refined"], [(paper, "refined")]),
        ([paper], ["refined", "paper"], [(paper, "paper"), (paper, "refined")]),
    ]:
        assert requests(str(folder), sources, methods) == expected


def test_mistakes_are_refused_before_the_weights_load(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "load_model", None)
    (short := tmp_path / "short.txt").write_text("x" * 400)
    for arguments, message in [
        (["--text", short], "at least 448 tokens"),
        (["--text", short, "--recent", 8, "--context", 1000], "longer --text"),
        (["--text", short, "--report", short], "also an input"),
        (["--text", tmp_path / "missing.txt"], "missing.txt"),
        (["--context", 9000], "takes 8,192 tokens"),
        (["--recent", 4000], "too little to measure"),
        (["--method", "best"], "no method"),
        (["--profile", short], "short.txt"),
        (["--max-kl", "inf"], "finite"),
    ]:
        with pytest.raises(OscarError, match=message):
            _run(folder, *arguments)


@pytest.mark.model
def test_the_default_keeps_its_headline_on_a_real_model():
    """Default calibration, on the built-in texts. Each layer's error must also stay level with calibration's."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = _run(name, "--method", "refined", "--method", "paper", "--context", 1280, "--json")
    ours, paper = json.loads(result.stdout)["results"]
    assert ours["bits_per_element"] == 2.25
    for where in ("near", "far"):
        assert ours[where]["kl"] < min(0.015, paper[where]["kl"] / 6)
    for side in ("key", "value"):
        assert all(0.7 < layer[f"{side}_error"] / layer[f"calibrated_{side}_error"] < 1.4 for layer in ours["layers"])
