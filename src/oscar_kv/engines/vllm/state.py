"""Mixed into vLLM's `ModelState`, which is made once the weights are loaded and is told of every request and step."""

import functools
import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, KVQuantMode

from oscar_kv.attention import PAGE
from oscar_kv.cache.budget import GIB
from oscar_kv.cache.drift import DriftSampler
from oscar_kv.cache.rows import Request
from oscar_kv.engines.vllm import worker
from oscar_kv.engines.vllm.backend import HISTORY, SINKS, Pages
from oscar_kv.engines.vllm.managers import HistoryManager, SinkManager
from oscar_kv.engines.vllm.steps import Scheduled, Step
from oscar_kv.serving.metrics import Metrics

log = logging.getLogger("vllm.oscar_kv")


class State:
    def __init__(self, config: Any, model: Any, encoder_cache: Any, device: torch.device) -> None:
        super().__init__(config, model, encoder_cache, device)  # type: ignore[call-arg]
        self._config, self._opened = config, worker.open_cache(config, model, device)
        self.cache = cache = self._opened.cache
        layers, token_bytes = config.compilation_config.static_forward_context, cache.page_bytes // PAGE
        for name, index in self._opened.names.items():
            layers[name].impl.attend = functools.partial(cache.attend, index)
        # One token alone could run in the very decode step that writes its history.
        self._history = HistoryManager.config(recomputed=max(cache.spec.windows.recent, 2))
        for layer in layers.values():
            if getattr(layer, "is_draft_layer", False):
                layer.get_kv_cache_config = functools.partial(self._beside_history, layer.get_kv_cache_config)
        # In this order, so that of one request's blocks vLLM evicts the sink last.
        layers[HISTORY] = Pages(token_bytes, self._describe_history, self._bind_history)
        if config.cache_config.enable_prefix_caching and cache.sink_bytes:
            layers[SINKS] = Pages(token_bytes, self._describe_sinks, cache.bind_sinks)
        self._groups: dict[str, int] = {}  # by layer, once vLLM has allocated
        self._running: set[str] = set()
        self._continues = self._serving = False
        self._real: Any = None  # the batch of a step that has requests
        self._drift: DriftSampler | None = None
        self._metrics: Metrics | None = None
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            labels = {"model_name": config.model_config.served_model_name, "tp_rank": str(self._opened.rank)}
            labels["dp_rank"] = str(config.parallel_config.data_parallel_index)
            self._metrics = Metrics(self._opened.profile, labels)

    # Memory

    def _spec(self, dtype: torch.dtype) -> Any:
        tokens, page = math.lcm(PAGE, self._config.cache_config.block_size), self.cache.page_bytes
        return AttentionSpec(
            block_size=tokens,
            num_kv_heads=1,
            head_size=page // PAGE,
            state_content_bytes=page // PAGE,
            dtype=dtype,
            max_tp_shards=1 if self._config.model_config.use_mla else None,  # so the host keeps one rank's latents
            kv_quant_mode=KVQuantMode.CUSTOM,
            block_stride_alignment=page if tokens > PAGE else worker.ALIGNMENT,
        )

    def _describe_history(self) -> Any:
        return KVCacheLayerConfig(self._history, self._spec(torch.uint8))

    def _beside_history(self, describe: Callable[[Any], Any], config: Any) -> Any:
        """In a group of its own, a draft model's page would take a whole block."""
        own = describe(config)
        return replace(own, manager_config=self._history) if own.manager_cls is FullAttentionManager else own

    def _describe_sinks(self) -> Any:
        # With two dtypes vLLM zeroes each block of history that it hands out. A sink read as scales may not be finite.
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

    def initialize_kv_cache(self, layout: Any, tables: Any) -> None:
        super().initialize_kv_cache(layout, tables)  # type: ignore[misc]
        self._groups = {name: at for at, group in enumerate(layout.kv_cache_groups) for name in group.layer_names}
        ours = [tables.block_tables[self._groups[name]].gpu for name in (HISTORY, SINKS) if name in self._groups]
        self._tables = tables
        self.cache.connect(*ours)
        self.cache.shares_null_block = len(layout.kv_cache_groups) > len(ours)
        if self._metrics is not None:
            self._drift = DriftSampler(self.cache, self.cache.table, self._metrics.report_errors)
        is_trial = layout.hash_block_size is None  # a few blocks, with which vLLM measures its graphs
        if not (is_trial or self._config.cache_config.enable_extensible_kv_cache):
            self._announce()

    def _announce(self) -> None:
        cache, profile, windows = self.cache, self._opened.profile, self.cache.spec.windows
        blocks, block_bytes, block_tokens = self._blocks
        memory = blocks * block_bytes + cache.rows.nbytes
        room, plain = (blocks - 1) * block_tokens, memory // (2 * cache.spec.elements)
        paths = " and ".join(sorted({store.path for store in cache.stores.values()}))
        (log.debug if self._opened.rank else log.info)(
            f"oscar-kv: {profile.method} cache at {profile.bits_per_element:.2f} bits an element: {room:,} tokens fit "
            f"in {memory / GIB:.1f} GiB, {room / plain:.2f}x BF16's {plain:,}; up to {cache.padding} running requests "
            f"with {windows.sink} + {windows.recent} exact tokens, which take {cache.rows.nbytes / GIB:.1f} GiB of "
            f"that; {paths} attention; {self._opened.folding}"
        )

    # Requests

    def remove_request(self, name: str) -> None:
        """vLLM also calls this just before each `add_request`. If that one is running, it only got more input."""
        super().remove_request(name)  # type: ignore[misc]
        self._continues = name in self._running
        self._running.discard(name)

    def add_request(self, row: int, request: Any) -> None:
        super().add_request(row, request)  # type: ignore[misc]
        self._running.add(request.req_id)
        self._serving |= not (request.req_id.startswith("_") and "warmup" in request.req_id)  # vLLM's own are made up
        if self._continues:
            self.cache.resume(row, request.num_computed_tokens, self._config.max_concurrent_batches - 1)
        else:
            blocks = request.block_ids[self._groups[SINKS]] if SINKS in self._groups else ()
            self.cache.admit(row, request.num_computed_tokens, tuple(blocks))

    # Steps

    def preprocess_state(self, batch: Any, *rest: Any) -> None:
        super().preprocess_state(batch, *rest)  # type: ignore[misc]
        self._real = batch

    def prepare_attn(self, batch: Any, graphs: Any, *rest: Any, for_capture: bool = False, **more: Any) -> Any:
        metadata = super().prepare_attn(batch, graphs, *rest, for_capture=for_capture, **more)  # type: ignore[misc]
        if batch is self._real:
            self._real, counts = None, batch.num_scheduled_tokens  # a draft model may ask again, for its own layers
            rows, starts = batch.idx_mapping_np, batch.num_computed_tokens_np
            blocks = self._tables.num_blocks.np[self._groups[HISTORY], rows]
            scheduled = Scheduled(rows, starts, counts, batch.is_prefilling_np, batch.seq_lens, blocks)
            graph = batch.num_reqs_after_padding if graphs == CUDAGraphMode.FULL else None
            step = self.cache.begin_step(scheduled, graph)
            self._observe(scheduled)
        elif for_capture:
            step = self.cache.padding_step(batch.num_reqs, batch.num_tokens // batch.num_reqs)
        else:
            step = Step()
        return metadata | dict.fromkeys(self._opened.names, step)

    def postprocess_state(self, *arguments: Any) -> None:
        super().postprocess_state(*arguments)  # type: ignore[misc]
        self.cache.end_step()
        if self._drift is not None:
            self._drift.settle()

    def _observe(self, scheduled: Scheduled) -> None:
        if not self._serving or self._metrics is None or self._drift is None:
            return
        rows, starts, counts, prefilling, *_ = scheduled
        if prefilling.any():
            self._drift.before_prefill(_requests(rows[prefilling], starts[prefilling], (starts + counts)[prefilling]))
            self._metrics.report_hits(self.cache.hits)
        else:  # up to the last token that is surely no draft
            self._drift.before_decode(_requests(rows, starts, starts + 1 - self.cache.spec.windows.spare))


def _requests(*columns: Any) -> list[Request]:
    spans = zip(*(column.tolist() for column in columns), strict=True)
    return [Request(row, start, end, lambda: None) for row, start, end in spans]
