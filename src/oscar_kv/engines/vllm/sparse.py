"""Sparse attention. vLLM's own indexers choose the tokens, from their own FP8 keys in the history's blocks."""

from oscar_kv.attention import PAGE
from oscar_kv.engines.vllm import upstream
from oscar_kv.errors import OscarError
from oscar_kv.models import is_sparse

# vLLM's classes for NVIDIA GPUs write the latent from inside a fused kernel. These, its usual ones elsewhere, do not.
_PORTABLE = {
    "DeepseekV32ForCausalLM": "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": "vllm.model_executor.models.deepseek_v2:GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP",
}


def prepare(arguments: upstream.EngineArgs, model: upstream.ModelConfig) -> None:
    """Check the flags for a sparse model, and have the workers build it with layers that the cache can replace."""
    if not is_sparse(model.hf_config):
        return
    if arguments.block_size not in (None, PAGE):
        raise OscarError(f"vLLM's indexer reads blocks of {PAGE} tokens. Leave out --block-size.")
    if arguments.pipeline_parallel_size > 1:  # those classes do not hand a choice of tokens on to the next stage
        raise OscarError("The 2-bit cache has no pipelines for sparse attention. Leave out --pipeline-parallel-size.")
    model.model_class_overrides = _PORTABLE | model.model_class_overrides
