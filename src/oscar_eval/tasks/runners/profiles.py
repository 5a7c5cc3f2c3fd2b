"""A run keeps its own copy of each profile, so that it resumes with the very same one."""

import hashlib
from pathlib import Path
from typing import Any

from oscar_eval.tasks.options import Options
from oscar_kv import defaults
from oscar_kv.errors import OscarError
from oscar_kv.methods import CALIBRATED
from oscar_kv.profile import Profile, load_profile
from oscar_kv.resolve import find_profile, is_outdated, resolve_profile


def pinned_profile(options: Options, method: str, path: Path, loaded: Any = None) -> tuple[Profile, dict[str, Any]]:
    """The run's copy of the method's profile, saved to `path` if it is missing, and settings that identify it."""
    if not path.exists():
        source, bits = (options.profile, options.bits) if method in CALIBRATED else (None, None)
        asked: dict[str, Any] = {"profile": source, "method": method, "bits": bits, "revision": options.revision}
        resolve_profile(options.model, loaded=loaded, **asked).save(path)
    profile = load_profile(path)
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return profile, {"profile_digest": content, "bits": round(profile.bits_per_element, 3)}


def verify_profile(options: Options, method: str, path: Path) -> None:
    """Refuse if the cached profile, the Zoo's or the file of `--profile` is no longer the run's copy at `path`."""
    if not path.exists():
        return
    own = load_profile(path)
    now = find_profile(
        options.model, profile=options.profile, method=method, bits=options.bits, revision=options.revision
    )
    if now is not None and options.profile is None and _renews(now, own):
        now = own
    if options.bits not in (None, own.budget) or (now is not None and now.digest != own.digest):
        raise OscarError(
            f"The saved replies of {method} are of another profile than today's. Choose another --output, or go on "
            f"with `--method {method} --profile {path} --output {path.parents[1]}`."
        )


def _renews(new: Profile, old: Profile) -> bool:
    """A renewal is not the user's choice, so a run goes on with its copy of the older profile."""
    budgets = {profile.origin.get("bits", defaults.BITS) for profile in (new, old)}
    return is_outdated(old) and not is_outdated(new) and new.origin.get("text") == "default" and len(budgets) == 1
