"""Batched generation in this process, with transformers."""

import copy
import functools
import itertools
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from oscar_eval.tasks.options import BF16, Options
from oscar_eval.tasks.runners.base import Deliver, Failure, Reply, Request, Runner, Sampling, by_prefix, timed
from oscar_eval.tasks.runners.chat import encode
from oscar_eval.tasks.runners.decoder import (
    BATCH,
    PREFILL_CHUNK,
    Decoder,
    batches,
    context_length,
    end_tokens,
    generating,
)
from oscar_eval.tasks.runners.profiles import pinned_profile
from oscar_eval.tasks.suites.base import QUESTION_TOKENS
from oscar_kv.engines.transformers import OscarCache
from oscar_kv.engines.transformers.answer import usable_temperature
from oscar_kv.methods import traits
from oscar_kv.models import load_model
from oscar_kv.printing import say

_Batch = list[tuple[Request, list[int]]]


class LocalRunner(Runner):
    def __init__(self, options: Options) -> None:
        self._options = options
        self.caches: dict[str, Callable[[], Any]] = {}  # of each prepared method: what makes an empty one

    @functools.cached_property
    def loaded(self) -> tuple[Any, Any]:
        return load_model(self._options.model, dtype=self._options.dtype, device=self._options.device)

    def prepare(self, method: str, profile: Path, stored: dict[str, Any]) -> dict[str, Any]:
        model, options = self.loaded[0], self._options
        settings = {"dtype": str(model.dtype).removeprefix("torch."), "device": model.device.type}
        if method == BF16:
            self.caches[method] = lambda: DynamicCache(config=model.config)
            return settings
        pinned, described = pinned_profile(options, method, profile, self.loaded)
        attention = "auto" if traits(method).fused else "torch"
        if attention == "torch" and model.device.type == "cuda":
            say(f"{method} has no fused kernel: it runs on the PyTorch attention path, which is much slower.")
        windows: dict[str, Any] = {"sink": 0, "recent": 0}
        if traits(method).windows:
            windows = {"sink": options.sink, "recent": options.recent, **options.window_settings(method, stored)}
        self.caches[method] = lambda: OscarCache(model, pinned, attention=attention, **windows)
        self.caches[method]()  # whatever it refuses, it refuses before the other methods have run for hours
        return settings | described

    def answer(self, method: str, requests: Sequence[Request], wanted: Collection[Request], deliver: Deliver) -> None:
        """A resume forms the same batches as the first run, because floating-point results depend on the batch."""

        def deliver_wanted(request: Request, result: Reply | Failure) -> None:
            if request in wanted:
                deliver(request, timed(result, asked_at))

        for _, members in itertools.groupby(requests, lambda request: (request.task.name, request.seed)):
            groups = by_prefix(members)
            shares_prefixes = any(len(group) > 1 for group in groups)
            for group in groups if shares_prefixes else [[request for (request,) in groups]]:
                if not any(request in wanted for request in group):
                    continue
                asked_at = time.time()
                prompts = self._encoded(group, deliver_wanted)
                with generating(self._options.model):
                    if shares_prefixes:
                        self._share_prefix(prompts, wanted, self.caches[method](), deliver_wanted)
                        continue
                    for batch in batches(prompts, self._options.concurrency or BATCH):
                        self._finish(batch, wanted, self.caches[method](), deliver_wanted)

    @property
    def _context(self) -> int:
        return context_length(self.loaded[0].config)

    def _encoded(self, requests: list[Request], deliver: Deliver) -> _Batch:
        """The prompts that fit the context, shortest first. The others are delivered as failures."""
        prompts = [(request, encode(self.loaded[1], request.task, request.prompt)) for request in requests]
        for request, ids in prompts:
            if len(ids) >= self._context:
                deliver(request, Failure(f"the prompt has {len(ids)} tokens, and the context {self._context}"))
        return sorted((pair for pair in prompts if len(pair[1]) < self._context), key=lambda pair: len(pair[1]))

    def _finish(self, batch: _Batch, wanted: Collection[Request], cache: Any, deliver: Deliver) -> None:
        """Generate until the wanted requests of the batch have replies."""
        missing, replies = {request for request, _ in batch if request in wanted}, self._generate(batch, cache)
        while missing:
            request, reply = next(replies)
            deliver(request, reply)
            missing.discard(request)

    def _share_prefix(self, prompts: _Batch, wanted: Collection[Request], cache: Any, deliver: Deliver) -> None:
        """Prefill the prompts' common tokens once, then answer each on a copy of that cache."""
        columns = zip(*(ids[:-QUESTION_TOKENS] for _, ids in prompts), strict=False)
        shared = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
        if shared:
            Decoder(self.loaded[0], cache, [shared], (len(shared) - 1) % PREFILL_CHUNK + 1)
        for request, prompt in prompts:
            if request in wanted:
                deliver(*next(self._generate([(request, prompt)], copy.deepcopy(cache), len(shared))))

    def _generate(self, batch: _Batch, cache: Any, prefilled: int = 0) -> Iterator[tuple[Request, Reply]]:
        model, tokenizer = self.loaded
        first, ends = batch[0][0], end_tokens(model, tokenizer)
        # A prefill chunk attends to itself unquantized, so a retrieval question gets its own chunk.
        last = QUESTION_TOKENS if first.task.retrieval else PREFILL_CHUNK
        decoder = Decoder(model, cache, [ids for _, ids in batch], last, prefilled)
        rows = [_Row(request, len(prompt), self._context) for request, prompt in batch]
        while True:
            tokens = sample(decoder.logits, [row.draw.random() for row in rows], first.sampling)
            kept = {}
            for index, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
                row.tokens.append(token)
                if token in ends or len(row.tokens) == row.room:
                    text = tokenizer.decode(row.tokens[:-1] if token in ends else row.tokens)
                    cached = max(0, row.prompt_tokens - last)
                    yield row.request, Reply(text, token not in ends, row.prompt_tokens, len(row.tokens), cached)
                else:
                    kept[index] = token
            if not kept:
                return
            rows = [rows[index] for index in kept]
            decoder.step(kept)


class _Row:
    def __init__(self, request: Request, prompt_tokens: int, context: int) -> None:
        self.request, self.prompt_tokens = request, prompt_tokens
        self.room = min(request.sampling.max_tokens, context - prompt_tokens)
        self.draw = random.Random(request.sampling_seed)
        self.tokens: list[int] = []


def sample(logits: torch.Tensor, uniforms: list[float], sampling: Sampling) -> torch.Tensor:
    """Draw a token [batch] from `logits` [batch, vocab]. As in SGLang, top-p counts probabilities from before top-k.

    Each sequence brings its own random number in `uniforms`, so that no reply depends on its batch.
    """
    if not (temperature := usable_temperature(sampling.temperature)):
        return logits.argmax(-1)
    logits = logits.float()
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
    best, tokens = probabilities.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    running = (best * (best.cumsum(-1) - best <= sampling.top_p)).cumsum(-1)
    drawn = torch.tensor(uniforms, device=logits.device)[:, None] * running[:, -1:]
    return tokens.gather(-1, (running < drawn).sum(-1, keepdim=True))[:, 0]
