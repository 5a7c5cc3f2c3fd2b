import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import typer

from oscar_eval.cli.exits import interruptible
from oscar_eval.tasks.folder import OpenRun
from oscar_eval.tasks.sandbox import Limits, Sandbox
from tests.evaluation.tasks.helpers import (
    HUMANEVAL_ROW,
    completion,
    events,
    gpqa_rows,
    prompt_of,
    question_number,
    right_choice,
    saved,
    serving,
    untimed,
    wait_until,
)

VERSION_1 = Path(__file__).with_name("fixtures") / "run-v1"


class Model:
    """Right or wrong by the request's seed. It holds back the questions from `stall_from` on."""

    def __init__(self):
        self.asked, self.stall_from, self.release = [], None, threading.Event()

    def __call__(self, _, body, __):
        self.asked.append(question_number(body))
        if self.stall_from is not None and question_number(body) >= self.stall_from:
            self.release.wait(120)
        return completion(right_choice(body) if body["seed"] % 3 else "No idea.")


@pytest.fixture
def model(tmp_path):
    with serving(model := Model()) as url:
        model.command = ["gpqa", "--model", "m", "--base-url", url, "--data", str(saved(tmp_path, gpqa_rows(12)))]
        yield model
        model.release.set()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_resumes_to_the_same_result(run_eval, model, tmp_path, how):
    whole = run_eval(*model.command, "-o", "whole").report
    assert 0 < whole["results"][0]["score"]["mean"] < 100
    model.stall_from, log = 5, tmp_path / "cut" / "results.jsonl"
    with subprocess.Popen([sys.executable, "-m", "oscar_kv", "eval", *model.command, "-o", "cut"]) as process:
        wait_until(lambda: log.exists() and log.read_text().count("\n") == 5 and len(model.asked) == 24)
        process.send_signal(how)
    assert process.returncode == (130 if how == signal.SIGTERM else -how)
    assert "PARTIAL" in run_eval("--show", "cut", as_json=False).stdout
    with log.open("a") as file:
        file.write('{"event": "reply", "task": "gpq')
    model.asked, model.stall_from = [], None
    resumed = run_eval(*model.command, "-o", "cut").report
    assert untimed(resumed) == untimed(whole) and resumed["speed"][0]["tokens"] == 12 * 20
    assert sorted(model.asked) == list(range(5, 12))
    assert run_eval("--show", "cut").report == resumed == json.loads((tmp_path / "cut" / "report.json").read_text())


def test_a_signal_that_lands_in_a_finalizer_still_ends_the_run():
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(typer.Exit), interruptible():
        Finalized()
        time.sleep(30)


def test_the_default_folder_follows_the_settings(run_eval, model, tmp_path):
    first = run_eval(*model.command).report
    assert run_eval(*model.command, "--concurrency", 2).report == first and len(model.asked) == 12
    assert run_eval(*model.command, "--seeds", 2).report["results"][0]["graded"] == len(model.asked) == 24
    assert run_eval(*model.command, "--top-k", 5).report["results"][0]["graded"] == 12
    assert len(list(tmp_path.glob("oscar-eval/m-*"))) == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--temperature", "0.5"], "temperature was 1.0 and is now 0.5"),
        (["--max-tokens", "9"], "max_tokens"),
        (["--limit", "3"], "problem_count"),
        (["--model", "other"], "model"),
        (["--recent", "8"], "recent"),
        ([], "data_digest"),
    ],
)
def test_different_settings_never_mix(run_eval, model, tmp_path, change, named):
    run_eval(*model.command, "-o", "run")
    before = {file: file.read_bytes() for file in (tmp_path / "run").glob("r*")}
    if not change:
        saved(tmp_path, [row | {"Incorrect Answer 2": "edited"} for row in gpqa_rows(12)])
    assert named in run_eval(*model.command, "-o", "run", *change).error
    assert {file: file.read_bytes() for file in before} == before


