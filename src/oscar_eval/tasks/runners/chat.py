"""A prompt as the model sees it."""

from typing import Any

from oscar_eval.tasks.suites import Task
from oscar_kv.texts.prompts import tokenize
from oscar_kv.texts.records import Document


def template_switches(tokenizer: Any, task: type[Task] | Task) -> dict[str, bool]:
    """Thinking is on for reasoning and off for retrieval, where the chat template has the switch."""
    has_switch = tokenizer is not None and "enable_thinking" in str(tokenizer.chat_template)
    return {"enable_thinking": not task.retrieval} if has_switch else {}


def as_messages(prompt: Document) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def render(tokenizer: Any, task: type[Task] | Task, prompt: Document) -> str:
    messages = as_messages(prompt)
    if not tokenizer.chat_template:
        return "\n\n".join(message["content"] for message in messages)
    switches = template_switches(tokenizer, task)
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **switches)


def encode(tokenizer: Any, task: type[Task] | Task, prompt: Document) -> list[int]:
    text = render(tokenizer, task, prompt)
    return tokenize(tokenizer, text, special=not tokenizer.chat_template)
