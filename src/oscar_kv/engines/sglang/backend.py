"""The cache behind SGLang's interfaces: a KV pool, and an attention backend."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from oscar_kv.attention import PAGE
from oscar_kv.cache.budget import GIB
from oscar_kv.engines.sglang.slots import Slots
from oscar_kv.engines.sglang.upstream import (
    HYBRID_POOLS,
    AttentionBackend,
    AttentionType,
    KVCache,
    KVDemand,
    MHATokenToKVPool,
    ModelRunner,
    RadixAttention,
    RadixKey,
    SharedReadEnds,
    overrides,
    verify_mask,
)
from oscar_kv.errors import OscarError


@overrides(KVCache, own=("__init__", "_of_request", "_refuse", "get_kv_size_bytes", "move_kv_cache"))
class Pool(KVCache):
    """The full-attention layers' pool. In a dummy run it has no cache."""

    head_num = 1  # so that a transfer never splits a page by heads

    def __init__(
        self, slots: Slots | None, size: int, page_size: int, layer_num: int, device: str, is_latent: bool
    ) -> None:
        # SGLang's fused RoPE kernel writes keys straight into any pool that claims to be bfloat16.
        super().__init__(size, page_size, torch.uint8, layer_num, device, enable_memory_saver=False)
        self.slots: Any = slots
        self._bytes, self._is_latent = 0 if slots is None else slots.cache.pool.nbytes, is_latent
        self.mem_usage = self._bytes / GIB

    def get_kv_size_bytes(self) -> int | tuple[int, int]:
        """SGLang expects one number of an MLA pool, and of others the keys' and the values'."""
        return self._bytes if self._is_latent else (self._bytes, 0)

    def move_kv_cache(self, target: Tensor, source: Tensor) -> None:
        """SGLang moves accepted speculative tokens to the front. Those of a chain are there already."""

    def get_cpu_copy(self, indices: Tensor, mamba_indices: None = None, req_pool_index: int = 0) -> tuple[Tensor, ...]:
        """Copy a retracted request's pages and windows to the host, as a decode server cannot compute them again."""
        return tuple(memory[index].cpu() for memory, index in self._of_request(indices, req_pool_index))

    def load_cpu_copy(
        self, kv_cache_cpu: Any, indices: Tensor, mamba_indices: None = None, req_pool_index: int = 0
    ) -> None:
        for (memory, index), part in zip(self._of_request(indices, req_pool_index), kv_cache_cpu, strict=True):
            memory[index] = part.to(memory.device)

    def _of_request(self, indices: Tensor, req_slot: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield buffers and indices into them for the token slots `indices` [seq_len], in parts that fit in scratch."""
        if indices.is_cuda:
            torch.cuda.synchronize(indices.device)  # a step of the slot's last request may still be running
        numbers = indices[:: self.page_size].long() // self.page_size
        yield from ((self.slots.pages, part) for part in numbers.split(self.slots.budget.window_pages))
        yield self.slots.fixed_windows, numbers.new_tensor([req_slot])

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A feature of SGLang tried to use the 2-bit cache as plain keys and values. Turn it off.")

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = _refuse


class Allocator:
    """Lends the full-attention layers' pages to the windows, and evicts from the prefix cache `tree` for them."""

    def __init__(self, tree: Any) -> None:
        whole = tree.token_to_kv_pool_allocator
        self._tree, self._pages = tree, getattr(whole, "full_attn_allocator", whole)  # not the sliding layers'

    @property
    def free_tokens(self) -> int:
        return self._pages.available_size()

    def borrow(self, tokens: int) -> Tensor:
        if self.free_tokens < tokens:
            self._tree.evict_for_alloc(KVDemand(full_tokens=tokens))
        if (token_slots := self._pages.alloc(tokens)) is None:
            raise RuntimeError(f"New requests' windows take {tokens} tokens, but only {self.free_tokens} are free.")
        return token_slots[::PAGE] // PAGE

    def give_back(self, pages: Tensor) -> None:
        each = self._pages.page_size // PAGE
        self._pages.free_page_ids(pages if each == 1 else pages[::each] // each)

    def opening(self, request: Any, sink: int) -> Any:
        """The prefix cache's key for the pages that cover a request's sink. With EAGLE it takes the next token too."""
        count = -(-sink // self._pages.page_size) * self._pages.page_size + 1
        return RadixKey.from_req(request, request.origin_input_ids[:count] + request.output_ids[:count])[:count]

    def is_cached(self, opening: Any) -> bool:
        """Ask without counting it as a use."""
        return self._tree.tree_core.match_full_device_prefix(opening)[0] >= len(opening.token_ids) - 1


def create_pool(slots: Slots | None, model_dtype: torch.dtype, size: int, **options: Any) -> KVCache:
    """Build a pool where SGLang would call its pool class. Sliding layers get its own, at 16 bits."""
    if options.get("allocation_label") == "SWA":
        return MHATokenToKVPool(size, **options | {"dtype": model_dtype})
    return Pool(slots, size, options["page_size"], options["layer_num"], options["device"], "kv_lora_rank" in options)


def packed_pool(pool: KVCache) -> Pool:
    """Find our pool, which a hybrid model's pool wraps."""
    inner = pool.full_kv_pool if type(pool) in HYBRID_POOLS else pool
    if not isinstance(inner, Pool):
        raise OscarError(
            f"SGLang keeps this model in its own {type(pool).__name__}, which holds more than keys and values. "
            "Use another --kv-cache-dtype."
        )
    return inner


def require_plain_call(layer: RadixAttention, keys: Tensor | None, saves: bool, extra: dict[str, Any]) -> None:
    """Refuse whatever the cache would otherwise ignore."""
    found = {
        "is not causal": layer.attn_type != AttentionType.DECODER or layer.is_cross_attention,
        "stores its keys by itself": saves == (keys is None),
        "scales its scores by position": layer.xai_temperature_len > 0,
        "asks its backend for positions": layer.pos_encoding_mode != "NONE",
        f"caps its scores by {layer.logit_capping_method}": layer.logit_cap and layer.logit_capping_method != "tanh",
        "anchors its window": layer.window_anchor_at_start,
        **{f"takes `{name}`": value is not None for name, value in extra.items() if name != "sinks"},
    }
    if what := next((what for what, is_so in found.items() if is_so), None):
        raise OscarError(
            f"The attention of layer {layer.layer_id} {what}, which the 2-bit cache cannot serve. "
            "Use another --kv-cache-dtype."
        )


@overrides(AttentionBackend, own=("__init__", "_attend", "get_cpu_graph_seq_len_fill_value"))
class Backend(AttentionBackend):
    forward_metadata: Any  # the step's DecodeBatch or PrefillBatch
    extend_dummy_seqs_capped_by_req_pool = True
    needs_cpu_seq_lens = False
    verify_mask = None

    def __init__(self, runner: ModelRunner) -> None:
        pool, request_pool = packed_pool(runner.token_to_kv_pool), runner.req_to_token_pool
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, request_pool
        self.runner_ids, self._cache, self._is_latent = runner.runner_ids, pool.slots.cache, runner.use_mla_backend
        self._decode_len, batch = pool.slots.windows.spare + 1, request_pool.size
        ours, theirs = self._cache.table.first_slots, request_pool.req_to_token[:, ::PAGE]
        self._tables = ours[:, : theirs.shape[1]], theirs[:, : ours.shape[1]]
        if self._decode_len > 1:  # nobody reads it, but without one SGLang builds a mask as long as the context
            mask = torch.zeros(batch * self._decode_len**2, dtype=torch.bool, device=self._cache.device)
            self.verify_mask = verify_mask.VerifyMask(mask, verify_mask.TreeMaskMode.QLEN_ONLY, batch, is_read=False)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The cache has its decode buffers already."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1  # for the other layers' backends; ours knows padding by its request slot, 0

    get_cpu_graph_seq_len_fill_value = get_cuda_graph_seq_len_fill_value

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """Nothing here depends on what was drafted."""

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if forward_batch.forward_mode.is_extend_without_speculative():
            query_lens, slots = forward_batch.extend_seq_lens_cpu, forward_batch.req_pool_indices_cpu
            slots = [0] * len(query_lens) if slots is None else slots.tolist()  # a warm-up has no request slots
            ranges, room = [], self._tables[0].shape[1] * PAGE
            for slot, start, count in zip(slots, forward_batch.extend_prefix_lens_cpu, query_lens, strict=False):
                while not slot and count > room:  # padding is split to fit the table
                    ranges.append((0, 0, room))
                    count -= room
                ranges.append((slot, start, count))
            self.forward_metadata = self._cache.prefill_batch(ranges)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        mode, slots, seq_lens = forward_batch.forward_mode, forward_batch.req_pool_indices, forward_batch.seq_lens
        ours, theirs = self._tables
        ours.index_put_((slots,), theirs[slots])  # a copy, as the overlap scheduler changes its table during the step
        if mode.is_decode() or mode.is_target_verify():
            query_len, seq_lens = (1, seq_lens) if mode.is_decode() else (self._decode_len, seq_lens + self._decode_len)
            self._cache.set_requests(slots)
            self._cache.set_seq_lens(seq_lens * (slots > 0))
            self.forward_metadata = self._cache.decode_batch(slice(len(slots)), query_len)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **extra: Any,
    ) -> Tensor:
        """q and the result are [tokens, query heads·D], and k and v [tokens, KV heads, D]."""
        if save_kv_cache == (k is None) or any(value is not None for name, value in extra.items() if name != "sinks"):
            require_plain_call(layer, k, save_kv_cache, extra)
        if self._is_latent:  # absorbed MLA's key is the latent, then the RoPE channels
            k = k[..., v.shape[2] :]
        if layer.layer_id in self._cache.spec.shared:
            k, v = self._cache.share(layer.layer_id, k, v)
        q = q.view(len(q), layer.tp_q_head_num, -1)
        return self._cache.attend(layer.layer_id, q, k, v, self.forward_metadata).flatten(1)

    forward_decode = forward_extend = _attend


@overrides(AttentionBackend, own=("__init__", "_attend"))
class SplitBackend(Backend):
    """For a model that also has sliding or chunked layers, which go to `local`."""

    def __init__(self, runner: ModelRunner, local: AttentionBackend) -> None:
        super().__init__(runner)
        self._local, self.needs_cpu_seq_lens = local, local.needs_cpu_seq_lens

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._local.init_cuda_graph_state(max_bs, max_num_tokens)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata_out_graph(forward_batch)
        super().init_forward_metadata_in_graph(forward_batch)
        self._local.init_forward_metadata(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        self._local.init_forward_metadata_out_graph(forward_batch, in_capture)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        super().init_forward_metadata_in_graph(forward_batch)
        self._local.init_forward_metadata_in_graph(forward_batch)

    def on_after_cuda_graph_warmup(self) -> None:
        self._local.on_after_cuda_graph_warmup()

    def shared_read_ends(self, fm: Any) -> SharedReadEnds:
        return SharedReadEnds.max_of([super().shared_read_ends(fm), self._local.shared_read_ends(fm)])

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layer: RadixAttention, *more: Any, **extra: Any) -> Tensor:
        attend = super()._attend if layer.layer_id in self._cache.layers else self._local.forward
        return attend(q, k, v, layer, *more, **extra)

    forward_decode = forward_extend = _attend
