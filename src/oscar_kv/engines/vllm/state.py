"""Extends vLLM's `ModelState`, which is made once the weights are loaded and is told of every request and step.

One decode step, from vLLM's model runner to the kernel:
1. `prepare_attn` calls `BlockCache.begin_step`, which fills the request slots, seq_lens and block table on the device.
2. Each packed layer's `backend.Impl.forward` gets that `Step` as its metadata, and calls `BlockCache.attend`.
3. `PackedCache.run` gives its `DecodeBatch` to the layer's `Store.attend`, and `Store.decode` to `CudaStore._decode`.
4. That launches the two kernels of attention/cuda/kernels/decode.cu. The second writes into vLLM's `output`.
5. After sampling, `postprocess_state` calls `BlockCache.end_step`, which saves new sinks for later prefix hits.
A full CUDA graph replays the launches of 2 to 4, so that only 1 and 5 run in Python.
"""

import functools
import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention import PAGE
from oscar_kv.cache.budget import GIB
from oscar_kv.cache.drift import DriftSampler
from oscar_kv.cache.slots import Request
from oscar_kv.engines.vllm import upstream, worker
from oscar_kv.engines.vllm.backend import HISTORY, SINKS, Pages
from oscar_kv.engines.vllm.managers import HistoryManager, SinkManager
from oscar_kv.engines.vllm.steps import Scheduled, Step
from oscar_kv.engines.vllm.upstream import InputBatch, KVCacheLayerConfig, VllmConfig
from oscar_kv.serving.metrics import Metrics
from oscar_kv.serving.start import startup_line

log = logging.getLogger("vllm.oscar_kv")
_OWN = ("_spec", "_describe_history", "_beside_history", "_describe_sinks", "_bind_history", "_announce", "_observe")


