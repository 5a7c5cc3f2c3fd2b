"""A client for OpenAI-compatible chat servers."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import resource
import ssl
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from oscar_eval.tasks.options import Options
from oscar_eval.tasks.replies import began_in_thinking
from oscar_eval.tasks.runners.base import Deliver, Failure, Refusal, Reply, Request, Runner, by_prefix, timed
from oscar_eval.tasks.runners.chat import THINKING_SWITCHES, template_switches
from oscar_eval.tasks.runners.identity import PAGES, PROBE, changed_part, describe_server
from oscar_eval.tasks.suites.base import Task
from oscar_kv.errors import OscarError
from oscar_kv.printing import printable, say
from oscar_kv.texts.chat import as_messages, fields_of

CONCURRENCY = 32  # for a server of someone else's, which may have other users
GIVE_UP_AFTER = 10  # requests in a row that failed through all their retries
_THINKING_TOKENS = 4096  # enough to think about `PROBE`
_PAST_CONTEXT = re.compile(r"context (length|size|window)|max_model_len|max_(new_|completion_)?tokens.{0,60}too large")

_Parsed = TypeVar("_Parsed")


class Client:
    """`watch` is called after each failed request, and may end the run by raising."""

    def __init__(
        self, root: str, options: Options, tokenizer: Any, key: str = "", watch: Callable[[], None] = lambda: None
    ) -> None:
        self._root, self._options, self._key, self._watch = root, options, key, watch
        self._switches = template_switches(tokenizer) if getattr(tokenizer, "chat_template", None) else None
        self._takes_extras = True  # until `probe` finds otherwise
        self._failed_in_a_row, self._tls = 0, ssl.create_default_context()

    def answer(self, requests: Sequence[Request], deliver: Deliver, default_concurrency: int) -> None:
        count = min(self._options.concurrency or default_concurrency, len(requests))
        self.run(self._answer(requests, deliver, count), count)

    def run(self, work: Coroutine[Any, Any, None], count: int) -> None:
        """Run `work`, which holds up to `count` connections. If it fails in several ways, the first is raised."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count + 256:  # each connection is an open file, and the usual limit is 1,024
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + 256 if hard < 0 else min(count + 256, hard), hard))
        try:
            asyncio.run(work)
        except ExceptionGroup as group:
            error = group.exceptions[0]
            raise (error.exceptions[0] if isinstance(error, ExceptionGroup) else error) from None

    def probe(self, *, retry: bool = True) -> dict[str, Any] | Failure:
        """Describe the server, and find out whether it takes the fields that vLLM and SGLang add to OpenAI's API."""
        return asyncio.run(self._probe(self._options.retries if retry else 0))

    async def whole_reply(self, thinking: bool) -> Reply | Failure:
        """To `PROBE`, with room to think."""
        if isinstance(server := await self._probe(self._options.retries), Failure):
            return server
        body = {"model": self._options.model, "messages": as_messages(PROBE), "max_tokens": _THINKING_TOKENS, "seed": 0}
        async with self.connection() as api:
            return await self._ask(api, body | self._extras(thinking))

    async def _probe(self, retries: int) -> dict[str, Any] | Failure:
        body = {"model": self._options.model, "messages": as_messages(PROBE), "temperature": 0, "max_tokens": 8}
        async with self.connection() as connection:
            api, pages = connection.with_options(max_retries=retries), dict.fromkeys(PAGES, "")
            for self._takes_extras, logprobs in itertools.product((True, False), ({"logprobs": True}, {})):
                try:
                    answer = await api.post(
                        "/chat/completions", body=body | self._extras(False) | logprobs, cast_to=bytes
                    )
                    break
                except openai.APIConnectionError as error:
                    return Failure(f"the connection failed ({error.__cause__!r})")
                except openai.APIStatusError as error:
                    failure = Failure(self._reason(error, body))
                    if error.status_code not in (400, 422):
                        return failure
            else:
                return failure
            for page in pages:
                with contextlib.suppress(openai.APIError):
                    url = self._root.removesuffix("/v1") + page
                    pages[page] = (await api.get(url, cast_to=bytes, options={"max_retries": 0})).decode(
                        errors="replace"
                    )
        try:
            return describe_server(json.loads(answer), pages)
        except (ValueError, LookupError, TypeError, AttributeError):
            return Failure("the response is no chat completion")

    def connection(self) -> openai.AsyncOpenAI:
        """Each request in flight has its own, because a shared pool takes time quadratic in its connections."""
        is_remote = urlsplit(self._root).hostname not in ("localhost", "127.0.0.1", "::1")  # and may need a proxy
        return openai.AsyncOpenAI(
            base_url=self._root,
            api_key=self._key or "EMPTY",
            max_retries=self._options.retries,
            timeout=openai.Timeout(self._options.timeout, connect=60),
            http_client=openai.DefaultAsyncHttpxClient(verify=self._tls, trust_env=is_remote, follow_redirects=False),
        )

    async def _answer(self, requests: Sequence[Request], deliver: Deliver, count: int) -> None:
        connections = [self.connection() for _ in range(count)]
        idle, free = list(connections), asyncio.Semaphore(count)
        prefixes = {task: asyncio.Semaphore(min(task.prefixes_in_flight, count)) for task in {r.task for r in requests}}

        async def send(request: Request, asked_at: float | None = None, **changes: Any) -> Reply | Failure:
            async with free:
                api, body, asked_at = idle.pop(), self._body(request) | changes, asked_at or time.time()
                try:
                    return timed(await self._ask(api, body), asked_at)
                finally:
                    idle.append(api)

        async def ask(request: Request, asked_at: float | None = None) -> None:
            deliver(request, await send(request, asked_at))

        async def ask_after_prefill(group: list[Request]) -> None:
            """A prefill sees its own chunk exactly. So the prefix goes first, and the questions read it as a hit."""
            async with prefixes[group[0].task], asyncio.TaskGroup() as questions:
                primed = await send(group[0], max_tokens=1)
                for request in group:
                    if isinstance(primed, Failure):
                        deliver(request, primed)
                    else:
                        questions.create_task(ask(request, primed.asked_at))

        async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as groups:
            for api in connections:
                stack.push_async_callback(api.close)
            for group in by_prefix(requests):
                groups.create_task(ask_after_prefill(group) if group[0].task.retrieval else ask(group[0]))

    def _extras(self, thinking: bool) -> dict[str, Any]:
        """Some models' thinking tags are special tokens. Where the template is unknown, either switch may be its."""
        switches = self._switches if self._switches is not None else THINKING_SWITCHES * self._takes_extras
        extras = {"chat_template_kwargs": dict.fromkeys(switches, thinking)} if switches else {}
        # Without a top_k, the server would use the one in the model's generation config.
        return extras | ({"skip_special_tokens": False, "top_k": -1} if self._takes_extras else {})

    def _body(self, request: Request) -> dict[str, Any]:
        sampling, prompt, extras = request.sampling, request.prompt, self._extras(not request.task.retrieval)
        body = {
            "model": self._options.model,
            "messages": as_messages(prompt),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens": sampling.max_tokens,
            "seed": request.sampling_seed,
            **extras,
            **fields_of(prompt),
        }
        if "chat_template_kwargs" in extras:
            body["chat_template_kwargs"] = extras["chat_template_kwargs"] | body["chat_template_kwargs"]
        return body | ({"top_k": sampling.top_k} if sampling.top_k else {})

    async def _ask(self, api: openai.AsyncOpenAI, body: dict[str, Any]) -> Reply | Failure:
        was_empty = False

        def parse(response: bytes) -> Reply | Failure:
            nonlocal was_empty
            result = _parse(response)
            # A broken cache can make a model stop at once. That is an answer, if it repeats and tokens were made.
            if (
                isinstance(result, Failure)
                or result.text.strip()
                or result.cut_off
                or (was_empty and result.reply_tokens)
            ):
                return result
            was_empty = True
            return Failure("the reply is empty")

        return await self.post(api, body, parse)

    async def post(
        self, api: openai.AsyncOpenAI, body: dict[str, Any], parse: Callable[[bytes], _Parsed | Failure]
    ) -> _Parsed | Failure:
        """`api` retries the errors of HTTP. The loop here retries a response that holds no usable reply."""
        if self._failed_in_a_row >= GIVE_UP_AFTER:
            raise OscarError(f"{GIVE_UP_AFTER} requests in a row to {self._root} failed. Check the server.")
        is_chat = "messages" in body
        for _ in range(self._options.retries + 1):
            try:
                result = parse(await api.post("/chat" * is_chat + "/completions", body=body, cast_to=bytes))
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
                if is_chat and _PAST_CONTEXT.search(result.reason) and body.get("max_tokens", 1) > 1:
                    # The context ends before max_tokens does, so let it be the limit.
                    return await self.post(api, {name: body[name] for name in body if name != "max_tokens"}, parse)
                return Refusal(result.reason)
            if not isinstance(result, Failure):
                self._failed_in_a_row = 0
                return result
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
        if status in (400, 422) and body.get("top_k", 0) > 0 and "top_k" in reason:
            raise OscarError(f"{self._root} does not take top_k ({reason}). Pass --top-k 0.")
        return reason


