"""What a saved cache spares, and what forks cost."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from oscar_eval.speed.generate import random_prompt
from oscar_eval.speed.timing import hardware
from oscar_kv.engines.transformers import Footprint, OscarCache
from oscar_kv.models import cache_argument, explained, load_model
from oscar_kv.resolve import find_profile, resolve_profile

_FORKS, _LOADS = 8, 5


def run(name: str, context: int, profile: str | None, device: str) -> dict[str, Any]:
    """Loading counts the checksum and every check. The file was just written, so the system has it in memory."""
    find_profile(name, profile=profile)  # a wrong one is refused before the weights load
    model, tokenizer = load_model(name, device=device)
    recipe = resolve_profile(name, profile=profile, loaded=(model, tokenizer))

    def read(tokens: int) -> OscarCache:
        cache = OscarCache(model, recipe)
        model.generate(**random_prompt(model, tokens), max_new_tokens=1, **cache_argument(model, cache))
        return cache

    def timed(work: Callable[[], Any]) -> tuple[float, Any]:
        started, result = time.perf_counter(), work()
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started, result

    with explained(name), tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cache.safetensors")
        read(16)  # builds the kernels
        reading, cache = timed(lambda: read(context))
        saving, _ = timed(lambda: cache.save(file))
        loading = statistics.median(timed(lambda: OscarCache.load(file, model, recipe))[0] for _ in range(_LOADS))
        forks = [cache.fork() for _ in range(_FORKS)]
        return {
            "model": name,
            "context": context,
            "hardware": hardware(model.device),
            "read_seconds": reading,
            "save_seconds": saving,
            "load_seconds": loading,
            "speedup": reading / loading,
            "file_bytes": file.stat().st_size,
            "cache_bytes": cache.nbytes,
            "forks": _FORKS,
            "fork_bytes": Footprint.together([cache, *forks]) - cache.nbytes,
            "window_bytes": _FORKS * cache._packed.spec.window_bytes,
        }
