"""`bench model`: the time of a decode step in `bench serve`'s servers, for one request and for as many as fit."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from oscar_eval.speed import traffic
from oscar_eval.speed.serve import BF16, FP8, OURS, Setup, each_server
from oscar_kv.attention import PAGE


@dataclass(frozen=True)
class Row:
    case: str  # "batch 1" or "full"
    context: int
    batch: int
    milliseconds: float  # a step
    bf16_batch: int
    bf16_milliseconds: float
    bf16_setting: str  # the fastest of those tried
    speedup: float  # in tokens a second
    best_bf16_milliseconds: float
    best_bf16_speedup: float
    best_fp8_batch: int | None = None  # FP8 needs a GPU
    best_fp8_milliseconds: float | None = None
    best_fp8_speedup: float | None = None


@dataclass(frozen=True)
class Result:
    device: str
    tokens: int
    bf16_tokens: int
    rows: list[Row]
    runs: dict[str, Any]  # everything that was measured, by setting


def bench_model(setup: Setup, vocabulary: int, contexts: Sequence[int], steps: int, splits: Sequence[int]) -> Result:
    """Time one request at each context, and a full cache at the longest. SGLang reads all prompts before it decodes."""
    triton = "--attention-backend=triton"
    bf16 = {f"triton, {n} splits": (BF16, [triton, f"--triton-attention-num-kv-splits={n}"]) for n in splits}
    on_gpu = torch.cuda.is_available() and "cpu" not in (word.removeprefix("--device=") for word in setup.flags)
    settings: dict[str, tuple[str, list[str]]] = {OURS: (OURS, []), **(bf16 or {"default": (BF16, [])})}
    settings |= {FP8: (FP8, [])} if on_gpu else {}
    load, runs = traffic.Load(2**12, 1, max(contexts), vocabulary), {}
    draw, reply = traffic.Draw(load, "model"), 1 + 3 * steps
    with contextlib.closing(each_server(setup, settings)) as started:
        for name, root, facts in started:
            tokens = facts["max_total_num_tokens"]
            fitting = max(1, min(load.requests, tokens // (load.context + reply + PAGE)))
            cases = [*(("batch 1", context, 1) for context in sorted(set(contexts))), ("full", load.context, fitting)]
            kinds = [
                traffic.Prompts(case, [(draw.tokens(n), reply) for _ in range(size)], True) for case, n, size in cases
            ]
            timings = [
                {"case": case, "context": n, "batch": row.most_running, "milliseconds": 1e3 * row.inter_token_seconds}
                for (case, n, _), row in zip(cases, traffic.run(root, name, load, kinds), strict=True)
            ]
            runs[name] = {"tokens": tokens, "timings": timings}
    return compare(runs, torch.cuda.get_device_name() if on_gpu else "CPU")


def compare(runs: dict[str, Any], device: str) -> Result:
    bf16, rows = {name: run for name, run in runs.items() if name not in (OURS, FP8)}, []

    def rate(timing: dict[str, Any]) -> float:
        return timing["batch"] / timing["milliseconds"]

    for index, ours in enumerate(runs[OURS]["timings"]):
        _, name = max((rate(run["timings"][index]), name) for name, run in bf16.items())
        best = bf16[name]["timings"][index]
        figures = [best["batch"], best["milliseconds"], name, speedup := rate(ours) / rate(best)]
        figures += [best["milliseconds"], speedup]
        if FP8 in runs:
            fp8 = runs[FP8]["timings"][index]
            figures += [fp8["batch"], fp8["milliseconds"], rate(ours) / rate(fp8)]
        rows.append(Row(*ours.values(), *figures))
    return Result(device, runs[OURS]["tokens"], max(run["tokens"] for run in bf16.values()), rows, runs)