def with_thinking(message: dict[str, Any], text: str, cut_off: bool) -> str:
    """A reply's text, with the thinking that the server has parsed out of it."""
    if thinking := message.get("reasoning_content") or message.get("reasoning"):
        # A server's parser takes a whole reply for thinking if it has no closing tag. One that ended is an answer.
        text = f"<think>{thinking}</think>{text}" if text.strip() or cut_off else thinking
    return text.encode(errors="replace").decode()


def _parse(response: bytes) -> Reply | Failure:
    try:
        body = json.loads(response)
        choice, usage = body["choices"][0], body.get("usage") or {}
        message, ending = choice["message"], choice.get("finish_reason")
        text = message.get("content") or ""
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        text += "".join("\n{name}({arguments})".format(**call["function"]) for call in message.get("tool_calls") or ())
        text = with_thinking(message, text, ending == "length")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens"), cached
    except (ValueError, LookupError, TypeError, AttributeError):
        return Failure("the response is no chat completion")
    if ending in ("abort", "error", "content_filter"):
        return Failure(f"the server ended the reply with {ending!r}")
    return Reply(text, ending == "length", *(count if isinstance(count, int) else None for count in counts))


class UrlRunner(Runner):
    """Someone else's server. Its cache is whatever the user calls it."""

    def __init__(self, options: Options, tokenizer: Any) -> None:
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise OscarError("OPENAI_API_KEY has characters that no key has. Copy it again.")
        self._root, self.client = options.api_root, Client(options.api_root, options, tokenizer, key)

    def opens_thinking(self, task: Task) -> bool:
        reply = asyncio.run(self.client.whole_reply(not task.retrieval))
        if isinstance(reply, Failure):
            raise OscarError(f"Cannot ask {self._root}: {reply.reason}. Check the server.")
        if (opens := began_in_thinking(reply.text, cut_off=reply.cut_off)) is None:
            raise OscarError(
                f"The model at {self._root} does not finish a short answer, so its thinking cannot be told from its "
                "answers. Give --tokenizer, whose chat template tells."
            )
        return opens

    def verify(self, method: str, stored: dict[str, Any], has_work: bool) -> dict[str, Any]:
        server = self.client.probe(retry=has_work)
        if isinstance(server, Failure):
            if has_work:
                raise OscarError(f"Cannot ask {self._root}: {server.reason}. Check the server.")
            say(f"{self._root} does not answer. The report is of the saved replies.")
            return {}
        if "server" in stored and (part := changed_part(stored["server"], server)):
            raise OscarError(
                f"The server at {self._root} is not the one that gave the saved replies of {method}: its {part} "
                "has changed. Give this one another --method name, or choose another --output."
            )
        return {"server": stored.get("server", server)}

    def answer(self, method: str, requests: Sequence[Request], wanted: Collection[Request], deliver: Deliver) -> None:
        self.client.answer([request for request in requests if request in wanted], deliver, CONCURRENCY)
