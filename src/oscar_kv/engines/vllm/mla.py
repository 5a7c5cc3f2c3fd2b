"""Replaces vLLM's `MLAAttention`, whose backends expand the history for a prefill."""

from typing import Any

import torch
from torch import Tensor

from oscar_kv.engines.vllm import upstream


@upstream.overrides(upstream.MLAAttention)
class AbsorbedMLA(upstream.Attention):
    """MLA in its absorbed form: ordinary attention on one KV head, which is the rotary key and the latent."""

    def __init__(
        self, *, qk_nope_head_dim: int, qk_rope_head_dim: int, v_head_dim: int, kv_lora_rank: int, **given: Any
    ) -> None:
        shared = {name: given[name] for name in ("num_heads", "scale", "cache_config", "quant_config", "prefix")}
        super().__init__(head_size=qk_rope_head_dim, head_size_v=kv_lora_rank, num_kv_heads=1, **shared)
        self.kv_b_proj, self._sizes = given["kv_b_proj"], (qk_nope_head_dim, v_head_dim)
        self.kv_b_proj._cpu_skip_gemm_dispatch = True  # which would pack its weight
        if given["use_sparse"]:
            self.impl.chosen = given["topk_indices_buffer"]
            self.impl.record_logical_topk_ready = lambda: None  # vLLM's backends then look slots up on another stream

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        sizes = self.head_size_v, self.num_heads, *self._sizes
        keys, values = upstream.split_kv_b_proj(self.kv_b_proj, self.dtype, *sizes)
        self.register_buffer("to_latent", keys.detach().permute(1, 2, 0), persistent=False)
        self.register_buffer("to_values", values.detach().transpose(0, 1), persistent=False)

    def forward(self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, **_: Any) -> Tensor:
        """[tokens, heads, nope + rope], [tokens, kv_lora_rank] and [tokens, 1, rope] to [tokens, heads·v_head_dim]."""
        q_nope, q_pe = q.split([self._sizes[0], self.head_size], 2)
        absorbed = torch.cat([torch.bmm(q_nope.transpose(0, 1), self.to_latent).transpose(0, 1), q_pe], 2)
        mixed = absorbed.new_empty(absorbed.shape[0], self.num_heads, self.head_size_v)
        name = upstream.encode_layer_name(self.layer_name)
        torch.ops.vllm.unified_attention_with_output(absorbed, k_pe, kv_c_normed[:, None], mixed, name)
        return torch.bmm(mixed.transpose(0, 1), self.to_values).transpose(0, 1).flatten(1)
