"""Pages and sinks outside their server, each in a file of its own.

"OSCARKV" | the version, one byte | SHA-256 of the name and the contents | the contents

A page's contents are as the cache holds them. A sink's are each layer's keys and then its values, [KV heads, sink, D]
in the model's dtype, whatever the windows' bits and pages.

A name holds the server's `namespace`, a hyphen, and a `digest` of its model. Release 0.1 wrote no digest, so its files
are served only once `adopt` has renamed them.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention.windows import WindowSide
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.errors import OscarError
from oscar_kv.files import cache_dir
from oscar_kv.profile import ModelIdentity

VERSION = 1
_MAGIC = b"OSCARKV" + bytes([VERSION])
HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_HASHED_BYTES = 2**26  # of a tensor at a time, which bounds the copies on the host
_HASH_THREADS = 8


def namespace(spec: CacheSpec, model: ModelIdentity, **layout: Any) -> str:
    """Name the format of a server's pages. `layout` is whatever else shapes their bytes."""
    described = {"version": VERSION, "spec": spec.describe(), "model": model.describe() | {"name": None}, **layout}
    return f"oscar{VERSION}-{hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]}"


def digest(weights: Mapping[str, Tensor], settings: str) -> str:
    """Hash `settings` and every byte of `weights`, which may have any shape, dtype and device."""

    def of_weight(name: str) -> bytes:
        weight = weights[name].detach()
        sha = hashlib.sha256(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        rows = max(1, _HASHED_BYTES * len(weight := torch.atleast_1d(weight)) // max(1, weight.nbytes))
        for part in weight.split(rows) if weight.numel() else ():
            sha.update(torch.empty(part.shape, dtype=part.dtype).copy_(part).view(-1).view(torch.uint8).numpy().data)
        return sha.digest()

    with ThreadPoolExecutor(_HASH_THREADS) as threads:
        return hashlib.sha256(b"".join([*threads.map(of_weight, sorted(weights)), settings.encode()])).hexdigest()[:32]


def sink_bytes(spec: CacheSpec) -> int:
    return spec.windows.sink * sum(layer.elements * layer.dtype.itemsize for layer in spec.layers.values())


def export_sink(spec: CacheSpec, pages: Tensor) -> Tensor:
    """Turn a sink's `pages` [n, page bytes] into a file's contents [bytes]."""
    parts = (side.read(*where).transpose(0, 1).to(dtype) for side, where, dtype in _sink_sides(spec, pages))
    return torch.cat([part.contiguous().view(torch.uint8).flatten() for part in parts])


def import_sink(spec: CacheSpec, contents: Tensor, page_bytes: int) -> Tensor:
    """The reverse of `export_sink`."""
    pages = contents.new_zeros(spec.windows.sink_pages, page_bytes)
    for side, where, dtype in _sink_sides(spec, pages):
        _, heads, _, size = side.vectors.shape
        part, contents = contents.tensor_split([heads * spec.windows.sink * size * dtype.itemsize])
        side.write(*where, part.view(dtype).view(heads, -1, size).transpose(0, 1))
    return pages


def _sink_sides(spec: CacheSpec, pages: Tensor) -> Iterator[tuple[WindowSide, tuple[Tensor, Tensor], torch.dtype]]:
    """Each layer's keys and values in `pages`, with the page and offset [sink] of each position, and their dtype."""
    positions, size, first = torch.arange(spec.windows.sink, device=pages.device), spec.windows.entry_size, 0
    for layer in spec.layers.values():
        for side in layer.window_sides(pages.narrow(1, first, layer.window_bytes)):
            yield side, (positions // size, positions % size), layer.dtype
        first += layer.window_bytes


def open_folder(given: str | None, parent: Path | None = None, setting: str = "--file-storage-path") -> Path:
    """Create the folder of pages, closed to other users. Without `given` it is this user's own, in `parent`."""
    folder = Path(given) if given else (parent or cache_dir()) / f"pages-{os.getuid()}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not given:
            folder.chmod(0o700)  # also fails if another user made it
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OscarError(f"Cannot store pages in {folder}: {error.strerror}. Change {setting}.") from None
    return folder


def write(path: Path, contents: Tensor) -> None:
    """Write `contents` [bytes] to a file that only its owner can read. No fsync: a torn file fails its checksum."""
    handle, temporary = tempfile.mkstemp(".tmp", ".", path.parent)
    try:
        with open(handle, "wb") as file:
            file.writelines([_header(path.stem, contents), contents.numpy().data])
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def adopt(folder: Path, namespace: str) -> int:
    """Add the digest that ends `namespace` to the sound files that lack one, and count them.

    Nothing in such a file shows which weights made it. Only the operator can know that they are today's.
    """
    old, count = f"_{namespace.rpartition('-')[0]}_", 0
    for path in folder.glob(f"*{old}*.bin"):
        with contextlib.suppress(FileNotFoundError):  # another data-parallel group has taken it
            if (contents := unseal(path.stem, torch.from_numpy(np.fromfile(path, np.uint8)))) is not None:
                write(path.with_name(path.name.replace(old, f"_{namespace}_")), contents)
                path.unlink()
                count += 1
    return count


def unseal(name: str, file: Tensor) -> Tensor | None:
    """The contents of `file` [bytes]. None if it is damaged, of another version, or was written under another name."""
    contents = file[HEADER_BYTES:]
    return contents if file[:HEADER_BYTES].numpy().tobytes() == _header(name, contents) else None


def _header(name: str, contents: Tensor) -> bytes:
    sha = hashlib.sha256(name.encode() + b"\0")
    sha.update(contents.numpy().data)
    return _MAGIC + sha.digest()
