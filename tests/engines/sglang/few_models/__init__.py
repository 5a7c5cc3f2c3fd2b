"""Named in SGLANG_EXTERNAL_MODEL_PACKAGE, this keeps SGLang from importing hundreds of models at each start."""

import dataclasses
import os

from sglang.srt.layers.dp_attention import DpPaddingMode
from sglang.srt.mem_cache.pool_host import base
from sglang.srt.model_executor import model_runner
from sglang.srt.runtime_context import get_parallel

from oscar_kv.cache import budget
from oscar_kv.engines.sglang import requests

# With fewer KV heads than ranks, SGLang replicates them on GPUs but pads them on a CPU. The tests want the GPUs' way.
model_runner.adjust_config_with_unaligned_cpu_tp = lambda model_config, *_: model_config

base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # SGLang would leave 10 GiB free

# A test's pool is small beside the machine's memory, so no row would ever take pages from it.
if own_rows := int(os.environ.get("TEST_OWN_ROWS", 0)):
    divide = budget.divide
    budget.divide = lambda *given, **more: dataclasses.replace(divide(*given, **more), own_rows=own_rows)

# As under prefill graphs: idle ranks invent a request, and decoding ones run theirs as prefills of one token.
if os.environ.get("TEST_EVEN_RANKS"):
    DpPaddingMode.get_dp_padding_mode = lambda *_: DpPaddingMode.MAX_LEN

# A request's answer depends on its hits, chunks and retractions, so a test that replays it needs its steps.
if steps := os.environ.get("TEST_STEPS"):
    of_batch = requests.of_batch

    def recorded(batch, sink):
        found = of_batch(batch, sink)
        with open(os.devnull if get_parallel().tp_rank else steps, "a") as file:
            for request, step in zip(batch.reqs, found, strict=True):
                print(request.rid, request.retraction_count, step.start, step.end, file=file)
        return found

    requests.of_batch = recorded
