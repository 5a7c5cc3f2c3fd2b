"""Documents out of structured text: JSON, JSON Lines and CSV. `where` is the place that a message names."""

import itertools
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from oscar_kv.errors import OscarError
from oscar_kv.texts.chat import Chat, Document, as_messages, fields_of
from oscar_kv.texts.tables import Record, as_plain, csv_table, json_values, listed

REQUEST_FIELDS = ("tools", "functions", "documents", "chat_template_kwargs", "tool_choice", "response_format")

_SYSTEM = ("system", "system_prompt", "instructions")
_CONTEXT = ("context", "document", "passage")
_UNSEEN = ("choices", "options", "question", "instruction", "input")  # nothing says where in a prompt they belong
_OTHERS = {*REQUEST_FIELDS, *_SYSTEM, *_CONTEXT, *_UNSEEN}
_COPY = 32  # characters from which a field that a message also holds is a copy, and no coincidence
_FIELDS = ("text", "prompt", "messages")
_WANTED = "`text`, `prompt` or `messages`"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_AS_TEXT = "Correct it, or name the file .txt to use it as plain text."


def clean(text: str) -> str:
    """Normalizes a text: LF, composed accents, and no blank lines around it. The first line keeps its indent."""
    text = unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text)).rstrip()
    text = text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
    return re.sub(r"^ (?=\S)", "", text)  # one space is a slip, not an indent


def json_documents(lines: Iterator[str], where: str, fix: str = _AS_TEXT) -> Iterator[Document]:
    try:
        values = json_values(lines, where, fix)
        start = list(itertools.islice(values, 2))
        if all(_is_message(value) for _, value in start):  # one chat, with a message a line
            yield from _documents([value for _, value in itertools.chain(start, values)], where)
            return
        for place, value in itertools.chain(start, values):
            yield from _documents(value, place, whole=len(start) == 1)
    except RecursionError:
        raise OscarError(f"{where} is nested too deeply. Use a list of records with {_WANTED}.") from None


def csv_documents(lines: Iterator[str], where: str) -> Iterator[Document]:
    first = next(lines)
    table = csv_table(itertools.chain([first], lines), where, lambda cells: any(_name(c) in _FIELDS for c in cells))
    if not table:
        start = first.strip()[:80]
        raise OscarError(f"{where} has no column named {_WANTED}; it starts with {start!r}. Name the column to use.")
    return (document for place, record in table.rows for document in _record(record, place))


def _documents(value: Any, where: str, whole: bool = False) -> list[Document]:
    """`whole` says that the value is all that its file holds."""
    if value is None:
        return []
    if isinstance(value, str):
        return [text] if (text := _text(value, where)) else []
    if isinstance(value, Record):
        return _record(value, where, whole)
    if not isinstance(value, list):
        raise OscarError(f"{where}: {value} is not text. Use a string, or a record with {_WANTED}.")
    if any(map(_is_message, value)):
        chat = Chat(_message(item, f"{where}, message {number}") for number, item in enumerate(value, 1))
        return [chat] if any(message["content"] or message.get("tool_calls") for message in chat) else []
    return [found for number, item in enumerate(value, 1) for found in _documents(item, f"{where}, item {number}")]


def _record(record: Record, where: str, whole: bool = False) -> list[Document]:
    fields = [(name, value) for name, value in record if _name(name) in _FIELDS]
    if not fields:
        lists = [value for _, value in record if type(value) is list and any(type(item) is Record for item in value)]
        lists = [value for value in lists if any(map(_is_message, value))] or lists
        # {"data": [records]}. In one record among many, a list that is no chat is only a part, such as its answers.
        if len(lists) == 1 and (whole or len(record) == 1 or any(map(_is_message, lists[0]))):
            rest = Record(pair for pair in record if pair[1] is not lists[0])
            return [_completed(found, rest, where) for found in _documents(lists[0], where)]
        if not record:
            return []
        raise OscarError(
            f"{where} has no {_WANTED} field, only {listed([name for name, _ in record])}. Rename the one to use."
        )
    filled = [(name, found) for name, value in fields if (found := field_documents(name, value, where))]
    # Many data sets repeat a chat's first message as `prompt`; there is nothing to choose then.
    for _, found in filled:
        said = [[message["content"]] for chat in found if isinstance(chat, list) for message in chat]
        if all(other == found or other in said for _, other in filled):
            return [_completed(document, record, where) for document in found]
    if filled:
        raise OscarError(f"{where} is ambiguous: it has {listed([name for name, _ in filled])}. Keep one of them.")
    return []


