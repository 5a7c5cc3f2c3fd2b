"""Answering one prompt on the packed cache, and measuring what that took."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from oscar_kv.attention import Windows
from oscar_kv.cache.snapshot import Snapshot
from oscar_kv.engines.transformers.cache import OscarCache
from oscar_kv.engines.transformers.footprint import Footprint
from oscar_kv.engines.transformers.prompts import context_limit
from oscar_kv.engines.transformers.reuse import CannotRollBack
from oscar_kv.models import cache_argument, input_device, is_widened
from oscar_kv.profile import Profile

DEMO_PROMPT = Path(__file__).with_name("long.txt")  # model-written, about an invented place


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int
    new_tokens: int
    prefill_seconds: float
    tokens_per_second: float | None  # of decoding, which starts after the first token
    footprint: Footprint


class _HalfWindowCache(OscarCache):
    """For a 16-bit model that runs in float32 only because the CPU is faster that way."""

    _window_dtype = torch.bfloat16


def open_cache(model: Any, profile: Profile, saved: Snapshot | None, windows: Windows, **settings: Any) -> OscarCache:
    kind = _HalfWindowCache if is_widened(model) else OscarCache
    if saved is not None:
        return kind._restored(saved, model, profile, **settings)
    return kind(model, profile, sink=windows.sink, recent=windows.recent, window_bits=windows.bits, **settings)


def reuse(model: Any, cache: OscarCache, ids: Tensor) -> int:
    """Keep what the prompt shares with the cache, and count it. It is nothing if the layers cannot go back."""
    try:
        with cache._generating(model, {"input_ids": ids}):
            return int(cache.get_seq_length())
    except CannotRollBack:
        cache.reset()
        return 0


def answer(
    model: Any,
    tokenizer: Any,
    cache: OscarCache,
    ids: Tensor,
    *,
    max_new_tokens: int,
    sampling: dict[str, float | None],
    seed: int,
    on_text: Callable[[str], None],
    save_to: Path | None = None,
) -> Answer:
    """`sampling` overrides the model's own settings where it is not None. A temperature of 0 is greedy."""
    length, streamer = ids.shape[1], _TimedStreamer(tokenizer, on_text)
    settings: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
    if "temperature" in settings:
        settings["temperature"] = usable_temperature(settings["temperature"])
    if settings:
        settings = {"do_sample": False} if settings.get("temperature") == 0 else {"do_sample": True, **settings}
    if limit := context_limit(model.config):
        max_new_tokens = min(max_new_tokens, limit - length)
    ends = model.generation_config.eos_token_id
    ends = [end for end in (*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id) if end is not None]
    ids = ids.to(input_device(model))
    torch.manual_seed(seed)
    with torch.inference_mode():
        new = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else None,
            streamer=streamer,
            num_beams=1,  # a model's generation config may ask for more
            **settings,
            **cache_argument(model, cache),
        )[0, length:].tolist()
        footprint = Footprint.of(cache)
        if save_to is not None:
            if new[-1] not in ends:  # `generate` never reads its last token, and the next turn brings only an end
                model(ids.new_tensor([new[-1:]]), use_cache=True, **cache_argument(model, cache))
            cache.save(save_to)
    started, first, *later = streamer.times
    return Answer(
        text=tokenizer.decode(new, skip_special_tokens=True),
        finish_reason="stop" if new[-1] in ends else "length",
        prompt_tokens=length,
        new_tokens=len(new),
        prefill_seconds=first - started,
        tokens_per_second=len(later) / (later[-1] - first) if later else None,
        footprint=footprint,
    )


def usable_temperature(temperature: float) -> float:
    """Clamp a temperature that would overflow the logits: a tiny one becomes greedy, and a huge one 1e6."""
    return 0.0 if temperature < 1e-5 else min(temperature, 1e6)


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # of the prompt's arrival, then of each token's
        self._on_text = on_text

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)
