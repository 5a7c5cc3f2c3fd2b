"""Safetensors files with a versioned JSON header and a checksum: profiles and saved caches.

The header is the file's one metadata entry. Its `checksum` covers the rest of it and every tensor.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from oscar_kv.errors import OscarError
from oscar_kv.files import atomic_path, opened, user_path

PathLike = str | os.PathLike[str]
_ZIP = b"PK\x03\x04"  # how the files of `torch.save` begin


@dataclass(frozen=True)
class TensorFile:
    """One kind of file."""

    name: str  # for messages, after "a"
    entry: str  # the metadata entry that holds the header; each kind has its own
    version: int  # the newest that this release reads
    max_bytes: int
    command: str  # that makes such a file
    for_archives: str = ""  # advice for someone who gives a file from `torch.save`
    shared: bool = False  # it holds no text of a user's, so others may read it

    def write(self, path: PathLike, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Write atomically. The same content gives the same bytes. Tensors may be views, and on any device."""
        self.require_replaceable(path)
        if sum(tensor.nbytes for tensor in tensors.values()) >= self.max_bytes:
            raise OscarError(f"{path} was not written: a {self.name} may take {self.max_bytes // 2**30:,} GiB.")
        users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
        plain = {  # safetensors refuses tensors that share memory
            name: tensor.detach().to("cpu", copy=users[tensor.untyped_storage().data_ptr()] > 1).contiguous()
            for name, tensor in tensors.items()
        }
        header = json.loads(json.dumps(header))  # as the reader will see it
        with atomic_path(user_path(path), shared=self.shared) as temporary:
            try:
                save_file(plain, temporary, {self.entry: _canonical({**header, "checksum": _checksum(header, plain)})})
            except SafetensorError as error:  # a full disk, for example
                raise OSError(error) from error

    def require_replaceable(self, path: PathLike) -> None:
        """Refuse to overwrite a model's weights, which are also `.safetensors`. A damaged file may be replaced."""
        if not os.path.isfile(file := user_path(path)) or not os.access(file, os.R_OK):
            return
        try:
            with safe_open(file, "pt", backend="pread") as stored:
                foreign = self.entry not in (stored.metadata() or {})
        except SafetensorError:
            with file.open("rb") as stream:
                foreign = stream.read(4) in (_ZIP, b"GGUF")
        if foreign:
            raise OscarError(f"{file} is not a {self.name}, and saving there would destroy it. Choose another name.")

    def read(self, path: PathLike) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The header without its checksum, and tensors that own their memory, so the file may be overwritten."""
        file, again = user_path(path), f"Copy it again, or run `{self.command}`."
        with opened(file, self.max_bytes) as (stream, _):
            try:
                with safe_open(file, "pt", backend="pread") as stored:
                    if self.entry not in (metadata := stored.metadata() or {}):
                        raise OscarError(f"{file} holds tensors, but is not a {self.name}. Use `{self.command}`.")
                    header = json.loads(metadata[self.entry])
                    if header["version"] > self.version:
                        raise OscarError(
                            f"{file} has format version {header['version']}, and this release reads up to "
                            f"{self.version}. Upgrade oscar-kv, or run `{self.command}` with this one."
                        )
                    tensors = stored.get_tensors()
            except (SafetensorError, ValueError, TypeError, KeyError, RuntimeError) as error:
                advice = self.for_archives if stream.read(4) == _ZIP else ""
                raise OscarError(f"{file} is cut short, corrupted or not a {self.name}. {advice or again}") from error
        if header.pop("checksum", None) != _checksum(header, tensors):
            raise OscarError(f"{file} is corrupted: its checksum does not match. {again}")
        return header, tensors


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of the content, not of the file: the header, then the contiguous CPU tensors in order of name."""
    digest = hashlib.sha256(_canonical(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(_canonical([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()
