"""One setting of `bench model`. It drives SGLang's model runner as SGLang's own one-batch benchmark does."""

import itertools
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

from oscar_eval.speed import attention
from oscar_eval.speed.inputs import fill
from oscar_kv.attention import Store
from oscar_kv.cache import drift
from oscar_kv.cache.rows import Request
from oscar_kv.engines.sglang.backend import Pool
from oscar_kv.errors import OscarError
from oscar_kv.files import write_atomically
from oscar_kv.serving.cache import ServerCache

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
    if isinstance(pool, Pool):
        for store in pool.cache.arena.stores.values():  # only the pages, which the rows overlap
            fill(Store(store.spec, store.pool, store.rows[:1].clone()))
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
    if isinstance(pool := runner.token_to_kv_pool, Pool):
        rows = batch.req_pool_indices_cpu.tolist()
        pool.cache.begin_step([Request(row, 0, context, lambda: None) for row in rows], decoding=False)
        for store, row in itertools.product(pool.cache.arena.stores.values(), rows):
            store.rows[row].view(store.spec.dtype).normal_()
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


def time_drift(cache: ServerCache, context: int) -> float:
    """What the drift sampler adds to a decode step, with no model step to hide behind."""
    sampler, end = drift.DriftSampler(cache.arena, cache.table, lambda *_: None), cache.spec.windows.size + drift.TOKENS
    sampler.before_prefill([Request(1, 0, 1, lambda: None)])

    request = Request(1, 0, max(context, end), lambda: None)

    def step() -> None:
        sampler.settle()
        sampler.before_decode([request])

    for _ in range(2 * len(cache.layers)):  # past the first round, which takes a sample each step
        step()
    return milliseconds(step, 16 * drift.INTERVAL)


def best_case(runner: Any, size: int, context: int, steps: int, share: float) -> dict[str, Any]:
    """A stock step if its attention took `share` of the time of PyTorch's fastest BF16 kernel."""
    model = runner.model_config
    case = attention.Case("", (context,) * size, model.num_attention_heads, model.get_num_kv_heads(1), model.head_dim)
    layers = share * model.num_hidden_layers * min(attention.bf16_times(case).values()) / 1000
    return {"batch": size, "milliseconds": time_decode(runner, size, 1, steps) + layers}


def measure(flags: list[str], contexts: list[int], steps: int) -> dict[str, Any]:
    runner = load_runner(flags)
    longest = contexts[-1] + _WARM_UP + _REPEATS * steps
    # Before each step SGLang wants a free page for every request.
    each, pool = (-(-longest // runner.page_size) + 1) * runner.page_size, runner.token_to_kv_pool
    fitting = runner.max_total_num_tokens // each
    if isinstance(pool, Pool):  # windows take pages too
        plan = pool.cache.budget
        row = plan.row_pages * plan.page_size
        fitting = min(fitting, (plan.tokens + plan.own_rows * row) // (each + row))
    if not fitting or longest > runner.model_config.context_len:
        limit = min(runner.max_total_num_tokens, runner.model_config.context_len)
        raise OscarError(f"{longest:,} tokens are needed, and the model or cache takes {limit:,}. Lower --context.")
    graphs = runner.decode_cuda_graph_capture_bs
    most = min(runner.max_running_requests, max(graphs, default=runner.max_running_requests))
    largest = min(fitting, most)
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
    if isinstance(pool, Pool):
        result["drift_milliseconds_a_step"] = time_drift(pool.cache, contexts[0])
    elif runner.device == "cuda":
        twice = [*cases[:-1], ("full", min(2 * runner.max_total_num_tokens // each, most), contexts[-1])]
        result["best_bf16"] = [best_case(runner, size, context, steps, 1) for _, size, context in cases]
        result["best_fp8"] = [best_case(runner, size, context, steps, 0.5) for _, size, context in twice]
    return result


if __name__ == "__main__":
    load_plugins()
    if sys.stdin.readline():  # its turn at the GPU
        with torch.no_grad():
            write_atomically(sys.argv[2], json.dumps(measure(**json.loads(sys.argv[1]))))
