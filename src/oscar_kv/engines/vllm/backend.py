"""The cache in the shapes that vLLM expects: an attention backend, and layers that ask for memory.

vLLM would pad every layer's page to the widest. So the packed layers ask for nothing, and one stand-in asks for all
their pages together. A second asks for the blocks that hold sinks.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_layout import KVCacheLayout

from oscar_kv.attention import Scoring
from oscar_kv.errors import OscarError
from oscar_kv.serving.settings import DTYPE

HISTORY, SINKS = "oscar_kv.history", "oscar_kv.sinks"  # the stand-ins' names


class Impl(AttentionImpl):
    attend: Callable[[Tensor, Tensor, Tensor, Tensor, Any], None]  # once the model is loaded

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        others |= {"alibi_slopes": alibi_slopes, "shared keys and values": kv_sharing_target_layer_name}
        if unknown := [name for name, value in others.items() if value is not None]:
            raise OscarError(f"The 2-bit cache does not support attention with {unknown[0]}. Use another cache dtype.")
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype, self.scoring = kv_cache_dtype, Scoring(scale, logits_soft_cap or None, sinks)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        step: Any,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        self.attend(query, key, value, output, step)
        return output


class Builder(AttentionMetadataBuilder):
    """Builds nothing: a step needs both groups' blocks and the requests' rows, so `State` makes it."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

    def build(self, *_: Any, **__: Any) -> None:
        return None


class Backend(AttentionBackend):
    supported_kv_cache_dtypes = (DTYPE,)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # it must be one that vLLM knows

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Blocks outermost, so that groups of any shapes can share them."""
        return KVCacheLayout.BLNHC, KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """Beside linear layers, vLLM asks what a token takes, and makes a block long enough to hold one's state.

        The layers that share a block are a group, and each group costs the host time in every step. So we answer with
        half: a block then holds two states, at the price of coarser prefix hits. Beside a draft model's layer vLLM
        would still put in only one, so the block stays short. If it is long already, we answer with less, or vLLM
        would pad the states where more of them fit.
        """
        if spec.state_content_bytes is not None:
            return spec
        config = get_current_vllm_config()
        layers, drafts = config.compilation_config.static_forward_context, config.speculative_config
        share = layers[HISTORY].token_bytes // (1 if drafts and drafts.uses_target_hidden_states else 2)
        linear = [layer.get_kv_cache_config(config).spec for layer in layers.values() if isinstance(layer, MambaBase)]
        if state := max((own.page_size_bytes for own in linear), default=0):
            share = min(share, -(-state // config.cache_config.block_size))
        return replace(spec, num_head_slots=1, state_content_bytes=share)


class Pages(AttentionLayerBase):
    """A layer that computes nothing. `bind` gets its memory as [blocks, bytes], each time that vLLM moves it."""

    def __init__(self, token_bytes: int, describe: Callable[[], Any], bind: Callable[[Tensor], None]) -> None:
        self.token_bytes, self._describe, self._bind = token_bytes, describe, bind
        self.impl, self.kv_cache = None, torch.tensor([])

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_kv_cache_config(self, _: Any) -> Any:
        return self._describe()

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache
        self._bind(kv_cache.view(torch.uint8).view(len(kv_cache), -1))
