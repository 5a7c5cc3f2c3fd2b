"""Loopback servers with vLLM's replies, of a scripted model whose tokens are characters."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.evaluation.tasks.helpers import serving

_REPLY = "\nassistant:"


def number(prompt):
    return int(re.search(r"case (\d+)", prompt)[1])


def chats(count, filler="Some history. " * 30, **fields):
    return [{"messages": [{"role": "user", "content": f"{filler}case {n}"}], **fields} for n in range(count)]


@dataclass
class Model:
    """At each place it gives the next character of `script(number)` with probability `sure`, and else a `~`."""

    sure: float | Callable[[int], float] = 0.9
    script: Callable[[int], str] = lambda n: json.dumps({"case": n})
    template: str = ""
    fault: Callable = lambda body: None  # may give the whole response
    bodies: list = field(default_factory=list)

    def __call__(self, path, body, _):
        self.bodies.append(body)
        if response := self.fault(body):
            return response
        if isinstance(prompt := body.get("prompt"), list):
            prompt = "".join(map(chr, prompt))
        else:
            prompt = self.template + (prompt or "".join(message["content"] for message in body["messages"])) + _REPLY
        n, done = number(prompt), len(prompt.partition(_REPLY)[2])
        text = (self.script(n).ljust(done, "\0") + "\0")[done : done + body["max_tokens"]]
        sure = self.sure(n) if callable(self.sure) else self.sure
        tops = [{f"token_id:{ord(letter)}": math.log(sure), "token_id:126": math.log(1 - sure)} for letter in text]
        choice = {"token_ids": list(map(ord, text)), "finish_reason": "stop" if text[-1] == "\0" else "length"}
        ids, text = {"prompt_token_ids": list(map(ord, prompt))}, text.rstrip("\0")
        if path.endswith("/chat/completions"):
            steps = [{"top_logprobs": [{"token": key, "logprob": value} for key, value in t.items()]} for t in tops]
            return 200, ids | {"choices": [choice | {"message": {"content": text}, "logprobs": {"content": steps}}]}, {}
        return 200, {"choices": [choice | ids | {"text": text, "logprobs": {"top_logprobs": tops}}]}, {}


@contextlib.contextmanager
def running(**models):
    """Yield the flags that name a server for each model. Those of bf16 and fp8 need not be given."""
    with contextlib.ExitStack() as stack:
        models = {"bf16": Model(), "fp8": Model(0.85)} | models
        yield [f"--base-url={name}={stack.enter_context(serving(model))}" for name, model in models.items()]