@upstream.overrides(upstream.ModelState, own=_OWN)  # checks the signatures of all other methods against vLLM's
class State(upstream.ModelState):
    def __init__(self, vllm_config: VllmConfig, model: Any, encoder_cache: Any, device: torch.device) -> None:
        super().__init__(vllm_config, model, encoder_cache, device)
        self._config = config = vllm_config
        with upstream.hub_token(config.model_config.hf_token):
            self._opened = worker.open_cache(config, model, device)
        self.cache = cache = self._opened.cache
        layers, token_bytes = config.compilation_config.static_forward_context, cache.page_bytes // PAGE
        for name, index in self._opened.names.items():
            layers[name].impl.cache, layers[name].impl.layer_index = cache, index
        # A prefix hit recomputes its last tokens, to refill the recent window. At least 2: with one token left it would
        # run as a decode, perhaps in the step that writes its history.
        self._history = HistoryManager.config(recomputed=max(cache.spec.windows.recent, 2))
        for layer in layers.values():
            if getattr(layer, "is_draft_layer", False):
                layer.get_kv_cache_config = functools.partial(self._beside_history, layer.get_kv_cache_config)
        # In this order, so that of one request's blocks vLLM evicts the sink last.
        layers[HISTORY] = Pages(token_bytes, self._describe_history, self._bind_history)
        if config.cache_config.enable_prefix_caching and cache.sink_bytes:
            layers[SINKS] = Pages(token_bytes, self._describe_sinks, cache.bind_sinks)
        self._groups: dict[str, int] = {}  # each layer's cache group, once vLLM has allocated
        self._running: set[str] = set()
        self._is_streaming = self._warmed_up = False
        self._real_batch: InputBatch | None = None
        self._drift: DriftSampler | None = None
        self._metrics: Metrics | None = None
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            labels = {"model_name": config.model_config.served_model_name, "tp_rank": str(self._opened.rank)}
            labels["dp_rank"] = str(config.parallel_config.data_parallel_index)
            self._metrics = Metrics(self._opened.profile, cache.spec.windows, labels)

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
            block_stride_alignment=page if tokens > PAGE else worker.ALIGNMENT,
        )

    def _describe_history(self) -> KVCacheLayerConfig:
        return KVCacheLayerConfig(self._history, self._spec(torch.uint8))

    def _beside_history(self, describe: Callable[[VllmConfig], Any], config: VllmConfig) -> KVCacheLayerConfig:
        """Put a draft model's layer in the history's group. In its own, each of its pages would take a whole block."""
        own = describe(config)
        return replace(own, manager_config=self._history) if own.manager_cls is upstream.FullAttentionManager else own

    def _describe_sinks(self) -> KVCacheLayerConfig:
        # int8 beside the history's uint8 makes vLLM zero new history blocks. An old sink, read as scales, could be NaN.
        spec, windows = self._spec(torch.int8), self.cache.spec.windows
        return SinkManager.layer_config(
            spec,
            blocks=-(-self.cache.sink_bytes // spec.page_size_bytes),
            sink=windows.sink,
            published_at=self.cache.published_at,
        )

    def _bind_history(self, blocks: Tensor) -> None:
        self.cache.bind_history(blocks)
        self._blocks = len(blocks), blocks.stride(0), blocks.shape[1] // self.cache.page_bytes * PAGE
        if self._groups and self._config.cache_config.enable_extensible_kv_cache:  # it has grown to its final size
            self._announce()

    def initialize_kv_cache(self, kv_cache_config: upstream.KVCacheConfig, block_tables: upstream.BlockTables) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        groups, self._block_tables = kv_cache_config.kv_cache_groups, block_tables
        self._groups = {name: at for at, group in enumerate(groups) for name in group.layer_names}
        ours = [block_tables.block_tables[self._groups[name]].gpu for name in (HISTORY, SINKS) if name in self._groups]
        self.cache.bind_block_tables(*ours)
        self.cache.shares_null_block = len(groups) > len(ours)
        if self._metrics is not None:
            self._drift = DriftSampler(self.cache, self.cache.table, self._metrics.report_errors)
        is_profiling = kv_cache_config.hash_block_size is None  # a few blocks, with which vLLM measures its graphs
        if not (is_profiling or self._config.cache_config.enable_extensible_kv_cache):
            self._announce()

    def _announce(self) -> None:
        """Log the start-up line."""
        cache, opened, (blocks, block_bytes, block_tokens) = self.cache, self._opened, self._blocks
        tokens, memory = (blocks - 1) * block_tokens, blocks * block_bytes + cache.window_buffer.nbytes
        capacity = tokens, memory, memory // (2 * cache.spec.elements), cache.max_num_seqs
        notes = [f"their windows take {cache.window_buffer.nbytes / GIB:.1f} GiB of that"]
        (log.debug if opened.rank else log.info)(startup_line(opened.profile, cache, *capacity, notes, opened.folding))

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
            self.cache.resume(req_index, num_computed, self._config.max_concurrent_batches - 1)
        else:
            sink_blocks = new_req_data.block_ids[self._groups[SINKS]] if SINKS in self._groups else ()
            self.cache.admit(req_index, num_computed, tuple(sink_blocks))

    # Steps

    def preprocess_state(self, input_batch: InputBatch, *rest: Any) -> None:
        """Remember the batch. vLLM skips this call in dummy runs, so `prepare_attn` can tell them from real steps."""
        super().preprocess_state(input_batch, *rest)
        self._real_batch = input_batch

    def prepare_attn(
        self, input_batch: InputBatch, cudagraph_mode: Any, *rest: Any, for_capture: bool = False, **more: Any
    ) -> dict[str, Any]:
        """The attention metadata by layer name: vLLM's own, and one `Step` for all packed layers."""
        metadata = super().prepare_attn(input_batch, cudagraph_mode, *rest, for_capture=for_capture, **more)
        if input_batch is self._real_batch:
            self._real_batch = None  # a draft model may call again with it, for its own layers
            scheduled = Scheduled(
                req_slots=input_batch.idx_mapping_np,
                num_computed=input_batch.num_computed_tokens_np,
                query_lens=input_batch.num_scheduled_tokens,
                is_prefilling=input_batch.is_prefilling_np,
                seq_lens=input_batch.seq_lens,
                num_blocks=self._block_tables.num_blocks.np[self._groups[HISTORY], input_batch.idx_mapping_np],
            )
            in_graph = cudagraph_mode == upstream.CUDAGraphMode.FULL
            step = self.cache.begin_step(scheduled, input_batch.num_reqs_after_padding if in_graph else None)
            self._observe(scheduled)
        elif for_capture:
            step = self.cache.padding_step(input_batch.num_reqs, input_batch.num_tokens // input_batch.num_reqs)
        else:  # an eager dummy run, or a draft model's call: the packed layers have nothing to do
            step = Step()
        return metadata | dict.fromkeys(self._opened.names, step)

    def postprocess_state(self, *arguments: Any) -> None:
        super().postprocess_state(*arguments)
        self.cache.end_step()
        if self._drift is not None:
            self._drift.settle()

    def _observe(self, scheduled: Scheduled) -> None:
        """Feed the metrics of hits and rounding error."""
        if not self._warmed_up or self._metrics is None or self._drift is None:
            return
        slots, starts, query_lens, prefills, *_ = scheduled
        if prefills.any():
            self._drift.before_prefill(_requests(slots[prefills], starts[prefills], (starts + query_lens)[prefills]))
            self._metrics.report_hits(self.cache.hits)
        else:  # up to the last token that cannot be speculative
            self._drift.before_decode(_requests(slots, starts, starts + 1 - self.cache.spec.windows.spare))


def _requests(*columns: Any) -> list[Request]:
    spans = zip(*(column.tolist() for column in columns), strict=True)
    return [Request(slot, start, end, lambda: None) for slot, start, end in spans]
