"""Runs `inside.py`, which needs vLLM's interpreter, and checks what loading the plugin costs."""

import pytest

from tests.engines.sglang import patience
from tests.engines.vllm.servers import ROOT, environment, vllm_python

pytestmark = pytest.mark.vllm


def test_vllm_in_one_process():
    command = [vllm_python(), "-m", "pytest", "-q", "-p", "no:cacheprovider", "--show-capture=no", "-W", "ignore"]
    command += ["tests/engines/vllm/inside.py"]
    result = patience.run(command, cwd=ROOT, env=environment(VLLM_ENABLE_V1_MULTIPROCESSING=0))
    assert result.returncode == 0, result.stdout[-20000:] + result.stderr[-2000:]


def test_without_the_flag_the_plugin_imports_only_a_few_small_modules():
    script = """
import sys, vllm.v1.engine.llm_engine
before = set(sys.modules)
from oscar_kv.engines.vllm import register
register()
print("imported:", *sorted(set(sys.modules) - before))
"""
    result = patience.run([vllm_python(), "-c", script], env=environment())
    imported = result.stdout.split("imported:")[1].split()
    assert len(imported) <= 10 and all(name.startswith("oscar_kv") for name in imported), imported
