"""Calibration and prompt files as people save them: plain text, JSON, JSON Lines, CSV, or a folder of those.

Whatever is only a matter of saving (encoding, line endings, white space around a document, the letter case of
names) is removed here, so the same content gives the same tokens.
"""

import contextlib
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from oscar_kv.errors import OscarError
from oscar_kv.files import user_path
from oscar_kv.texts.chat import Chat, Document, fields_of
from oscar_kv.texts.decoding import joined, lines, opened
from oscar_kv.texts.records import clean, csv_documents, json_documents

MAX_BYTES = 64 * 2**20
MAX_FILES = 10_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CSV_SUFFIXES = (".csv", ".tsv")
_SYSTEM_FILES = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx|__pycache__", re.IGNORECASE)


def read_texts(path: str | os.PathLike[str]) -> list[Document]:
    """The documents of a file or a folder, in order: each a text, or a list of chat messages."""
    return [
        _trimmed(text)
        if isinstance(text, str)
        else Chat((m | {"content": _trimmed(m["content"])} for m in text), fields_of(text))
        for text in _read(path, sniff=True)
    ]


def read_prompt(path: str | os.PathLike[str]) -> Document:
    """The one document of a file. A `.txt` file is always taken as written, even if it looks like JSON."""
    documents = _read(path, sniff=False)
    if len(documents) > 1:
        raise OscarError(
            f"{path} holds {len(documents)} documents, and a prompt is one. "
            "Keep one, or save the whole as a .txt file to use it as written."
        )
    if forced := sorted(fields_of(documents[0]).keys() & {"response_format", "tool_choice"}):
        raise OscarError(f"{path} has `{forced[0]}`, which only a server enforces. Remove it, or ask in the prompt.")
    return documents[0]


def _trimmed(text: str) -> str:
    """Editors add and remove spaces at the ends of lines unasked."""
    return "\n".join(line.rstrip(" \t") for line in text.split("\n"))


def _read(path: str | os.PathLike[str], sniff: bool) -> list[Document]:
    root = user_path(path)
    documents: list[Document] = []
    room = MAX_BYTES
    try:
        for file in _files_in(root) if root.is_dir() else [root]:
            with opened(file) as stream:
                content = stream.read(room + 1)  # not by its size, which a pipe does not have
            if (room := room - len(content)) < 0:
                raise OscarError(f"{root} is larger than {MAX_BYTES // 2**20} MiB. Use a part of it.")
            documents += _parse(content, file, sniff)
    except OSError as error:
        raise OscarError(f"Cannot read {error.filename or root}: {error.strerror}. Check the path.") from error
    if not documents:
        raise OscarError(f"{root} is empty: it holds no text. Choose another file.")
    return documents


def _files_in(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not _SYSTEM_FILES.fullmatch(name)]
        files += [Path(parent, name) for name in names if not _SYSTEM_FILES.fullmatch(name)]
        if len(files) > MAX_FILES:
            raise OscarError(f"{folder} holds more than {MAX_FILES:,} files. Use a part of it.")
    return sorted(files, key=lambda file: ([part.casefold() for part in file.parts], file.parts))


def _parse(content: bytes, file: Path, sniff: bool) -> Iterable[Document]:
    def read() -> Iterator[str]:
        return lines(io.BufferedReader(io.BytesIO(content)), file)

    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    if not (first := next(filter(str.strip, read()), "").lstrip()[:1]):
        return []
    if suffix in _JSON_SUFFIXES:
        return json_documents(read(), str(file))
    if suffix in _CSV_SUFFIXES:
        return csv_documents(read(), str(file))
    if (sniff or not suffix) and first in "[{":
        with contextlib.suppress(OscarError):  # a pipe, or records that an editor saved as .txt
            return list(json_documents(read(), str(file)))
    return [clean(joined(read(), str(file)))]
