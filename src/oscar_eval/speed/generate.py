"""transformers' `generate` on the packed cache and on the stock one, each in a process of its own."""

import concurrent.futures
import multiprocessing
import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3Config

from oscar_eval.speed.timing import hardware
from oscar_kv.attention import Windows
from oscar_kv.codec.synthetic import random_layer_codec
from oscar_kv.engines.transformers.answer import open_cache
from oscar_kv.engines.transformers.placement import named_device
from oscar_kv.engines.transformers.states import held_bytes
from oscar_kv.errors import OscarError
from oscar_kv.models import cache_argument, explained, load_model
from oscar_kv.printing import say
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.resolve import calibrate_apart, resolve_profile

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {"qwen3-8b": (36, 4096, 12288, 32, 8, 151936), "small": (4, 256, 768, 2, 2, 1024)}  # heads of size 128
_WARM_UP = 400, 12  # tokens of prompt, past the windows, and new ones


@dataclass(frozen=True)
class Job:
    model: str | None
    shapes: str | None
    layers: int | None
    profile: str | None
    device: str
    context: int
    new_tokens: int


def run(job: Job) -> list[dict[str, Any]]:
    if job.shapes is not None and job.shapes not in SHAPES:
        raise OscarError(f"There are no shapes {job.shapes!r}. Use one of: {', '.join(SHAPES)}.")
    if job.model is not None and job.profile is None:
        calibrate_apart(job.model)  # or its memory would count
    rows = []
    for packed in (True, False):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                rows.append(process.submit(measure, job, packed).result())
            except concurrent.futures.BrokenExecutor as error:
                raise OscarError("The measuring process was killed, probably for memory. Lower --context.") from error
        say(f"The {rows[-1]['cache']} cache decodes {rows[-1]['tokens_per_second']:,.1f} tokens a second.")
    return rows


def measure(job: Job, packed: bool) -> dict[str, Any]:
    """The speed counts every token after the first, so it includes recording the graphs."""
    with explained(job.model or f"{job.shapes}'s shapes"):
        model = _random_model(job) if job.model is None else load_model(job.model, device=job.device)[0]
        profile = _profile(job, model) if packed else None
        for context, new_tokens in (_WARM_UP, (job.context, job.new_tokens)):
            cache, clock = (
                open_cache(model, profile, None, Windows()) if profile else DynamicCache(config=model.config),
                _Clock(),
            )
            lengths = {"max_new_tokens": new_tokens, "eos_token_id": None}
            model.generate(**random_prompt(model, context), **lengths, streamer=clock, **cache_argument(model, cache))
    started, first, *later = clock.times
    return {
        "cache": "packed" if packed else "stock",
        "model": job.model or job.shapes,
        "layers": len(cache.layers),
        "dtype": str(model.dtype).removeprefix("torch."),
        "context": job.context,
        "new_tokens": 1 + len(later),
        "hardware": hardware(model.device),
        "prefill_seconds": first - started,
        "tokens_per_second": len(later) / (later[-1] - first),
        "cache_bytes": cache.nbytes if packed else held_bytes(cache.layers),
        "peak_process_bytes": _peak_memory(),
        "peak_gpu_bytes": torch.cuda.max_memory_allocated(model.device) if model.device.type == "cuda" else None,
    }


def random_prompt(model: Any, tokens: int) -> dict[str, Any]:
    """As arguments of a greedy `generate`."""
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    ids = torch.randint(vocabulary, (1, tokens), generator=torch.Generator().manual_seed(0)).to(model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "do_sample": False, "cache_implementation": None}


def _random_model(job: Job) -> Any:
    sizes = dict(zip(_SIZES, SHAPES[str(job.shapes)], strict=True))
    sizes["num_hidden_layers"] = job.layers or sizes["num_hidden_layers"]
    config = Qwen3Config(**sizes, head_dim=128, max_position_embeddings=2**22)
    device = named_device(("cuda" if torch.cuda.is_available() else "cpu") if job.device == "auto" else job.device)
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.float32 if device.type == "cpu" else torch.bfloat16
        ).eval()


def _profile(job: Job, model: Any) -> Profile:
    if job.model is not None:
        return resolve_profile(job.model, profile=job.profile)
    config = model.config
    layers = {index: random_layer_codec(128, config.num_key_value_heads) for index in range(config.num_hidden_layers)}
    return Profile("refined", ModelIdentity.from_model(model), layers)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Clock:
    """A streamer. It is given the prompt, then each token once the device has made it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass
