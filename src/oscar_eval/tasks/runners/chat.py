"""A prompt as the model sees it."""

import functools
from typing import Any

from oscar_eval.tasks.suites.base import Layout, Task
from oscar_kv.texts import chat
from oscar_kv.texts.prompts import tokenize

THINKING_SWITCHES = ("enable_thinking", "thinking")


@functools.lru_cache(4)
def template_switches(tokenizer: Any) -> tuple[str, ...]:
    """Those of the thinking switches that change what the tokenizer's chat template writes."""
    write = functools.partial(chat.render, tokenizer, ".", reply=True)
    return tuple(name for name in THINKING_SWITCHES if write(**{name: True}) != write(**{name: False}))


def render(tokenizer: Any, task: type[Task] | Task, prompt: chat.Document) -> str:
    """Thinking is on for reasoning and off for retrieval, unless the prompt sets the switch itself."""
    return chat.render(tokenizer, prompt, reply=True, **dict.fromkeys(template_switches(tokenizer), not task.retrieval))


def encode(tokenizer: Any, task: type[Task] | Task, prompt: chat.Document) -> list[int]:
    return tokenize(tokenizer, render(tokenizer, task, prompt), special=not tokenizer.chat_template)


def layout(tokenizer: Any, task: type[Task], sink: int, recent: int) -> Layout:
    def count(texts: list[str]) -> list[int]:
        return [len(ids) for ids in tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]]

    return Layout(count, len(encode(tokenizer, task, ".")), sink, recent)
