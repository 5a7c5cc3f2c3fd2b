"""A client for OpenAI-compatible chat servers."""

import asyncio
import contextlib
import email.utils
import os
import random
import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx

from oscar_eval.tasks.options import Options
from oscar_eval.tasks.runners.base import Deliver, Failure, Reply, Request
from oscar_eval.tasks.runners.chat import as_messages, template_switches
from oscar_kv.errors import OscarError
from oscar_kv.printing import printable

CONCURRENCY = 32
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 120.0  # seconds between tries
GIVE_UP_AFTER = 10  # requests in a row that failed through all their retries
_PAST_CONTEXT = re.compile(r"context (length|size|window)|max_model_len|max_(new_|completion_)?tokens.{0,60}too large")


class _Retry(Exception):
    def __init__(self, reason: str, pause: float = 0) -> None:
        super().__init__(reason)
        self.pause = pause


class _Refused(Exception):
    """The server will never take this request."""


class Client:
    """`watch` is called after each failed try, and may end the run by raising."""

    def __init__(
        self,
        root: str,
        options: Options,
        tokenizer: Any,
        key: str | None = None,
        watch: Callable[[], None] | None = None,
    ) -> None:
        self._root, self._options, self._tokenizer, self._watch = root, options, tokenizer, watch
        self._secret = key if key and len(key) >= 8 else None  # a placeholder such as "x" is part of other words
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._failed_in_a_row = 0

    def answer(self, requests: Sequence[Request], deliver: Deliver) -> None:
        try:
            asyncio.run(self._answer(iter(requests), deliver))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _answer(self, queue: Iterator[Request], deliver: Deliver) -> None:
        async def work() -> None:
            for request in queue:
                deliver(request, await self._ask(http, request))
                if self._failed_in_a_row >= GIVE_UP_AFTER:
                    raise OscarError(f"{GIVE_UP_AFTER} requests in a row to {self._root} failed. Check the server.")

        async with (
            httpx.AsyncClient(
                headers=self._headers,
                timeout=httpx.Timeout(None, connect=30),
                limits=httpx.Limits(max_connections=None),
                trust_env=httpx.URL(self._root).host not in ("localhost", "127.0.0.1", "::1"),  # no proxy for those
            ) as http,
            asyncio.TaskGroup() as workers,
        ):
            for _ in range(self._options.concurrency or CONCURRENCY):
                workers.create_task(work())

    async def _ask(self, http: httpx.AsyncClient, request: Request) -> Reply | Failure:
        body, primed, was_empty = self._body(request), not request.task.retrieval, False
        tries = 0
        while True:
            try:
                if not primed:
                    # A prefill sees its own chunk exactly. The prefix cache makes the second request read the codes.
                    await self._post(http, body | {"max_tokens": 1})
                    primed = True
                reply = _parse(await self._post(http, body))
                # A broken cache can make a model stop at once. That is an answer, if it repeats and tokens were made.
                if not reply.text.strip() and not (was_empty and reply.reply_tokens):
                    was_empty = True
                    raise _Retry("the reply is empty")
                self._failed_in_a_row = 0
                return reply
            except _Refused as error:
                if _PAST_CONTEXT.search(str(error)) and primed and body.pop("max_tokens", None):
                    continue  # the context ends before max_tokens does, so let it be the limit
                return Failure(str(error))
            except _Retry as error:
                if self._watch:
                    self._watch()
                if tries == self._options.retries:
                    self._failed_in_a_row += 1
                    return Failure(f"{error} (try {tries + 1} of {tries + 1})")
                pause = max(error.pause, FIRST_PAUSE * 2**tries * random.uniform(0.5, 1))
                await asyncio.sleep(min(pause, LONGEST_PAUSE))
                tries += 1

    def _body(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        body = {
            "model": self._options.model,
            "messages": as_messages(request.prompt),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens": sampling.max_tokens,
            "seed": request.sampling_seed,
        }
        # OpenAI's own API has neither of these, so they are sent only when they matter.
        optional = {"top_k": sampling.top_k, "chat_template_kwargs": template_switches(self._tokenizer, request.task)}
        return body | {name: value for name, value in optional.items() if value}

    async def _post(self, http: httpx.AsyncClient, body: dict[str, Any]) -> httpx.Response:
        try:
            async with asyncio.timeout(self._options.timeout):
                response = await http.post(f"{self._root}/chat/completions", json=body)
        except TimeoutError as error:
            raise _Retry(f"no reply within --timeout {self._options.timeout:g} seconds") from error
        except httpx.RequestError as error:
            raise _Retry(f"the connection failed ({str(error) or type(error).__name__})") from error
        if (status := response.status_code) == 200:
            return response
        # Gateways quote the key in their errors, and failures are stored.
        said = response.text.replace(self._secret, "[key]") if self._secret else response.text
        reason = f"HTTP {status}: {printable(said[:400])}"
        if status in (401, 403):
            raise OscarError(f"{self._root} refuses access (HTTP {status}). Set OPENAI_API_KEY to its key.")
        if status in (404, 405) or response.is_redirect:
            raise OscarError(f"{self._root} does not serve {self._options.model} ({reason}). Check it and --model.")
        if status in (400, 422) and "top_k" in body and "top_k" in reason:
            raise OscarError(f"{self._root} does not take top_k ({reason}). Pass --top-k 0.")
        if status in (408, 409, 425, 429) or status >= 500:
            raise _Retry(reason, _retry_after(response.headers.get("Retry-After", "")))
        raise _Refused(reason)


def _retry_after(header: str) -> float:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return float(header)
    with contextlib.suppress(ValueError):
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0


def _parse(response: httpx.Response) -> Reply:
    try:
        body = response.json()
        choice, usage = body["choices"][0], body.get("usage") or {}
        message, ending = choice["message"], choice.get("finish_reason")
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        if thinking := message.get("reasoning_content") or message.get("reasoning"):
            text = f"<think>{thinking}</think>{text}"
        text = text.encode(errors="replace").decode()
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens"), cached
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise _Retry("the response is no chat completion") from error
    if ending in ("abort", "error", "content_filter"):
        raise _Retry(f"the server ended the reply with {ending!r}")
    return Reply(text, ending == "length", *(count if isinstance(count, int) else None for count in counts))


class UrlRunner:
    """Someone else's server. Its cache is whatever the user calls it."""

    def __init__(self, options: Options, tokenizer: Any) -> None:
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise OscarError("OPENAI_API_KEY has characters that no key has. Copy it again.")
        self._client = Client(options.api_root, options, tokenizer, key)

    def prepare(self, method: str, profile: Path) -> dict[str, Any]:
        return {}

    def answer(self, method: str, requests: Sequence[Request], wanted: Collection[Request], deliver: Deliver) -> None:
        self._client.answer([request for request in requests if request in wanted], deliver)
