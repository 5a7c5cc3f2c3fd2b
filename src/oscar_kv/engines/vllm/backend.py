"""vLLM's attention backend for the packed (quantized) layers, and the layers that ask vLLM for their memory.

Bit widths differ by layer, and vLLM would pad every layer's page to the widest. So the packed layers ask for nothing,
and one `Pages` layer asks for all their pages together. A second asks for the blocks of the exact windows.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention import Scoring
from oscar_kv.engines.vllm import upstream
from oscar_kv.engines.vllm.steps import Step, Steps
from oscar_kv.errors import OscarError
from oscar_kv.serving.settings import DTYPE

HISTORY, WINDOWS = "oscar_kv.history", "oscar_kv.windows"  # the names of the two `Pages` layers


@upstream.overrides(upstream.AttentionImpl)
class Impl(upstream.AttentionImpl):
    steps: Steps  # `State` sets both once the model is loaded
    layer_index: int
    chosen: Tensor | None = None  # with sparse attention, where vLLM's indexers put positions [num_tokens, k]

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
        **others: Any,
    ) -> None:
        sinks = others.pop("sinks", None)  # learned attention sinks [heads], as in gpt-oss
        others |= {"alibi_slopes": alibi_slopes, "shared keys and values": kv_sharing_target_layer_name}
        if unknown := [name for name, value in others.items() if value is not None]:
            raise OscarError(f"The 2-bit cache does not support attention with {unknown[0]}. Use another cache dtype.")
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype, self.scoring = kv_cache_dtype, Scoring(scale, logits_soft_cap or None, sinks)

    def forward(
        self,
        layer: Any,
        query: Tensor,  # [num_tokens, heads, head_dim]
        key: Tensor,  # [num_tokens, kv_heads, head_dim]
        value: Tensor,  # [num_tokens, kv_heads, value_dim]
        kv_cache: Tensor,  # empty: `Pages` has the memory
        attn_metadata: Step | None,  # from `State.prepare_attn`; None while vLLM profiles memory
        output: Tensor,  # [num_tokens, heads, value_dim]
        **_: Any,
    ) -> Tensor:
        """Write the new keys and values too: there is no slot mapping or separate cache update. See `steps.py`."""
        self.steps.attend(self.layer_index, query, key, value, output, attn_metadata, self.chosen)
        return output


@upstream.overrides(upstream.AttentionMetadataBuilder)
class Builder(upstream.AttentionMetadataBuilder):
    """Builds nothing: a step needs the requests' slots, so `State.prepare_attn` does."""

    _cudagraph_support = upstream.AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any) -> None:  # abstract in vLLM
        super().__init__(*arguments)

    def build(self, *_: Any, **__: Any) -> None:
        return None


@upstream.overrides(upstream.AttentionBackend)
class Backend(upstream.AttentionBackend):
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
        """The layouts with the block index outermost, so that KV cache groups of any shapes can share one pool."""
        return upstream.KVCacheLayout.BLNHC, upstream.KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: upstream.AttentionSpec) -> upstream.AttentionSpec:
        """For hybrid models: report a token's bytes, from which vLLM sizes a block to hold a Mamba layer's state.

        We report half, so that a block holds two states: fewer cache groups save host time in every step, at the price
        of coarser prefix hits. Beside a draft model's layer vLLM puts in only one state, so we report all. If the user
        chose a long block, we report less, or vLLM would pad the states where more of them fit.
        """
        if spec.state_content_bytes is not None:
            return spec
        config = upstream.get_current_vllm_config()
        layers, drafts = config.compilation_config.static_forward_context, config.speculative_config
        share = layers[HISTORY].token_bytes // (1 if drafts and drafts.uses_target_hidden_states else 2)
        linear = [
            layer.get_kv_cache_config(config).spec for layer in layers.values() if isinstance(layer, upstream.MambaBase)
        ]
        if state := max((own.page_size_bytes for own in linear), default=0):
            share = min(share, -(-state // config.cache_config.block_size))
        return replace(spec, num_head_slots=1, state_content_bytes=share)


@upstream.overrides(upstream.AttentionLayerBase, own=("__init__",))
class Pages(upstream.AttentionLayerBase):
    """A layer that computes nothing. `bind` gets its memory as uint8 [num_blocks, bytes] whenever vLLM moves it."""

    def __init__(self, token_bytes: int, describe: Callable[[], Any], bind: Callable[[Tensor], None] | None) -> None:
        self.token_bytes, self._describe, self._bind = token_bytes, describe, bind
        self.impl, self.kv_cache = None, torch.tensor([])

    def get_attn_backend(self) -> type[Backend]:
        return Backend

    def get_kv_cache_config(self, vllm_config: upstream.VllmConfig) -> upstream.KVCacheLayerConfig:
        return self._describe()

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache
        if self._bind is not None:
            self._bind(kv_cache.view(torch.uint8).view(len(kv_cache), -1))
