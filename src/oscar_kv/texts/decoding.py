"""Reads a file as lines of text. It streams, since a benchmark's file can take gigabytes."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path

from oscar_kv.errors import OscarError

MAX_VALUE = 2**30  # characters held at once; a row of LiveCodeBench has all its tests, and some take hundreds of MB
PARQUET = b"PAR1\x15"

_NOT_TEXT = (b"%PDF-", b"{\\rtf", b"PK\x03\x04", PARQUET)


@contextlib.contextmanager
def opened(file: Path) -> Iterator[io.BufferedReader]:
    """Opens a file or a pipe, and unpacks it if it is gzipped."""
    try:
        with file.open("rb") as stream:
            yield io.BufferedReader(gzip.GzipFile(fileobj=stream)) if stream.peek().startswith(b"\x1f\x8b") else stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise OscarError(f"Cannot read {file}: its gzip data is damaged or cut short. Fetch it again.") from error
    except OSError as error:
        raise OscarError(f"Cannot read {file}: {error.strerror or error}. Check the path.") from error


def lines(stream: io.BufferedReader, file: Path) -> Iterator[str]:
    """The lines of Unicode text, ending in LF. Code pages are refused, since a wrong guess would pass unnoticed."""
    if (start := stream.peek()).startswith(_NOT_TEXT):
        raise OscarError(f"{file} is a PDF, RTF, ZIP, Office or Parquet file. Save its text as .txt, .jsonl or .csv.")
    # JSON's rule suits any text: a byte order mark, or the zeros of a first Latin character, and otherwise UTF-8.
    text, number = io.TextIOWrapper(stream, json.detect_encoding(start)), 1
    try:
        while line := text.readline(MAX_VALUE + 1):
            if "\0" in line:
                raise OscarError(f"{file} holds NUL bytes, so it is binary or damaged. Use text saved as UTF-8.")
            if len(line) > MAX_VALUE:
                raise OscarError(f"{file}, line {number} is longer than {MAX_VALUE // 2**20:,} MiB. Use a part of it.")
            yield line.lstrip("\ufeff")  # files joined with `cat` keep a byte order mark at the start of each part
            number += 1
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        raise OscarError(
            f"{file}, line {number}: byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}. "
            "Save the file as UTF-8 text."
        ) from None


def joined(rest: Iterator[str], where: str) -> str:
    """The remaining lines as one text."""
    text = io.StringIO()
    for line in rest:
        if text.tell() + len(line) > MAX_VALUE:
            raise OscarError(f"{where} is larger than {MAX_VALUE // 2**20:,} MiB and not valid JSON Lines. Use that.")
        text.write(line)
    return text.getvalue()