def test_servers_are_compared_in_one_folder_under_their_own_names(run_eval, model):
    base = run_eval(*model.command, "--method", "bf16", "-o", "run").report["results"][0]["score"]["mean"]
    with serving(lambda _, body, __: completion(right_choice(body))) as url:
        other = [*model.command, "-o", "run", "--base-url", url]
        assert "base_url was" in run_eval(*other, "--method", "bf16").error
        row = run_eval(*other, "--method", "canary").report["results"][1]
    assert (row["method"], row["pairs"]) == ("canary", 12)
    assert row["difference"]["mean"] == pytest.approx(100 - base)


def test_an_attempt_without_replies_binds_nothing(run_eval, model):
    with serving(lambda *_: (404, b"", {})) as url:
        assert run_eval(*model.command, "-o", "run", "--base-url", url, "--model", "typo", "--method", "x").error
    report = run_eval(*model.command, "-o", "run").report
    assert report["complete"] and list(report["methods"]) == ["served"]


def test_a_runaway_program_costs_only_its_own_problem(run_eval, sandbox, tmp_path, monkeypatch):
    bodies = ["while True: pass", "return bytearray(2**40)", "while True: print('x' * 999)", "return x**0.5 / 2"]
    rows = [HUMANEVAL_ROW | {"task_id": n, "prompt": f"# question {n}\n{HUMANEVAL_ROW['prompt']}"} for n in range(4)]
    quick = dataclasses.replace(sandbox, limits=Limits(cpu_seconds=1))
    monkeypatch.setattr(Sandbox, "find", lambda **_: quick)
    with serving(lambda _, body, __: completion(bodies[question_number(body)] * ("root" in prompt_of(body)))) as url:
        result = run_eval("humaneval", "--model", "m", "--base-url", url, "--data", saved(tmp_path, rows), "-o", "run")
    details = {event["problem"]: event["detail"] for event in events(tmp_path / "run", "verdict")}
    assert details == {"0": "time limit", "1": "memory limit", "2": "output limit", "3": ""}
    assert result.report["complete"] and result.report["results"][0]["score"]["mean"] == 25


