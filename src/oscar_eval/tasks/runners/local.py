"""Batched generation in this process, with transformers."""

import functools
import itertools
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache

from oscar_eval.tasks.options import BF16, Options
from oscar_eval.tasks.runners.base import Deliver, Failure, Reply, Request
from oscar_eval.tasks.runners.chat import encode
from oscar_eval.tasks.runners.profiles import pinned_profile
from oscar_eval.tasks.runners.sampling import sample
from oscar_eval.tasks.suites.niah import QUESTION_TOKENS
from oscar_kv.engines.transformers import OscarCache
from oscar_kv.errors import OscarError
from oscar_kv.methods import traits
from oscar_kv.models import cache_argument, explained, load_model

BATCH = 16
BATCH_TOKENS = 32768  # of prompts, padding included; a longer prompt runs alone
PREFILL_CHUNK = 2048

_Batch = list[tuple[Request, list[int]]]


class LocalRunner:
    def __init__(self, options: Options, say: Callable[[str], None]) -> None:
        self._options, self._say = options, say
        self._caches: dict[str, Callable[[], Any]] = {}

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Any]:
        return load_model(self._options.model, dtype=self._options.dtype, device=self._options.device)

    def prepare(self, method: str, profile: Path) -> dict[str, Any]:
        model, options = self._loaded[0], self._options
        settings = {"dtype": str(model.dtype).removeprefix("torch."), "device": model.device.type}
        if method == BF16:
            self._caches[method] = lambda: DynamicCache(config=model.config)
            return settings
        pinned, described = pinned_profile(options, method, profile, self._loaded)
        attention = "auto" if traits(method).fused else "torch"
        if attention == "torch" and model.device.type == "cuda":
            self._say(f"{method} has no fused kernel: it runs on the PyTorch attention path, which is much slower.")
        self._caches[method] = lambda: OscarCache(
            model, pinned, sink=options.sink, recent=options.recent, attention=attention
        )
        self._caches[method]()  # whatever it refuses, it refuses before the other methods have run for hours
        return settings | described

    def answer(self, method: str, requests: Sequence[Request], wanted: Collection[Request], deliver: Deliver) -> None:
        """Rounding depends on a row's batch. So batches ignore what is answered, and one that was cut runs again."""

        def deliver_wanted(request: Request, result: Reply | Failure) -> None:
            if request in wanted:
                deliver(request, result)

        for _, group in itertools.groupby(requests, lambda request: (request.task.name, request.seed)):
            members = list(group)
            if any(request in wanted for request in members):
                for batch in self._batches(members, deliver_wanted):
                    if missing := {request for request, _ in batch if request in wanted}:
                        with explained(self._options.model):
                            self._finish(batch, missing, self._caches[method](), deliver_wanted)

    @property
    def _context(self) -> int:
        return getattr(self._loaded[0].config.get_text_config(decoder=True), "max_position_embeddings", None) or 2**31

    def _batches(self, requests: list[Request], deliver: Deliver) -> Iterator[_Batch]:
        prompts = [(request, encode(self._loaded[1], request.task, request.prompt)) for request in requests]
        batch: _Batch = []
        for request, ids in sorted(prompts, key=lambda pair: len(pair[1])):
            if len(ids) >= self._context:
                deliver(request, Failure(f"the prompt has {len(ids)} tokens, and the context {self._context}"))
                continue
            if batch and (
                len(batch) == (self._options.concurrency or BATCH)
                or (len(batch) + 1) * len(ids) > BATCH_TOKENS
                or len(ids) - len(batch[0][1]) > PREFILL_CHUNK // 2  # padding costs as much as text
            ):
                yield batch
                batch = []
            batch.append((request, ids))
        if batch:
            yield batch

    def _finish(self, batch: _Batch, missing: set[Request], cache: Any, deliver: Deliver) -> None:
        try:
            for request, reply in self._generate(batch, cache):
                deliver(request, reply)
                missing.discard(request)
                if not missing:
                    return
        except torch.OutOfMemoryError as error:
            raise OscarError(
                f"Out of memory with a batch of {len(batch)}. Lower --concurrency, or use --engine sglang."
            ) from error

    @torch.no_grad()
    def _generate(self, batch: _Batch, cache: Any) -> Iterator[tuple[Request, Reply]]:
        model, tokenizer = self._loaded
        first, width = batch[0][0], max(len(ids) for _, ids in batch)
        stops = model.generation_config.eos_token_id
        stops = {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id}
        ids = torch.tensor([[0] * (width - len(row)) + row for _, row in batch], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for _, row in batch], device=model.device)

        def forward(new: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
            positions = (seen.cumsum(1)[:, -new.shape[1] :] - 1).clamp(min=0)
            arguments = {"attention_mask": seen, "position_ids": positions, **cache_argument(model, cache)}
            return model(new, **arguments, use_cache=True, logits_to_keep=1).logits[:, -1]

        # A chunk sees itself exactly, so a retrieval question gets one of its own and must read the haystack's codes.
        # Chunks are counted from the end, where the rows line up: each row is then cut as it would be alone.
        last = QUESTION_TOKENS if first.task.retrieval else PREFILL_CHUNK
        for start, end in itertools.pairwise([0, *reversed(range(width - last, 0, -PREFILL_CHUNK)), width]):
            logits = forward(ids[:, start:end], mask[:, :end])

        rows = [_Row(request, len(prompt), self._context) for request, prompt in batch]
        while True:
            tokens = sample(logits, [row.draw.random() for row in rows], first.sampling)
            kept = []
            for index, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
                row.tokens.append(token)
                if token in stops or len(row.tokens) == row.room:
                    text = tokenizer.decode(row.tokens[:-1] if token in stops else row.tokens)
                    cached = max(0, row.prompt_tokens - last)
                    yield row.request, Reply(text, token not in stops, row.prompt_tokens, len(row.tokens), cached)
                else:
                    kept.append(index)
            if not kept:
                return
            if len(kept) < len(rows):
                indices = torch.tensor(kept, device=model.device)
                cache.reorder_cache(indices)
                rows, mask, tokens = [rows[index] for index in kept], mask[indices], tokens.to(mask.device)[indices]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits = forward(tokens[:, None].to(mask.device), mask)


class _Row:
    def __init__(self, request: Request, prompt_tokens: int, context: int) -> None:
        self.request, self.prompt_tokens = request, prompt_tokens
        self.room = min(request.sampling.max_tokens, context - prompt_tokens)
        self.draw = random.Random(request.sampling_seed)
        self.tokens: list[int] = []
