"""A streaming client for a server's completions, which notes when each token comes and samples the server's metrics.

The servers' own load generators have neither conversations nor a steady state, and each times only its own server.
"""

import contextlib
import json
import re
import resource
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from oscar_kv.errors import OscarError

SAMPLE_SECONDS = 0.5
_RUNNING = re.compile(r"^(?:vllm:num_requests_running|sglang:num_running_reqs)\{.*\} (\S+)$", re.M)
_PREEMPTED = re.compile(r"^(?:vllm:num_preemptions_total|sglang:num_retracted_requests_total)\{.*\} (\S+)$", re.M)


@dataclass(eq=False)
class Request:
    """Times are `time.perf_counter`'s."""

    sent: float
    prompt_tokens: int
    chunks: list[tuple[float, int]] = field(default_factory=list)  # when each came, and its number of tokens
    cached_tokens: int | None = None  # known once the reply is complete


class Client:
    def __init__(self, http: aiohttp.ClientSession, model: str) -> None:
        self._http, self._model = http, model
        self.requests: list[Request] = []  # all that were sent, but for those that a caller removes
        self.most_running = 0  # since a caller last set it

    async def complete(self, prompt: Sequence[int], max_tokens: int, *, exactly: bool = True) -> None:
        """Stream a reply of `exactly` so many greedy tokens, or else one that the model ends by itself."""
        body: dict[str, Any] = {"model": self._model, "prompt": prompt, "max_tokens": max_tokens, "stream": True}
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        body |= {"ignore_eos": True, "temperature": 0} if exactly else {}
        self.requests.append(request := Request(time.perf_counter(), len(prompt)))
        count, usage, last = 0, dict[str, Any](), b""
        async with self._http.post("/v1/completions", json=body) as reply:
            async for line in reply.content:
                last = line if b"{" in line else last
                if line.startswith(b"data: {"):
                    usage = json.loads(line[6:]).get("usage") or {}
                    if (new := usage.get("completion_tokens", 0) - count) > 0:
                        request.chunks.append((time.perf_counter(), new))
                        count += new
        if not usage or (exactly and count != max_tokens):
            said = last.decode(errors="replace").strip()
            raise OscarError(f"The server did not finish a request: {said:.300}. Lower --context.")
        request.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    async def sample(self) -> int:
        """Update `most_running`, and return the preemptions since the server's start."""
        async with self._http.get("/metrics", raise_for_status=True) as reply:
            text = await reply.text()
        running, preempted = (round(sum(map(float, series.findall(text)))) for series in (_RUNNING, _PREEMPTED))
        self.most_running = max(self.most_running, running)
        return preempted


@contextlib.asynccontextmanager
async def connect(root: str) -> AsyncIterator[Client]:
    """A client with no limit on connections or on time."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 are too few sockets
    connector = aiohttp.TCPConnector(limit=0, force_close=True)  # a server may close an idle one as it is reused
    async with aiohttp.ClientSession(root, connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        try:
            async with http.get("/v1/models", raise_for_status=True) as reply:
                model = (await reply.json())["data"][0]["id"]
            yield Client(http, model)
        except aiohttp.ClientError as error:
            raise OscarError(f"The server stopped answering ({error}). Give it more memory, or less traffic.") from None
