"""Named in SGLANG_EXTERNAL_MODEL_PACKAGE, this keeps SGLang from importing hundreds of models at each start."""

import os

import torch
from sglang.srt.layers.dp_attention import DpPaddingMode
from sglang.srt.mem_cache.pool_host import base
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.model_executor import model_runner
from sglang.srt.runtime_context import get_parallel

from oscar_kv.engines.sglang import patches, requests
from oscar_kv.serving.cache import ServerCache

# With fewer KV heads than ranks, SGLang replicates them on GPUs but pads them on a CPU. The tests want the GPUs' way.
model_runner.adjust_config_with_unaligned_cpu_tp = lambda model_config, *_: model_config

base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # SGLang would leave 10 GiB free

# As under prefill graphs: idle ranks invent a request, and decoding ones run theirs as prefills of one token.
if os.environ.get("TEST_EVEN_RANKS"):
    DpPaddingMode.get_dp_padding_mode = lambda *_: DpPaddingMode.MAX_LEN

# A newer release, whose steps are one position off on the ranks that are listed.
if (faulty := os.environ.get("TEST_NEWER")) is not None:
    patches._is_untested, prefill_batch = True, ServerCache.prefill_batch
    ServerCache.prefill_batch = lambda cache, ranges: prefill_batch(
        cache, [(slot, start + (str(get_parallel().tp_rank) in faulty), count) for slot, start, count in ranges]
    )

# A request's answer depends on its hits, chunks and retractions, so a test that replays it needs its steps.
if steps := os.environ.get("TEST_STEPS"):
    of_batch, tables = requests.of_batch, {}

    def recorded(batch):
        slots, ends, prompt_tokens = found = of_batch(batch)
        starts = batch.prefix_lens if prompt_tokens else (ends - 1).tolist()
        with open(os.devnull if get_parallel().tp_rank else steps, "a") as file:
            for request, slot, start, end in zip(batch.reqs, slots, starts, ends, strict=True):
                print(request.rid, request.retraction_count, start, end, request.seqlen, file=file)
                if folder := os.environ.get("TEST_PAGES"):
                    record_pages(folder, batch.req_to_token_pool.req_to_token[slot, :end:64], request, start)
                    if not start and has_lost_its_sink(request, batch.tree_cache):
                        print(request.rid, "has history but no sink", flush=True)
        return found

    def has_lost_its_sink(request, tree):
        slots, windows = patches.slots, patches.slots.windows
        if not slots.has_sinks or requests.key_of(request, windows.sink)() in slots._shared:
            return False
        key = RadixKey.from_req(request, request.origin_input_ids + request.output_ids)
        return tree.tree_core.match_full_device_prefix(key)[0] >= windows.sink + windows.reach

    def record_pages(folder, slots, request, start):
        """Those that a request has filled since its last step, and those that the prefix cache has swapped."""
        life, stores = f"{request.rid} {request.retraction_count}", patches.slots.cache.stores
        (before, known), full = tables.get(life, (slots, 0)), start // 64
        tables[life], swapped = (slots.clone(), full), slots[:full] != before[:full]
        if len(numbers := (swapped | (torch.arange(full) >= known)).nonzero().flatten()):
            pages = {index: store.pool[slots[numbers] // 64] for index, store in stores.items()}
            torch.save((numbers, swapped[numbers], pages), f"{folder}/{life} {start}")

    requests.of_batch = recorded
