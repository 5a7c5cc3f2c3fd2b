"""Where cached files live, and how any file is written."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from oscar_kv.errors import OscarError


def cache_dir() -> Path:
    """The folder of cached profiles and compiled kernels."""
    if chosen := os.environ.get("OSCAR_KV_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "oscar-kv"


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block succeeds, so readers never see part of a file."""
    target = Path(os.path.realpath(path))  # write through a link, as an ordinary write does
    temporary = target.parent / f".{target.name}.{secrets.token_hex(6)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise OscarError(f"Cannot write {path}: it is a folder or a device. Name an ordinary file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OscarError(f"Cannot write {path}: {error.strerror or error}. Choose a writable path.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_atomically(path: str | os.PathLike[str], content: bytes | str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)
