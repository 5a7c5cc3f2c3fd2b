"""Where cached files live, how any file is written, and how a large one is opened."""

import contextlib
import fcntl
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

from oscar_kv.errors import OscarError

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with `~` expanded."""
    if not isinstance(given, str | os.PathLike):
        raise OscarError(f"Expected a path, not a {type(given).__name__}. Pass a string or a Path.")
    if "\0" in (text := os.fspath(given)):
        raise OscarError(f"{text!r} holds a null character. Check the path.")
    path = Path(os.path.expanduser(text))
    if str(path).startswith("~") and len(path.parts) > 1 and not os.path.isdir(path.parts[0]):
        raise OscarError(f"There is no home folder {path.parts[0]}. Check the path.")
    return path


def cache_dir() -> Path:
    """The folder of cached profiles and compiled kernels."""
    if chosen := os.environ.get("OSCAR_KV_CACHE"):
        return user_path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "oscar-kv"


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str], *, shared: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block succeeds, so readers never see part of a file.

    A new file is private (0600), since most hold users' text. A `shared` one gets the mode that the umask allows.
    A file that exists keeps its mode and group. The temporary path is in a private folder, so that no one can open it
    meanwhile, whatever mode a library gives it.
    """
    target = Path(os.path.realpath(path))  # write through a link, as an ordinary write does
    _require_apart_from_weights(target)
    try:
        if target.exists() and not target.is_file():
            raise OscarError(f"Cannot write {path}: it is a folder or a device. Name an ordinary file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(target)
        scratch = tempfile.TemporaryDirectory(".tmp", f".{target.name}.", target.parent, ignore_cleanup_errors=True)
        with scratch as folder, Path(folder, "lock").open("xb") as lock:
            _try_lock(lock)
            (temporary := Path(folder, "content")).touch(0o666 if shared else 0o600)
            new = temporary.stat()
            yield temporary
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            _set_permissions(temporary, target.stat() if target.exists() else new)
            temporary.replace(target)
    except OSError as error:
        raise OscarError(f"Cannot write {path}: {error.strerror or error}. Choose a writable path.") from error


def _require_apart_from_weights(path: Path) -> None:
    """Loaders, and the model's revision, take such a file beside a model's config for more of its weights."""
    config = path.parent / "config.json"
    with contextlib.suppress(OSError):
        if path.suffix in WEIGHT_SUFFIXES and config.is_file() and b'"model_type"' in config.read_bytes():
            raise OscarError(f"{path} would be taken for weights of the model in that folder. Choose another folder.")


def _set_permissions(path: Path, like: os.stat_result) -> None:
    """As far as the system allows: only root gives a file away, and some mounted volumes have no modes."""
    for owner, group in ((-1, like.st_gid), (like.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(path, owner, group)
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(like.st_mode))


def _try_lock(file: IO[bytes]) -> bool:
    """Take a lock that the system frees when its holder dies. False if it is taken, or the volume has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_leftovers(target: Path) -> None:
    """Delete the temporary folders of killed writers. A live writer takes its lock before it makes `content`."""
    for folder in target.parent.glob(f".{glob.escape(target.name)}.*.tmp"):
        with contextlib.suppress(OSError), (folder / "lock").open("rb+") as lock:
            if (folder / "content").exists() and _try_lock(lock):
                shutil.rmtree(folder)


def write_atomically(path: str | os.PathLike[str], content: bytes | str, *, shared: bool = False) -> None:
    with atomic_path(path, shared=shared) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def require_writable(path: Path, *, inputs: list[Path | None], fix: str = "Choose a writable path") -> Path:
    """Refuse an output path before the long work, not after it."""
    path = user_path(path)
    if os.path.isdir(path):
        raise OscarError(f"{path} is a folder. Give a file's name.")
    if os.path.exists(path) and any(source and os.path.exists(source) and path.samefile(source) for source in inputs):
        raise OscarError(f"{path} is also an input, and would be lost. Write to another file.")
    _require_apart_from_weights(path)
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise OscarError(f"Cannot write {path}: {folder} is not a writable folder. {fix}.")
    return path


@contextlib.contextmanager
def opened(path: Path, max_bytes: int) -> Iterator[tuple[BinaryIO, int]]:
    """A regular file within the limit, and its size. Read through this one handle: the path may be replaced."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait
            raise OscarError(f"{path} is not a regular file. Check the path.")
        with path.open("rb") as stream:
            require_size(path, size := os.fstat(stream.fileno()).st_size, max_bytes)
            if stream.peek().startswith(b"version https://git-lfs."):
                raise OscarError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
            yield stream, size
    except OSError as error:
        raise OscarError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def require_size(path: Path, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise OscarError(f"{path} holds more than the limit of {max_bytes // 2**30:,} GiB. Check the path.")
