"""Replaces vLLM's `MLAAttention`, whose backends read the history themselves for a prefill."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from oscar_kv.engines.vllm import upstream
from oscar_kv.models import config_of

_SHARED = ("num_heads", "scale", "cache_config", "quant_config", "prefix")  # arguments of every layer and block here
_BLOCK = (*_SHARED, "hidden_size", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank")


@upstream.overrides(upstream.MLAAttention)
class AbsorbedMLA(upstream.Attention):
    """MLA in its absorbed form: ordinary attention on one KV head, which is the rotary key and the latent."""

    def __init__(
        self, *, qk_nope_head_dim: int, qk_rope_head_dim: int, v_head_dim: int, kv_lora_rank: int, **given: Any
    ) -> None:
        shared = {name: given[name] for name in _SHARED}
        super().__init__(head_size=qk_rope_head_dim, head_size_v=kv_lora_rank, num_kv_heads=1, **shared)
        self.kv_b_proj, self.qk_nope_head_dim, self.v_head_dim = given["kv_b_proj"], qk_nope_head_dim, v_head_dim
        self.kv_b_proj._cpu_skip_gemm_dispatch = True  # which would pack its weight
        if given.get("use_sparse"):
            self.impl.chosen = given["topk_indices_buffer"]
            self.impl.record_logical_topk_ready = lambda: None  # vLLM's backends then look slots up on another stream

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        sizes = self.head_size_v, self.num_heads, self.qk_nope_head_dim, self.v_head_dim
        keys, values = upstream.split_kv_b_proj(self.kv_b_proj, self.dtype, *sizes)
        self.register_buffer("to_latent", keys.detach().permute(1, 2, 0), persistent=False)
        self.register_buffer("to_values", values.detach().transpose(0, 1), persistent=False)

    def forward(self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, **_: Any) -> Tensor:
        """[tokens, heads, nope + rope], [tokens, kv_lora_rank] and [tokens, 1, rope] to [tokens, heads·v_head_dim]."""
        q_nope, q_pe = q.split([self.qk_nope_head_dim, self.head_size], 2)
        absorbed = torch.cat([torch.bmm(q_nope.transpose(0, 1), self.to_latent).transpose(0, 1), q_pe], 2)
        mixed = absorbed.new_empty(absorbed.shape[0], self.num_heads, self.head_size_v)
        name = upstream.encode_layer_name(self.layer_name)
        torch.ops.vllm.unified_attention_with_output(absorbed, k_pe, kv_c_normed[:, None], mixed, name)
        return torch.bmm(mixed.transpose(0, 1), self.to_values).transpose(0, 1).flatten(1)


def complete_config(model: upstream.ModelConfig) -> None:
    text = model.hf_text_config
    if text.model_type == "kimi_linear":  # vLLM has a config class of its own, which lists the linear layers otherwise
        text.layer_types = config_of(text.to_dict(), model.model).layer_types
    if text.model_type == "minicpm3":  # true once it has `usual_block`
        model.model_arch_config.is_deepseek_mla = True


def usual_block(own: Any, **given: Any) -> torch.nn.Module:
    """vLLM's usual MLA block, on the projections of a model's `own`, which was built from `given` and is dropped."""
    layers = upstream.get_current_vllm_config().compilation_config.static_forward_context
    del layers[getattr(own, "attn", own).layer_name]
    parts = {part.name: getattr(own, part.name, None) for part in dataclasses.fields(upstream.MLAModules)}
    given |= {"num_heads": own.num_local_heads, "scale": own.qk_head_dim**-0.5}
    given = {name: given[name] for name in _BLOCK}
    block = upstream.MultiHeadLatentAttentionWrapper(mla_modules=upstream.MLAModules(**parts), **given)
    if hasattr(own, "q_a_proj"):  # MiniCPM3 has two projections where the block calls one, and its RoPE takes no heads
        block.q_a_proj, block.rope = own.q_a_proj, block._modules.pop("rotary_emb")
        block.fused_qkv_a_proj = lambda x: [torch.cat([block.q_a_proj(x)[0], block.kv_a_proj_with_mqa(x)[0]], 1)]
        block.rotary_emb = lambda at, q, k: map(Tensor.view_as, block.rope(at, q.flatten(1), k.flatten(1)), (q, k))
    return block
