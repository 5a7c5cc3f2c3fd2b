"""Pages and sinks outside their server, each in a file of its own.

"OSCARKV" | the version, one byte | SHA-256 of the name and the contents | the contents, as the cache holds them
"""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor

from oscar_kv.cache.spec import CacheSpec
from oscar_kv.profile import ModelIdentity

VERSION = 1
_MAGIC = b"OSCARKV" + bytes([VERSION])
HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size


def namespace(spec: CacheSpec, model: ModelIdentity, **layout: Any) -> str:
    """Equal for two servers only if each can use the other's bytes. `layout` is whatever else shapes them."""
    described = {"version": VERSION, "spec": spec.describe(), "model": model.describe() | {"name": None}, **layout}
    return f"oscar{VERSION}-{hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:32]}"


def seal(name: str, contents: Tensor) -> Tensor:
    """Both tensors are bytes on the host."""
    return torch.cat([torch.frombuffer(bytearray(_header(name, contents)), dtype=torch.uint8), contents])


def unseal(name: str, file: Tensor) -> Tensor | None:
    """None if the file is damaged, of another version, or was written under another name."""
    contents = file[HEADER_BYTES:]
    return contents if file[:HEADER_BYTES].numpy().tobytes() == _header(name, contents) else None


def _header(name: str, contents: Tensor) -> bytes:
    digest = hashlib.sha256(name.encode() + b"\0")
    digest.update(contents.numpy().data)
    return _MAGIC + digest.digest()
