"""The kinds of traffic that `bench serve` sends, and the figures of each. Every server gets the same prompts."""

import asyncio
import itertools
import time
import zlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from oscar_eval.speed.client import SAMPLE_SECONDS, Client, Request, connect
from oscar_kv.printing import say

ANSWER, SHORT = "answer", "short"  # one request alone, after a long prompt and after a short one
QUICK = (ANSWER, "chats", "read", "turns", SHORT)  # without --traffic
NAMES = (*QUICK, "reasoning", "agents")
DRAFTS = "drafts"  # the 2-bit cache with speculative decoding
LONGEST_REPLY = 16_000
_TURNS = 6
_FULL_AFTER = 3.0  # seconds in which no more requests came to run


@dataclass(frozen=True)
class Load:
    requests: int  # at once, in `chats`, `reasoning` and a file
    agents: int
    context: int  # tokens of an agent's history, and of the long answer's prompt
    vocabulary: int
    text: Sequence[int] = ()  # the long answer's prompt; without it, all tokens are random
    answer: int = 512
    seconds: float = 60  # measured of the traffic that has no end: `reasoning` and `agents`


@dataclass(frozen=True)
class Prompts:
    """Requests that are given in full, each as its tokens and the most tokens of its reply."""

    name: str
    requests: Sequence[tuple[Sequence[int], int]]
    exactly: bool = False  # replies are as long as that


@dataclass(frozen=True)
class Row:
    traffic: str
    cache: str
    requests: int  # that got tokens
    seconds: float
    tokens_per_second: float  # that were generated; for a request alone, after its first
    first_token_seconds: float  # the median. Requests that were `waiting` count with their wait so far
    first_token_p99_seconds: float
    inter_token_seconds: float  # the median
    inter_token_p99_seconds: float
    most_running: int
    waiting: int  # for their first token, when the time was up
    preemptions: int
    cached_share: float  # of the prompts' tokens
    tokens_per_step: float | None  # of a request alone, where drafts make it more than one


