"""Compiled kernels, kept on disk."""

import contextlib
import hashlib
import warnings
from collections.abc import Callable

from oscar_kv.errors import OscarError
from oscar_kv.files import cache_dir, write_atomically


def compiled(inputs: object, compile: Callable[[], bytes]) -> bytes:
    """Return the cached code for `repr(inputs)`, or compile and cache it. Racing processes write the same file."""
    path = cache_dir() / "kernels" / hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:  # damaged code would crash the process
            return stored[32:]
    image = compile()
    try:
        write_atomically(path, hashlib.sha256(image).digest() + image, shared=True)
    except OscarError:
        warnings.warn(f"Cannot cache kernels in {path.parent}; set OSCAR_KV_CACHE to a writable folder.", stacklevel=1)
    return image
