"""The real vLLM and SGLang, started by the command, against the same replay in process."""

import json
import sys
from pathlib import Path

import pytest

from oscar_kv.engines.servers import Server
from tests.engines.sglang import servers as sglang
from tests.engines.vllm import servers as vllm
from tests.evaluation.replay.fake import chats
from tests.evaluation.tasks.helpers import saved
from tests.tiny_models import save_tiny_model

ENGINES = {
    "vllm": (vllm.vllm_python, vllm.environment, [*vllm.CPU, "--max-model-len", 512]),
    "sglang": (sglang.sglang_python, sglang.environment, sglang.SERVER),
}


def stored(folder, cache):
    return [json.loads(file.read_text()) for file in sorted(Path(folder, "answers", cache).iterdir())]


@pytest.mark.slow
@pytest.mark.parametrize("engine", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ENGINES])
@sglang.LONG
def test_a_server_gives_the_kl_of_the_same_cache_in_process(run_replay, engine, tmp_path, monkeypatch):
    python, environment, flags = ENGINES[engine]
    log = saved(tmp_path, [*chats(2, "Some history. " * 9), {"prompt": "It was a long day. " * 7}])
    command = [save_tiny_model(tmp_path / "model"), "--requests", log, "--max-tokens", 8, "--sink", 16, "--recent", 32]
    command += ["--method", "naive", "--no-worse-than", "bf16"]
    run_replay(*command, "--engine", "transformers", "-o", "here")
    monkeypatch.setattr(sys, "executable", python())
    monkeypatch.setattr(Server, "is_installed", True)
    for variable, value in environment().items():
        monkeypatch.setenv(variable, value)
    result = run_replay(*command, f"--{engine}-args", " ".join(map(str, flags)), "-o", "served")
    assert not result.error and result.found["overall"]["scored_tokens"] == 24
    assert result.found["overall"]["measures"]["differs"]["caches"]["naive"]["mean"] > 0
    for ours, theirs in zip(stored("here", "bf16"), stored("served", "bf16"), strict=True):
        assert (ours["tokens"], ours["prompt_digest"]) == (theirs["tokens"], theirs["prompt_digest"])
    here, served = ([kl for answer in stored(run, "naive") for kl in answer["kl"]] for run in ("here", "served"))
    assert sum(served) == pytest.approx(sum(here), rel=0.3)
    assert max(max(answer["kl"]) for answer in stored("served", "bf16-again")) < 1e-5


def test_vllm_is_not_started_without_a_parser_for_the_logs_tools(run_replay, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Server, "is_installed", True)
    log = saved(tmp_path, chats(1, tools=[{"name": "f"}]))
    result = run_replay(model_folder, "--requests", log, "--engine", "vllm", "-o", "run")
    assert "--tool-call-parser NAME" in result.stderr and not Path("run").exists()