class Draw:
    """Random tokens that follow from a name and a number alone."""

    def __init__(self, load: Load, name: str, number: int = 0) -> None:
        self.random, self._vocabulary = np.random.default_rng([zlib.crc32(name.encode()), number]), load.vocabulary

    def tokens(self, least: int, most: int | None = None) -> list[int]:
        count = self.random.integers(least, most or least, endpoint=True)
        return self.random.integers(self._vocabulary // 100, self._vocabulary, count).tolist()


def run(root: str, cache: str, load: Load, kinds: Sequence[str | Prompts]) -> list[Row]:
    """Send each kind of traffic in turn to the server at `root`."""

    async def send() -> list[Row]:
        async with connect(root) as client:
            traffic, rows = _Traffic(client, cache, load), []
            await traffic.measure("warm-up")
            for kind in kinds:
                say(f"{cache}: sending {kind if isinstance(kind, str) else kind.name}")
                rows.append(await traffic.measure(kind))
                say(str(rows[-1]))
            return rows

    return asyncio.run(send())


class _Traffic:
    def __init__(self, client: Client, cache: str, load: Load) -> None:
        self._client, self._cache, self._load = client, cache, load

    async def measure(self, kind: str | Prompts) -> Row:
        load, complete = self._load, self._client.complete
        name = kind if isinstance(kind, str) else kind.name
        await complete([1], 1)  # it queues behind cancelled requests, which a server takes seconds to drop
        draw, self._client.requests = Draw(load, name), []
        match kind:
            case Prompts(requests=requests, exactly=exactly):
                queue = iter(requests)

                async def user() -> None:
                    for prompt, count in queue:
                        await complete(prompt, count, exactly=exactly)

                row = await self._timed(name, [user() for _ in range(min(load.requests, len(requests)))])
                return replace(row, most_running=_most_streaming(self._client.requests)) if exactly else row
            case "warm-up":
                return await self._timed(name, [complete(draw.tokens(count), 8) for count in (900, 300) * 2])
            case "answer":
                return await self._timed(name, [complete(load.text or draw.tokens(load.context), load.answer)])
            case "short":
                return await self._timed(name, [complete(draw.tokens(min(1024, load.context)), load.answer)])
            case "chats":
                return await self._timed(name, [complete(draw.tokens(200, 2000), 200) for _ in range(load.requests)])
            case "read":
                return await self._timed(name, [complete(history, 4) for history in self._histories()])
            case "reasoning":
                return await self._reasoning()
        await _wait([complete(history, 1) for history in self._histories()])
        self._client.requests = []
        agents = [self._agent(history, Draw(load, name, at), name) for at, history in enumerate(self._histories())]
        return await self._timed(name, agents, load.seconds if name == "agents" else None)

    def _histories(self) -> list[list[int]]:
        """They share their first sixteenth, as a system prompt."""
        load, draw = self._load, Draw(self._load, "histories")
        shared = draw.tokens(load.context // 16)
        return [shared + draw.tokens(load.context - len(shared)) for _ in range(load.agents)]

    async def _agent(self, history: list[int], draw: Draw, name: str) -> None:
        """Six turns on its history. In `agents` the replies are longer, and it then starts again from the history."""
        for _ in itertools.count() if name == "agents" else range(1):
            prompt = history
            for _ in range(_TURNS):
                prompt = prompt + draw.tokens(50, 600)
                await self._client.complete(prompt, 200 if name == "agents" else 48)

    async def _reasoning(self) -> Row:
        """Each user asks again when a reply ends. Reply lengths are log-uniform, from a sixteenth of the longest up.

        From an empty server it would take many minutes until short and long replies were mixed as in the long run. So
        the server is first filled with requests that are partway through, whose earlier tokens are in the prompt.
        """
        client, longest = self._client, max(16, min(LONGEST_REPLY, self._load.context // 2))
        draws = [Draw(self._load, "reasoning", at) for at in range(self._load.requests)]

        async def partway(draw: Draw) -> None:
            # A reply is in progress for as long as it is long, which turns log-uniform into uniform.
            length = draw.random.integers(longest // 16, longest).item()
            done = draw.random.integers(length).item()
            await client.complete(draw.tokens(50, 300) + draw.tokens(done), length - done)

        async def user(draw: Draw, first: asyncio.Task[None] | None) -> None:
            if first:
                await first
            while True:
                await client.complete(draw.tokens(50, 300), round(longest / 16 ** draw.random.random()))

        firsts = [asyncio.create_task(partway(draw)) for draw in draws]
        client.most_running, most, grown = 0, 0, time.perf_counter()
        while not all(first.done() for first in firsts) and (not most or time.perf_counter() - grown < _FULL_AFTER):
            await asyncio.sleep(SAMPLE_SECONDS)
            await client.sample()
            if client.most_running > most:
                most, grown = client.most_running, time.perf_counter()
        # Those that did not fit start afresh, or reading their prompts would be part of the measurement.
        users = [
            user(draw, first if request.chunks or not first.cancel() else None)
            for draw, first, request in zip(draws, firsts, client.requests, strict=True)
        ]
        client.requests = [request for request in client.requests if request.chunks]
        return await self._timed("reasoning", users, self._load.seconds)

    async def _timed(self, name: str, users: Sequence[Awaitable[None]], seconds: float | None = None) -> Row:
        """Run the users to their end, or for so many seconds."""
        client = self._client
        client.most_running = 0
        before = await client.sample()  # a flooded server may answer no other sample in time
        start = time.perf_counter()
        end = await _wait(users, seconds, client.sample)
        most_running = max(client.most_running, 1)  # a short run may end between two samples
        return _row(name, self._cache, client.requests, start, end, most_running, await client.sample() - before)


def _most_streaming(requests: Sequence[Request]) -> int:
    """The most replies under way at once. A server's gauge can miss a batch that lasts only a few steps."""
    starts, ends = (np.sort([request.chunks[at][0] for request in requests]) for at in (0, -1))
    return int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts)).max())


async def _wait(
    users: Iterable[Awaitable[None]],
    seconds: float | None = None,
    meanwhile: Callable[[], Awaitable[object]] | None = None,
) -> float:
    """Until all have ended, one has failed or the time is up. The rest are cancelled. Returns when that was."""

    async def sample() -> None:
        while meanwhile:
            await asyncio.sleep(SAMPLE_SECONDS)
            await meanwhile()

    tasks, sampler = [asyncio.ensure_future(user) for user in users], asyncio.create_task(sample())
    done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
    end = time.perf_counter()
    for task in (*tasks, sampler):
        task.cancel()
    await asyncio.gather(*tasks, sampler, return_exceptions=True)
    for task in done:
        task.result()
    return end


def _row(
    name: str, cache: str, requests: Sequence[Request], start: float, end: float, most_running: int, preemptions: int
) -> Row:
    """Of the tokens that came between `start` and `end`."""
    counts = [sum(count for came, count in request.chunks if start <= came <= end) for request in requests]
    waits = [(one.chunks[0][0] if one.chunks else end) - one.sent for one in requests if one.sent >= start]
    gaps = [b - a for one in requests for (a, _), (b, _) in itertools.pairwise(one.chunks) if start <= a and b <= end]
    rate, tokens_per_step = sum(counts) / (end - start), None
    if name in (ANSWER, SHORT) and gaps:  # a server streams a chunk for each step
        later = counts[0] - requests[0].chunks[0][1]
        rate, tokens_per_step = later / sum(gaps), later / len(gaps)
    ended = [request for request in requests if request.cached_tokens is not None]
    return Row(
        name,
        cache,
        sum(map(bool, counts)),
        end - start,
        rate,
        *_percentiles(waits),
        *_percentiles(gaps),
        most_running,
        sum(not request.chunks for request in requests),
        preemptions,
        sum(one.cached_tokens or 0 for one in ended) / max(1, sum(one.prompt_tokens for one in ended)),
        tokens_per_step if cache == DRAFTS else None,
    )


def _percentiles(samples: Sequence[float]) -> tuple[float, float]:
    median, p99 = np.percentile(samples or [0], [50, 99]).tolist()
    return median, p99
