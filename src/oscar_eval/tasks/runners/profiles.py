"""A run keeps its own copy of each profile, so that it resumes with the very same one."""

import hashlib
from pathlib import Path
from typing import Any

from oscar_eval.tasks.options import Options
from oscar_eval.tasks.suites.base import digest
from oscar_kv.errors import OscarError
from oscar_kv.files import user_path
from oscar_kv.methods import CALIBRATED
from oscar_kv.profile import Profile, load_profile
from oscar_kv.resolve import resolve_profile


def pinned_profile(options: Options, method: str, path: Path, loaded: Any = None) -> tuple[Profile, dict[str, Any]]:
    """The run's copy of the method's profile, saved to `path` if it is missing, and settings that identify it."""
    if not path.exists():
        source = options.profile if method in CALIBRATED else None
        resolve_profile(options.model, profile=source, method=method, loaded=loaded).save(path)
    profile = load_profile(path)
    return profile, {"profile_digest": _file_digest(path), "bits": round(profile.bits_per_element, 3)}


def profile_source(options: Options) -> str:
    """Identify `--profile` by its content, since a path may later hold another profile."""
    if not options.profile or options.profile == "zoo":
        return options.profile or "calibrated"
    path = user_path(options.profile)
    files = sorted(path.rglob("*.pt")) if path.is_dir() else [path]
    try:
        return f"file {digest([_file_digest(file) for file in files])}"
    except OSError as error:
        raise OscarError(f"Cannot read the profile {error.filename}: {error.strerror}. Check the path.") from error


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
