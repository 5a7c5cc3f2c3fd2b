"""One cache against the yardstick and the noise: each measure with its interval, overall and by length."""

import bisect
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from oscar_eval.replay.answers import NOISE
from oscar_eval.replay.changes import Changes, changes
from oscar_eval.replay.folder import Folder
from oscar_eval.replay.requests import Logged
from oscar_eval.statistics import Estimate, clustered, difference, pooled, score
from oscar_eval.tasks.options import BF16

RATES = ("differs", "other_tool", "other_call", "invalid_json", "other_json", "loops")
_LENGTHS = (0, *(2**power for power in range(11, 22)))  # of prompts: where each group begins
WORST = 10


@dataclass(frozen=True)
class Case:
    request: Logged
    prompt_tokens: int
    changes: dict[str, Changes]  # by cache
    reference_cut_off: bool

    def value(self, cache: str, measure: str) -> float | None:
        """KL is the mean over the tokens that every compared cache has scored, so that it is paired."""
        if measure == "kl":
            return statistics.fmean(self.changes[cache].kl[: self.scored_tokens])
        return getattr(self.changes[cache], measure)

    @property
    def scored_tokens(self) -> int:
        return min(len(own.kl) for own in self.changes.values())


def read_cases(folder: Folder, requests: list[Logged], caches: Sequence[str], exact: int) -> tuple[list[Case], int]:
    """The requests that all `caches` have answered, and how many others never left the `exact` tokens."""
    cases, inside = [], 0
    for request in requests:
        if all(folder.has(cache, request) for cache in (BF16, *caches)):
            reference = folder.read(BF16, request)
            if reference.prompt_tokens + len(reference.tokens) - 1 <= exact:  # the last token is never read
                inside += 1
                continue
            found = {cache: changes(request, reference, folder.read(cache, request)) for cache in caches}
            cases.append(Case(request, reference.prompt_tokens, found, reference.cut_off))
    return cases, inside


def by_length(cases: list[Case], cache: str, yardstick: str) -> list[dict[str, Any]]:
    def group(case: Case) -> int:
        return bisect.bisect(_LENGTHS[:-1], case.prompt_tokens)

    return [
        {"from_tokens": _LENGTHS[end - 1], "below_tokens": _LENGTHS[end], **figures(list(own), cache, yardstick)}
        for end, own in itertools.groupby(sorted(cases, key=group), group)
    ]


def figures(cases: list[Case], cache: str, yardstick: str) -> dict[str, Any]:
    """Each measure that applies, for each cache, and the paired difference of `cache` from `yardstick`."""
    caches, measures = list(dict.fromkeys((NOISE, yardstick, cache))), {}
    for measure in ("kl", *RATES, "tokens"):
        if own := [case for case in cases if case.value(cache, measure) is not None]:
            values = {name: [float(case.value(name, measure) or 0) for case in own] for name in caches}
            paired = [ours - theirs for ours, theirs in zip(values[cache], values[yardstick], strict=True)]
            is_rate = measure in RATES
            measures[measure] = {
                "requests": len(own),
                "caches": {name: _estimate(own, values[name], score if is_rate else None, 0) for name in caches},
                "difference": _estimate(own, paired, difference if is_rate else None),
            }
    firsts = {name: [at + 1 for c in cases if (at := c.changes[name].first_difference) is not None] for name in caches}
    return {
        "requests": len(cases),
        "conversations": len({case.request.conversation for case in cases}),
        "scored_tokens": sum(case.scored_tokens for case in cases),
        "measures": measures,
        "median_first_difference": {name: statistics.median_low(at) if at else None for name, at in firsts.items()},
    }


def worst(cases: list[Case], cache: str, yardstick: str) -> list[Case]:
    """Of those whose reply differs: first where only `cache` changed an outcome, and then by KL."""

    def badness(case: Case) -> tuple[float, float]:
        excess = sum((case.value(cache, rate) or 0) - (case.value(yardstick, rate) or 0) for rate in RATES[1:])
        return excess, case.value(cache, "kl") or 0

    return sorted((case for case in cases if case.changes[cache].differs), key=badness, reverse=True)[:WORST]


def _estimate(
    cases: list[Case],
    values: list[float],
    for_rates: Callable[[Sequence[float]], Estimate] | None,
    least: float = -float("inf"),
) -> dict[str, float | None]:
    """The turns of a conversation err together, so conversations are the samples. One alone gives no interval."""
    groups: dict[str, list[float]] = {}
    for case, value in zip(cases, values, strict=True):
        groups.setdefault(case.request.conversation, []).append(value)
    clusters = list(groups.values())
    found = clustered(for_rates, [clusters]) if for_rates else pooled([*map(sum, clusters)], [*map(len, clusters)])
    bounds = {"low": max(least, found.low)} if len(clusters) > 1 else {"low": None, "high": None}
    return dataclasses.asdict(found) | bounds
