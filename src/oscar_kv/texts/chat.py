"""Chats, and their way through a model's chat template."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any

from oscar_kv.errors import OscarError

Message = dict[str, Any]
Document = str | list[Message]

TEMPLATE_FIELDS = ("tools", "documents", "chat_template_kwargs")  # of a request, those that `render` applies
_INSTRUCTIONS = ("system", "developer")


class Chat(list[Message]):
    """Messages, with the other fields of their request, such as `tools`, under the names of OpenAI's API."""

    keeps_instructions = True  # if false, a template that skips a system message may do so

    def __init__(self, messages: Iterable[Message] = (), fields: dict[str, Any] | None = None) -> None:
        super().__init__(messages)
        self.fields = fields or {}


def fields_of(document: Document) -> dict[str, Any]:
    return document.fields if isinstance(document, Chat) else {}


def as_messages(document: Document) -> list[Message]:
    return [{"role": "user", "content": document}] if isinstance(document, str) else document


def render(tokenizer: Any, document: Document, *, reply: bool, **switches: Any) -> str:
    """The text that the model reads, up to the start of its reply if `reply`. A text is one message of the user.

    Templates differ in the roles and the form of tool arguments that they take, so each form is tried in turn.
    Many skip what they do not know without an error, and then the chat is refused.
    """
    messages, fields = as_messages(document), fields_of(document)
    given = {name: fields[name] for name in ("tools", "documents") if name in fields}
    if not getattr(tokenizer, "chat_template", None):
        parts = [*given.values(), *(m.get(name) for m in messages for name in ("content", "tool_calls"))]
        return "\n\n".join(part if isinstance(part, str) else json.dumps(part) for part in parts if part is not None)
    options = switches | fields.get("chat_template_kwargs", {}) | given | {"tokenize": False}

    def apply(chat: list[Message], **changes: Any) -> str:
        return str(tokenizer.apply_chat_template(chat, **({"add_generation_prompt": reply} | options | changes)))

    causes = []
    for roles, arguments in itertools.product((list, _as_system, _as_user), (_as_mapping, _as_json)):
        try:
            text = apply(chat := [_with_arguments(message, arguments) for message in roles(messages)])
        except Exception as error:  # templates raise whatever their authors chose
            causes.append(f"refuses the chat ({' '.join(str(error).split()):.200}). Change its messages")
            continue
        probes = _probes(chat, given, getattr(document, "keeps_instructions", True))
        if not (lost := next((part for part, probe in probes if _is_same(text, apply, *probe)), None)):
            return text
        causes.insert(0, f"ignores the chat's {lost}. Write them into a message, or use a model that takes them")
    raise OscarError(f"The model's chat template {causes[0]}.")


def _probes(chat: list[Message], given: Iterable[str], instructions: bool) -> list[tuple[str, tuple[Any, Any]]]:
    """For each part that a template may skip, the messages and options that differ from the chat's in that part."""

    def edited(places: list[int], **change: Any) -> tuple[list[Message], dict[str, Any]]:
        return [message | change if at in places else message for at, message in enumerate(chat)], {}

    probes = [(f"`{name}`", (chat, {name: None})) for name in given]
    for at, message in enumerate(chat):
        if instructions and message.get("role") in _INSTRUCTIONS and message.get("content"):
            probes.append(("system messages", edited([at], content=f"{message['content']}?")))
    if calls := [at for at, message in enumerate(chat) if message.get("tool_calls")]:
        probes.append(("tool calls", edited(calls, tool_calls=[])))
    if results := [at for at, message in enumerate(chat) if message.get("role") == "tool"]:
        probes.append(("tool results", edited(results, content="\0")))
    return probes


def _is_same(text: str, apply: Callable[..., str], chat: list[Message], changes: dict[str, Any]) -> bool:
    with contextlib.suppress(Exception):  # a template that fails on the change does read that part
        return apply(chat, **changes) == text
    return False


def _as_system(messages: list[Message]) -> list[Message]:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def _as_user(messages: list[Message]) -> list[Message]:
    """Joins each system message to the user's message beside it, since such templates want the roles to alternate."""
    chat: list[Message] = []
    for is_asking, group in itertools.groupby(messages, lambda message: message["role"] in ("user", *_INSTRUCTIONS)):
        run = list(group)
        if is_asking and any(message["role"] != "user" for message in run):
            run = [{"role": "user", "content": "\n\n".join(message["content"] for message in run)}]
        chat += run
    return chat


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    """Converts the arguments of its tool calls, which stand in each call or in the call's `function`."""

    def converted(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": converted(call["function"])}
        return call | {"arguments": convert(call.get("arguments") or {})}

    calls = message.get("tool_calls")
    return message | {"tool_calls": [converted(call) for call in calls]} if calls else message


def _as_mapping(arguments: Any) -> Any:
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
