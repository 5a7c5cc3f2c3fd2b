"""Which profiles `--profile` and `--method` ask to compare, and the cache that each is measured with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oscar_kv.attention import Windows
from oscar_kv.engines.transformers import StepwiseCache
from oscar_kv.methods import traits
from oscar_kv.profile import Profile
from oscar_kv.resolve import find_profile, resolve_profile


@dataclass(frozen=True, eq=False)
class Candidate:
    profile: Profile
    source: str | None = None  # as given to --profile
    window_bits: int | None = None  # None for those of a server

    def windows(self, asked: Windows) -> Windows:
        if not (method := traits(self.profile.method)).windows:
            return Windows(0, 0)
        return Windows(asked.sink, asked.recent, bits=self.window_bits or method.window_bits)

    def cache(self, model: Any, asked: Windows, attention: str) -> StepwiseCache:
        if attention == "auto" and not traits(self.profile.method).fused:
            attention = "torch"  # the report names the path that was used
        windows = self.windows(asked)
        return StepwiseCache(
            model, self.profile, sink=windows.sink, recent=windows.recent, window_bits=windows.bits, attention=attention
        )


def requests(model_name: str, sources: Sequence[str], methods: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """Each candidate's source and method. It needs no weights, so wrong ones are refused before those load.

    Every given profile is measured. A method that none of them has is added, except that `refined` upgrades the given
    `paper` profiles, which are then measured as they are only if `paper` is asked for too.
    """
    wanted = list(dict.fromkeys(method.lower() for method in methods))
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
    for given, served in chosen:
        find_profile(model_name, profile=given, method=served)
    return chosen or [(None, None)]
