"""Which profiles `--profile` and `--method` ask to compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oscar_kv.calibration.resolve import find_profile, resolve_profile
from oscar_kv.profile import Profile


@dataclass(frozen=True, eq=False)
class Candidate:
    profile: Profile
    source: str | None = None  # as given to --profile


def requests(model_name: str, sources: Sequence[str], methods: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """Each candidate's source and method. It needs no weights, so wrong ones are refused before those load.

    Every given profile is measured. A method that none of them has is added, except that `refined` upgrades the given
    `paper` profiles, which are then measured as they are only if `paper` is asked for too.
    """
    wanted = list(dict.fromkeys(method.lower() for method in methods))
    found = {source: resolve_profile(model_name, profile=source).method for source in sources}
    chosen: list[tuple[str | None, str | None]] = []
    for source, method in found.items():
        upgraded = method == "paper" and "refined" in wanted and "refined" not in found.values()
        if not upgraded or "paper" in wanted:
            chosen.append((source, method))
        if upgraded:
            chosen.append((source, "refined"))
    chosen += [(None, method) for method in wanted if method not in {served for _, served in chosen}]
    for given, served in chosen:
        find_profile(model_name, profile=given, method=served)
    return chosen or [(None, None)]


def candidates(
    model_name: str, chosen: Sequence[tuple[str | None, str | None]], loaded: tuple[Any, Any]
) -> list[Candidate]:
    return [
        Candidate(resolve_profile(model_name, profile=source, method=method, loaded=loaded), source)
        for source, method in chosen
    ]
