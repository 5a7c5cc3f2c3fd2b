"""A benchmark's rows, from Hugging Face or from a file as people save it."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oscar_eval.arguments import require_packages
from oscar_kv.errors import OscarError
from oscar_kv.texts.decoding import PARQUET, lines, opened
from oscar_kv.texts.tables import Record, as_plain, as_records, csv_table, json_values, listed

MAX_ROWS = 100_000
_FORMATS = "JSON Lines, JSON, CSV or Parquet"
_JSON = re.compile(r'\s*(\{|\[\s*([\d\[\]{"]|$))')  # a CSV file's title, such as "[Draft] Sums", is no JSON

Columns = Sequence[Sequence[str]]  # those that a task needs, each with all its names


@dataclass(frozen=True)
class Row:
    """Column names match whatever their letter case, spaces and punctuation."""

    record: Record
    where: str  # for messages
    delimiter: str | None = None  # of a CSV file, whose cells are all text

    def filled(self, *names: str) -> dict[str, Any]:
        """The values of those of these columns that have one, in the order of `names`."""
        found: dict[str, Any] = {}
        for name, (column, value) in itertools.product(names, self.record):
            if _plain(column) == _plain(name) and not _is_blank(value):
                if name in found and found[name] != as_plain(value):
                    raise OscarError(f"{self.where} is ambiguous: it has two columns {name!r}. Keep one.")
                found[name] = as_plain(value)
        return found

    def get(self, *names: str) -> Any:
        """The value of the first of these columns that has one, or None."""
        return next(iter(self.filled(*names).values()), None)

    def text(self, *names: str, default: str | None = None) -> str:
        value = self.get(*names)
        if value is None and default is not None:
            return default
        if not isinstance(value, str | int | float):
            raise self.lacks(names[0])
        return as_text(value)

    def lacks(self, name: str) -> OscarError:
        return OscarError(
            f"{self.where} has no text in a column {name!r} (its columns: {listed([n for n, _ in self.record])}). "
            "Fill it in, or check that the file is for this task."
        )


def as_text(value: str | int | float) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a spreadsheet's 70.0
    return re.sub(r"\r+\n", "\n", str(value)).encode(errors="replace").decode()


def download(repository: str, name: str) -> Path:
    """One file of a Hugging Face data set, through the hub's cache. No loading script runs."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset"))
    except errors.GatedRepoError as error:
        raise OscarError(
            f"The data set {repository} is gated. Accept its terms at https://huggingface.co/datasets/{repository} "
            "and run `hf auth login`, or pass a copy with --data."
        ) from error
    except Exception as error:  # the hub's releases use different HTTP clients, with no common base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise OscarError(
            f"Cannot download {name} of the data set {repository} ({cause:.200}). "
            "Check the network, or pass a copy with --data."
        ) from error


def read_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """Stream a file's rows. Its content, not its name, tells the format."""
    count = 0
    try:
        for count, row in enumerate(_rows(path, columns), 1):
            if count > MAX_ROWS:
                raise OscarError(f"{path} has more than {MAX_ROWS:,} rows. Use a part of it.")
            yield row
    except RecursionError:
        raise OscarError(f"{path} is nested too deeply. Save one object a problem.") from None
    if not count:
        raise OscarError(f"{path} has no rows. Use a {_FORMATS} file with one problem a row.")


@functools.lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))  # an empty cell, as pandas writes it


def _present(names: Sequence[str], columns: Columns) -> list[bool]:
    given = set(map(_plain, names))
    return [not given.isdisjoint(map(_plain, column)) for column in columns]


def _rows(path: Path, columns: Columns) -> Iterator[Row]:
    where = str(path)
    with opened(path) as stream:
        if stream.peek(len(PARQUET)).startswith(PARQUET):
            yield from _parquet_rows(stream, where)
            return
        rest, start = lines(stream, path), []
        for line in itertools.islice(rest, MAX_ROWS):
            start.append(line)
            if line.strip() and not line.startswith(("//", "# ", "```")):  # JSON may stand below these too
                break
        else:
            return
        text = itertools.chain(start, rest)
        if _JSON.match(start[-1]):
            for location, value in json_values(text, where):
                yield from _unwrapped(value, location, columns)
        elif table := csv_table(text, where, lambda cells: all(_present(cells, columns))):
            yield from (Row(record, location, table.delimiter) for location, record in table.rows)
        else:  # the message quotes nothing of the file, which may be GPQA
            wanted = listed([names[0] for names in columns])
            raise OscarError(f"{path} has no header with the columns {wanted}. Name them in its first row.")


def _parquet_rows(stream: Any, where: str) -> Iterator[Row]:
    require_packages(f"{where} is a Parquet file, which", "pyarrow")
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(stream).iter_batches(16)
        for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
            yield Row(as_records(values), f"{where}, row {number}")
    except (ValueError, pyarrow.ArrowException) as error:
        raise OscarError(f"{where} is damaged ({error!s:.200}). Save it again as {_FORMATS}.") from error


def _unwrapped(value: Any, where: str, columns: Columns) -> Iterator[Row]:
    """The rows of a list, of an object such as {"data": [...]}, or of one that maps each id to its row."""

    def is_row(item: Any) -> bool:
        return isinstance(item, Record) and any(_present([name for name, _ in item], columns))

    if isinstance(value, Record) and not is_row(value):
        inner = [item for _, item in value]
        lists = [item for item in inner if type(item) is list and (len(inner) == 1 or any(map(is_row, item)))]
        if len(lists) == 1:
            value = lists[0]
        elif all(isinstance(item, Record) for item in inner):
            value = inner
    is_list = type(value) is list
    for number, item in enumerate(value if is_list else [value], 1):
        location = f"{where}, item {number}" if is_list else where
        if not isinstance(item, Record | None):
            raise OscarError(f"{location} has no named columns. Save one object a problem.")
        if item and not all(_is_blank(cell) for _, cell in item):
            yield Row(item, location)
