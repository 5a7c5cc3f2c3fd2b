# mypy: disable-error-code="empty-body"
# ruff: noqa: F401
"""Everything that the plugin imports from vLLM. Only a start with `--kv-cache-dtype int2` loads this module.

Each stub is compared with vLLM's signature on import, and then replaced by vLLM's own object. Our subclasses are
compared with their bases through `overrides`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode, ModelConfig, ParallelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.platforms import current_platform
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import (
    CircularBufferManager,
    FullAttentionManager,
    SingleTypeKVCacheManager,
)
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheLayerConfig,
    KVQuantMode,
    MambaSpec,
    ManagerConfig,
)
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import Request
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.model_states.interface import ModelState

from oscar_kv.serving.patching import Patches
from oscar_kv.serving.refusals import VLLM_RELEASE

_vllm = Patches("vllm", VLLM_RELEASE)
calls, overrides, resolve = _vllm.calls, _vllm.overrides, _vllm.resolve


@calls("v1.worker.gpu.input_batch:InputBatch")
class InputBatch:
    num_reqs: int
    num_reqs_after_padding: int
    num_tokens: int
    idx_mapping_np: np.ndarray  # [num_reqs]: request slots
    num_computed_tokens_np: np.ndarray  # [num_reqs]
    num_scheduled_tokens: np.ndarray  # [num_reqs]
    is_prefilling_np: np.ndarray  # [num_reqs]
    seq_lens: Tensor  # [num_reqs_after_padding]


@calls("v1.core.sched.output:NewRequestData")
class NewRequestData:
    req_id: str
    block_ids: tuple[list[int], ...]  # by cache group
    num_computed_tokens: int
    prefill_token_ids: list[int]


@calls("v1.core.block_pool:BlockPool")
class BlockPool:
    hash_block_size: int

    def get_cached_block(self, block_hash: bytes, kv_cache_group_ids: list[int]) -> list[Any] | None: ...
    def _insert_block_hash(self, block_hash_with_group_id: bytes, block: Any, num_tokens: int) -> None: ...


@calls("v1.engine.core:EngineCore")
class EngineCore:
    vllm_config: VllmConfig
    scheduler: Any
    request_block_hasher: Any
    batch_queue: Any
    step_fn: Any
    oscar_kv_tested: bool  # ours

    def post_step(self, model_executed: bool) -> None: ...
    def collective_rpc(self, method: Any, *, args: tuple[Any, ...] = ()) -> list[Any]: ...


calls("v1.request:Request")(
    lambda request_id, prompt_token_ids, sampling_params, pooling_params, *, cache_salt, block_hasher: None
)
# The arguments of `Attention` that `patches`, `worker` and `mla` read or set by name.
calls("model_executor.layers.attention.attention:Attention")(
    lambda *, num_heads, head_size, head_size_v, scale, num_kv_heads, cache_config, quant_config, prefix: None
)
calls("model_executor.layers.attention.attention:Attention")(
    lambda *, attn_type, attn_backend, per_layer_sliding_window, **_: None
)


@calls("config.get_current_vllm_config")
def get_current_vllm_config() -> VllmConfig: ...
@calls("distributed.get_pp_group")
def get_pp_group() -> Any: ...
@calls("distributed.get_tp_group")
def get_tp_group() -> Any: ...
@calls("model_executor.layers.attention.attention._init_kv_cache_quant")
def init_kv_cache_quant(layer: Attention, quant_config: Any, prefix: str) -> None: ...
@calls("model_executor.layers.attention.attention.unified_attention_with_output")
def _custom_op(query: Tensor, key: Tensor, value: Tensor, output: Tensor, layer_name: Any) -> None: ...
@calls("model_executor.layers.attention.mla_attention.split_kv_b_proj")
def split_kv_b_proj(
    kv_b_proj: Any, out_dtype: torch.dtype, kv_lora_rank: int, num_heads: int, qk_nope_head_dim: int, v_head_dim: int
) -> tuple[Tensor, Tensor]: ...
@calls("model_executor.models.utils.extract_layer_index")
def extract_layer_index(layer_name: str, num_attn_module: int) -> int: ...
@calls("transformers_utils.repo_utils.file_or_path_exists")
def file_or_path_exists(model: str, config_name: str, revision: str | None) -> bool: ...
@calls("transformers_utils.repo_utils.is_mistral_model_repo")
def is_mistral_model_repo(model_name_or_path: str, revision: str | None) -> bool: ...
@calls("utils.system_utils.set_env_var")
def set_env_var(key: str, value: str) -> AbstractContextManager[None]: ...
@calls("utils.torch_utils._encode_layer_name")
def encode_layer_name(layer_name: str) -> Any: ...
@calls("v1.core.kv_cache_utils.make_block_hash_with_group_id")
def make_block_hash_with_group_id(block_hash: bytes, group_id: int) -> bytes: ...


def hub_token(hf_token: bool | str | None) -> AbstractContextManager[None]:
    """Let our own downloads, and calibration's process, use vLLM's --hf-token."""
    return set_env_var("HF_TOKEN", hf_token) if isinstance(hf_token, str) else nullcontext()
