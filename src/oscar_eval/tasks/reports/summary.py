"""A run's figures as JSON values. Scores and shares are percentages."""

import dataclasses
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from oscar_eval.statistics import Estimate, average, clustered, difference, score
from oscar_eval.tasks.folder import Key, Run
from oscar_eval.tasks.matching import RULES
from oscar_eval.tasks.options import BF16
from oscar_eval.tasks.reports import paper
from oscar_eval.tasks.runners.base import Reply
from oscar_eval.tasks.suites import TASKS, LiveCodeBench, Lookups, Niah, Prompts
from oscar_eval.tasks.suites.base import QUESTION_TOKENS
from oscar_eval.tasks.suites.livecodebench import NEAR_MISS, TOLERANCE
from oscar_kv.methods import ALL, traits

FORMAT_VERSION = 1
ALL_TASKS = "all"
_NAMED = 10  # problems in a note
_Row = dict[str, Any]


def summarize(run: Run) -> dict[str, Any]:
    order = {method: rank for rank, method in enumerate((BF16, *ALL))}
    methods = sorted(run.methods, key=lambda method: order.get(method, len(order)))
    rows = [_row(run, task, method) for task in run.tasks for method in methods if (task, method) in run.seeds]
    means = [mean for method in methods if (mean := _mean(run, method, rows))]
    speed = [row for task in (*run.tasks, ALL_TASKS) for method in methods if (row := _speed(run, task, method))]
    return {
        "version": FORMAT_VERSION,
        "complete": all(row["graded"] == row["planned"] for row in rows),
        "settings": run.settings,
        "tasks": {
            name: {"source": task["source"], **task["settings"], **task.get("grading", {})}
            for name, task in run.tasks.items()
        },
        "methods": {method: run.methods[method] for method in methods},
        "results": [_as_json(row) for row in rows],
        "means": [_as_json(row) for row in means],
        "needles": [cell for method in methods for cell in _needles(run, method)],
        "lookups": [_as_json(row) for row in _lookups(run, methods)],
        "speed": speed,
        "notes": list(_notes(run, rows)),
    }


def _scores(run: Run, task: str, method: str) -> dict[Key, float]:
    return {key: result.verdict.score for key, result in run.planned(task, method).items() if result.verdict}


def _replies(run: Run, task: str, method: str) -> list[Reply]:
    return [result.reply for result in run.planned(task, method).values() if result.reply]


def _grouped(scores: Mapping[Key, float], by: Callable[[Key], Any]) -> dict[Any, list[float]]:
    groups = defaultdict(list)
    for key, value in scores.items():
        groups[by(key)].append(value)
    return groups


def _gaps(run: Run, task: str, method: str) -> dict[Key, float]:
    """The paired differences from bf16."""
    scores, base = _scores(run, task, method), {} if method == BF16 else _scores(run, task, BF16)
    return {key: value - base[twin] for key, value in scores.items() if (twin := key._replace(method=BF16)) in base}


def _estimate(estimator: Callable[[Sequence[float]], Estimate], values: Mapping[Key, float]) -> Estimate | None:
    """A problem's seeds are one sample. Where a seed draws a new text, though, each is a problem of its own."""
    if not values:
        return None
    if (task := next(iter(values)).task) == Lookups.name:
        strata = defaultdict(list)  # by length and kind
        for (prefix, _), cluster in _grouped(values, lambda key: (key.problem.rpartition("/")[0], key.seed)).items():
            strata[prefix.rpartition("/")[0]].append(cluster)
        return clustered(estimator, list(strata.values()))
    groups = _grouped(values, lambda key: key if task == Niah.name else key.problem)
    return estimator([statistics.fmean(group) for group in groups.values()])


