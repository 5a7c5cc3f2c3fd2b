import base64
import dataclasses
import json
import re
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from oscar_eval.fidelity import measure
from oscar_eval.fidelity.candidates import requests
from oscar_eval.fidelity.figures import Estimate
from oscar_eval.fidelity.lengths import RecallChange, at_length
from oscar_kv import OscarError, calibrate, defaults, models
from oscar_kv.cli import build_app
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

_SMALL_WINDOWS = ["--device", "cpu", "--sink", 4, "--recent", 16]
_QUICK = [*_SMALL_WINDOWS, "--context", 256]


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
    assert ours["lengths"] == [] and "no room" in report["lengths_left_out"] in failed.stderr


def test_the_windows_have_a_servers_bits_unless_others_are_asked_for(folder):
    arguments = [folder, *_QUICK, "--profile", folder / "refined", "--method", "naive", "--no-far", "--sequences", 1]
    (ours, naive), (wide, same) = (
        json.loads(_run(*arguments, "--json", *more).stdout)["results"] for more in ([], ["--window-bits", 16])
    )
    assert (ours["window_bits"], wide["window_bits"], naive["window_bits"]) == (8, 16, 16) and naive == same
    assert ours["near"]["kl"] != wide["near"]["kl"]
    assert ours["bits_per_element_with_windows"] < wide["bits_per_element_with_windows"]


def test_lengths_are_reported_and_gated(folder):
    arguments = [folder, *_SMALL_WINDOWS, "--method", "naive", "--json"]
    result = _run(*arguments, "--method", "fp8", "--context", "2k,1K", "--sequences", 0, "--max-kl", 1e-4)
    report = json.loads(result.stdout)
    naive, fp8 = report["results"]
    assert (result.exit_code, report["scored_tokens"], naive["near"], naive["layers"]) == (3, 0, None, [])
    assert (fp8["bits_per_element"], fp8["sink"], fp8["recent"], naive["recent"]) == (8, 0, 0, 16)
    assert [found["context"] for found in fp8["lengths"]] == [1024, 2048]
    assert all(found["against_first"]["text_kl"]["interval"][1] < 0 for found in fp8["lengths"])


def test_the_gate_covers_a_length_however_it_is_written(folder, monkeypatch):
    harmful = {"text_kl": Estimate(9.0, None), "recall_change": RecallChange(1, 0, Estimate(-25.0, (-30, -20)))}
    monkeypatch.setattr(measure, "at_length", lambda *given: dataclasses.replace(at_length(*given), **harmful))
    arguments = [folder, *_SMALL_WINDOWS, "--method", "fp8", "--no-far", "--sequences", 1, "--max-kl", 1, "--context"]
    assert _run(*arguments, 1024).exit_code == 3
    failed = _run(*arguments, "1K", "--max-recall-loss", 5, "--questions", 1)
    assert failed.exit_code == 3 and "Failed: the highest mean KL is 9 (fp8, 1,024 tokens)" in failed.stderr
    assert "Failed: the loss of recall is 25.0 points [20.0, 30.0]" in failed.stderr


def test_examples_stay_text(folder, tmp_path):
    (text := tmp_path / "text.txt").write_text("".join(f"<b>{index}[red]\x1b\u202e " for index in range(200)))
    arguments = ["--context", "1K", "--sequences", 0, "--text", text, "--method", "naive", "--method", "fp8"]
    arguments += ["--max-recall-loss", 2, "--questions", 13]
    result = _run(folder, *_SMALL_WINDOWS, *arguments, "--report", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert result.exit_code == 4 and "Undecided: the exact cache answers only 0 of 15" in result.stderr
    for shown in (" ".join(result.stdout.split()), page):
        assert all(
            words in shown
            for words in ("fp8 has no exact windows", "Each method less naive", "Only these kinds", r"\u202e")
        )
        assert shown.replace("\n", "").isprintable()
    assert "&lt;b&gt;" in page and "<b>" not in page and page.count("<img") == 1


def test_the_page_is_self_contained_and_names_stay_text(folder, tmp_path):
    name = "<b>[red]$x_$\x1b[2J"
    (tmp_path / f"{name}.txt").write_text(" ".join(map(str, range(200))))
    (tmp_path / name).write_bytes((folder / "refined").read_bytes())
    profiles = ["--profile", tmp_path / name, "--profile", folder / "refined"]
    result = _run(folder, *_QUICK, *profiles, "--text", tmp_path / f"{name}.txt", "--report", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "at 8 bits for refined" in page
    assert r"<b>[red]$x_$\x1b[2J.txt" in result.stdout and "\x1b" not in result.stdout + page
    assert "&lt;b&gt;[red]" in page and not re.search("<b>|<script|<link|https?:", page)
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    assert len(images) == page.count("src=") == 2
    assert all(ElementTree.fromstring(base64.b64decode(image)).tag.endswith("svg") for image in images)
    assert all(b"refined (refined)" in base64.b64decode(image) for image in images)  # the legends tell the two apart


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
        assert requests(str(folder), sources, methods) == [(*each, None) for each in expected]


def test_bits_give_a_curve(folder, empty_cache, monkeypatch):
    monkeypatch.setattr(defaults, "TOKENS", 512)
    arguments = ["--bits", 4, "--bits", 1.5, "--method", "fp8", "--no-far", "--sequences", 1, "--json", "--max-kl", 0]
    result = _run(folder, *_QUICK, *arguments)
    narrow, wide, fp8 = json.loads(result.stdout)["results"]
    assert [found["bits_per_element"] for found in (narrow, wide, fp8)] == [1.5, 4, 8]
    assert narrow["near"]["kl"] > 2 * wide["near"]["kl"] and "(refined (1.5), near)" in result.stderr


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
        (["--window-bits", 4], "8 or 16"),
        (["--bits", 3, "--profile", folder / "refined"], "its own bits"),
        (["--bits", 3, "--method", "paper"], "not paper"),
        (["--method", "best"], "no method"),
        (["--profile", short], "short.txt"),
        (["--max-kl", "inf"], "finite"),
        (["--max-recall-loss", "inf"], "finite"),
        (["--context", "4K,"], "no list of whole numbers"),
        (["--context", "0"], "no list of whole numbers"),
        (["--context", "4K,32K"], "takes 8,192 tokens"),
        (["--context", "4K,4100"], "too close"),
        (["--context", "2K,4K", "--text", short, "--recent", 8], "more --text"),
        (["--context", 600, "--sequences", 0], "no room"),
        (["--context", 600, "--max-recall-loss", 5], "no room"),
    ]:
        with pytest.raises(OscarError, match=message):
            _run(folder, *arguments)


@pytest.mark.slow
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