def test_a_missing_sandbox_stops_the_run_before_any_request(run_eval, model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "--allow-unsandboxed" in run_eval("humaneval", *model.command[1:]).error and not model.asked


def test_folders_that_cannot_be_used(run_eval, model, tmp_path):
    with OpenRun.locked(tmp_path / "busy"):
        assert "Another process" in run_eval(*model.command, "-o", "busy").error
    assert "holds other files" in run_eval(*model.command, "-o", tmp_path).error
    assert "Cannot write" in run_eval(*model.command, "-o", "data.jsonl").error
    assert "Cannot read" in run_eval("--show", "nowhere").error
    manifest = shutil.copytree(VERSION_1, tmp_path / "copy") / "run.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 99'))
    assert "Upgrade" in run_eval("--show", "copy").error
    manifest.write_text(manifest.read_text()[:50])
    assert "damaged" in run_eval(*model.command, "-o", "copy").error and not model.asked


def test_a_run_of_format_1_opens_and_resumes(run_eval, tmp_path):
    stored = run_eval("--show", VERSION_1).report
    assert [(row["method"], row["graded"], row["failed"]) for row in stored["results"]] == [("bf16", 3, 1)]
    assert stored["results"][0]["score"]["mean"] == pytest.approx(200 / 3)
    manifest = shutil.copytree(VERSION_1, tmp_path / "copy") / "run.json"
    with serving(model := Model()) as url:
        manifest.write_text(manifest.read_text().replace("http://127.0.0.1:8000", url))
        arguments = ("--base-url", url, "--data", saved(tmp_path, gpqa_rows(4)), "--method", "bf16", "-o", "copy")
        assert run_eval("gpqa", "--model", "m", *arguments).report["complete"]
    assert model.asked == [3]
    assert not any(file.stat().st_mode & 0o077 for file in (tmp_path / "copy").glob("r*"))


def test_a_run_of_format_2_opens_with_its_speed(run_eval):
    stored = run_eval("--show", VERSION_1.with_name("run-v2")).report
    assert stored["results"][0]["score"]["mean"] == 50
    assert [stored["speed"][0][name] for name in ("tokens", "seconds")] == [40, 2.5]


def test_a_run_of_format_3_opens_with_its_windows_bits(run_eval):
    stored = run_eval("--show", VERSION_1.with_name("run-v3")).report
    assert stored["results"][0]["score"]["mean"] == 50 and stored["methods"]["refined"]["window_bits"] == 8


def test_a_resumed_run_grades_old_replies_again_for_every_method(run_eval, tmp_path):
    log = shutil.copytree(VERSION_1, tmp_path / "copy") / "results.jsonl"
    log.write_text(log.read_text().replace("Answer: D", "Answer: D. No, it is \\\\boxed{A}"))
    assert run_eval("--show", "copy").report["results"][0]["score"]["mean"] == pytest.approx(200 / 3)
    with serving(Model()) as url:
        arguments = ("--base-url", url, "--data", saved(tmp_path, gpqa_rows(4)), "--method", "canary", "-o", "copy")
        report = run_eval("gpqa", "--model", "m", *arguments).report
    assert report["results"][0]["score"]["mean"] == pytest.approx(100 / 3) and report["results"][1]["pairs"] == 3
    assert run_eval("--show", "copy").report == report


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mmlu"], "no task 'mmlu'"),
        (["aime25"], "TASK=FILE"),
        (["--data", "niah=x"], "not asked for"),
        (["--seeds", "0"], "--seeds 0 is out of range"),
        (["--temperature", "nan"], "out of range"),
        (["--method", "a", "--method", "b"], "one cache"),
        (["--method", "../up"], "short name"),
        (["--lengths", "4K"], "only for the tasks niah and lookups"),
        (["--profile", "zoo"], "--profile is only for"),
        (["--sglang-args", "--tp 2"], "only for --engine sglang"),
        (["--dtype", "float16"], "only for --engine transformers"),
        (["--base-url", "nonsense"], "Cannot use this --base-url"),
        (["--show", "x"], "runs nothing"),
    ],
)
def test_a_wrong_command_is_refused_before_anything_is_written(run_eval, model, tmp_path, arguments, cause):
    assert cause in run_eval(*model.command, *arguments).error
    assert not model.asked and not (tmp_path / "oscar-eval").exists()


def test_replies_are_collected_on_a_bare_machine_and_graded_on_another(run_eval, tmp_path, monkeypatch):
    sums = saved(tmp_path, [{"problem": f"{n} + 0?", "answer": n} for n in (1, 2, 3)], "sums.jsonl")
    data = ["--data", f"math500={sums}", "--data", f"humaneval={saved(tmp_path, [HUMANEVAL_ROW])}"]
    limits = set()

    def respond(_, body, __):
        limits.add((is_code := "root" in prompt_of(body), body["max_tokens"]))
        return completion("return x**0.5 / 2" if is_code else "\\boxed{1}")

    with serving(respond) as url, monkeypatch.context() as bare:
        bare.setenv("PATH", str(tmp_path))
        for package in ("math_verify", "matplotlib", "pyarrow"):
            bare.setitem(sys.modules, package, None)
        command = ["--model", "m", "--base-url", url, "--limit", 2, "--max-tokens", 7, "-o", "run"]
        assert "pip install math-verify`, or pass --no-grade" in run_eval("math500", *command, *data[:2]).error
        result = run_eval("math500", "humaneval", *command, *data, "--max-tokens", "MATH-500=9", "--no-grade")
    assert not result.error and "3 replies await grading" in result.report["notes"][0]
    assert limits == {(True, 7), (False, 9)}
    other = saved(tmp_path, [{"problem": "?", "answer": 1}], "other.jsonl")
    assert "not the problems" in run_eval("math500", "--grade", "run", "--data", other).error
    assert "--seeds is only for" in run_eval("--grade", "run", "--seeds", 2).error
    graded = run_eval("--grade", "run", *data, "--allow-unsandboxed").report
    assert graded["complete"] and [row["score"]["mean"] for row in graded["results"]] == [50, 100]
    assert graded["speed"] == result.report["speed"]
