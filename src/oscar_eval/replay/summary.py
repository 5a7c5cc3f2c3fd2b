"""A replay's results as JSON values, from which every form of the report is made."""

from typing import Any

from oscar_eval.replay import comparison
from oscar_eval.replay.answers import NOISE, Answer
from oscar_eval.replay.folder import Folder
from oscar_eval.replay.log import Log
from oscar_eval.replay.requests import Logged
from oscar_eval.replay.verdict import UNDECIDED, WORSE, counted, verdict
from oscar_eval.tasks.options import BF16

REPORT_VERSION = 1
_PROMPT_END, _REPLY = 1500, 20_000  # characters that a report quotes


def compare(
    folder: Folder, requests: list[Logged], cache: str, yardstick: str, with_text: bool = False
) -> dict[str, Any]:
    """Only all of the `requests` can pass a cache: those that fail on it may be the very ones that it harms."""
    caches = list(dict.fromkeys((NOISE, yardstick, cache)))
    windows = folder.caches.get(cache, {}).get("server", {}).get("window size") or folder.settings
    exact = int(float(windows["sink"]) + float(windows["recent"]))
    cases, inside = comparison.read_cases(folder, requests, caches, exact)
    overall, missing = comparison.figures(cases, cache, yardstick), len(requests) - len(cases) - inside
    lengths = comparison.by_length(cases, cache, yardstick)
    outcome, line = verdict(overall, cache, yardstick)
    by_length = [verdict(group, cache, yardstick) for group in lengths]
    if outcome != WORSE:  # many short chats would hide a cache that fails the few long ones
        outcome, line = next((own for own in reversed(by_length) if own[0] == WORSE), (outcome, line))
    if missing:
        outcome, line = UNDECIDED, f"No verdict on {cache}: answers to {counted(missing, 'request')} are missing."
    return {
        "cache": cache,
        "yardstick": yardstick,
        "outcome": outcome,
        "verdict": line,
        "missing": missing,
        "exact_tokens": exact,
        "inside_windows": inside,
        "reference_cut_off": sum(case.reference_cut_off for case in cases),
        "overall": overall,
        "by_length": [group | {"is_worse": own[0] == WORSE} for group, own in zip(lengths, by_length, strict=True)],
        "worst": [_example(folder, case, with_text) for case in comparison.worst(cases, cache, yardstick)],
    }


def summarize(
    folder: Folder, log: Log, failures: dict[str, str], comparisons: list[dict[str, Any]], with_text: bool
) -> dict[str, Any]:
    """`failures` has a cause for each place. Causes and the names of fields may quote the log, so they are text."""
    return {
        "version": REPORT_VERSION,
        "settings": folder.settings,
        "caches": {name: _described(folder, name) for name in folder.caches},
        "log": {
            "requests": len(log.requests),
            "repeats": log.repeats,
            "is_cut": log.is_cut,
            "skipped": log.skipped if with_text else dict.fromkeys(log.skipped),
            "failed": failures if with_text else dict.fromkeys(failures),
            "fields_not_sent": sorted(log.unused) if with_text else None,
        },
        "comparisons": comparisons,
        "search": {},
    }


def _described(folder: Folder, cache: str) -> dict[str, Any]:
    """Of a running server, only whether its metrics show this project's cache. A profile has those metrics' digest."""
    if "server" in (settings := folder.caches[cache]):
        return {"shows_oscar_kv": bool(settings["server"]["window size"])}
    if not (profile := folder.profile_path(cache)).exists():
        return settings
    from oscar_kv.profile import load_profile

    return settings | {"profile_digest": load_profile(profile).digest}


def _example(folder: Folder, case: comparison.Case, with_text: bool) -> dict[str, Any]:
    request = case.request
    caches = {
        name: {
            measure: case.value(name, measure) for measure in ("kl", "first_difference", *comparison.RATES, "tokens")
        }
        for name in case.changes
    }
    example = {"where": request.where, "prompt_tokens": case.prompt_tokens, "caches": caches}
    if not with_text:
        return example
    turns = [f"{message['role']}: {message['content']}" for message in request.body.get("messages", ())[-3:]]
    prompt = "\n\n".join(turns) or str(request.body["prompt"])
    replies = {name: _shown(folder.read(name, request)) for name in (BF16, *case.changes)}
    return example | {"prompt_end": "…" * (len(prompt) > _PROMPT_END) + prompt[-_PROMPT_END:], "replies": replies}


def _shown(answer: Answer) -> str:
    text = "\n".join([answer.text, *(f"{name}({arguments})" for name, arguments in answer.calls)]).strip()
    return text[:_REPLY] + " …" * (answer.cut_off or len(text) > _REPLY)
