"""The summary as headings, paragraphs and tables, for the terminal and for the page alike."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from oscar_eval.blocks import Block, Table
from oscar_eval.replay.answers import NOISE, first_difference
from oscar_eval.replay.comparison import RATES
from oscar_eval.replay.verdict import PASSED, UNDECIDED, WORSE, counted, span
from oscar_eval.tasks.options import BF16, flag
from oscar_kv import defaults
from oscar_kv.methods import traits
from oscar_kv.printing import printable

_LABELS = {
    "kl": "KL, nats a token",
    "differs": "Reply differs",
    "other_tool": "Other tool",
    "other_call": "Other tool or arguments",
    "invalid_json": "JSON no longer valid",
    "other_json": "JSON not equal",
    "loops": "Ends in a loop",
    "tokens": "Reply's tokens",
}
_LEGEND = (
    f"Each cache's greedy replies are compared with BF16's. {NOISE} is BF16 in other batches: the noise that you "
    "already have. KL is how far the next token's probabilities move along BF16's reply, as far as the 20 likeliest "
    "tokens show it. Brackets are 95% intervals over conversations; the difference is paired."
)
_LISTED = 10  # skipped and failed requests on a terminal
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # control and direction codes


def outline(summary: dict[str, Any], *, brief: bool) -> Iterator[Block]:
    """`brief` leaves out the worst requests, and by length all but KL."""
    yield "text", _LEGEND
    yield from (("text", printable(note)) for note in _log_notes(summary["log"], _LISTED if brief else None))
    for found in summary["comparisons"]:
        yield "heading", f"{found['cache']} against {found['yardstick']}"
        yield "text", " ".join(_notes(found, summary["caches"].get(found["cache"], {})))
        if found["overall"]["requests"]:
            yield "table", _figures(found["overall"], found)
            yield "table", _lengths(found, () if brief else ("differs", "other_call", "other_json"))
            for group in found["by_length"]:
                yield "folded", (f"All measures for prompts of {span(group)}", _figures(group, found))
        if trials := summary["search"].get(found["cache"]):
            yield "heading", "Profiles calibrated on a share of the log, and judged on the rest"
            yield from (("text", trial["verdict"]) for trial in trials)
        if found["worst"] and not brief:
            yield "heading", f"The worst requests for {found['cache']}"
            for example in found["worst"]:
                yield from _example(example, found["cache"])
    if not brief:
        yield "heading", "Settings"
        for name, settings in (("run", summary["settings"]), *summary["caches"].items()):
            rows = [(key, printable(str(value))) for key, value in settings.items() if value not in (None, [])]
            if rows:
                yield "folded", (name, [("Setting", "Value"), *rows])


def verdicts(summary: dict[str, Any]) -> Iterator[Block]:
    """For each cache: the verdict, and what to do."""
    for found in summary["comparisons"]:
        yield "verdict", found["verdict"]
        trials = summary["search"].get(found["cache"])
        if found["missing"]:
            advice = "Repeat the command for the missing answers; the rest is kept."
        elif trials and trials[-1]["outcome"] == PASSED:
            least = trials[-1]
            advice = f"The least that passes has {least['bits']:g} bits. Serve with {_flags(summary, least)}"
        elif trials:
            is_open = any(trial["outcome"] == UNDECIDED for trial in trials)
            advice = "No profile that was tried passes. " + ("Replay a longer log." if is_open else "Keep your cache.")
        else:
            flags = found["profile"] and _flags(summary, found)
            can_search = summary["settings"]["engine"] != "base-url" and trials is None
            advice = {
                PASSED: "Try it on a small share of your traffic" + (f", with {flags}" if flags else "."),
                WORSE: "Calibrate on your traffic, or with more bits." + " --search tries both." * can_search,
                UNDECIDED: "Replay more conversations, with long prompts.",
            }[found["outcome"]]
        yield "advice", printable(advice)


def _flags(summary: dict[str, Any], found: dict[str, Any]) -> str:
    """Those of `oscar-kv serve` for the very cache that was judged."""
    own = summary["settings"] | summary["caches"][found["cache"]]
    bits = traits(found["cache"].partition("-")[0]).window_bits  # a trial's name begins with its method
    usual = {"sink": defaults.SINK, "recent": defaults.RECENT, "window_bits": bits}
    others = [f"{flag(name)} {own[name]}" for name, value in usual.items() if own.get(name, value) != value]
    return " ".join([f"--profile {shlex.quote(found['profile'])}", *others])


def _log_notes(log: dict[str, Any], most: int | None) -> Iterator[str]:
    notes = [f"Replayed {'the first ' * log['is_cut']}{counted(log['requests'], 'request')} of the log."]
    if log["repeats"]:
        notes.append(f"Copies of an earlier request, which count once: {log['repeats']:,}.")
    if log["fields_not_sent"]:
        notes.append(f"Fields that were not sent: {', '.join(log['fields_not_sent']):.500}.")
    yield " ".join(notes)
    for kind in ("skipped", "failed"):
        yield from (f"{kind.title()}: {cause or where}" for where, cause in list(log[kind].items())[:most])
        if most and len(log[kind]) > most:
            yield f"The page names {len(log[kind]) - most:,} more that {'were ' * (kind == 'skipped')}{kind}."


def _notes(found: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    overall = found["overall"]
    yield f"KL covers {counted(overall['scored_tokens'], 'token')} of {counted(overall['requests'], 'request')}."
    yield (
        f"Requests that never left the {found['exact_tokens']} exact tokens prove nothing, and are left out: "
        f"{found['inside_windows']:,}."
    )
    if "window_bits" in settings:
        yield f"The windows have {settings['window_bits']} bits."
    if found["reference_cut_off"]:
        yield f"Replies of BF16 that reached their limit or --max-tokens: {found['reference_cut_off']:,}."
    if settings.get("shows_oscar_kv") is False:
        yield "This server's metrics do not show oscar-kv's cache, so check that it is the one that you mean."


def _figures(group: dict[str, Any], found: dict[str, Any]) -> Table:
    firsts = group["median_first_difference"]
    rows = [["", "Requests", *firsts, f"{found['cache']} − {found['yardstick']}"]]
    for name, measure in group["measures"].items():
        rows.append([_LABELS[name], f"{measure['requests']:,}", *_cells(name, measure)])
        if name == "differs":
            rows.append(["First at token (median)", "", *(str(at or "–") for at in firsts.values()), ""])
    return rows


def _lengths(found: dict[str, Any], rates: tuple[str, ...]) -> Table:
    caches = found["overall"]["median_first_difference"]
    shown = [name for name in rates if name in found["overall"]["measures"]]
    rows = [["Prompt", "Requests", *(f"KL\n{name}" for name in caches), "KL\ndifference"]]
    rows[0] += [f"{_LABELS[name]}\ndifference" for name in shown]
    for group in found["by_length"]:
        measures = group["measures"]
        excess = [_cells(name, measures[name])[-1] if name in measures else "–" for name in shown]
        rows.append([span(group), f"{group['requests']:,}", *_cells("kl", measures["kl"]), *excess])
    return rows


def _cells(name: str, measure: dict[str, Any]) -> list[str]:
    def cell(estimate: dict[str, Any], sign: str) -> str:
        form = f"{{:{sign}z{'.1%' if name in RATES else '.4f' if name == 'kl' else '.1f'}}}".format
        bounds = "" if estimate["low"] is None else f"\n[{form(estimate['low'])}, {form(estimate['high'])}]"
        return form(estimate["mean"]) + bounds

    return [*(cell(estimate, "") for estimate in measure["caches"].values()), cell(measure["difference"], "+")]


def _example(example: dict[str, Any], cache: str) -> Iterator[Block]:
    own = example["caches"][cache]
    faults = "".join(f" {_LABELS[name]}." for name in RATES[1:] if own[name])
    start = (
        f"{example['prompt_tokens']:,} tokens of prompt. The reply differs from token {own['first_difference'] + 1}."
    )
    yield "subheading", printable(example["where"])
    yield "text", f"{start} KL {own['kl']:.4f}.{faults}"
    if "replies" in example:
        yield "columns", [("The end of the prompt", _visible(example["prompt_end"]), "")]
        replies = {name: _visible(text) for name, text in example["replies"].items()}
        cuts = {name: first_difference(text, replies[BF16]) for name, text in replies.items()}
        cuts[BF16] = cuts[cache]
        cuts = {name: len(replies[name]) if cut is None else cut for name, cut in cuts.items()}
        names = [name for name in replies if name != NOISE or len(replies) == 3]
        yield "columns", [(name, replies[name][: cuts[name]], replies[name][cuts[name] :]) for name in names]


def _visible(text: str) -> str:
    return _UNSEEN.sub(lambda code: ascii(code[0])[1:-1], text)
