"""Runs tokens through the loaded model before it has a cache, and shows each call of attention to a watcher."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention import Scoring
from oscar_kv.engines.sglang import latent, local, upstream
from oscar_kv.engines.sglang.backend import packed_pool, require_plain_call
from oscar_kv.engines.sglang.upstream import (
    AttentionBackend,
    ModelRunner,
    RadixAttention,
    context,
    dp_attention,
    forward_batch_info,
    overrides,
)
from oscar_kv.errors import OscarError
from oscar_kv.profile.identity import attention_modules
from oscar_kv.serving.weights import Convention


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """One rank's part of a call of attention. The tensors are [tokens, heads, D], as transformers has them."""

    index: int  # of the layer whose keys and values these are
    layer: RadixAttention
    convention: Convention
    is_local: bool  # sliding or chunked
    is_reader: bool  # it brought no keys, and reads those of an earlier layer
    queries: Tensor
    keys: Tensor
    values: Tensor
    scoring: Scoring
    output: Tensor  # exact, [tokens, query heads·D]; the model goes on with what the watcher leaves in it


class DummyRun:
    """Uses a copy of the runner with pools of one page, so it leaves no state. All ranks must run it together."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner = copy.copy(runner)
        configurator, page = runner.kv_cache_configurator, runner.page_size
        sizes = configurator._derive_pool_sizes(config=upstream.MemoryPoolConfig(page, 1, page, page))
        logging.disable(logging.INFO)  # SGLang would announce these pools as the cache
        try:
            with context.get_schedule().override(max_mamba_cache_size=1):
                pools = configurator._init_pools(sizes=sizes, req_to_token_pool=None, token_to_kv_pool_allocator=None)
            for name in ("req_to_token_pool", "token_to_kv_pool", "token_to_kv_pool_allocator"):
                setattr(runner, name, getattr(pools, name))
            packed_pool(pools.token_to_kv_pool)
            if pools.state is not None:
                pools.state.bind_routes(pools.token_to_kv_pool.layer_router)
                pools.token_to_kv_pool_allocator.state = pools.state
            runner.init_runner_ids()
            self._exact = _ExactBackend(runner)
            self._backend = upstream.backend_setup.attn_backend_wrapper(runner, self._exact)
        finally:
            logging.disable(logging.NOTSET)
        self._states = pools.state
        is_hybrid = isinstance(self._backend, upstream.HybridLinearAttnBackend)
        if (self._backend.full_attn_backend if is_hybrid else self._backend) is not self._exact:
            raise OscarError(
                f"SGLang attends for this model with its own {type(self._backend).__name__}, which cannot read the "
                "2-bit cache. Use another --kv-cache-dtype."
            )

    @torch.no_grad()
    def run(self, tokens: Sequence[int], watch: Callable[[AttentionCall], None], *, offset: int = 0) -> None:
        """One prefill of one sequence, from an empty state. `offset` is its first position.

        Where ranks share out a step's tokens, padding follows them, so that all ranks get as many.
        """
        if dp_attention.require_mlp_sync():
            tokens = [*tokens, *[tokens[-1]] * (-len(tokens) % context.get_parallel().attn_tp_size)]
        runner, batch = self._runner, self._batch(tokens, offset)
        if self._states is not None:
            for state in (*self._states.pool.mamba_cache.conv, self._states.pool.mamba_cache.temporal):
                state.zero_()
        if runner.lora_manager is not None:
            batch = dataclasses.replace(batch, lora_ids=[None])
            runner.lora_manager.fetch_new_loras({None})
            runner.lora_manager.prepare_lora_batch(batch)
        stages = context.get_parallel().pp_group
        handed = None if stages.is_first_rank else forward_batch_info.PPProxyTensors(stages.recv_tensor_dict())
        self._exact.watch = watch
        with (
            runner.model_context(),
            context.get_forward().scoped(forward_batch=batch),
            upstream.forward_context(upstream.ForwardContext(attn_backend=self._backend), forward_batch=batch),
        ):
            self._backend.init_forward_metadata(batch)
            more = runner._extend_forward_kwargs(batch, handed)
            output = runner.model.forward(batch.input_ids, batch.positions, batch, **more)
        if not stages.is_last_rank:
            stages.send_tensor_dict(output.tensors)
        self._exact.written.clear()

    def _batch(self, tokens: Sequence[int], offset: int) -> Any:
        runner, count = self._runner, len(tokens)

        def one(value: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.tensor([value], dtype=dtype, device=runner.device)

        positions = torch.arange(offset, offset + count, device=runner.device)
        batch = forward_batch_info.ForwardBatch(
            forward_mode=upstream.ForwardMode.EXTEND,
            batch_size=1,
            input_ids=torch.tensor(tokens, device=runner.device),
            positions=positions,
            mrope_positions=positions.repeat(3, 1),
            req_pool_indices=one(0, torch.int64),
            out_cache_loc=torch.zeros_like(positions),
            seq_lens=one(count, torch.int64),
            seq_lens_cpu=torch.tensor([count]),
            seq_lens_sum=count,
            extend_num_tokens=count,
            extend_seq_lens=one(count),
            extend_seq_lens_cpu=[count],
            extend_prefix_lens=one(0),
            extend_prefix_lens_cpu=[0],
            extend_start_loc=one(0),
            spec_algorithm=runner.spec_algorithm,
            capture_hidden_mode=forward_batch_info.CaptureHiddenMode.NULL,
        )
        if dp_attention.require_mlp_sync():
            _set_dp_token_counts(batch, count, runner.device)
        runner.runner_ids.bind_runner_slots(batch)
        return runner.prepare_dummy_forward_batch(batch)


def _set_dp_token_counts(batch: Any, count: int, device: str) -> None:
    """Tell the layers that gather across data-parallel groups that each group brings `count` tokens."""
    counts = [count] * (context.get_parallel().attn_dp_size if dp_attention.require_mlp_tp_gather() else 1)
    batch.global_num_tokens_cpu = batch.global_num_tokens_for_logprob_cpu = batch.global_num_tokens_padded_cpu = counts
    batch.global_num_tokens_gpu = batch.global_num_tokens_for_logprob_gpu = torch.tensor(counts, device=device)
    batch.dp_padding_mode, batch.global_dp_buffer_len = dp_attention.DpPaddingMode.SUM_LEN, sum(counts)
    batch.is_extend_in_batch = True
    dp_attention.set_dp_buffer_len_from_batch(batch)
    dp_attention.set_is_extend_in_batch(True)


def blocks_of(model: Any) -> dict[int, tuple[Any, Any]]:
    """The module that holds each layer's projections, and its `RadixAttention`."""
    if (layers := getattr(model, "attention_instances", None)) is not None:
        return {index: (block, layers.get(index)) for index, block in attention_modules(model.model).items()}
    pairs = [(block, child) for block in model.modules() for child in latent.children(block)]
    return {child.graph_layer_id: (block, child) for block, child in pairs if isinstance(child, RadixAttention)}