def _completed(document: Document, record: Record, where: str) -> Document:
    """With the record's other fields that belong to the prompt. A text with a system prompt or tools is a chat."""
    if not (others := {_name(name): as_plain(value) for name, value in record if value and _name(name) in _OTHERS}):
        return document
    chat = Chat(map(dict, as_messages(document)), request_fields(others, where) | fields_of(document))
    for name in (*_CONTEXT, *_SYSTEM):
        text = _content(others.get(name), f"{where}, {name!r}")
        if not text or any(text in m["content"] if len(text) >= _COPY else text == m["content"] for m in chat):
            continue
        if name in _SYSTEM:
            chat.insert(0, {"role": "system", "content": text})
        else:
            first = next((message for message in chat if message["role"] == "user"), chat[-1])
            first["content"] = f"{text}\n\n{first['content']}"
    said = "".join("".join(message["content"].split()) for message in chat)
    for name in _UNSEEN:
        parts = others[name] if isinstance(others.get(name), list) else [others.get(name)]
        if any(isinstance(part, str) and "".join(clean(part).split()) not in said for part in parts):
            raise OscarError(f"{where} has {name!r}, which the model would not see. Write it into the prompt.")
    return chat[0]["content"] if isinstance(document, str) and len(chat) == 1 and not chat.fields else chat


def request_fields(values: dict[str, Any], where: str) -> dict[str, Any]:
    """Those of a record's `values` that a chat request has beside its messages. A CSV cell holds them as JSON."""
    fields = {}
    for name in REQUEST_FIELDS:
        value = values.get(name)
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = as_plain(next(json_values(iter([value]), f"{where}, {name!r}"))[1])
        if not value or value in ("auto", {"type": "text"}):  # the API's defaults
            continue
        is_list = name in ("tools", "functions", "documents")
        items = value if is_list and isinstance(value, list) else [value]
        if name != "tool_choice" and not all(isinstance(item, dict) for item in items):
            raise OscarError(f"{where}, {name!r} is not {'a list of objects' if is_list else 'an object'}. Correct it.")
        _text(json.dumps(value, ensure_ascii=False), f"{where}, {name!r}")
        fields[name] = items if is_list else value
    if functions := fields.pop("functions", None):
        fields["tools"] = fields.get("tools", []) + [{"type": "function", "function": item} for item in functions]
    return fields


def field_documents(name: str, value: Any, where: str) -> list[Document]:
    """The documents in one field of a record."""
    where = f"{where}, {name!r}"
    if _name(name) == "messages" and isinstance(value, str):  # a CSV cell, or a table exported as JSON
        return list(json_documents(iter([value]), where, "Correct it."))
    if _name(name) == "messages" and type(value) is list and value and not any(type(v) is list for v in value):
        _message(value[0], f"{where}, message 1")
    return _documents(value, where)


def _is_message(value: Any) -> bool:
    names = {_name(name) for name, _ in value} if isinstance(value, Record) else set()
    return "role" in names and ("content" in names or not names.intersection(_FIELDS))


def _message(value: Any, where: str) -> dict[str, Any]:
    if not _is_message(value):
        raise OscarError(f"{where} is not a chat message. Give each message a `role` and a `content`.")
    message = {_name(name): item for name, item in value}
    if len(message) < len(value):
        raise OscarError(f"{where} is ambiguous: it has a field twice. Keep one.")
    role = _name(str(message.pop("role")))
    if role not in _ROLES:
        raise OscarError(f"{where} has the unknown role {role[:40]!r}. Use one of {', '.join(_ROLES)}.")
    if message.keys().isdisjoint(("content", "tool_calls", "function_call")):
        raise OscarError(f"{where} has no `content`. Give each message a `role` and a `content`.")
    content = _content(as_plain(message.pop("content", None)), where)
    extra = {name: as_plain(item) for name, item in message.items() if item is not None}
    if call := extra.pop("function_call", None):  # as the API wrote a tool call at first
        extra.setdefault("tool_calls", [{"type": "function", "function": call}])
    return {"role": role, "content": content, **extra}


def _content(content: Any, where: str) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(parts) if all(isinstance(part, str) for part in parts) else content  # type: ignore[arg-type]
    if not isinstance(content, str | None):
        raise OscarError(f"{where} has content that is not text. Use a string.")
    return _text(content or "", where)


def _text(value: str, where: str) -> str:
    if half := re.search("[\ud800-\udfff]", value):  # JSON can spell these, and tokenizers fail on them
        raise OscarError(f"{where} has half of a character, \\u{ord(half[0]):x}. Remove it.")
    return clean(value)


def _name(name: str) -> str:
    return name.strip().casefold()
