"""Takes the place of vLLM's `MLAAttention`, whose backends expand the history for a prefill."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import split_kv_b_proj
from vllm.utils.torch_utils import _encode_layer_name


class LatentAttention(Attention):
    """An ordinary layer with one KV head: the rotary key and the latent. Each head's matrices apply around it."""

    def __init__(self, given: dict[str, Any]) -> None:
        """From the arguments that `MLAAttention` would have had."""
        shared = {name: given[name] for name in ("num_heads", "scale", "cache_config", "quant_config", "prefix")}
        super().__init__(
            head_size=given["qk_rope_head_dim"], head_size_v=given["kv_lora_rank"], num_kv_heads=1, **shared
        )
        self.kv_b_proj, self._sizes = given["kv_b_proj"], (given["qk_nope_head_dim"], given["v_head_dim"])
        self.kv_b_proj._cpu_skip_gemm_dispatch = True  # which would pack its weight

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        keys, values = split_kv_b_proj(self.kv_b_proj, self.dtype, self.head_size_v, self.num_heads, *self._sizes)
        self.register_buffer("to_latent", keys.detach().permute(1, 2, 0), persistent=False)
        self.register_buffer("to_values", values.detach().transpose(0, 1), persistent=False)

    def forward(self, queries: Tensor, latent: Tensor, rotary: Tensor, **_: Any) -> Tensor:
        still, turning = queries.split([self._sizes[0], self.head_size], 2)
        absorbed = torch.cat([torch.bmm(still.transpose(0, 1), self.to_latent).transpose(0, 1), turning], 2)
        mixed = absorbed.new_empty(absorbed.shape[0], self.num_heads, self.head_size_v)
        name = _encode_layer_name(self.layer_name)
        torch.ops.vllm.unified_attention_with_output(absorbed, rotary, latent[:, None], mixed, name)
        return torch.bmm(mixed.transpose(0, 1), self.to_values).transpose(0, 1).flatten(1)
