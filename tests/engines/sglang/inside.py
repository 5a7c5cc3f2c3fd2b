"""Runs in SGLang's environment: `python -m tests.engines.sglang.inside JOBS.json RESULTS.json`.

SGLang is slow to import and holds one model a process, so each job gets a fork of one process.
"""

import asyncio
import contextlib
import functools
import json
import multiprocessing
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
from sglang.benchmark import model_batch
from sglang.srt.layers.quantization import unquant
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import PortArgs, prepare_server_args

from oscar_kv.engines.sglang import patches, support, worker  # noqa: F401 (before `generate_quantized` changes imports)
from oscar_kv.errors import OscarError
from oscar_kv.serving.cache import ServerCache
from tests.engines.sglang.patience import wait_for


def load_runner(flags):
    """SGLang's model runner alone, as its own one-batch benchmark loads it."""
    (arguments := prepare_server_args(flags)).resolve_once()
    model_batch._set_envs_and_config(arguments)
    return model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, False)[0].torch_runner


def resolve(flags):
    from sglang.srt.arg_groups.model_override_base import resolving_view

    arguments = prepare_server_args(flags)
    arguments.resolve_once()
    names = "attention_backend", "page_size", "batch_notify_size"
    return {name: getattr(resolving_view(arguments), name) for name in names}


def steps_a_turn(flags, steps):
    """How many of the steps that wait for the API server it reads in each turn of its event loop."""
    for _ in range(2):  # a program may parse its flags again
        prepare_server_args(flags)
    import zmq.asyncio
    from sglang.srt.managers import io_struct
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    async def watch():
        context, seen, turns = zmq.asyncio.Context(), [], []
        sender, receiver = context.socket(zmq.PUSH), context.socket(zmq.PULL)
        receiver.bind("inproc://steps")
        sender.connect("inproc://steps")
        for step in range(steps):
            await io_struct.async_sock_send(sender, step)
        watchdog = SimpleNamespace(disable=contextlib.nullcontext, feed=lambda: None)
        manager = SimpleNamespace(
            soft_watchdog=watchdog, recv_from_detokenizer=receiver, _result_dispatcher=seen.append
        )
        loop = asyncio.create_task(TokenizerManager.handle_loop(manager))
        for end in (steps, steps + 1):  # the last comes to an idle loop
            while sum(map(len, turns)) < end and not loop.done():
                await asyncio.sleep(0)
                turns += [seen.copy()] * bool(seen)
                seen.clear()
            await io_struct.async_sock_send(sender, end)
        return turns

    return asyncio.run(watch())


def prefill_graphs(flags):
    from sglang.srt.arg_groups.model_override_base import resolving_view

    (arguments := prepare_server_args(flags)).resolve_once()
    return resolving_view(arguments).cuda_graph_config.prefill.backend


def resolve_without(flags, owner, name):
    delattr(pkgutil.resolve_name(f"sglang.srt.{owner}"), name)
    return resolve(flags)


def resolve_with_other_arguments(flags, owner, name):
    setattr(pkgutil.resolve_name(f"sglang.srt.{owner}"), name, lambda self, renamed: None)
    return resolve(flags)


def resolve_with_drafts(flags):
    support.require_gpu = lambda *_: None
    return resolve(flags)


def start_with(flags, fault):
    """A Llama whose second layer attends as some other model's might."""
    original = RadixAttention.forward

    def forward(layer, q, *arguments, **options):
        if layer.layer_id == 1:
            if fault == "skipped layer":
                return q
            if fault == "bidirectional":
                layer.attn_type = AttentionType.DECODER_BIDIRECTIONAL
            if fault == "window":
                layer.sliding_window_size = 100
            if fault == "unknown argument":
                options["alibi"] = torch.ones(4)
        return original(layer, q, *arguments, **options)

    RadixAttention.forward = forward
    load_runner(flags)
    return {}


def resolve_on_cards(flags, cards, cuda="13.0"):
    """`cards` has each one's name and compute capability."""
    torch.version.cuda = cuda
    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: len(cards)
    torch.cuda.get_device_name = lambda device=0: cards[getattr(device, "index", device)][0]
    torch.cuda.get_device_capability = lambda device=0: tuple(cards[getattr(device, "index", device)][1:])
    torch.cuda.get_device_properties = lambda device=0: SimpleNamespace(total_memory=80 * 2**30)
    return resolve(flags)


