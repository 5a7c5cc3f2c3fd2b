"""Which profiles `--profile`, `--method` and `--bits` ask to compare, and the cache that each is measured with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oscar_kv import defaults
from oscar_kv.attention import Windows
from oscar_kv.engines.transformers import OscarCache, StepwiseCache
from oscar_kv.methods import CALIBRATED, traits
from oscar_kv.profile import Profile
from oscar_kv.resolve import find_profile, resolve_profile


@dataclass(frozen=True, eq=False)
class Candidate:
    profile: Profile
    source: str | None = None  # as given to --profile
    window_bits: int | None = None  # None for those of a server
    bits: float | None = None  # as given to --bits

    def windows(self, asked: Windows) -> Windows:
        if not (method := traits(self.profile.method)).windows:
            return Windows(0, 0)
        return Windows(asked.sink, asked.recent, bits=self.window_bits or method.window_bits)

    def cache(self, model: Any, asked: Windows, attention: str, kind: type[OscarCache] = StepwiseCache) -> OscarCache:
        if attention == "auto" and not traits(self.profile.method).fused:
            attention = "torch"  # the report names the path that was used
        windows = self.windows(asked)
        return kind(
            model, self.profile, sink=windows.sink, recent=windows.recent, window_bits=windows.bits, attention=attention
        )


def requests(
    model_name: str, sources: Sequence[str], methods: Sequence[str], budgets: Sequence[float] = ()
) -> list[tuple[str | None, str | None, float | None]]:
    """Each candidate's source, method and bits. It needs no weights, so wrong ones are refused before those load.

    Every given profile is measured. A method that none of them has is added, except that `refined` upgrades the given
    `paper` profiles, which are then measured as they are only if `paper` is asked for too.
    Each of the `budgets` gives one `refined` profile.
    """
    wanted = list(dict.fromkeys(method.lower() for method in methods))
    if budgets and not set(wanted) & set(CALIBRATED):
        wanted.insert(0, defaults.METHOD)
    found = {source: resolve_profile(model_name, profile=source).method for source in sources}
    chosen: list[tuple[str | None, str | None]] = []
    for source, method in found.items():
        better = upgrade.name if (upgrade := traits(method).upgrade) else None
        upgraded = better in wanted and better not in found.values()
        if not upgraded or method in wanted:
            chosen.append((source, method))
        if upgraded:
            chosen.append((source, better))
    chosen += [(None, method) for method in wanted if method not in {served for _, served in chosen}]
    asked = [
        (given, served, bits)
        for given, served in chosen
        for bits in (sorted(set(budgets)) if budgets and (given or served in CALIBRATED) else [None])
    ]
    for given, served, bits in asked:
        find_profile(model_name, profile=given, method=served, bits=bits)
    return asked or [(None, None, None)]
