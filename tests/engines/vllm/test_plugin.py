"""What the plugin does to a fresh process of vLLM."""

import os

import pytest

from tests.engines.sglang import patience
from tests.engines.vllm.servers import environment, long, vllm_python
from tests.tiny_models import random_profile, save_tiny_model, tiny_model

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
    assert len(imported) <= 11 and all(name.startswith("oscar_kv") for name in imported), imported


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_plain_script_starts_under_vllms_default_fork(tmp_path, on_gpu):
    """It has no main guard, so it fails if vLLM has to spawn. On a GPU it calibrates first, and compiles."""
    name = save_tiny_model(tmp_path / "model", "qwen3", head_dim=64)
    variables = environment(on_gpu, OSCAR_KV_CACHE=tmp_path, OMP_NUM_THREADS=4)
    for variable in ("VLLM_WORKER_MULTIPROC_METHOD", "VLLM_ENABLE_V1_MULTIPROCESSING", "OSCAR_KV_PROFILE"):
        variables.pop(variable, None)
    if on_gpu:
        del variables["OMP_NUM_THREADS"]
        options = {"kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.03}  # so that it can share the GPU
    else:
        random_profile(tiny_model("qwen3", head_dim=64)).save(tmp_path / "profile")
        variables["OSCAR_KV_PROFILE"] = str(tmp_path / "profile")
        options = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**24, "max_model_len": 1024}
    (script := tmp_path / "script.py").write_text(f"""
import torch, vllm
llm = vllm.LLM({name!r}, kv_cache_dtype="int2", **{options})
assert not torch.cuda.is_initialized()
assert vllm.envs.VLLM_V1_OUTPUT_PROC_CHUNK_SIZE >= llm.llm_engine.vllm_config.scheduler_config.max_num_seqs > 128
(reply,) = llm.generate("word " * 80, vllm.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True))
print("tokens:", len(reply.outputs[0].token_ids))
""")
    result = patience.run([vllm_python(), script], env=variables)
    log = result.stdout + result.stderr
    assert result.returncode == 0 and "tokens: 4" in log, log[-6000:]
    assert not on_gpu or "fused attention" in log


@pytest.mark.model
@pytest.mark.parametrize("on_gpu", [pytest.param(False, marks=long), pytest.param(True, marks=pytest.mark.gpu)])
def test_trained_weights_in_bfloat16_pass_the_self_test(tmp_path, on_gpu):
    model = os.environ.get("OSCAR_KV_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    options = {"kv_cache_memory_bytes": 2**27, "max_model_len": 1024, "dtype": "bfloat16"}
    options |= {"gpu_memory_utilization": 0.03} if on_gpu else {"enforce_eager": True}
    script = f"import vllm; vllm.__version__ = '0.99.0'; vllm.LLM({model!r}, kv_cache_dtype='int2', **{options})"
    result = patience.run([vllm_python(), "-c", script], env=environment(on_gpu, VLLM_ENABLE_V1_MULTIPROCESSING=0))
    log = result.stdout + result.stderr
    assert result.returncode == 0 and "passed the self-test" in log, log[-6000:]
