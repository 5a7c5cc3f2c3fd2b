"""Safetensors files that hold a versioned JSON header and a checksum: profiles and saved caches.

The header is the file's one metadata entry. Its `checksum` covers the rest of it and every tensor.

The bytes are those that the safetensors library would write. The library itself needs all tensors in main memory at
once and opens paths on its own, so this streams through one handle: no copy of a large tensor is ever made.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from oscar_kv.errors import OscarError
from oscar_kv.files import atomic_path, opened, user_path

_MAX_HEADER = 100_000_000  # the limit of safetensors
_PIECE = 2**26  # bytes of a strided tensor, or one on a GPU, that are copied at once
_ZIP = b"PK\x03\x04"
# In the order in which safetensors lays tensors out.
DTYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_SPELLINGS = {dtype: name for name, dtype in DTYPES.items()}

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class TensorFile:
    """One kind of file."""

    name: str  # for messages, after "a"
    entry: str  # the metadata entry that holds the header; each kind has its own
    version: int  # the newest that this release reads
    max_bytes: int
    command: str  # that makes such a file
    telltale: str | None = None  # how tensors' names end only in this kind; it identifies a damaged file
    for_archives: str | None = None  # advice for someone who gives a file from `torch.save`
    shared: bool = False  # it holds no text of a user's, so others may read it

    def write(self, path: PathLike, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Atomically; the same content gives the same bytes. Tensors may be views, shared, and on any device.

        `header` holds JSON values, among them an integer `version`.
        """
        self.require_replaceable(path)
        header, size = json.loads(json.dumps(header)), 0  # as the reader will see it
        table: dict[str, Any] = {}
        if odd := [name for name, tensor in tensors.items() if tensor.dtype not in _SPELLINGS]:
            raise OscarError(f"{path} was not written: {odd[0]!r} is {tensors[odd[0]].dtype}. Use a common dtype.")
        for name in sorted(tensors, key=lambda name: (list(_SPELLINGS).index(tensors[name].dtype), name)):
            tensor, offsets = tensors[name], [size, size := size + tensors[name].nbytes]
            table[name] = {"dtype": _SPELLINGS[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        start = len(self._front(header, table, "0" * 64))  # the checksum is known last, but its length is fixed
        if start + size > self.max_bytes:
            raise OscarError(
                f"{path} was not written: a {self.name} may take {self.max_bytes // 2**30:,} GiB. Save a smaller one."
            )
        with atomic_path(user_path(path), shared=self.shared) as temporary, temporary.open("wb") as stream:
            digest = _Checksum(header)
            for name, tensor in sorted(tensors.items()):
                stream.seek(start + table[name]["data_offsets"][0])
                stream.writelines(digest.passing(name, tensor))
            stream.seek(0)
            stream.write(self._front(header, table, digest.text))

    def _front(self, header: dict[str, Any], table: dict[str, Any], checksum: str) -> bytes:
        metadata = {self.entry: _canonical(header | {"checksum": checksum})}
        text = json.dumps({"__metadata__": metadata, **table}, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def require_replaceable(self, path: PathLike) -> None:
        """A model's weights are also `.safetensors`, and may lie in the same folder. A damaged file may be replaced."""
        file = user_path(path)
        if not os.path.isfile(file):
            return
        with contextlib.suppress(OSError, ValueError, RecursionError), file.open("rb") as stream:
            start = stream.read(9)
            if length := _table_length(start):
                names = json.loads(table := b"{" + stream.read(length - 1))
                marked = self.telltale is not None and any(name.endswith(self.telltale) for name in names)
                foreign = not marked and f'"{self.entry}"'.encode() not in table
            else:
                foreign = start.startswith((_ZIP, b"GGUF"))
            if foreign:
                raise OscarError(
                    f"{file} is not a {self.name}, and saving one there would destroy it. Choose another name."
                )

    def read(self, path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The header without its checksum, and tensors that own their memory: the file may later be overwritten."""
        file, tensors = user_path(path), {}
        with opened(file, self.max_bytes) as (stream, size):
            header, places = self._read_front(file, stream, size)
            expected, digest = header.pop("checksum", None), _Checksum(header)
            for name, (offset, described) in sorted(places.items()):
                tensor = torch.empty(described.shape, dtype=described.dtype, device="cpu")
                stream.seek(offset)
                for piece in digest.passing(name, tensor):
                    stream.readinto(piece)  # type: ignore[attr-defined]
                tensors[name] = tensor
        if expected != digest.text:
            raise self._damaged(file, "corrupted: its checksum does not match")
        return header, tensors

    def _read_front(
        self, path: Path, stream: BinaryIO, size: int
    ) -> tuple[dict[str, Any], dict[str, tuple[int, Tensor]]]:
        """The header, and each tensor's place in the file and an empty stand-in with its shape and dtype."""
        start, instead = stream.read(9), f"Use a file from `{self.command}`."
        if start.startswith(_ZIP) and start[8:] != b"{":
            raise OscarError(f"{path} is not a {self.name}. {self.for_archives or instead}")
        if len(start) < 9:
            raise self._damaged(path, "cut short" if start else "empty")
        if not (length := _table_length(start)):
            raise OscarError(f"{path} is not a {self.name}: it is no safetensors file. {instead}")
        if size < 8 + length:
            raise self._damaged(path, f"cut short, at {size:,} bytes")
        try:
            table = json.loads(b"{" + stream.read(length - 1))
            if self.entry not in (metadata := table.pop("__metadata__", None) or {}):
                raise OscarError(f"{path} holds tensors, but is not a {self.name}. {instead}")
            header = json.loads(metadata[self.entry])
            if header["version"] > self.version:
                raise OscarError(
                    f"{path} has format version {header['version']}, and this release reads up to {self.version}. "
                    f"Upgrade oscar-kv, or run `{self.command}` with this one."
                )
            places, whole = _places(table, 8 + length)
            if size > whole:
                raise ValueError("bytes follow the last tensor")
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise self._damaged(path, "corrupted: its header makes no sense") from error
        if size < whole:
            raise self._damaged(path, f"cut short, at {size:,} of {whole:,} bytes")
        return header, places

    def _damaged(self, path: Path, fault: str) -> OscarError:
        return OscarError(f"{path} is {fault}. Copy it again, or run `{self.command}`.")


def _table_length(start: bytes) -> int:
    """From a file's first nine bytes; zero unless it is a safetensors file."""
    length = int.from_bytes(start[:8], "little")
    return length if start[8:] == b"{" and length <= _MAX_HEADER else 0


def _places(table: dict[str, Any], start: int) -> tuple[dict[str, tuple[int, Tensor]], int]:
    """With the file's size. Tensors must follow each other without gaps, so they take no more memory than the file."""
    places, end = {}, 0
    for name, entry in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
        described = torch.empty(tuple(entry["shape"]), dtype=DTYPES[entry["dtype"]], device="meta")
        places[name] = start + end, described
        if entry["data_offsets"] != [end, end := end + described.nbytes]:
            raise ValueError(f"{name} is out of place")
    return places, start + end


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


class _Checksum:
    """SHA-256 of the content, not of the file: the header, then the tensors in the order of their names."""

    def __init__(self, header: dict[str, Any]) -> None:
        self._digest = hashlib.sha256(_canonical(header).encode())

    def passing(self, name: str, tensor: Tensor) -> Iterator[memoryview]:
        """A tensor's bytes. Each piece is counted once the caller has written it out, or read into it."""
        self._digest.update(_canonical([name, str(tensor.dtype), list(tensor.shape)]).encode())
        for piece in _pieces(tensor.detach()):
            yield piece
            self._digest.update(piece)

    @property
    def text(self) -> str:
        return self._digest.hexdigest()


def _pieces(tensor: Tensor) -> Iterator[memoryview]:
    """Those of a contiguous tensor on the CPU are its own memory."""
    if tensor.nbytes > _PIECE:
        step = _PIECE // tensor[0].nbytes
        for part in tensor.split(step) if step else tensor:
            yield from _pieces(part)
    elif tensor.numel():
        flat = tensor.cpu().contiguous().as_strided([tensor.numel()], [1])
        yield flat.view(torch.uint8).numpy().data
