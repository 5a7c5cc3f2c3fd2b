"""What the plugin does to a fresh process of vLLM."""

import pytest

from tests.engines.sglang import patience
from tests.engines.vllm.servers import environment, vllm_python

pytestmark = pytest.mark.vllm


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