def _convention(model: Any, block: Any) -> Convention:
    """What SGLang's loaders of Llama 4 and of MiMo-V2 do to the weights."""
    scale = block.v_scale if getattr(block, "v_scale_folded", False) else 1.0
    return Convention(hasattr(model, "permute_qk_weight_for_rotary"), scale)


@overrides(AttentionBackend, own=("__init__",))
class _ExactBackend(AttentionBackend):
    """Attends without a cache, and shows each call to `watch`."""

    watch: Callable[[AttentionCall], None]

    def __init__(self, runner: ModelRunner) -> None:
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self.runner_ids, self._config = runner.runner_ids, runner.model_config
        self.written: dict[int, tuple[Tensor, Tensor]] = {}
        blocks = blocks_of(runner.model)
        self._is_read = {layer.layer_id for index, (_, layer) in blocks.items() if layer and layer.layer_id != index}
        self._conventions = {index: _convention(runner.model, block) for index, (block, _) in blocks.items()}

    def forward_extend(
        self,
        q: Tensor,
        k: Any,
        v: Any,
        layer: RadixAttention,
        forward_batch: Any,
        save_kv_cache: bool = True,
        **extra: Any,
    ) -> Tensor:
        index, is_reader, chunk = layer.layer_id, k is None, self._config.attention_chunk_size
        require_plain_call(layer, k, save_kv_cache, extra)
        if is_reader:
            k, v = self.written[index]
        elif index in self._is_read:
            self.written[index] = k, v
        q, scoring = q.reshape(len(q), layer.tp_q_head_num, -1), local.scoring_of(layer, extra.get("sinks"))
        firsts = local.first_visible(layer, chunk, torch.arange(len(q), device=q.device))
        output = local.attend_exactly(q, k, v, firsts, scoring)
        is_local = bool(local.first_visible(layer, chunk, torch.tensor(self._config.context_len - 1)))
        own = self._conventions.get(index, Convention())
        shown = own.in_order(q), own.in_order(k), v * own.value_scale
        self.watch(AttentionCall(index, layer, own, is_local, is_reader, *shown, scoring, output))
        return output
