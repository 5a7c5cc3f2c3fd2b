# mypy: disable-error-code="empty-body"
"""All that the plugin takes from SGLang's internals. Importing it checks each stub against SGLang's own signature.

A stub is replaced by SGLang's object, so it only says what we rely on. `patches.py` has what we change.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from oscar_kv.engines.sglang.support import SGLANG_VERSION
from oscar_kv.serving.patching import Patches

_sglang = Patches("sglang.srt", f"SGLang {SGLANG_VERSION}")
_calls, overrides, resolve = _sglang.calls, _sglang.overrides, _sglang.resolve
_Open: Any = object  # as a base, it leaves the attributes that a stub does not list untyped


# fmt: off
# The launcher
@_calls("arg_groups.model_override_base.resolving_view")
def resolving_view(server_args: Any) -> Any: ...
@_calls("arg_groups.model_override_base.model_config_of")
def model_config_of(server_args: Any) -> Any: ...
@_calls("arg_groups.overrides.declare_resolution")
def declare_resolution(server_args: Any, source: str, **fields: Any) -> None: ...
@_calls("configs.hybrid_arch.mambaish_config")
def mambaish_config(model_config: Any) -> Any: ...
@_calls("configs.model_config.is_hybrid_swa_model")
def is_hybrid_swa_model(model_architectures: list[str], hf_text_config: Any) -> bool: ...
@_calls("hf_transformers.config.get_config")
def get_config(model: str, trust_remote_code: bool, revision: str | None, model_override_args: Any) -> Any: ...
@_calls("hf_transformers.tokenizer.get_tokenizer")
def get_tokenizer(tokenizer_name: str, *, trust_remote_code: bool, tokenizer_revision: str | None) -> Any: ...

# A worker
context: Any = resolve("runtime_context")  # the resolved flags, by group
dp_attention: Any = resolve("layers.dp_attention")
RadixAttention: Any = resolve("layers.radix_attention:RadixAttention")
AttentionType: Any = resolve("layers.radix_attention:AttentionType")
LogitsProcessor: Any = resolve("layers.logits_processor:LogitsProcessor")
UnquantizedLinearMethod: Any = resolve("layers.quantization.unquant:UnquantizedLinearMethod")
forward_batch_info: Any = resolve("model_executor.forward_batch_info")
ForwardMode: Any = resolve("model_executor.forward_mode:ForwardMode")
ForwardContext: Any = resolve("model_executor.forward_context:ForwardContext")
@_calls("model_executor.forward_context.forward_context")
def forward_context(ctx: Any, *, forward_batch: Any) -> AbstractContextManager[None]: ...
@_calls("model_executor.model_runner:ModelRunner")
class ModelRunner(_Open):
    model: Any
    model_config: Any
    device: str
    kv_cache_configurator: "KVCacheConfigurator"
    def init_runner_ids(self) -> None: ...
    def model_context(self) -> AbstractContextManager[None]: ...
    def prepare_dummy_forward_batch(self, forward_batch: Any) -> Any: ...
    def _extend_forward_kwargs(self, forward_batch: Any, pp_proxy_tensors: Any) -> dict[str, Any]: ...

# Attention backends
AttentionBackend: Any = resolve("layers.attention.base_attn_backend:AttentionBackend")
SharedReadEnds: Any = resolve("layers.attention.base_attn_backend:SharedReadEnds")
HybridLinearAttnBackend: Any = resolve("layers.attention.hybrid_linear_attn_backend:HybridLinearAttnBackend")
ATTENTION_BACKENDS: dict[str, Any] = resolve("layers.attention.attention_registry:ATTENTION_BACKENDS")
backend_setup: Any = resolve("model_executor.model_runner_components.attention_backend_setup")
verify_mask: Any = resolve("layers.attention.verify_mask")

# Pools
KVCache: Any = resolve("mem_cache.memory_pool:KVCache")
MHATokenToKVPool: Any = resolve("mem_cache.memory_pool:MHATokenToKVPool")
HYBRID_POOLS = resolve("mem_cache.swa_memory_pool:SWAKVPool"), resolve("mem_cache.memory_pool:HybridLinearKVPool")
MemoryPoolConfig: Any = resolve("model_executor.pool_configurator:MemoryPoolConfig")
KVDemand: Any = resolve("mem_cache.kv.alloc.demand:KVDemand")
@_calls("mem_cache.radix_cache:RadixKey")
class RadixKey(_Open):
    @classmethod
    def from_req(cls, req: Any, token_ids: Any) -> Any: ...
@_calls("mem_cache.unified_cache.unified_tree_core_interface:UnifiedTreeCoreInterface")
class TreeCore(_Open):
    def match_full_device_prefix(self, key: RadixKey) -> tuple[int, Any, int]: ...
@_calls("mem_cache.kv_cache_configurator:KVCacheConfigurator")
class KVCacheConfigurator(_Open):
    model_dtype: torch.dtype
    def _derive_pool_sizes(self, *, config: Any) -> Any: ...
    def _init_pools(self, *, sizes: Any, req_to_token_pool: Any, token_to_kv_pool_allocator: Any) -> Any: ...
    def _profile_available_bytes(self, pre_model_load_memory: float) -> int: ...
    def _calculate_mamba_ratio(self) -> int: ...
    def _req_pool_pre_alloc_size(self) -> int: ...

# The hierarchical cache
HiCacheFile: Any = resolve("mem_cache.hicache_storage:HiCacheFile")
PoolName: Any = resolve("mem_cache.hicache_storage:PoolName")
HostKVCache: Any = resolve("mem_cache.pool_host.base:HostKVCache")
HostPoolGroup: Any = resolve("mem_cache.pool_host.group:HostPoolGroup")
ComponentType: Any = resolve("mem_cache.unified_cache.component_type:ComponentType")
StackStrategy: Any = resolve("mem_cache.hybrid_cache.hybrid_pool_assembler:StackStrategy")
StackBuildResult: Any = resolve("mem_cache.hybrid_cache.hybrid_pool_assembler:StackBuildResult")
@_calls("mem_cache.pool_host.common.alloc_with_host_register")
def alloc_with_host_register(dims: Any, dtype: Any, device: str, pin_memory: bool, allocator: Any) -> Tensor: ...
@_calls("mem_cache.hybrid_cache.hybrid_pool_assembler.build_pool_entry")
def build_pool_entry(*, name: Any, host_pool: Any, device_pool: Any, layer_mapping: dict[int, int],
                     transfer_layer_id_max: int, is_anchor: bool) -> Any: ...
@_calls("mem_cache.hybrid_cache.hybrid_pool_assembler._build_cache_controller")
def build_cache_controller(*, params: Any, host_pool_group: Any, transfer_layer_id_max: int, **options: Any) -> Any: ...
# fmt: on

# For `resolve` where they are needed: these are slow to import, or would empty /metrics if the launcher imported them.
TRITON_BACKEND = "layers.attention.triton_backend:TritonAttnBackend"
MLA_HANDLERS = "models.deepseek_common.attention_backend_handler"
STATIC_KV_STORAGE = "mem_cache.static_kv_storage"
STATE_TYPE = "disaggregation.base.conn:StateType"
