"""Extends vLLM's `ModelState`, which is made once the weights are loaded and is told of every request and step.

One decode step, from vLLM's model runner to the kernel:
1. `prepare_attn` calls `Steps.begin_step`, which has `ServerCache` update its tables and seq_lens on the device.
2. Each packed layer's `backend.Impl.forward` gets that `Step` as its metadata, and calls `ServerCache.attend`.
3. `PackedCache.run` gives its `DecodeBatch` to the layer's `Store.attend`, and `Store.decode` to `CudaStore._decode`.
4. That launches the kernels of attention/cuda/kernels/decode.cu. The last writes into vLLM's `output`.
5. After sampling, `postprocess_state` calls `ServerCache.end_step`, which now and then measures the drift.
A full CUDA graph replays the launches of 2 to 4, so that only 1 and 5 run in Python.
"""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import PAGE
from oscar_kv.engines.vllm import support, upstream, worker
from oscar_kv.engines.vllm.backend import HISTORY, WINDOWS, Pages
from oscar_kv.engines.vllm.managers import HistoryManager, WindowManager
from oscar_kv.engines.vllm.replays import Groups, Replays
from oscar_kv.engines.vllm.steps import Scheduled, Steps
from oscar_kv.engines.vllm.upstream import InputBatch, KVCacheLayerConfig, VllmConfig
from oscar_kv.errors import OscarError
from oscar_kv.models import is_sparse, readers
from oscar_kv.serving.start import ALIGNMENT, startup_line

log = logging.getLogger("vllm.oscar_kv")
_OWN = ("_spec", "_describe_history", "_beside_history", "_describe_windows", "_bind", "_announce", "add_blocks")


