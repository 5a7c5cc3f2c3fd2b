"""The runner, and the real `oscar-kv serve`, around a stand-in for SGLang and once around SGLang itself."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from oscar_eval.tasks.configuration import choose_engine
from oscar_eval.tasks.options import Options
from oscar_eval.tasks.runners.server import ServerRunner
from oscar_kv.engines.servers import SERVERS, Server
from oscar_kv.profile import load_profile
from tests.engines.sglang import servers
from tests.evaluation.tasks.helpers import events, gpqa_rows, saved, wait_until
from tests.tiny_models import save_tiny_model

HERE = Path(__file__).resolve().parent


@pytest.fixture
def command(tmp_path, monkeypatch):
    (package := tmp_path / "sglang").mkdir()
    (package / "__init__.py").touch()
    shutil.copy(HERE / "fake_sglang.py", package / "launch_server.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{HERE.parents[2]}", prepend=os.pathsep)
    model, data = save_tiny_model(tmp_path / "model"), saved(tmp_path, gpqa_rows(4))
    return ["gpqa", "--model", model, "--data", data, "--engine", "sglang", "--concurrency", 1, "-o", "run"]


def starts():
    return [json.loads(line) for line in Path("starts.jsonl").read_text().splitlines()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_all_to_stop():
    wait_until(lambda: all(is_gone(pid) for start in starts() for pid in start["pids"]), 30)


def test_each_method_gets_its_own_server_on_loopback(run_eval, command, monkeypatch):
    monkeypatch.setenv("SGLANG_OSCAR_K_CLIP_RATIO", "0.5")
    command += ["--method", "bf16", "--method", "paper", "--sglang-args", "--tp-size 2"]
    report = run_eval(*command).report
    assert [row["score"]["mean"] for row in report["results"]] == [100, 100]
    stock, packed = (" ".join(start["flags"]) for start in starts())
    assert "--kv-cache-dtype" not in stock and "--kv-cache-dtype int2" in packed
    assert all("--tp-size 2 --host 127.0.0.1" in flags for flags in (stock, packed))
    assert load_profile(starts()[1]["settings"]["OSCAR_KV_PROFILE"]).method == "paper"
    assert starts()[1]["settings"]["OSCAR_KV_WINDOW_BITS"] == "16"
    assert "SGLANG_OSCAR_K_CLIP_RATIO" not in starts()[1]["settings"]
    assert not any(file.stat().st_mode & 0o077 for file in [Path("run"), *Path("run").glob("[rs]*")])
    wait_for_all_to_stop()
    assert run_eval(*command).report == report and len(starts()) == 2


@pytest.mark.parametrize(
    ("flag", "cause", "graded"), [("--refuse", "made-up refusal", 0), ("--die", "made-up crash", 2)]
)
def test_a_server_that_ends_is_reported_with_its_last_words(run_eval, command, flag, cause, graded):
    result = run_eval(*command, "--method", "bf16", "--sglang-args", flag, "--retries", 12)
    assert cause in result.error and "server-bf16.log" in result.error
    assert result.report["results"][0]["graded"] == graded and not result.report["complete"]
    wait_for_all_to_stop()


def test_bf16_stays_bf16_where_the_checkpoint_asks_for_fp8(run_eval, command, tmp_path):
    config = tmp_path / "model" / "config.json"
    asked = {"quant_method": "modelopt", "kv_cache_scheme": {"type": "float", "num_bits": 8}}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": asked}))
    run_eval(*command, "--method", "bf16")
    assert "--kv-cache-dtype bfloat16" in " ".join(starts()[0]["flags"])


@pytest.mark.parametrize("server", SERVERS.values(), ids=SERVERS)
def test_fp8_is_the_servers_own_cache(server, monkeypatch, tmp_path):
    monkeypatch.setattr(Server, "is_installed", True)
    runner = ServerRunner(server, Options(("gpqa",), "m", ("fp8",)), None, tmp_path, print)
    assert runner.prepare("fp8", tmp_path / "profile", {}) == {}
    assert runner.command("fp8")[:-1] == [*server.launcher, "m", "--kv-cache-dtype", "fp8_e4m3"]


def test_the_server_stops_when_the_run_is_killed(command):
    script = """
import pathlib, time
from oscar_eval.launch import launched
with launched(["sglang.launch_server"], pathlib.Path("log")):
    print(flush=True)
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        wait_until(lambda: Path("starts.jsonl").exists() and starts())
        run.kill()
    wait_for_all_to_stop()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--method", "turboquant"], "--engine transformers"),
        (["--sglang-args", "--hos=anywhere"], "decides --host"),
        (["--sglang-args", "--kv-cache-dtype fp8_e5m2"], "decides --kv-cache-dtype"),
        (["--sglang-args", "--config fp8.yaml"], "cannot store --config"),
        (["--sglang-args", "--admin-api-key=made-up"], "cannot store --admin-api-key. Take"),
        (["--sglang-args", "'"], "Cannot split"),
        (["--method", "int3"], "no method 'int3'"),
    ],
)
def test_what_would_serve_another_cache_is_refused(run_eval, command, arguments, cause):
    assert cause in run_eval(*command, *arguments).error and not Path("starts.jsonl").exists()


@pytest.mark.slow
@pytest.mark.sglang
def test_in_sglang_the_question_reads_the_haystack_from_the_packed_cache(run_eval, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", servers.sglang_python())
    monkeypatch.setattr(Server, "is_installed", True)
    for name, value in servers.environment().items():
        monkeypatch.setenv(name, value)
    flags = [*servers.CPU, "--max-total-tokens", "8192", "--skip-server-warmup", "--grammar-backend", "none"]
    needle = ("--lengths", "2K", "--depths", 100, "--needles", "single", "--max-tokens", 4)
    model = ("--model", save_tiny_model(tmp_path / "model"), "--method", "quarot", "--sglang-args", " ".join(flags))
    result = run_eval("niah", *needle, *model, "-o", "run")
    assert not result.error and not any("prefix hit" in note for note in result.report["notes"])
    (reply,) = events(tmp_path / "run", "reply")
    assert 1800 < reply["prompt_tokens"] <= 2048 - 128 and 256 <= reply["prompt_tokens"] - reply["cached_tokens"] <= 320


@pytest.mark.parametrize(
    ("installed", "method", "engine"),
    [
        ("vllm", "fp8", "vllm"),
        ("vllm sglang", "fp8", "sglang"),
        ("vllm", "turboquant", "transformers"),
        ("", "fp8", "transformers"),
    ],
)
def test_the_engine_that_is_chosen_beside_a_gpu(monkeypatch, installed, method, engine):
    monkeypatch.setattr(Server, "is_installed", property(lambda server: server.name in installed))
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert choose_engine(Options(("niah",), "m", ("bf16", method))) == engine