def local_kernels(flags):
    """Whose kernels the layers that are not packed would get on an H100."""
    from sglang.srt.arg_groups.model_override_base import model_config_of

    from oscar_kv.engines.sglang import local

    resolve_on_cards(flags, [("H100", 9, 0)])
    local.triton_backend, local.ATTENTION_BACKENDS = lambda _: "triton", {"fa3": lambda _: "fa3"}
    config = model_config_of(prepare_server_args(flags))
    return local.create_backend(SimpleNamespace(device="cuda", gpu_id=0, dtype=config.dtype, model_config=config))


def memory_settings(flags, cases):
    """SGLang's own fraction and chunk, for each card size, parallel size and cap on requests."""
    from sglang.srt.arg_groups import memory_hook
    from sglang.srt.arg_groups.model_override_base import resolving_view

    from oscar_kv.serving import cards

    found = []
    for gib, ranks, requests in cases:
        memory_hook.get_device_memory_capacity = lambda _, gib=gib: gib * 1024
        cap = [f"--max-running-requests={requests}"] if requests else []
        if not requests and (graphs := cards.graph_requests(gib)):
            cap = [f"--cuda-graph-max-bs-decode={graphs}"]
        arguments = prepare_server_args([*flags, f"--tp-size={ranks}", *cap])
        arguments.resolve_once()
        final = resolving_view(arguments)
        found.append([final.mem_fraction_static, final.chunked_prefill_size])
    return found


def prefill(runner, prompts):
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(prompts), None, prompts)
    return model_batch.extend(requests, runner)


def generate_quantized(flags, prompt):
    """No quantized format runs on a plain CPU, so the projections get a method that only has another type."""
    unquant.UnquantizedLinearMethod = type("Quantized", (unquant.UnquantizedLinearMethod,), {})
    return generate(flags, prompt)


