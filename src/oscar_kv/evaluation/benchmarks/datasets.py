"""A benchmark's rows, from Hugging Face or from a file as people save it."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from oscar_kv.calibration.texts import encoding_of
from oscar_kv.errors import OscarError

MAX_ROWS = 100_000
MAX_ROW_CHARACTERS = 2**30  # LiveCodeBench keeps a problem's tests in its row, and some take hundreds of MB
_FORMATS = "JSON Lines, JSON, CSV or Parquet"


@dataclass(frozen=True)
class Row:
    """Column names match whatever their letter case, spaces and punctuation."""

    values: Mapping[str, Any]
    where: str  # for messages

    def get(self, *names: str) -> Any:
        """The value of the first of these columns that has one, or None."""
        columns = {_plain(name): value for name, value in self.values.items()}
        return next((value for name in names if (value := columns.get(_plain(name))) not in (None, "")), None)

    def text(self, *names: str, default: str | None = None) -> str:
        value = self.get(*names)
        if value is None and default is not None:
            return default
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # a spreadsheet's 70.0
        if not isinstance(value, str | int | float) or not str(value).strip():
            found = ", ".join(repr(name) for name in itertools.islice(self.values, 12))
            raise OscarError(
                f"{self.where} has no text in a column {names[0]!r} (its columns: {found:.300}). "
                "Fill it in, or check that the file is for this task."
            )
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


def read_rows(path: Path) -> Iterator[Row]:
    """Stream a file's rows. Its content, not its name, tells the format."""
    count = 0
    try:
        for count, values in enumerate(_records(path), 1):
            if count > MAX_ROWS:
                raise OscarError(f"{path} has more than {MAX_ROWS:,} rows. Use a part of it.")
            if not isinstance(values, dict):
                raise OscarError(f"{path}, row {count} has no named columns. Save one object a problem.")
            yield Row(values, f"{path}, row {count}")
    except UnicodeError as error:
        raise OscarError(f"{path} is not UTF-8 or UTF-16 text. Save it as {_FORMATS} in UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise OscarError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check it.") from error
    except (ValueError, csv.Error, RecursionError) as error:
        cause = f"{error.msg}" if isinstance(error, json.JSONDecodeError) else f"{error}"
        raise OscarError(f"{path} is damaged at row {count + 1} ({cause:.200}). Save it as {_FORMATS}.") from error
    if not count:
        raise OscarError(f"{path} has no rows. Use a {_FORMATS} file with one problem a row.")


def _plain(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name)).casefold()


def _records(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        start = file.peek(4096)
        if start.startswith(b"PAR1"):
            import pyarrow.parquet

            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(16):
                yield from batch.to_pylist()
        elif start.startswith(b"PK\x03\x04"):
            raise OscarError(f"{path} is a ZIP archive or a spreadsheet. Save its table as {_FORMATS}.")
        else:
            stream: Any = gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
            with io.TextIOWrapper(stream, encoding_of(stream.peek(4096)[:4096])) as text:
                yield from _text_records(_lines(text))


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_ROW_CHARACTERS):
        if len(line) == MAX_ROW_CHARACTERS:
            raise ValueError(f"a line is longer than {MAX_ROW_CHARACTERS:,} characters")
        yield line.removeprefix("\ufeff")


def _text_records(lines: Iterator[str]) -> Iterator[Any]:
    first = next((line for line in lines if line.strip()), "")
    lines = itertools.chain([first], lines)
    if not first.lstrip().startswith(("{", "[")):
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        rows = csv.DictReader(lines, delimiter=max(",\t;", key=first.count), strict=True)
        yield from (row for row in rows if any(row.values()))
    elif first.lstrip().startswith("{") and first.rstrip().endswith("}"):
        for line in filter(str.strip, lines):
            yield from _unwrapped(json.loads(line))
    else:
        yield from _unwrapped(json.loads("".join(lines)))


def _unwrapped(value: Any) -> Iterable[Any]:
    """The rows of a list, of an object such as {"data": [...]}, or of one that maps each id to its row."""
    if isinstance(value, dict):
        inner = list(value.values())
        if len(inner) == 1 and isinstance(inner[0], list):
            return inner[0]
        if inner and all(isinstance(row, dict) for row in inner):
            return inner
    return value if isinstance(value, list) else [value]