def _row(run: Run, task: str, method: str) -> _Row:
    results, replies = run.planned(task, method).values(), _replies(run, task, method)
    scores, gaps = _scores(run, task, method), _gaps(run, task, method)
    has_windows = run.methods[method].get("exact_windows", traits(method).windows)
    changes = {problem: sum(values) for problem, values in _grouped(gaps, lambda key: key.problem).items()}
    by_seed = _grouped(scores, lambda key: key.seed)
    counted = [reply for reply in replies if reply.prompt_tokens is not None and reply.reply_tokens is not None]
    # LiveCodeBench's first grader did not look for these.
    near_misses = sum(result.verdict.detail.endswith(NEAR_MISS) for result in results if result.verdict)
    return {
        "task": task,
        "method": method,
        "problems": len(run.tasks[task]["problems"]),
        "seeds": run.seeds[task, method],
        "planned": len(results),
        "replied": len(replies),
        "graded": len(scores),
        "failed": sum(result.failure is not None for result in results),
        "empty": sum(result.empty for result in results),
        "near_misses": near_misses if task == LiveCodeBench.name and run.grader(task) != 1 else None,
        "score": _estimate(score, scores),
        "score_by_seed": {str(seed): 100 * statistics.fmean(values) for seed, values in by_seed.items()},
        "difference": _estimate(difference, gaps),
        "pairs": len(gaps),
        "worse": [problem for problem, change in changes.items() if change < 0],
        "better": [problem for problem, change in changes.items() if change > 0],
        "cut_off": _share([reply.cut_off for reply in replies]),
        "inside_windows": _share([has_windows and _is_inside_windows(run, reply) for reply in counted]),
        "reply_tokens": statistics.fmean(reply.reply_tokens or 0 for reply in counted) if counted else None,
        "paper": paper.published(run.settings["model"], method, task),
    }


def _is_inside_windows(run: Run, reply: Reply) -> bool:
    """Whether no token was quantized. A reply's last token never enters the cache."""
    cached = (reply.prompt_tokens or 0) + (reply.reply_tokens or 0) - 1
    return bool(cached <= run.settings["sink"] + run.settings["recent"])


def _share(flags: list[bool]) -> float | None:
    return 100 * statistics.fmean(flags) if flags else None


def _mean(run: Run, method: str, rows: list[_Row]) -> _Row | None:
    """The method's mean over the paper's five tasks, if all have a score."""
    own = [row for row in rows if row["method"] == method and row["task"] in paper.PROBLEMS and row["score"]]
    if len(own) < len(paper.PROBLEMS):
        return None
    gaps = [row["difference"] for row in own]
    return {
        "task": paper.MEAN,
        "method": method,
        **{count: sum(row[count] for row in own) for count in ("planned", "graded")},
        "score": average([row["score"] for row in own]),
        "difference": average(gaps) if all(gaps) else None,
        "paper": paper.published(run.settings["model"], method, paper.MEAN),
    }


def _as_json(row: _Row) -> _Row:
    def percent(estimate: Estimate) -> dict[str, float | None]:
        return {name: value and round(100 * value, 6) for name, value in dataclasses.asdict(estimate).items()}

    return {name: percent(value) if isinstance(value, Estimate) else value for name, value in row.items()}


def _lookups(run: Run, methods: list[str]) -> Iterator[_Row]:
    """A row for each length, kind and method. The kind "all" pools a length's kinds."""
    figures = {m: (_scores(run, Lookups.name, m), _gaps(run, Lookups.name, m)) for m in methods}
    cells = dict.fromkeys(tuple(key.problem.split("/")[:2]) for scores, _ in figures.values() for key in scores)
    for length in sorted({length for length, _ in cells}, key=int):
        for kind, method in itertools.product(["all", *(kind for at, kind in cells if at == length)], methods):
            start = f"{length}/" if kind == "all" else f"{length}/{kind}/"
            scores, gaps = ({k: v for k, v in part.items() if k.problem.startswith(start)} for part in figures[method])
            if scores:
                yield {
                    **{"length": int(length), "kind": kind, "method": method, "graded": len(scores)},
                    **{"score": _estimate(score, scores), "difference": _estimate(difference, gaps)},
                    **{"lost": sum(gap < 0 for gap in gaps.values()), "gained": sum(gap > 0 for gap in gaps.values())},
                }


def _speed(run: Run, task: str, method: str) -> _Row | None:
    """Generated tokens over the time in which any request was open, which leaves out the pause before a resume."""
    replies = [reply for name in run.tasks if task in (name, ALL_TASKS) for reply in _replies(run, name, method)]
    spans = [
        (r.asked_at, r.answered_at, r.reply_tokens) for r in replies if r.asked_at and r.answered_at and r.reply_tokens
    ]
    seconds, until = 0.0, -math.inf
    for start, end, _ in sorted(spans):
        seconds += max(0.0, end - max(start, until))
        until = max(until, end)
    if not seconds:
        return None
    tokens = sum(count for _, _, count in spans)
    figures = {"replies": len(spans), "tokens": tokens, "seconds": seconds, "tokens_per_second": tokens / seconds}
    return {"task": task, "method": method, **figures}


def _needles(run: Run, method: str) -> Iterator[_Row]:
    cells = _grouped(_scores(run, Niah.name, method), lambda key: tuple(map(int, key.problem.split("/")[:2])))
    for (length, depth), values in sorted(cells.items()):
        mean = 100 * statistics.fmean(values)
        yield {"method": method, "length": length, "depth": depth, "samples": len(values), "score": mean}


