"""A stock cache for a draft layer with latent attention: vLLM's own for CPUs, in PyTorch and for blocks of any size."""

import torch
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl


class Impl(CPUMLAImpl):
    def do_kv_cache_update(self, latent, rotary, cache, slots, *_):
        if cache.numel():
            real, size = slots >= 0, cache.shape[1]
            cache[slots[real] // size, slots[real] % size] = torch.cat([latent, rotary[:, 0]], 1)[: len(slots)][real]

    def forward_mha(self, q, latent, rotary, cache, step, *_, output, **__):
        """It only drafts, so it may overlook what came before the step."""
        output.zero_()

    def forward_mqa(self, q, cache, step, layer):
        mixed = []
        for query, blocks, length in zip(torch.cat(q, 2), step.decode.block_table, step.decode.seq_lens, strict=True):
            keys = cache[blocks].flatten(0, 1)[:length]
            mixed.append((self.scale * query @ keys.T).softmax(1) @ keys[:, : self.kv_lora_rank])
        return torch.stack(mixed), None


class Backend(mla_attention.MLACommonBackend):
    get_name, get_impl_cls = staticmethod(lambda: "CPU_MLA"), staticmethod(lambda: Impl)


mla_attention.MLACommonBackend.get_supported_head_sizes = staticmethod(list)  # any
