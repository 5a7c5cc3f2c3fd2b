"""Whether a cache is worse than the yardstick: a test of non-inferiority on KL, and of excess in the outcomes."""

from typing import Any

from oscar_eval.tasks.reports.text import length_label

PASSED, WORSE, UNDECIDED = "no worse", "worse", "undecided"
MARGIN = 0.25  # of the yardstick's KL
LEAST_MARGIN = 0.0005  # nats; a yardstick without noise could otherwise never be met
TO_PASS, TO_FAIL = 20, 5  # conversations; a few requests hold most of the KL, and a small sample misses them
_OUTCOMES = {"other_call": "changes tool calls", "invalid_json": "breaks JSON", "other_json": "changes JSON"}
_OUTCOMES |= {"loops": "loops"}


def verdict(figures: dict[str, Any], cache: str, yardstick: str) -> tuple[str, str]:
    """The outcome, and one line that says it."""
    count, measures = figures["conversations"], figures["measures"]
    sample = f"{counted(figures['requests'], 'request')} in {counted(count, 'conversation')}"
    sample += f" with prompts of {span(figures)}" if "from_tokens" in figures else ""
    too_few = f"Too few requests to tell whether {cache} is worse than {yardstick}"
    if count < TO_FAIL:
        return UNDECIDED, f"{too_few}: {sample} tested the cache, and a pass takes {TO_PASS} conversations."
    ours, theirs = (measures["kl"]["caches"][name]["mean"] for name in (cache, yardstick))
    excess, margin = measures["kl"]["difference"], max(MARGIN * theirs, LEAST_MARGIN)
    said = f"its KL is {ours:#.2g} against {theirs:#.2g}"
    faults = [said] if excess["low"] > 0 and excess["high"] > margin else []
    for name, fault in _OUTCOMES.items():
        if name in measures and (measures[name]["difference"]["low"] or 0) > 0:
            rates = measures[name]["caches"]
            faults.append(f"it {fault} in {rates[cache]['mean']:.0%} against {rates[yardstick]['mean']:.0%}")
    if faults:
        return WORSE, f"{cache} is worse than {yardstick} on {sample}: {'; '.join(faults)}."
    if count < TO_PASS:
        return UNDECIDED, f"{too_few}: on {sample} {said}, and a pass takes {TO_PASS} conversations."
    if excess["high"] > margin:
        return UNDECIDED, f"{too_few}: on {sample} {said}, but may be up to {theirs + excess['high']:#.2g}."
    return PASSED, f"{cache} is no worse than {yardstick} on {sample}: {said}."


def span(group: dict[str, Any]) -> str:
    start, end = group["from_tokens"], length_label(group["below_tokens"])
    return f"{length_label(start)} to {end}" if start else f"under {end}"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"
