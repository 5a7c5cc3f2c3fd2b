"""What the folders of `eval` and `replay` share: one process at a time, and no mixing of settings."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from oscar_kv.errors import OscarError


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a run's folder. A new one is private."""
    lock = filelock.FileLock(path / ".lock")
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not (path / "run.json").exists() and any(not entry.name.startswith(".") for entry in path.iterdir()):
            raise OscarError(f"{path} holds other files, and no run. Choose a new or empty --output.")
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise OscarError(f"Another process is running in {path}. Wait for it, or choose another --output.") from error
    except OSError as error:
        raise OscarError(f"Cannot write to {path}: {error.strerror}. Choose another --output.") from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def manifest(path: Path, kind: str, version: int) -> Iterator[dict[str, Any]]:
    """Yield the `run.json` of the command `kind`, in a format up to `version`. What the block trips over is damage."""
    try:
        stored = json.loads((path / "run.json").read_bytes())
        if stored["format"] != kind:
            raise ValueError(stored["format"])
        if stored["version"] > version:
            raise OscarError(f"{path} is a run of format {stored['version']}, newer than this. Upgrade oscar-kv.")
        yield stored
    except OSError as error:
        raise OscarError(f"Cannot read {error.filename}: {error.strerror}. Name a run's folder.") from error
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise OscarError(f"{path / 'run.json'} is damaged, or not from `{kind}`. Use another folder.") from error


def profile_path(path: Path, cache: str) -> Path:
    """Where a run keeps its own copy of a cache's profile."""
    return path / "profiles" / f"{cache}.safetensors"


def merged(what: str, path: Path, stored: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """The settings of both, unless they disagree."""
    if changed := [name for name in asked if name in stored and stored[name] != asked[name]]:
        changes = "; ".join(f"{name} was {stored[name]!r} and is now {asked[name]!r}" for name in changed)
        raise OscarError(f"{what} in {path} has other settings: {changes}. Restore them, or choose another --output.")
    return stored | asked
