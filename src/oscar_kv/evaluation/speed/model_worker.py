"""One setting of `bench model`. It drives SGLang's model runner as SGLang's own one-batch benchmark does."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from sglang.benchmark import model_batch
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import PortArgs, prepare_server_args

from oscar_kv.attention import Span
from oscar_kv.cache import drift
from oscar_kv.engines.sglang import worker
from oscar_kv.errors import OscarError
from oscar_kv.evaluation.speed.inputs import fill
from oscar_kv.files import write_atomically

_WARM_UP = 4  # steps
_REPEATS = 3


def load_runner(flags: list[str]) -> Any:
    arguments = prepare_server_args(flags)
    if arguments.tp_size * arguments.dp_size > 1:
        raise OscarError("This benchmark runs on one GPU. Leave out the parallel sizes.")
    arguments.resolve_once()
    model_batch._set_envs_and_config(arguments)
    return model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, False)[0].torch_runner


def fill_cache(runner: Any) -> None:
    pool = runner.token_to_kv_pool
    if worker.serving is not None:
        for store in pool.stores.values():
            fill(store)
    else:
        for layer in range(pool.layer_num):
            for buffer in pool.get_kv_buffer(layer):
                buffer.normal_()


def admit(runner: Any, size: int, context: int) -> Any:
    """A batch whose requests each own `context` slots, as after a prefill that never ran."""
    runner.req_to_token_pool.clear()
    runner.token_to_kv_pool_allocator.clear()
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(size, context, [[1] * context] * size)
    pools = {name: getattr(runner, name) for name in ("req_to_token_pool", "token_to_kv_pool_allocator")}
    batch = model_batch.ScheduleBatch.init_new(
        reqs=requests,
        tree_cache=model_batch.TreeCacheNamespace(page_size=runner.page_size, device=runner.device, **pools),
        model_config=runner.model_config,
        spec_algorithm=model_batch.SpeculativeAlgorithm.NONE,
        **pools,
    )
    batch.prepare_for_extend()
    batch.prefill_input_ids_cpu = None
    runner.sampling_params_pool.write(requests)
    return batch


def milliseconds(action: Callable[[], Any], count: int) -> float:
    """The median of a few means. The host runs ahead of the device in between, as under the overlap scheduler."""
    device, means = torch.get_device_module(), []
    for repeat in (_WARM_UP, *[count] * _REPEATS):
        device.synchronize()
        start = time.perf_counter()
        for _ in range(repeat):
            action()
        device.synchronize()
        means.append(1000 * (time.perf_counter() - start) / repeat)
    return statistics.median(means[1:])


def time_decode(runner: Any, size: int, context: int, steps: int) -> float:
    batch, tokens = admit(runner, size, context), torch.arange(size, device=runner.device)
    logits = torch.empty(0)

    def step() -> None:
        nonlocal tokens, logits
        tokens, logits = model_batch.decode(tokens, batch, runner)

    result = milliseconds(step, steps)
    if not logits.isfinite().all():
        raise OscarError(f"The logits at {size} x {context} tokens are not finite, so the timing means nothing.")
    return result


def time_drift(runner: Any, state: worker.Serving, context: int) -> float:
    """What the drift sampler adds to a decode step, with no model step to hide behind."""
    sampler = drift.DriftSampler(state.pool.stores, state.codecs, runner.attn_backend.table, lambda *_: None)
    rows, ends = torch.tensor([1]), [max(context, state.pool.rows.windows.size + drift.TOKENS)]
    sampler.before_prefill([Span(1, 0, 1)])
    for _ in range(2 * len(state.codecs)):  # past the first round, which takes a sample each step
        sampler.before_decode(rows, ends)
    return milliseconds(lambda: sampler.before_decode(rows, ends), 16 * drift.INTERVAL)


def measure(flags: list[str], contexts: list[int], steps: int) -> dict[str, Any]:
    runner = load_runner(flags)
    longest = contexts[-1] + _WARM_UP + _REPEATS * steps
    # Before each step SGLang wants a free page for every request.
    fitting = runner.max_total_num_tokens // ((-(-longest // runner.page_size) + 1) * runner.page_size)
    if not fitting or longest > runner.model_config.context_len:
        limit = min(runner.max_total_num_tokens, runner.model_config.context_len)
        raise OscarError(f"{longest:,} tokens are needed, and the model or cache takes {limit:,}. Lower --context.")
    graphs = runner.decode_cuda_graph_capture_bs
    largest = min(fitting, runner.max_running_requests, max(graphs, default=fitting))
    fill_cache(runner)
    cases = [("batch 1", 1, context) for context in contexts] + [("full", largest, contexts[-1])]
    result = {
        "device": torch.cuda.get_device_name() if runner.device == "cuda" else "CPU",
        "tokens": runner.max_total_num_tokens,
        "max_running_requests": runner.max_running_requests,
        "graphs": bool(graphs),
        "timings": [
            {"case": case, "context": context, "batch": size, "milliseconds": time_decode(runner, size, context, steps)}
            for case, size, context in cases
        ],
    }
    if worker.serving is not None:
        result["drift_milliseconds_a_step"] = time_drift(runner, worker.serving, contexts[0])
    return result


if __name__ == "__main__":
    load_plugins()
    if sys.stdin.readline():  # its turn at the GPU
        with torch.no_grad():
            write_atomically(sys.argv[2], json.dumps(measure(**json.loads(sys.argv[1]))))
