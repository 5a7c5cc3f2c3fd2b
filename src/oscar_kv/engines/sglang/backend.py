"""The cache in the shapes that SGLang expects: a KV pool, and an attention backend."""

from typing import Any, NoReturn

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import TreeMaskMode, VerifyMask
from sglang.srt.mem_cache.memory_pool import KVCache
from torch import Tensor

from oscar_kv.serving.cache import ServerCache


class Pool(KVCache):
    def __init__(self, cache: ServerCache) -> None:
        # SGLang's fused RoPE kernel writes keys straight into any pool that claims to be bfloat16.
        size, page_size = cache.budget.tokens, cache.budget.page_size
        super().__init__(size, page_size, torch.uint8, len(cache.layers), cache.device.type, enable_memory_saver=False)
        self.cache = cache
        self._finalize_allocation_log(size)

    def get_kv_size_bytes(self) -> int:
        return self.cache.nbytes

    def move_kv_cache(self, target: Tensor, source: Tensor) -> None:
        """SGLang moves accepted drafts to the front. Those of a chain are there already."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A feature of SGLang tried to use the 2-bit cache as plain keys and values. Turn it off.")

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = _refuse


class Backend(AttentionBackend):
    forward_metadata: Any  # the step's DecodeBatch or PrefillBatch
    extend_dummy_seqs_capped_by_req_pool = True
    needs_cpu_seq_lens = False
    verify_mask = None

    def __init__(self, pool: Pool, request_pool: Any) -> None:
        self.token_to_kv_pool, self.req_to_token_pool, self._cache = pool, request_pool, pool.cache
        self._drafts, rows = pool.cache.spec.windows.spare + 1, request_pool.size
        if self._drafts > 1:  # nobody reads it, but without one SGLang builds a mask as long as the context
            mask = torch.zeros(rows * self._drafts**2, dtype=torch.bool, device=pool.cache.device)
            self.verify_mask = VerifyMask(mask, TreeMaskMode.QLEN_ONLY, rows, is_read=False)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._cache.reserve(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1  # padding is a first token in row 0, which no request gets

    get_cpu_graph_seq_len_fill_value = get_cuda_graph_seq_len_fill_value

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """Nothing here depends on what was drafted."""

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if forward_batch.forward_mode.is_extend_without_speculative():
            counts, rows = forward_batch.extend_seq_lens_cpu, forward_batch.req_pool_indices_cpu
            rows = [0] * len(counts) if rows is None else rows.tolist()  # a warm-up's rows are not its own
            spans = zip(rows, forward_batch.extend_prefix_lens_cpu, counts, strict=False)
            self.forward_metadata = self._cache.prefill_batch(spans)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        mode, rows, lengths = forward_batch.forward_mode, forward_batch.req_pool_indices, forward_batch.seq_lens
        self._cache.copy_table(rows.long())
        if mode.is_decode():
            self.forward_metadata = self._cache.decode_batch(rows, lengths, 1)
        elif mode.is_target_verify():
            self.forward_metadata = self._cache.decode_batch(rows, lengths + self._drafts, self._drafts)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, save_kv_cache: bool = True, **extra: Any
    ) -> Tensor:
        if not save_kv_cache or any(value is not None for value in extra.values()):
            raise RuntimeError(f"The 2-bit cache cannot serve this call of attention: {save_kv_cache=}, {list(extra)}.")
        return self._cache.attend(layer.layer_id, q, k, v, self.forward_metadata)

    forward_decode = forward_extend = _attend
