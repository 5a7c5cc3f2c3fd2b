"""Calibration and prompt files as people save them: plain text, JSON, JSON Lines, CSV, or a folder of those.

Whatever is only a matter of saving (encoding, line endings, white space around a document, the letter case of
names) is removed here, so the same content gives the same tokens.
"""

import codecs
import contextlib
import os
import re
from pathlib import Path

from oscar_kv.calibration.records import Document, clean, csv_documents, json_documents
from oscar_kv.errors import OscarError

MAX_BYTES = 64 * 2**20
MAX_FILES = 10_000

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CSV_SUFFIXES = (".csv", ".tsv")
# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text (RTF)",
    b"PK\x03\x04": "a ZIP archive or an Office document",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet table",
}
_SYSTEM_FILES = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__macosx|__pycache__", re.IGNORECASE)


def default_texts() -> list[Document]:
    """The model-written calibration text of the package. Any prefix of the list is varied."""
    return read_texts(Path(__file__).with_name("data"))


def read_texts(path: str | os.PathLike[str]) -> list[Document]:
    """The documents of a file or a folder, in order: each a text, or a list of chat messages."""
    return [
        _trimmed(text) if isinstance(text, str) else [m | {"content": _trimmed(m["content"])} for m in text]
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
    return documents[0]


def _trimmed(text: str) -> str:
    """Editors add and remove spaces at the ends of lines unasked."""
    return "\n".join(line.rstrip(" \t") for line in text.split("\n"))


def _read(path: str | os.PathLike[str], sniff: bool) -> list[Document]:
    root = Path(path).expanduser()
    documents: list[Document] = []
    room = MAX_BYTES
    try:
        for file in _files_in(root) if root.is_dir() else [root]:
            with file.open("rb") as stream:
                content = stream.read(room + 1)  # not by its size, which a pipe does not have
            if (room := room - len(content)) < 0:
                raise OscarError(f"{root} is larger than {MAX_BYTES // 2**20} MiB. Use a part of it.")
            documents += _parse(_decode(content, file), file, sniff)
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


def _decode(content: bytes, file: Path) -> str:
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise OscarError(f"{file} is {kind}. Save its text as .txt, .jsonl or .csv.")
    encoding = encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        # Older code pages cannot be told apart, and a wrong guess would pass unnoticed.
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise OscarError(
            f"{file}, line {line}: byte 0x{content[error.start]:02x} is not valid {encoding.upper()}. "
            "Save the file as UTF-8 text."
        ) from None
    if "\0" in text:
        raise OscarError(f"{file} holds NUL bytes, so it is binary or damaged. Use text saved as UTF-8.")
    # Files joined with `cat` keep a mark at the start of each part; DOS tools end a file with Ctrl-Z.
    return re.sub("(?m)^\ufeff+", "", re.sub(r"\r\r\n|\r\n?", "\n", text)).removesuffix("\x1a")


def encoding_of(content: bytes) -> str:
    """From a file's bytes, or an even number of its first ones."""
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    # A zero byte on the same side of most pairs is UTF-16 without its mark. Fewer could be stray NULs in UTF-8.
    first, second = content[0::2].count(0), content[1::2].count(0)
    if max(first, second) > max(10 * min(first, second), len(content) / 4):
        return "utf-16-be" if first > second else "utf-16-le"
    return "utf-8"


def _unfenced(text: str) -> str:
    """Without the Markdown fence that comes along when data is copied from a chat. Line numbers stay as they are."""
    fenced = re.fullmatch(r"```\w*(\n.*\n)```", text.rstrip(), re.DOTALL)
    return fenced[1] if fenced else text


def _parse(text: str, file: Path, sniff: bool) -> list[Document]:
    suffix = file.suffix.lower()
    if not text.strip():
        return []
    if suffix in _JSON_SUFFIXES:
        return json_documents(_unfenced(text), str(file))
    if suffix in _CSV_SUFFIXES:
        return csv_documents(_unfenced(text), str(file))
    if (sniff or not suffix) and text.lstrip()[0] in "[{":
        with contextlib.suppress(OscarError):  # a pipe, or records that an editor saved as .txt
            return json_documents(text, str(file))
    return [clean(text)]