def _notes(run: Run, rows: list[_Row]) -> Iterator[str]:
    planned, replied, graded, failed = (sum(row[n] for row in rows) for n in ("planned", "replied", "graded", "failed"))
    if graded < replied == planned:
        yield f"PARTIAL RUN: {replied - graded:,} replies await grading by `oscar-kv eval --grade DIR --data ...`."
    elif graded < planned:
        yield (
            f"PARTIAL RUN: {graded:,} of {planned:,} replies are graded (failed requests: {failed:,}). "
            "Scores cover the graded replies only; the rest count as neither right nor wrong."
        )
    if widths := [f"{own['window_bits']} ({name})" for name, own in run.methods.items() if "window_bits" in own]:
        yield f"Bits of the sink and the recent window: {', '.join(widths)}."
    windows = run.settings["sink"] + run.settings["recent"]
    for task in run.tasks:
        own = [row for row in rows if row["task"] == task and row["graded"]]
        quantized = [row for row in own if row["method"] != BF16]
        if exact := [row for row in quantized if row["inside_windows"] == 100]:
            yield (
                f"{task}: every reply of {_names(exact)} stayed inside the {windows} exact tokens, "
                "so that score does not test the cache."
            )
        if partly := [row for row in quantized if 10 <= (row["inside_windows"] or 0) < 100]:
            yield (
                f"{task}: {_names(partly, 'inside_windows')} of the replies stayed inside the {windows} exact tokens; "
                "that part of the score does not test the cache."
            )
        if unknown := [row for row in quantized if row["inside_windows"] is None]:
            yield f"{task}: the server gave no token counts for {_names(unknown)}; the cache may be untested."
        if short := [row for row in own if row["cut_off"] >= 10]:
            yield f"{task}: {_names(short, 'cut_off')} of the replies were cut off by --max-tokens or the context."
        if empty := sum(row["empty"] for row in own):
            yield f"{task}: replies in which the model stopped without a word count as wrong ({empty:,})."
        retrieves = task in TASKS and TASKS[task].retrieval
        if retrieves and (unsure := [row for row in quantized if not _read_the_cache(run, task, row["method"])]):
            yield (
                f"{task}: the server did not report a prefix hit for every prompt of {_names(unsure)}. Without one, "
                "the question may see its answer in an exact prefill; the reply's later tokens still read the cache."
            )
        if task == Lookups.name:
            yield f"{task}: standard errors and intervals treat the questions on one prefix as a cluster."
        if task == Prompts.name:
            yield from _prompt_notes(run, quantized)
        if near := [f"{row['near_misses']:,} ({row['method']})" for row in own if row["near_misses"]]:
            yield (
                f"{task}: near misses, which pass every test if decimals may be off by {TOLERANCE:g}: "
                f"{', '.join(near)}. They count as wrong, as in the benchmark's own grader."
            )
        if task == LiveCodeBench.name and any(row["paper"] for row in own):
            yield paper.UNKNOWN_SUBSET
        settings = run.settings | run.tasks[task]["settings"]
        if any(row["paper"] for row in own) and (changes := paper.departures(task, settings)):
            yield f"{task}: not comparable with the paper's figure, as this run has {', '.join(changes)}."
    if any(row["paper"] for row in rows):
        yield "The column Paper is as published (arXiv 2605.17757). Every other figure was measured in this run."


def _prompt_notes(run: Run, rows: list[_Row]) -> Iterator[str]:
    for rule in run.tasks[Prompts.name]["grading"]["match"]:
        yield f"{Prompts.name}: by the rule {rule}, a reply is right if {RULES[rule].meaning}."
    for row, change in itertools.product(rows, ("worse", "better")):
        if ids := row[change]:
            named = ", ".join(problem[:40] for problem in ids[:_NAMED]) + (", …" if len(ids) > _NAMED else "")
            yield f"{Prompts.name}: {row['method']} does {change} than {BF16} on {len(ids):,} (ids: {named})."


def _names(rows: list[_Row], share: str | None = None) -> str:
    return ", ".join(f"{row[share]:.0f}% ({row['method']})" if share else row["method"] for row in rows)


def _read_the_cache(run: Run, task: str, method: str) -> bool:
    """Whether each prompt was a prefix hit up to its question, so that the answer was read from the cache."""
    replies, margin = _replies(run, task, method), QUESTION_TOKENS + run.settings["recent"]
    return all(reply.prompt_tokens and reply.prompt_tokens - (reply.cached_tokens or 0) <= margin for reply in replies)
