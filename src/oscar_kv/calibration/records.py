"""Documents out of structured text: JSON, JSON Lines and CSV. `where` is the place that a message names."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from oscar_kv.errors import OscarError

Document = str | list[dict[str, Any]]

_FIELDS = ("text", "prompt", "messages")
_WANTED = "`text`, `prompt` or `messages`"
_ROLES = ("system", "developer", "user", "assistant", "tool")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # how far down a CSV file's header may stand
_SPACE = re.compile(r"\s*")


class _Object(list[tuple[str, Any]]):
    """A JSON object as its pairs, because a dict would silently drop all but one of two fields with one name."""


def clean(text: str) -> str:
    """One spelling of a text: LF, composed accents, and no blank lines around it. The first line keeps its indent."""
    text = unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text)).rstrip()
    text = text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
    return re.sub(r"^ (?=\S)", "", text)  # one space is a slip, not an indent


def json_documents(text: str, where: str) -> list[Document]:
    """Any number of JSON values, one after another, so `.json` and `.jsonl` may be mistaken for each other."""
    try:
        values = list(_json_values(text, where))
        if all(_is_message(value) for _, value in values):
            return _documents([value for _, value in values], where)
        return [document for place, value in values for document in _documents(value, place, whole=len(values) == 1)]
    except RecursionError:
        raise OscarError(f"{where} is nested too deeply. Use a list of records with {_WANTED}.") from None


def _json_values(text: str, where: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_Object, strict=False, parse_int=_integer)
    position, counted, line = 0, 0, 1
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise OscarError(
                f"{where}, line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}). "
                "Correct it, or name the file .txt to use it as plain text."
            ) from None
        yield f"{where}, line {line}", value


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 100 else float(digits)  # int() raises on thousands of digits


def _documents(value: Any, where: str, whole: bool = False) -> list[Document]:
    """`whole` says that the value is all that its file holds."""
    if value is None:
        return []
    if isinstance(value, str):
        return [text] if (text := _text(value, where)) else []
    if isinstance(value, _Object):
        return _record(value, where, whole)
    if not isinstance(value, list):
        raise OscarError(f"{where}: {value} is not text. Use a string, or a record with {_WANTED}.")
    if any(map(_is_message, value)):
        chat = [_message(item, f"{where}, message {number}") for number, item in enumerate(value, 1)]
        return [chat] if any(message["content"] for message in chat) else []
    return [found for number, item in enumerate(value, 1) for found in _documents(item, f"{where}, item {number}")]


def _record(record: _Object, where: str, whole: bool = False) -> list[Document]:
    fields = [(name, value) for name, value in record if _name(name) in _FIELDS]
    if not fields:
        lists = [value for _, value in record if type(value) is list and any(type(item) is _Object for item in value)]
        # {"data": [records]}. In one record among many, a list that is no chat is only a part, such as its answers.
        if len(lists) == 1 and (whole or len(record) == 1 or any(map(_is_message, lists[0]))):
            return _documents(lists[0], where)
        if not record:
            return []
        raise OscarError(
            f"{where} has no {_WANTED} field, only {_listed([name for name, _ in record])}. Rename the one to use."
        )
    filled = [(name, found) for name, value in fields if (found := _field(name, value, where))]
    # Many data sets repeat a chat's first message as `prompt`; there is nothing to choose then.
    for _, found in filled:
        said = [[message["content"]] for chat in found if isinstance(chat, list) for message in chat]
        if all(other == found or other in said for _, other in filled):
            return found
    if filled:
        raise OscarError(f"{where} is ambiguous: it has {_listed([name for name, _ in filled])}. Keep one of them.")
    return []


def _field(name: str, value: Any, where: str) -> list[Document]:
    where = f"{where}, {name!r}"
    if _name(name) == "messages" and isinstance(value, str):  # a CSV cell, or a table exported as JSON
        return json_documents(value, where)
    if _name(name) == "messages" and type(value) is list and value and not any(type(v) is list for v in value):
        _message(value[0], f"{where}, message 1")
    return _documents(value, where)


def _is_message(value: Any) -> bool:
    names = {_name(name) for name, _ in value} if isinstance(value, _Object) else set()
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
    if "content" not in message and "tool_calls" not in message:
        raise OscarError(f"{where} has no `content`. Give each message a `role` and a `content`.")
    content = _plain(message.pop("content", None))
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        content = "\n".join(parts) if all(isinstance(part, str) for part in parts) else content  # type: ignore[arg-type]
    if not isinstance(content, str | None):
        raise OscarError(f"{where} has content that is not text. Use a string.")
    extra = {name: _plain(item) for name, item in message.items() if item is not None}
    return {"role": role, "content": _text(content or "", where), **extra}


def _plain(value: Any) -> Any:
    if isinstance(value, _Object):
        return {name: _plain(item) for name, item in value}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _text(value: str, where: str) -> str:
    if half := re.search("[\ud800-\udfff]", value):  # JSON can spell these, and tokenizers fail on them
        raise OscarError(f"{where} has half of a character, \\u{ord(half[0]):x}. Remove it.")
    return clean(value)


def _name(name: str) -> str:
    return name.strip().casefold()


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:8]) + (", …" if len(names) > 8 else "")


def csv_documents(text: str, where: str) -> list[Document]:
    """The delimiter is the one under which a header names a wanted column and every row fits that header."""
    limit = csv.field_size_limit(len(text) + 1)
    try:
        readings, failures = [], []
        # Of two failures, that of the commoner delimiter says more.
        for delimiter in sorted(_DELIMITERS, key=text.count, reverse=True):
            try:
                if (records := _csv_records(text, delimiter, where)) is not None:
                    readings.append(records)
            except OscarError as error:
                failures.append(error)
    finally:
        csv.field_size_limit(limit)
    if readings:
        widest = max(readings, key=lambda records: len(records[0][1]) if records else 0)
        return [document for place, record in widest for document in _record(record, place)]
    if failures:
        raise failures[0]
    first = text.strip().partition("\n")[0]
    raise OscarError(f"{where} has no column named {_WANTED}; it starts with {first[:80]!r}. Name the column to use.")


def _csv_records(text: str, delimiter: str, where: str, spaced: bool = False) -> list[tuple[str, _Object]] | None:
    """None if no header names a wanted column."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    header: list[str] | None = None
    records, line, skipped = [], 1, 0
    try:
        for row in reader:
            place, line = f"{where}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in row):
                continue
            if header is None:
                if any(_name(cell).strip('"') in _FIELDS for cell in row):
                    # A space after each delimiter is padding if the header has it too, and otherwise an indent.
                    if not spaced and len(row) > 1 and all(cell.startswith(" ") for cell in row[1:]):
                        return _csv_records(text, delimiter, where, spaced=True)
                    header = row
                elif (skipped := skipped + 1) > _TITLE_ROWS:
                    return None
            elif any(cell.strip() for cell in row[len(header) :]):
                raise OscarError(
                    f"{place} has {len(row)} cells under a header of {len(header)}. "
                    f"Put double quotes around text that holds {delimiter!r}."
                )
            elif row != header:  # files joined with `cat` repeat it
                records.append((place, _Object(zip(header, row + [""] * len(header), strict=False))))
    except csv.Error as error:
        if header is None:
            return None
        raise OscarError(f"{where}, line {line} is not valid CSV ({error}). Check its double quotes.") from None
    return None if header is None else records
