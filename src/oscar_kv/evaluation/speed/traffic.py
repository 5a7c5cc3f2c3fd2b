"""Chats, agents and one long answer, sent to a running SGLang server."""

import itertools
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx

from oscar_kv.errors import OscarError

ANSWER = "answer"
_TURNS = 6
_STREAM_INTERVAL = 64  # tokens; the first always comes at once


@dataclass(frozen=True)
class Load:
    chats: int
    agents: int
    context: int  # of an agent, and before the long answer
    vocabulary: int
    text: Sequence[int] = ()  # the long answer's prompt; every other token is random
    answer: int = 512


@dataclass(frozen=True)
class Row:
    traffic: str
    cache: str
    requests: int
    seconds: float
    first_token_seconds: float  # the median
    tokens_per_second: float  # that were generated; for the long answer, after its first
    cached_share: float  # of the prompts' tokens
    tokens_per_step: float | None  # with drafts


@dataclass(frozen=True)
class _Reply:
    first: float
    seconds: float
    prompt: int
    cached: int
    tokens: list[int]
    steps: int


def run(http: httpx.Client, cache: str, load: Load, only_answer: bool = False) -> Iterator[Row]:
    """Every server gets the same prompts, but for its own answers in them."""
    draw = random.Random(0)

    def tokens(count: int) -> list[int]:
        return draw.choices(range(load.vocabulary // 100, load.vocabulary), k=count)

    def conversation(prompt: list[int], additions: list[list[int]], count: int) -> Callable[[], list[_Reply]]:
        def talk() -> list[_Reply]:
            replies: list[_Reply] = []
            for addition in additions:
                prompt.extend(addition)
                replies.append(_ask(http, prompt, count))
                prompt.extend(replies[-1].tokens)
            return replies

        return talk

    def timed(name: str, clients: list[Callable[[], list[_Reply]]]) -> Row:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(clients)) as threads:
            replies = list(itertools.chain.from_iterable(threads.map(lambda talk: talk(), clients)))
        seconds, generated = time.perf_counter() - start, sum(len(reply.tokens) for reply in replies)
        first, steps = statistics.median(reply.first for reply in replies), sum(reply.steps for reply in replies)
        rate = (generated - 1) / (replies[0].seconds - first) if name == ANSWER else generated / seconds
        cached = sum(reply.cached for reply in replies) / sum(reply.prompt for reply in replies)
        per_step = (generated - len(replies)) / steps if steps else None
        return Row(name, cache, len(replies), seconds, first, rate, cached, per_step)

    long = list(load.text) or tokens(load.context)
    timed("warm-up", [conversation([], [tokens(900), tokens(300)], 8) for _ in range(4)])
    yield timed(ANSWER, [conversation([], [long], load.answer)])
    if only_answer:
        return
    yield timed("chats", [conversation([], [tokens(draw.randrange(200, 2000))], 200) for _ in range(load.chats)])
    shared = tokens(load.context // 16)  # as a system prompt
    histories: list[list[int]] = [[] for _ in range(load.agents)]
    yield timed("read", [conversation(own, [shared + tokens(load.context - len(shared))], 4) for own in histories])
    yield timed(
        "turns", [conversation(own, [tokens(draw.randrange(50, 600)) for _ in range(_TURNS)], 48) for own in histories]
    )


def _ask(http: httpx.Client, prompt: list[int], count: int) -> _Reply:
    sampling = {"max_new_tokens": count, "ignore_eos": True, "temperature": 0, "stream_interval": _STREAM_INTERVAL}
    body = {"input_ids": prompt, "stream": True, "sampling_params": sampling}
    start, first, last = time.perf_counter(), 0.0, ""
    try:
        with http.stream("POST", "/generate", json=body) as reply:
            for line in reply.iter_lines():
                first = first or time.perf_counter() - start
                last = line if "{" in line else last
    except httpx.HTTPError as error:
        raise OscarError(f"The server stopped answering ({error}). Give it more memory, or less traffic.") from None
    seconds, result = time.perf_counter() - start, json.loads(last.removeprefix("data:") or "{}")
    if len(result.get("output_ids", ())) != count:
        raise OscarError(f"The server did not finish a request: {last:.300}. Lower --context.")
    info = result["meta_info"]
    return _Reply(
        first, seconds, len(prompt), info["cached_tokens"], result["output_ids"], info.get("spec_verify_ct", 0)
    )
