"""Replays in this process, with transformers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from oscar_eval.replay.answers import Answer, Pass, first_difference
from oscar_eval.replay.divergence import TOP, Top, kl, probabilities
from oscar_eval.replay.requests import Logged
from oscar_eval.tasks.options import Options
from oscar_eval.tasks.runners.decoder import BATCH, PREFILL_CHUNK, Decoder, batches, end_tokens, generating
from oscar_eval.tasks.runners.local import LocalRunner
from oscar_eval.tasks.suites.base import QUESTION_TOKENS, digest
from oscar_kv.errors import OscarError
from oscar_kv.texts.chat import TEMPLATE_FIELDS, Chat, render
from oscar_kv.texts.prompts import tokenize

_TAKEN = {*TEMPLATE_FIELDS, "messages", "prompt", "max_tokens", "stop", "stop_token_ids", "add_special_tokens"}
_STOP_TOKENS = 64  # the last ones of a reply, in which a stop text is looked for

_Row = tuple[list[int], list[Top]]  # at each step: the likeliest token, and the probabilities


class InProcess:
    def __init__(self, options: Options, tokenizer: Any, context: int | None) -> None:
        self._options, self._tokenizer, self._context = options, tokenizer, context
        self._runner = LocalRunner(options)
        self._caches: dict[str, Callable[[], Any]] = {}

    def admit(self, request: Logged) -> list[int]:
        """The prompt's tokens."""
        body, tokenizer = request.body, self._tokenizer
        try:
            if unknown := [name for name in body if name not in _TAKEN]:
                raise OscarError(f"Only a server applies `{unknown[0]}`. Use --engine vllm or sglang.")
            prompt, special = body.get("prompt"), "prompt" in body or not tokenizer.chat_template
            if isinstance(prompt, list):
                if max(prompt) >= len(tokenizer) or len(prompt) >= (self._context or 2**31):
                    raise OscarError("Its tokens do not fit this model's vocabulary or context. Log it as text.")
                return prompt
            chat = Chat(body.get("messages", ()), {name: body[name] for name in TEMPLATE_FIELDS if name in body})
            text = prompt or render(tokenizer, chat, reply=True)
            return tokenize(tokenizer, text, special=body.get("add_special_tokens", special), context=self._context)
        except OscarError as error:
            raise OscarError(f"{request.where}: {error}") from error

    def prepare(self, name: str, method: str, profile: Path, stored: dict[str, Any]) -> dict[str, Any]:
        settings = self._runner.prepare(method, profile, stored)
        self._caches[name] = self._runner.caches[method]
        return settings

    @contextlib.contextmanager
    def serving(self, name: str) -> Iterator[Callable[[Pass], None]]:
        with generating(self._options.model):
            yield functools.partial(self._run, self._caches[name])

    def _run(self, new_cache: Callable[[], Any], work: Pass) -> None:
        """A prompt's end is prefilled apart, as after a prefix hit, so that even the first token reads the cache."""
        size, last = self._options.concurrency or BATCH, QUESTION_TOKENS
        if work.is_noise:  # other neighbours and other chunks, as in a busy server
            size, last = size // 2 + 1, PREFILL_CHUNK
        for batch in batches(((request, self.admit(request)) for request in work.requests), size):
            decoder = Decoder(self._runner.loaded[0], new_cache(), [ids for _, ids in batch], last)
            fork = decoder.fork() if work.reference else None
            answers = self._answers(decoder, batch)
            if work.reference and fork:
                _score(fork, answers, [work.reference(request) for request, _ in batch])
            for (request, _), answer in zip(batch, answers, strict=True):
                work.deliver(request, answer)

    def _answers(self, decoder: Decoder, batch: list[tuple[Logged, list[int]]]) -> list[Answer]:
        ends, answers = end_tokens(*self._runner.loaded), {}

        def next_token(index: int, row: _Row) -> int | None:
            (request, prompt), (tokens, top) = batch[index], row
            stops = request.body.get("stop", [])
            stops, tail = [stops] if isinstance(stops, str) else stops, self._tokenizer.decode(tokens[-_STOP_TOKENS:])
            has_ended = tokens[-1] in ends or tokens[-1] in request.body.get("stop_token_ids", ())
            stop = min((stop for stop in stops if stop in tail), key=tail.find, default=None)
            room = min(request.body["max_tokens"], (self._context or 2**31) - len(prompt))
            if not (has_ended or stop or len(tokens) == room):
                return tokens[-1]
            text = self._tokenizer.decode(tokens[:-1] if has_ended else tokens)
            text = text.partition(stop)[0] if stop else text
            answers[index] = Answer(text, tokens, not (has_ended or stop), len(prompt), digest(prompt), top=top)
            return None

        _decode(decoder, next_token)
        return [answers[index] for index in range(len(batch))]


def _score(decoder: Decoder, answers: list[Answer], references: list[Answer]) -> None:
    """Give each answer its KL. Where it left BF16's reply, that reply is fed to the model a token at a time."""
    differs = [first_difference(a.tokens, r.tokens) is not None for a, r in zip(answers, references, strict=True)]

    def next_token(index: int, row: _Row) -> int | None:
        tokens, done = references[index].tokens, len(row[0])
        return tokens[done - 1] if differs[index] and done < len(tokens) else None

    for index, (_, forced) in enumerate(_decode(decoder, next_token)):
        answer = answers[index]
        answer.kl, answer.top = list(map(kl, references[index].top, forced if differs[index] else answer.top)), []


def _decode(decoder: Decoder, next_token: Callable[[int, _Row], int | None]) -> list[_Row]:
    """Go on with each row until `next_token` gives it none."""
    rows: list[_Row] = [([], []) for _ in decoder.logits]
    live = list(range(len(rows)))
    while True:
        logprobs, ids = decoder.logits.float().log_softmax(-1).topk(TOP)
        for index, values, tokens in zip(live, logprobs.tolist(), ids.tolist(), strict=True):
            rows[index][0].append(tokens[0])
            rows[index][1].append(probabilities(zip(map(str, tokens), values, strict=True)))
        chosen = {at: token for at, index in enumerate(live) if (token := next_token(index, rows[index])) is not None}
        if not chosen:
            return rows
        live = [live[at] for at in chosen]
        decoder.step(chosen)
