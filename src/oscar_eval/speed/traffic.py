"""Chats, agents and single long answers, sent to a running server."""

import functools
import itertools
import json
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx

from oscar_kv.engines.servers import SGLANG, Server
from oscar_kv.errors import OscarError

ANSWER, SHORT = "answer", "short"  # one request alone, after a long prompt and after a short one
_SHORT_PROMPT = 1024
_TURNS = 6
STREAM_INTERVAL = 64  # tokens; the first always comes at once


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
    tokens_per_second: float  # that were generated; for a request alone, after its first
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


def run(
    http: httpx.Client, cache: str, load: Load, only_answer: bool = False, server: Server = SGLANG
) -> Iterator[Row]:
    """Every server gets the same prompts, but for its own answers in them."""
    draw, ask = random.Random(0), _ask_sglang if server is SGLANG else functools.partial(_ask_vllm, drafts=only_answer)

    def tokens(count: int) -> list[int]:
        return draw.choices(range(load.vocabulary // 100, load.vocabulary), k=count)

    def conversation(prompt: list[int], additions: list[list[int]], count: int) -> Callable[[], list[_Reply]]:
        def talk() -> list[_Reply]:
            replies: list[_Reply] = []
            for addition in additions:
                prompt.extend(addition)
                replies.append(ask(http, prompt, count))
                prompt.extend(replies[-1].tokens)
            return replies

        return talk

    def timed(name: str, clients: list[Callable[[], list[_Reply]]]) -> Row:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(clients)) as threads:
            replies = list(itertools.chain.from_iterable(threads.map(lambda talk: talk(), clients)))
        seconds, generated = time.perf_counter() - start, sum(len(reply.tokens) for reply in replies)
        first, steps = statistics.median(reply.first for reply in replies), sum(reply.steps for reply in replies)
        rate = (generated - 1) / (replies[0].seconds - first) if name in (ANSWER, SHORT) else generated / seconds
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
    yield timed(SHORT, [conversation([], [tokens(min(_SHORT_PROMPT, load.context))], load.answer)])


def _ask_sglang(http: httpx.Client, prompt: list[int], count: int) -> _Reply:
    sampling = {"max_new_tokens": count, "ignore_eos": True, "temperature": 0, "stream_interval": STREAM_INTERVAL}
    first, seconds, lines = _stream(http, "/generate", {"input_ids": prompt, "sampling_params": sampling})
    last = json.loads(lines[-1])
    _require_all(last.get("output_ids", ()), count, lines)
    info = last["meta_info"]
    return _Reply(first, seconds, len(prompt), info["cached_tokens"], last["output_ids"], info.get("spec_verify_ct", 0))


def _ask_vllm(http: httpx.Client, prompt: list[int], count: int, drafts: bool) -> _Reply:
    """vLLM counts accepted drafts only for the whole server, so `steps` is right for a request that runs alone."""

    def accepted() -> float:
        pattern = r"^vllm:spec_decode_num_accepted_tokens_total\{.*\} (\S+)$"
        return sum(map(float, re.findall(pattern, http.get("/metrics").text, re.M)))

    body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "temperature": 0, "return_token_ids": True}
    before = accepted() if drafts else 0
    first, seconds, lines = _stream(http, "/v1/completions", body | {"stream_options": {"include_usage": True}})
    parts = [json.loads(line) for line in lines]
    tokens = [token for part in parts for choice in part.get("choices", ()) for token in choice["token_ids"] or ()]
    _require_all(tokens, count, lines)
    cached = (parts[-1]["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    steps = max(1, count - 1 - round(accepted() - before)) if drafts else 0
    return _Reply(first, seconds, len(prompt), cached, tokens, steps)


def _stream(http: httpx.Client, path: str, body: dict[str, Any]) -> tuple[float, float, list[str]]:
    """The seconds to the first line and to the last, and the JSON of each."""
    start, first, lines = time.perf_counter(), 0.0, ["{}"]
    try:
        with http.stream("POST", path, json=body | {"stream": True}) as reply:
            for line in reply.iter_lines():
                first = first or time.perf_counter() - start
                lines += [line.removeprefix("data:")] * ("{" in line)
    except httpx.HTTPError as error:
        raise OscarError(f"The server stopped answering ({error}). Give it more memory, or less traffic.") from None
    return first, time.perf_counter() - start, lines


def _require_all(tokens: Sequence[int], count: int, lines: list[str]) -> None:
    if len(tokens) != count:
        raise OscarError(f"The server did not finish a request: {lines[-1]:.300}. Lower --context.")
