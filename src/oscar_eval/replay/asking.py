"""A pass against vLLM or SGLang.

KL comes from decode steps. Prompt log-probabilities would not do: a prefill sees its own chunk exactly, so they would
leave out the packed form of up to thousands of tokens. A greedy reply follows BF16's up to the first difference. The
server is then asked to go on from BF16's token, which it reads as a prefix hit, and so on.
"""

import asyncio
import json
import secrets
from typing import Any

import openai

from oscar_eval.replay.answers import Answer, Pass, first_difference
from oscar_eval.replay.divergence import TOP, kl, probabilities
from oscar_eval.replay.log import by_conversation
from oscar_eval.replay.requests import Logged
from oscar_eval.tasks.runners.base import Failure
from oscar_eval.tasks.runners.http import Client, with_thinking
from oscar_eval.tasks.suites.base import digest
from oscar_kv.errors import OscarError

CONVERSATIONS = 16  # at once; each must stay in the server's prefix cache from one request to its next
MAX_DIFFERENCES = 8  # KL ends at this one, since each costs a request
_STRIDE = 48  # tokens asked for at a time after a difference; those past the next one are wasted
# The penalty is named, or a server would take the one of the model's generation config.
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "skip_special_tokens": False}
_AS_TOKENS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def run_pass(client: Client, model: str, concurrency: int | None, work: Pass) -> None:
    """The requests of a conversation go one after another, so that they hit the prefix cache as they did in service."""
    waiting = by_conversation(work.requests)[:: 1 if work.is_noise else -1]
    count = min(concurrency or CONVERSATIONS, len(waiting))
    shared = {"model": model, **_GREEDY, **_AS_TOKENS}
    if work.is_noise:  # or it would read the very keys and values of the first pass
        shared["cache_salt"] = secrets.token_hex(16)

    async def converse() -> None:
        async with client.connection() as api:
            while waiting:
                for request in waiting.pop():
                    reference = work.reference(request) if work.reference else None
                    work.deliver(request, await _answer(client, api, shared, request, reference))

    async def converse_all() -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(converse())

    client.run(converse_all(), count)


async def _answer(
    client: Client, api: openai.AsyncOpenAI, shared: dict[str, Any], request: Logged, reference: Answer | None
) -> Answer | Failure:
    logprobs = {"logprobs": True, "top_logprobs": TOP} if "messages" in request.body else {"logprobs": TOP}
    if isinstance(result := await client.post(api, request.body | shared | logprobs, _parse), Failure):
        return result
    answer, prompt = result
    if reference is None:
        return answer
    part, differences = answer, 0
    while True:
        done = len(answer.kl)
        at = first_difference(part.tokens, reference.tokens[done : done + len(part.tokens)])
        answer.kl += map(kl, reference.top[done:], part.top if at is None else part.top[: at + 1])
        done, differences = len(answer.kl), differences + (at is not None)
        # A grammar cannot be entered midway, and without it the probabilities are not those of BF16's reply.
        if done == len(reference.tokens) or differences == MAX_DIFFERENCES or request.is_constrained:
            answer.top = []
            return answer
        rest = {"prompt": prompt + reference.tokens[:done], "max_tokens": min(_STRIDE, len(reference.tokens) - done)}
        if isinstance(result := await client.post(api, rest | shared | {"logprobs": TOP}, _parse), Failure):
            return Failure(result.reason)
        part = result[0]


def _parse(response: bytes) -> tuple[Answer, list[int]] | Failure:
    """The answer and the prompt's tokens, from a chat completion or a completion."""
    try:
        body = json.loads(response)
        choice = body["choices"][0]
        if (ending := choice.get("finish_reason")) in ("abort", "error", "content_filter"):
            return Failure(f"the server ended the reply with {ending!r}")
        prompt = choice.get("prompt_token_ids") or body.get("prompt_token_ids")
        tokens = choice.get("token_ids") or choice.get("response_token_ids")
        if not (prompt and choice.get("logprobs")):
            raise OscarError("The server returns no token ids or no log-probabilities. Replay against vLLM or SGLang.")
        if "message" in choice:
            steps = [
                [(_token(t), t["logprob"]) for t in step["top_logprobs"]] for step in choice["logprobs"]["content"]
            ]
        else:
            steps = [step.items() for step in choice["logprobs"]["top_logprobs"]]
        if not 0 < len(tokens) == len(steps):
            return Failure("the reply lacks the log-probabilities of some tokens")
        message = choice.get("message") or {"content": choice["text"]}
        text = with_thinking(message, message.get("content") or "", ending == "length")
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
        top = list(map(probabilities, steps))
        return Answer(text, tokens, ending == "length", len(prompt), digest(prompt), calls, top), prompt
    except (ValueError, LookupError, TypeError, AttributeError):
        return Failure("the response is no completion")


def _token(entry: dict[str, Any]) -> str:
    """As a completion names it: SGLang names a token by its text, and a part of a character in Latin-1."""
    if "\ufffd" in entry["token"] and entry.get("bytes"):
        try:
            bytes(entry["bytes"]).decode()
        except UnicodeDecodeError:
            return bytes(entry["bytes"]).decode("latin-1")
    return entry["token"]
