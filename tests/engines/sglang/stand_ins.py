"""SGLang's launcher, with PyTorch in place of the operators that a CPU lacks. Those for drafts know only chains.

Its workers are forks, so they keep the stand-ins and need not import SGLang again.
"""

import multiprocessing
import os
import runpy
import sys
from types import SimpleNamespace

import torch
from sglang.srt.disaggregation import mode

from oscar_kv.engines.sglang import support
from oscar_kv.serving.expanded import Expanded
from oscar_kv.serving.patching import wrap
from tests.engines.sglang import operators


def link_chain(seq_lens, positions, index, following, sibling):
    count = index.shape[1]
    positions.copy_((seq_lens[:, None] + torch.arange(count)).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))
    following.copy_(torch.tensor([*range(1, count), -1]))
    sibling.fill_(-1)


def link_mask(mask, seq_lens, positions, index, following, sibling, batch, count):
    assert (mask.view(batch, count, count) == torch.ones(count, count).tril()).all(), "These drafts are a tree."
    link_chain(seq_lens, positions, index, following, sibling)


def accept(*, predicts, accept_index, accept_token_num, candidates, retrieve_index, target_predict, **_):
    accept_token_num.copy_((candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1))
    accept_index.copy_(retrieve_index.where(torch.arange(candidates.shape[1]) <= accept_token_num[:, None], -1))
    predicts.copy_(target_predict.flatten())
    return predicts, accept_index, accept_token_num


def slots(table, rows, starts, count):
    return table[rows[:, None], starts[:, None] + torch.arange(count)].flatten().long()


def write_slots(rows, table, starts, ends, new, batch):
    for row, start, part in zip(rows, starts, new.split((ends - starts).tolist()), strict=True):
        table[row, start : start + len(part)] = part


class DraftSteps:
    def __init__(self, runner, steps):
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

        class Ahead(TorchNativeAttnBackend):
            def forward_decode(self, q, k, v, layer, batch, **options):
                lengths, batch.seq_lens = batch.seq_lens, batch.seq_lens + self.ahead
                output = super().forward_decode(q, k, v, layer, batch, **options)
                batch.seq_lens = lengths
                return output

        self.attn_backends = [Ahead(runner) for _ in range(steps)]
        for index, backend in enumerate(self.attn_backends):
            backend.ahead = index + 1

    def init_forward_metadata(self, batch):
        pass


def for_drafts():
    sys.modules["sgl_kernel.speculative"] = SimpleNamespace(reconstruct_indices_from_tree_mask=link_mask)
    from sglang.kernels.ops.speculative import cache_locs
    from sglang.srt.mem_cache import allocation, memory_pool
    from sglang.srt.speculative import draft_utils, eagle_utils, eagle_worker_common, ngram_worker

    memory_pool.copy_all_layer_kv_cache_func = lambda *_, **__: None  # only warmed up: chains move nothing
    allocation.get_last_loc = allocation.get_last_loc_torch
    allocation.assign_req_to_token_pool_func = write_slots
    cache_locs.assign_extend_cache_locs_func = ngram_worker.assign_extend_cache_locs_func = lambda **given: slots(
        *(given[name] for name in ("req_to_token", "req_pool_indices", "start_offset", "draft_token_num"))
    )
    ngram_worker.move_accept_tokens_to_target_kvcache = lambda *_: None
    eagle_utils.verify_tree_greedy_func = accept
    eagle_utils.build_tree_kernel_efficient_func = lambda _, __, lengths, ___, *links: link_chain(lengths, *links[:4])
    eagle_worker_common.assign_draft_cache_locs_contiguous_func = lambda rows, table, lengths, out, _, count, **__: (
        out.copy_(slots(table, rows, lengths, count))
    )
    eagle_worker_common.fill_bonus_tokens_func = lambda tokens, counts, out, *_: out.copy_(
        tokens[torch.arange(len(counts)), counts - 1]
    )
    factory = draft_utils.DraftBackendFactory
    factory.create_decode_backend = lambda self: DraftSteps(self.draft_model_runner, self.speculative_num_steps)
    factory.create_draft_extend_backend = lambda self: self.draft_model_runner.attn_backend
    torch.cuda.synchronize = lambda *_: None
    support.require_gpu = lambda *_: None
    if "nextn" in os.environ.get("TEST_MODELS", ""):  # that backend cannot take a latent's expanded keys
        from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

        handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)


def for_groups():
    """What SGLang's build for CPUs does."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention

    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
    GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor
    support.require_gpu = lambda *_: None


if __name__ == "__main__":
    mode.FAKE_BOOTSTRAP_HOST = "127.0.0.2"  # it only marks warm-ups, but no test should name another machine
    if {"--attn-dp-size", "--moe-dense-tp-size"} & set(sys.argv):
        for_groups()
    if "--speculative-algorithm" in sys.argv:
        for_drafts()
    if os.environ.get("TEST_EXPANDED"):  # half of the prefills, however short
        Expanded.pays = lambda _, store, batch: batch.offsets[-1] % 2 == 0
        Expanded.prefill = wrap(Expanded.prefill, lambda run, *own: print("expanded prefill", flush=True) or run(*own))
    if os.environ.get("TEST_RECURRENT"):
        operators.install()
    if os.environ.get("TRITON_INTERPRET"):  # sliding layers then take the kernels that they have on a GPU
        from sglang.srt.layers.quantization.fp8 import Fp8Config

        from oscar_kv.engines.sglang import local

        local.create_backend = local.triton_backend
        Fp8Config.get_supported_act_dtypes = lambda _: [torch.float32]  # for FP8 scales beside plain weights
    if os.environ.get("TEST_MODELS") == "mllama4" and not torch.cuda.is_available():
        from sglang.srt.models import llama4

        llama4._is_npu = True  # the only branch that does not expect RoPE to work in place
    if os.environ.get("TEST_MODELS") == "kimi_k25":  # text only: the reader of its images needs remote code and a GPU
        from sglang.srt.managers import multimodal_processor

        multimodal_processor.get_mm_processor = lambda *_, **__: None
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    runpy.run_module("sglang.launch_server", run_name="__main__")