def generate_with_lora(flags, prompt):
    """SGLang's LoRA layers ask for pinned memory, which needs a GPU."""

    def unpinned(make):
        return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)

    for name in ("tensor", "zeros", "empty", "full", "arange"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor
    lora = "--enable-lora --max-lora-rank 8 --lora-target-modules qkv_proj o_proj --lora-backend torch_native"
    return generate([*flags, *lora.split()], prompt)


def generate_as_newer(flags, prompt):
    patches._is_untested = True
    return generate(flags, prompt) | {"passed": not patches._is_untested}


def first_step_as_newer(flags, prompts, is_faulty):
    """The fault is a step that is one position off."""
    batch, patches._is_untested = ServerCache.prefill_batch, True
    if is_faulty:
        ServerCache.prefill_batch = lambda own, requests: batch(own, [(slot, at + 1, n) for slot, at, n in requests])
    prefill(load_runner(flags), prompts)
    return {"passed": not patches._is_untested}


def generate(flags, prompt):
    runner = load_runner(flags)
    token, logits, batch = prefill(runner, [prompt])
    steps = [logits.log_softmax(-1)[0].max(0)]
    for _ in range(5):
        token, logits = model_batch.decode(token, batch, runner)
        steps.append(logits.log_softmax(-1)[0].max(0))
    slots = getattr(runner.token_to_kv_pool, "slots", None)
    return {
        "tokens": [int(step.indices) for step in steps],
        "logprobs": [float(step.values) for step in steps],
        "folded": slots and slots.cache.stores[0].codec.value.forward is None,
        "patched": hasattr(model_batch.Req._compute_max_prefix_len, "__wrapped__"),
    }


def graph_replay(flags, prompts):
    """The largest difference between an eager decode step and one run as SGLang's graph runner runs it.

    A graph keeps the tensors that it saw at capture, so a replay here goes back to the metadata of the capture.
    """
    runner = load_runner(flags)
    backend, padded = runner.attn_backend, len(prompts) + 1
    backend.init_cuda_graph_state(2 * runner.max_running_requests, 2 * runner.max_running_requests)
    lengths = torch.full((padded,), backend.get_cuda_graph_seq_len_fill_value())
    static = SimpleNamespace(forward_mode=ForwardMode.DECODE, req_pool_indices=0 * lengths, seq_lens=lengths)
    backend.init_forward_metadata_out_graph(static, in_capture=True)
    backend.init_forward_metadata_in_graph(static)
    captured = backend.forward_metadata

    _, _, batch = prefill(runner, prompts)
    layer, differences = runner.model.model.layers[0].self_attn.attn, []
    q = torch.randn(padded, layer.tp_q_head_num * layer.head_dim)
    k, v = torch.randn(2, padded, layer.tp_k_head_num, layer.head_dim)
    for _ in range(3):
        batch.input_ids = torch.ones(len(prompts), dtype=torch.int64)
        batch.prepare_for_decode()
        static.req_pool_indices[:-1], static.seq_lens[:-1] = batch.req_pool_indices, batch.seq_lens
        backend.init_forward_metadata_out_graph(static)
        backend.init_forward_metadata_in_graph(static)
        backend.forward_metadata = captured
        # The overlap scheduler may write to its table from here on.
        table = runner.req_to_token_pool.req_to_token
        kept = table.clone()
        table.zero_()
        replayed = backend.forward(q, k, v, layer, static)
        table.copy_(kept)
        backend.init_forward_metadata(batch)
        differences.append((backend.forward(q[:-1], k[:-1], v[:-1], layer, batch) - replayed[:-1]).abs().max())
    return float(max(differences))


def padded_step(flags, prompts, size):
    """The largest difference between a decode step and the same one padded to `size` requests, as for many ranks."""
    runner = load_runner(flags)
    backend, layer, count = runner.attn_backend, runner.model.model.layers[0].self_attn.attn, len(prompts)
    _, _, batch = prefill(runner, prompts)
    batch.input_ids = torch.ones(count, dtype=torch.int64)
    batch.prepare_for_decode()
    q = torch.randn(size, layer.tp_q_head_num * layer.head_dim)
    k, v = torch.randn(2, size, layer.tp_k_head_num, layer.head_dim)
    rows, lengths = torch.zeros(size).long(), torch.full((size,), backend.get_cpu_graph_seq_len_fill_value())
    rows[:count], lengths[:count] = batch.req_pool_indices, batch.seq_lens

    def step(end):
        part = SimpleNamespace(forward_mode=ForwardMode.DECODE, req_pool_indices=rows[:end], seq_lens=lengths[:end])
        backend.init_forward_metadata(part)
        return backend.forward(q[:end], k[:end], v[:end], layer, part)[:count]

    return float((step(count) - step(size)).abs().max())


def add_models():
    from sglang.srt.models import glm4_moe, minimax_m2, mistral, qwen3_moe, transformers
    from sglang.srt.models.registry import ModelRegistry

    def qk_norm(self, q, k):  # SGLang has this one only as a GPU kernel
        return [torch.rms_norm(x, x.shape[-1:], n.weight, self._eps) for x, n in ((q, self._q_norm), (k, self._k_norm))]

    minimax_m2.MiniMaxM2QKRMSNorm.forward = qk_norm
    experts = (glm4_moe.Glm4MoeForCausalLM, minimax_m2.MiniMaxM2ForCausalLM, qwen3_moe.Qwen3MoeForCausalLM)
    ModelRegistry.models |= {
        model.__name__: model for model in (*experts, mistral.MistralForCausalLM, *transformers.EntryClass)
    }


def run(job, connection):
    os.environ.update(job.pop("variables", {}))
    try:
        with torch.no_grad():
            connection.send(globals()[job.pop("run")](**job))
    except OscarError as error:
        connection.send({"refused": str(error)})
    except BaseException:
        connection.send({"crashed": traceback.format_exc()})


if __name__ == "__main__":
    load_plugins()
    add_models()
    results = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=run, args=(job, theirs))
        child.start()
        theirs.close()
        answered = wait_for(functools.partial(ours.poll, 1), child.pid)
        results[name] = ours.recv() if answered else {"crashed": "It hung."}
        child.kill()
    Path(sys.argv[2]).write_text(json.dumps(results))
