"""Reads a file of logged requests, and accounts for every line."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oscar_eval.replay.requests import Logged, request_body
from oscar_eval.tasks.suites.base import digest
from oscar_kv.errors import OscarError
from oscar_kv.printing import say
from oscar_kv.texts.decoding import lines, opened
from oscar_kv.texts.tables import as_plain, json_values

MAX_REQUESTS = 10_000
MAX_CHARACTERS = 2**29
_NAMED = 20  # bad lines that are printed before a refusal


@dataclass
class Log:
    requests: list[Logged] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # by place: the cause
    repeats: int = 0  # copies of an earlier request, which count once
    unused: set[str] = field(default_factory=set)  # names of fields that are not sent
    is_cut: bool = False  # by --limit


def read_log(
    path: Path, max_tokens: int, limit: int | None, skip_bad: bool, admit: Callable[[Logged], Any] = lambda _: None
) -> Log:
    """`admit` raises for a request that the engine cannot serve, which is then a bad line like any other."""
    log, found = Log(), dict[str, Logged]()
    with opened(path) as stream:
        for where, value in _values(_bounded(lines(stream, path), path), path.name):
            if len(found) == limit:
                log.is_cut = True
                break
            if len(found) + len(log.skipped) >= MAX_REQUESTS:
                raise OscarError(f"{path} has over {MAX_REQUESTS:,} requests. Use a sample of it, or --limit.")
            try:
                if isinstance(value, OscarError):
                    raise value
                body, unused = request_body(value, where, max_tokens)
                if (key := digest(body)) in found:
                    log.repeats += 1
                    continue
                admit(request := Logged(where, key, key, body))
                found[key] = request
                log.unused |= unused
            except OscarError as error:
                log.skipped[where] = str(error)
    refuses = bool(log.skipped) and not (skip_bad and found)
    for cause in itertools.islice(log.skipped.values(), _NAMED if refuses else None):
        say(cause if refuses else f"Skipped: {cause}")
    if refuses:
        fix = "Correct them, or pass --skip-bad-lines." if found else "Correct them."
        raise OscarError(f"{len(log.skipped):,} of the lines of {path} cannot be replayed, as named above. {fix}")
    if not found:
        raise OscarError(f"{path} holds no request. Choose another file.")
    log.requests = _in_conversations(list(found.values()))
    return log


def by_conversation(requests: list[Logged]) -> list[list[Logged]]:
    groups: dict[str, list[Logged]] = {}
    for request in requests:
        groups.setdefault(request.conversation, []).append(request)
    return list(groups.values())


def _bounded(text: Iterator[str], path: Path) -> Iterator[str]:
    room = MAX_CHARACTERS
    for line in text:
        if (room := room - len(line)) < 0:
            raise OscarError(f"{path} has over {MAX_CHARACTERS:,} characters. Use a sample of it, or --limit.")
        yield line


def _values(text: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """Each request's place and its JSON, or the error there. Only JSON Lines can go on after a bad line."""
    start: list[str] = []
    for line in text:
        start.append(line)
        if len(filled := [line for line in start if line.strip()]) == 2:
            break
    else:
        filled = [line for line in start if line.strip()]
    text = itertools.chain(start, text)
    is_document = filled and filled[0].lstrip().startswith(("{", "[", "`")) and not _is_value(filled[0])
    if is_document and (filled[0].lstrip().startswith("[") or not _is_value(filled[-1])):
        yield from _parsed(text, name, 1)
        return
    for number, line in enumerate(text, 1):
        try:
            yield from _parsed(iter([line]), name, number)
        except OscarError as error:
            yield f"{name}, line {number}", error


def _is_value(line: str) -> bool:
    with contextlib.suppress(OscarError, RecursionError):
        return any(isinstance(value, list) for _, value in list(json_values(iter([line]), "")))  # a record is one too
    return False


def _parsed(text: Iterator[str], name: str, line: int) -> Iterator[tuple[str, Any]]:
    try:
        for where, parsed in json_values(text, name, line=line):
            value = as_plain(parsed)
            if isinstance(value, dict):  # {"data": [requests]}
                value = next((value[key] for key in ("data", "requests") if isinstance(value.get(key), list)), value)
            if isinstance(value, list) and not any(isinstance(item, dict) and "role" in item for item in value):
                yield from ((f"{where}, item {number}", item) for number, item in enumerate(value, 1))
            else:
                yield where, value
    except RecursionError:
        raise OscarError(f"{name}, line {line} is nested too deeply. Correct it.") from None


def _in_conversations(requests: list[Logged]) -> list[Logged]:
    """A request belongs to the shortest logged one whose messages it begins with."""

    def beginnings(request: Logged) -> list[str]:
        turns = [(m["role"], m["content"]) for m in request.body.get("messages", ())] or [request.body["prompt"]]
        return list(itertools.accumulate(turns, digest, initial=""))[1:]

    chains = [beginnings(request) for request in requests]
    ends = {chain[-1] for chain in chains}
    return [
        dataclasses.replace(request, conversation=next(link for link in chain if link in ends))
        for request, chain in zip(requests, chains, strict=True)
    ]