@upstream.overrides(upstream.ModelState, own=_OWN)  # checks the signatures of all other methods against vLLM's
class State(upstream.ModelState):
    def __init__(self, vllm_config: VllmConfig, model: Any, encoder_cache: Any, device: torch.device) -> None:
        super().__init__(vllm_config, model, encoder_cache, device)
        self._config = config = vllm_config
        with upstream.hub_token(config.model_config.hf_token):
            self._opened = worker.open_cache(config, model, device)
        self.cache = cache = self._opened.cache
        self.steps = Steps(cache)
        layers, token_bytes = config.compilation_config.static_forward_context, cache.page_bytes // PAGE
        sources = readers(config.model_config.hf_config)
        for name, index in self._opened.names.items():
            layers[name].impl.steps, layers[name].impl.layer_index = self.steps, sources.get(index, index)
        # A shorter request is not shared: it is cheap to compute again, and its sink may still hold speculative tokens.
        windows = cache.spec.windows
        shared_from = windows.sink and windows.sink + max(windows.reach, 2 * windows.spare + 1)
        # A prefix hit recomputes its last tokens, to refill the recent window. At least 2: with one token left it would
        # run as a decode, perhaps in the step that writes its history.
        self._history = HistoryManager.config(recomputed=max(windows.recent, 2), shared_from=shared_from)
        # In this order, so that of one request's blocks vLLM evicts the sink last. Draft layers and index keys move
        # behind them, so that history and windows both begin at a block's first byte, and one view serves both.
        layers[HISTORY] = Pages(token_bytes, self._describe_history, self._bind)
        layers[WINDOWS] = Pages(token_bytes, self._describe_windows, None)
        drafts = {name for name, layer in layers.items() if getattr(layer, "is_draft_layer", False)}
        for name in [name for name in layers if name in drafts or name.endswith(".indexer.k_cache")]:
            layer = layers[name] = layers.pop(name)
            layer.get_kv_cache_config = functools.partial(self._beside_history, layer.get_kv_cache_config)
        self._groups: dict[str, int] = {}  # each layer's cache group, once vLLM has allocated
        self._running: set[str] = set()
        self._is_streaming = self._warmed_up = False
        self._real_batch: InputBatch | None = None

    # Memory

    def _spec(self, dtype: torch.dtype) -> upstream.AttentionSpec:
        tokens, page = math.lcm(PAGE, self._config.cache_config.block_size), self.cache.page_bytes
        return upstream.AttentionSpec(
            block_size=tokens,
            num_kv_heads=1,
            head_size=page // PAGE,
            state_content_bytes=page // PAGE,
            dtype=dtype,
            max_tp_shards=1 if self._config.model_config.use_mla else None,  # so the host keeps one rank's latents
            kv_quant_mode=upstream.KVQuantMode.CUSTOM,
            block_stride_alignment=page if tokens > PAGE else ALIGNMENT,
        )

    def _describe_history(self) -> KVCacheLayerConfig:
        return KVCacheLayerConfig(self._history, self._spec(torch.uint8))

    def _beside_history(self, describe: Callable[[VllmConfig], Any], config: VllmConfig) -> KVCacheLayerConfig:
        """Put a stock layer in the history's group. In its own, each of its pages would take a whole block."""
        own = describe(config)
        return replace(own, manager_config=self._history) if own.manager_cls is upstream.FullAttentionManager else own

    def _describe_windows(self) -> KVCacheLayerConfig:
        # To a stock layer our old bytes could be NaN. With int8 beside the history's uint8, vLLM zeroes new blocks.
        config, windows = self._config, self.cache.spec.windows
        has_stock = support.has_native_layers(config) or is_sparse(config.model_config.hf_config)
        spec = self._spec(torch.int8 if has_stock or config.speculative_config else torch.uint8)
        sink, ring = (-(-pages * PAGE // spec.block_size) for pages in (windows.sink_pages, windows.ring_pages))
        shared_from = self._history.params.shared_from
        return WindowManager.layer_config(
            spec,
            blocks=sink + ring,
            sink_blocks=sink,
            sink=windows.sink,
            shared_from=shared_from,
            namespace=self._opened.namespace,
        )

    def _bind(self, blocks: Tensor) -> None:
        self.steps.bind(blocks)
        self._blocks = len(blocks), blocks.stride(0)
        if self._groups and self._config.cache_config.enable_extensible_kv_cache:  # it has grown to its final size
            self._announce()

    def initialize_kv_cache(self, kv_cache_config: upstream.KVCacheConfig, block_tables: upstream.BlockTables) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        self._kv_cache_groups = groups = kv_cache_config.kv_cache_groups
        self._groups = {name: at for at, group in enumerate(groups) for name in group.layer_names}
        if (
            len({tensor.offset for tensor in kv_cache_config.kv_cache_tensors if {HISTORY, WINDOWS} & {*tensor.layers}})
            > 1
        ):
            raise OscarError(
                "vLLM put another layer before the 2-bit cache in its blocks. Use another --kv-cache-dtype."
            )
        self._replays = Replays(self._config)
        block_tables.oscar_kv_state = self  # for `patches._pass_blocks_on`
        is_profiling = kv_cache_config.hash_block_size is None  # a few blocks, with which vLLM measures its graphs
        if not (is_profiling or self._config.cache_config.enable_extensible_kv_cache):
            self._announce()

    def _announce(self) -> None:
        """Log the start-up line. Its capacity is vLLM's own: the tokens of longest requests, beside their windows."""
        cache, opened, (blocks, block_bytes), config = self.cache, self._opened, self._blocks, self._config
        longest, history = config.model_config.max_model_len, self._kv_cache_groups[self._groups[HISTORY]]
        held = [group.max_allocated_blocks_per_request(config) for group in self._kv_cache_groups]
        windows, own = held[self._groups[WINDOWS]], held[self._groups[HISTORY]] * history.block_size // PAGE
        bf16_request = (sum(held) - windows) * block_bytes - own * cache.page_bytes + longest * 2 * cache.spec.elements
        memory = blocks * block_bytes
        capacity = int(blocks / sum(held) * longest), memory, memory * longest // bf16_request
        requests = min(config.scheduler_config.max_num_seqs, (blocks - 1) // (windows + 1))
        notes = [f"their windows take the room of {windows * history.block_size:,} tokens each"]
        line = startup_line(opened.profile, cache, *capacity, requests, notes, opened.folding)
        (log.info if opened.is_first else log.debug)(line)

    # Requests

    def remove_request(self, req_id: str) -> None:
        """vLLM also calls this just before each `add_request`. A request that is still running has streamed input."""
        super().remove_request(req_id)
        self._is_streaming = req_id in self._running
        self._running.discard(req_id)

    def add_request(self, req_index: int, new_req_data: upstream.NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        req_id, num_computed = new_req_data.req_id, new_req_data.num_computed_tokens
        self._running.add(req_id)
        self._warmed_up |= not (req_id.startswith("_") and "warmup" in req_id)  # warm-up must not count as drift
        if self._is_streaming:
            self.steps.resume(req_index, num_computed, self._config.max_concurrent_batches - 1)
            return
        # No prefix hit ends this late, so the tokens come from a prefill server, and with them its ring.
        has_ring = len(new_req_data.prefill_token_ids) - num_computed < self._history.params.recomputed
        exact_from = max(0, num_computed + 1 - self.cache.spec.windows.reach) if has_ring else num_computed
        self.steps.admit(req_index, exact_from, new_req_data.block_ids[self._groups[WINDOWS]])
        if num_computed and self._warmed_up and self.cache.metrics is not None:
            self.cache.metrics.hits.inc()

    def add_blocks(self, req_index: int, new_block_ids: tuple[list[int], ...], counts: np.ndarray) -> None:
        """vLLM has appended blocks, by cache group, to a request's. `counts` [groups, request slots] include them."""
        self._replays.forget()
        if blocks := new_block_ids[history := self._groups[HISTORY]]:
            self.steps.set_blocks(req_index, int(counts[history, req_index]) - len(blocks), blocks)

    # Steps

    def preprocess_state(self, input_batch: InputBatch, *rest: Any) -> None:
        """Remember the batch. vLLM skips this call in dummy runs, so `prepare_attn` can tell them from real steps."""
        super().preprocess_state(input_batch, *rest)
        self._real_batch = input_batch

    def prepare_attn(
        self,
        input_batch: InputBatch,
        cudagraph_mode: Any,
        block_tables: Any,
        slot_mappings: Any,
        attn_groups: Groups,
        *rest: Any,
        for_capture: bool = False,
        **more: Any,
    ) -> dict[str, Any]:
        """The attention metadata by layer name: vLLM's own, and one `Step` for all packed layers."""
        is_real = input_batch is self._real_batch
        if is_replay := is_real and cudagraph_mode == upstream.CUDAGraphMode.FULL:
            attn_groups = self._replays.groups_to_prepare(attn_groups, input_batch)
        else:
            self._replays.forget()
        own = input_batch, cudagraph_mode, block_tables, slot_mappings, attn_groups, *rest
        metadata = super().prepare_attn(*own, for_capture=for_capture, **more)
        if is_real:
            self._real_batch = None  # a draft model may call again with it, for its own layers
            slots, starts = input_batch.idx_mapping_np, input_batch.num_computed_tokens_np
            query_lens, prefills = input_batch.num_scheduled_tokens, input_batch.is_prefilling_np
            scheduled = Scheduled(slots, starts, query_lens, prefills, input_batch.seq_lens)
            step = self.steps.begin_step(scheduled, is_replay)
            if self._warmed_up and self.cache.drift is not None:
                verified = starts + np.where(prefills, query_lens, 1 - self.cache.spec.windows.spare)
                self.cache.observe(slots, verified, int(query_lens @ prefills))
        elif for_capture:  # or an idle data-parallel rank's replay, in which every row must be padding
            query_len = input_batch.num_tokens // input_batch.num_reqs
            step = self.steps.padding_step(input_batch.num_reqs_after_padding, query_len)
        else:  # an eager dummy run, or a draft model's call: the packed layers have nothing to do
            step = []
        return metadata | dict.fromkeys(self._opened.names, step)

    def postprocess_state(self, *arguments: Any) -> None:
        super().postprocess_state(*arguments)
        self.cache.end_step()
