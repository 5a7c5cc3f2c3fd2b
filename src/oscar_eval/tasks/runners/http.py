"""A client for OpenAI-compatible chat servers."""

import asyncio
import json
import os
import re
import ssl
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai

from oscar_eval.tasks.options import Options
from oscar_eval.tasks.runners.base import Deliver, Failure, Reply, Request
from oscar_eval.tasks.runners.chat import as_messages, template_switches
from oscar_kv.errors import OscarError
from oscar_kv.printing import printable

CONCURRENCY = 32
GIVE_UP_AFTER = 10  # requests in a row that failed through all their retries
_PAST_CONTEXT = re.compile(r"context (length|size|window)|max_model_len|max_(new_|completion_)?tokens.{0,60}too large")


class Client:
    """`watch` is called after each failed request, and may end the run by raising."""

    def __init__(
        self, root: str, options: Options, tokenizer: Any, key: str = "", watch: Callable[[], None] = lambda: None
    ) -> None:
        self._root, self._options, self._tokenizer, self._key, self._watch = root, options, tokenizer, key, watch
        self._failed_in_a_row, self._tls = 0, ssl.create_default_context()

    def answer(self, requests: Sequence[Request], deliver: Deliver) -> None:
        try:
            asyncio.run(self._answer(iter(requests), deliver))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _connection(self) -> openai.AsyncOpenAI:
        """Each request in flight has its own, because a shared pool takes time quadratic in its connections."""
        is_remote = urlsplit(self._root).hostname not in ("localhost", "127.0.0.1", "::1")  # and may need a proxy
        return openai.AsyncOpenAI(
            base_url=self._root,
            api_key=self._key or "EMPTY",
            max_retries=self._options.retries,
            timeout=openai.Timeout(self._options.timeout, connect=60),
            http_client=openai.DefaultAsyncHttpxClient(verify=self._tls, trust_env=is_remote, follow_redirects=False),
        )

    async def _answer(self, queue: Iterator[Request], deliver: Deliver) -> None:
        async def work() -> None:
            async with self._connection() as api:
                for request in queue:
                    body = self._body(request)
                    if request.task.retrieval:
                        # A prefill sees its own chunk exactly. After a prefix hit, the question reads the cache.
                        await self._ask(api, body | {"max_tokens": 1})
                    deliver(request, await self._ask(api, body))
                    if self._failed_in_a_row >= GIVE_UP_AFTER:
                        raise OscarError(f"{GIVE_UP_AFTER} requests in a row to {self._root} failed. Check the server.")

        async with asyncio.TaskGroup() as workers:
            for _ in range(self._options.concurrency or CONCURRENCY):
                workers.create_task(work())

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

    async def _ask(self, api: openai.AsyncOpenAI, body: dict[str, Any]) -> Reply | Failure:
        """`api` retries the errors of HTTP. The loop here retries a response that holds no usable reply."""
        was_empty = False
        for _ in range(self._options.retries + 1):
            try:
                result = _parse(await api.post("/chat/completions", body=body, cast_to=bytes))
            except openai.APITimeoutError:
                result = Failure(f"no reply within --timeout {self._options.timeout:g} seconds")
                break
            except openai.APIConnectionError as error:
                result = Failure(f"the connection failed ({error.__cause__!r})")
                break
            except openai.APIStatusError as error:
                result = Failure(self._reason(error, body))
                if error.status_code in (408, 409, 429) or error.status_code >= 500:
                    break
                if _PAST_CONTEXT.search(result.reason) and body.get("max_tokens", 1) > 1:
                    # The context ends before max_tokens does, so let it be the limit.
                    return await self._ask(api, {name: body[name] for name in body if name != "max_tokens"})
                return result
            if isinstance(result, Reply):
                # A broken cache can make a model stop at once. That is an answer, if it repeats and tokens were made.
                if result.text.strip() or result.cut_off or (was_empty and result.reply_tokens):
                    self._failed_in_a_row = 0
                    return result
                was_empty, result = True, Failure("the reply is empty")
        self._watch()
        self._failed_in_a_row += 1
        return result

    def _reason(self, error: openai.APIStatusError, body: dict[str, Any]) -> str:
        """Describe an HTTP error, or raise if every other request would meet it too."""
        status, said = error.status_code, error.response.text
        if len(self._key) >= 8:  # gateways quote the key, and failures are stored; a placeholder may be any word
            said = said.replace(self._key, "[key]")
        reason = f"HTTP {status}: {printable(said[:400])}"
        if status in (401, 403):
            raise OscarError(f"{self._root} refuses access (HTTP {status}). Set OPENAI_API_KEY to its key.")
        if status in (404, 405) or status < 400:
            raise OscarError(f"{self._root} does not serve {self._options.model} ({reason}). Check it and --model.")
        if status in (400, 422) and "top_k" in body and "top_k" in reason:
            raise OscarError(f"{self._root} does not take top_k ({reason}). Pass --top-k 0.")
        return reason


def _parse(response: bytes) -> Reply | Failure:
    try:
        body = json.loads(response)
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
    except (ValueError, LookupError, TypeError, AttributeError):
        return Failure("the response is no chat completion")
    if ending in ("abort", "error", "content_filter"):
        return Failure(f"the server ended the reply with {ending!r}")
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
