"""Records out of JSON, JSON Lines and CSV. Each comes with its place, which starts with `where`, for messages."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from oscar_kv.errors import OscarError
from oscar_kv.texts.decoding import joined

MAX_CELL = 2**28  # characters
MAX_OBJECTS = 2**20  # of one JSON value, which is parsed whole and takes ten times its size

_DELIMITERS = "\t;|,"  # the comma comes last, since it may also stand inside a column's name
_TITLE_LINES = 50  # how far down a CSV file's header may stand
_SNIFFED = 2**12  # characters of a line; the sniffer is slow on long ones
_BETWEEN = re.compile(r"\s*(```\w*\s*)?")  # what may stand around JSON values


class Record(list[tuple[str, Any]]):
    """An object or a row as its pairs, because a dict would silently drop all but one of two fields with one name."""


class Table(NamedTuple):
    delimiter: str
    rows: Iterator[tuple[str, Record]]


def as_plain(value: Any) -> Any:
    """Turns each record inside a value into a dict."""
    if isinstance(value, Record):
        return {name: as_plain(item) for name, item in value}
    return [as_plain(item) for item in value] if isinstance(value, list) else value


def as_records(value: Any) -> Any:
    """Turns each dict inside a value into a record."""
    if isinstance(value, dict):
        return Record((name, as_records(item)) for name, item in value.items())
    return [as_records(item) for item in value] if isinstance(value, list) else value


def listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:8]) + (", …" if len(names) > 8 else "")


def json_values(lines: Iterator[str], where: str, fix: str = "Correct it.", line: int = 1) -> Iterator[tuple[str, Any]]:
    """Streams any number of values, one after another, so `.json` and `.jsonl` may be mistaken for each other."""

    def record(pairs: list[tuple[str, Any]]) -> Record:
        if next(objects) > MAX_OBJECTS:
            raise OscarError(f"{where} has over {MAX_OBJECTS:,} objects in one JSON value. Use JSON Lines, or a part.")
        return Record(pairs)

    decoder = json.JSONDecoder(object_pairs_hook=record, strict=False, parse_int=_integer)
    for text in lines:
        position = counted = 0
        while (position := _BETWEEN.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, position), position
            objects = itertools.count(1)
            try:
                value, position = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                if rest := joined(lines, where):  # the value may go on in the next line
                    text += rest
                    continue
                line += text.count("\n", position, error.pos)
                raise OscarError(
                    f"{where}, line {line}, column {error.colno} is not valid JSON ({error.msg}). {fix}"
                ) from None
            yield f"{where}, line {line}", value
        line += text.count("\n", counted)


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 100 else float(digits)  # int() raises on thousands of digits


def csv_table(lines: Iterator[str], where: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """Streams the rows below the header, which may stand under a title. None if there is no header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    start, sniffer = list(itertools.islice(lines, _TITLE_LINES)), csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    for skipped, line in enumerate(start):
        try:
            dialect = sniffer.sniff(line[:_SNIFFED], _DELIMITERS)
            form: dict[str, Any] = {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}
        except csv.Error:  # a single column, whose text may hold any of the delimiters
            form = {"delimiter": "\x1f"}
        if is_header(next(csv.reader((text[:_SNIFFED] for text in start[skipped:]), **form), [])):
            reader = csv.reader(itertools.chain(start[skipped:], lines), strict=True, **form)
            return Table(form["delimiter"], _rows(reader, where, skipped + 1))
    return None


def _rows(reader: Any, where: str, first: int) -> Iterator[tuple[str, Record]]:
    line = first
    try:
        header = next(reader)
        line += reader.line_num
        for row in reader:
            if _overflows(row, header):
                raise OscarError(
                    f"{where}, line {line} has {len(row)} cells under a header of {sum(map(bool, header))}. "
                    f"Put double quotes around text that holds {reader.dialect.delimiter!r}."
                )
            if _is_filled(row) and row not in (header, ["```"]):  # files joined with `cat` repeat the header
                yield f"{where}, line {line}", Record(zip(header, row + [""] * len(header), strict=False))
            line = first + reader.line_num
    except csv.Error as error:
        raise OscarError(f"{where}, line {line} is not valid CSV ({error}). Check its double quotes.") from None


def _is_filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _overflows(row: list[str], header: list[str]) -> bool:
    """Whether a delimiter inside a text has pushed the later cells to the right."""
    if _is_filled(row[len(header) :]):
        return True
    # They may have moved into an empty or unnamed last column. The space after a sentence's comma then tells.
    named = max(place for place, name in enumerate(header, 1) if name.strip())
    return (len(row) > len(header) or _is_filled(row[named:])) and any(
        cell.startswith(" ") and after[:1].strip() for cell, after in itertools.pairwise(row[1:])
    )
