"""Decode speed of a whole model in SGLang, with the 2-bit cache and with the stock BF16 one."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oscar_eval.speed.inputs import layer_codecs
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers, load_config
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.serving import checks, settings

OURS = "2-bit"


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
    # On a GPU, estimates that hold whatever attention SGLang has there: a stock step with next to no context, plus
    # the fastest of PyTorch's BF16 attention kernels in each layer, or half of that for FP8.
    best_bf16_milliseconds: float | None = None
    best_bf16_speedup: float | None = None
    best_fp8_batch: int | None = None
    best_fp8_milliseconds: float | None = None
    best_fp8_speedup: float | None = None


@dataclass(frozen=True)
class Result:
    device: str
    tokens: int
    bf16_tokens: int
    drift_share: float  # of the fastest decode step's time, if none of the sampler's work overlapped it
    rows: list[Row]
    runs: dict[str, Any]  # everything that was measured, by setting


def synthetic_profile(config: Any) -> Profile:
    """Random matrices in the default method's layout. Speed does not depend on their values."""
    identity = ModelIdentity.from_config(config)
    shapes = {index: identity.shape(index)[1:] for index in attention_layers(config)}
    codecs = {
        (heads, keys, values): itertools.cycle(layer_codecs("refined", keys, heads, value_dim=values))
        for heads, keys, values in set(shapes.values())
    }
    return Profile("refined", identity, {index: next(codecs[shape]) for index, shape in shapes.items()})


def bench_model(
    model: str,
    *,
    contexts: Sequence[int],
    steps: int,
    splits: Sequence[int] = (),
    profile: str | None = None,
    flags: Sequence[str] = (),
    progress: Callable[[str], None] = lambda _: None,
) -> Result:
    """Time batch 1 at each context, and the largest batch that fits at the longest. Weights and caches are random.

    Each setting has a process of its own. They start together, since SGLang is slow to import, and take turns.
    """
    config = load_config(model)
    checks.require_model(config)
    if len(attention_layers(config)) < config.get_text_config(decoder=True).num_hidden_layers:
        raise OscarError("This benchmark cannot fill sliding or linear layers. Use `oscar-kv bench serve`.")
    setups = {OURS: ["--kv-cache-dtype", settings.DTYPE], **({} if splits else {"default": []})}
    for count in splits:
        setups[f"triton, {count} splits"] = ["--attention-backend=triton", f"--triton-attention-num-kv-splits={count}"]
    job = {"contexts": sorted(set(contexts)), "steps": steps}
    common = ["--model-path", model, "--load-format", "dummy", "--disable-prefill-cuda-graph", *flags]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if profile is None:
            synthetic_profile(config).save(profile := str(folder / "profile.safetensors"))
        # Ours goes first: any memory that the waiting processes hold then counts against it.
        workers = {
            name: _Worker(stack, folder / f"{number}.json", job | {"flags": [*common, *own]}, profile)
            for number, (name, own) in enumerate(setups.items())
        }
        runs = {}
        for name, worker in workers.items():
            progress(f"Measuring: {name}")
            runs[name] = worker.run(name)
            progress(json.dumps(runs[name]))
    return compare(runs)


def compare(runs: dict[str, Any]) -> Result:
    ours, stock = runs[OURS], {name: run for name, run in runs.items() if name != OURS}

    def rate(timing: dict[str, Any]) -> float:
        return timing["batch"] / timing["milliseconds"]

    rows = []
    for index, timing in enumerate(ours["timings"]):
        _, name = max((rate(run["timings"][index]), name) for name, run in stock.items())
        best = stock[name]["timings"][index]
        speedup = rate(timing) / rate(best)
        estimates: dict[str, Any] = {}
        for cache in ("bf16", "fp8"):
            if found := [run[f"best_{cache}"][index] for run in stock.values() if f"best_{cache}" in run]:
                bound = max([*found, best], key=rate)
                estimates |= {f"best_{cache}_milliseconds": bound["milliseconds"]}
                estimates |= {f"best_{cache}_speedup": rate(timing) / rate(bound)}
                estimates |= {"best_fp8_batch": bound["batch"]} if cache == "fp8" else {}
        rows.append(
            Row(
                **timing,
                bf16_batch=best["batch"],
                bf16_milliseconds=best["milliseconds"],
                bf16_setting=name,
                speedup=speedup,
                **estimates,
            )
        )
    drift = ours["drift_milliseconds_a_step"] / min(row.milliseconds for row in rows)
    return Result(ours["device"], ours["tokens"], max(run["tokens"] for run in stock.values()), drift, rows, runs)


class _Worker:
    def __init__(self, stack: contextlib.ExitStack, result: Path, job: dict[str, Any], profile: str) -> None:
        self._result = result
        self._log = stack.enter_context(result.with_suffix(".log").open("w+b"))
        command = [sys.executable, "-m", "oscar_eval.speed.model_worker", json.dumps(job), str(result)]
        environment = os.environ | {settings.PROFILE: profile}
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=self._log, stderr=self._log
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)

    def run(self, name: str) -> dict[str, Any]:
        self._process.communicate(b"go\n")
        if self._result.exists():
            return json.loads(self._result.read_text())
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        print(*lines[-40:], sep="\n", file=sys.stderr)
        raise OscarError(f"SGLang failed with the setting {name!r}. The end of its log is above.")
