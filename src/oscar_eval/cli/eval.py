"""`oscar-kv eval`: the paper's benchmarks, and a user's own prompts."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from oscar_eval.cli import engines
from oscar_eval.cli.exits import interruptible
from oscar_eval.tasks.matching import RULES
from oscar_eval.tasks.options import BF16, Options, plain_name, token_limits
from oscar_kv.cli.options import BitsOption, JsonOption, ProfileOption, RecentOption, SinkOption, WindowBitsOption
from oscar_kv.errors import OscarError
from oscar_kv.files import user_path
from oscar_kv.methods import ALL
from oscar_kv.printing import say

_GRADING = ("tasks", "model", "data", "match", "lcb_version", "lcb_dates", "allow_unsandboxed")
_SAMPLING, _TASKS = "Sampling", "For single tasks"


def register(app: typer.Typer) -> None:
    app.command("eval")(evaluate)


def _option(text: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, metavar=metavar)


def evaluate(
    tasks: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="TASK",
            help="gpqa, humaneval, livecodebench, aime25, math500, niah, lookups, or prompts (your own).",
        ),
    ] = None,
    model: Annotated[str | None, _option("A Hugging Face id or a folder; with --base-url, the served name.")] = None,
    method: Annotated[
        list[str] | None,
        _option(f"Repeat it: {', '.join((BF16, *ALL))} (the first two).", None, "M"),
    ] = None,
    profile: ProfileOption = None,
    bits: BitsOption = None,
    seeds: Annotated[int, _option("Replies to each problem; for niah and lookups, new texts.")] = Options.seeds,
    data: Annotated[
        list[str] | None,
        _option("Your prompts, or a file in place of Hugging Face's; with several tasks, TASK=FILE.", None, "FILE"),
    ] = None,
    limit: Annotated[int | None, _option("Only the first problems of each task.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The run's folder (one in ./oscar-eval).")
    ] = None,
    show: Annotated[Path | None, _option("Print the report of a saved run, and run nothing.", None, "DIR")] = None,
    no_grade: Annotated[
        bool, typer.Option("--no-grade", help="Only collect the replies to data sets, for --grade on another machine.")
    ] = False,
    grade: Annotated[Path | None, _option("Grade a saved run. It needs the data, and no model.", None, "DIR")] = None,
    as_json: JsonOption = False,
    max_tokens: Annotated[
        list[str] | None,
        _option("Of a reply (32768; niah 128; lookups 192; prompts 1024). Repeat it as TASK=N.", _SAMPLING, "N"),
    ] = None,
    temperature: Annotated[float | None, _option("0 is greedy (1; niah, lookups and prompts 0).", _SAMPLING)] = None,
    top_p: Annotated[float, _option("1 for no limit.", _SAMPLING)] = Options.top_p,
    top_k: Annotated[int, _option("0 for no limit.", _SAMPLING)] = Options.top_k,
    sink: SinkOption = Options.sink,
    recent: RecentOption = Options.recent,
    window_bits: WindowBitsOption = None,
    engine: engines.Engine = "auto",
    sglang_args: engines.SglangArgs = "",
    vllm_args: engines.VllmArgs = "",
    dtype: engines.Dtype = None,
    device: engines.Device = None,
    base_url: Annotated[str | None, engines.option("A running OpenAI-compatible server.", "URL")] = None,
    tokenizer: Annotated[str | None, engines.option("With --base-url: the served model's id or folder.")] = None,
    concurrency: Annotated[
        int | None, engines.option("Requests at once (1024; with --base-url 32), or the batch size (16).")
    ] = None,
    retries: engines.Retries = Options.retries,
    timeout: engines.Timeout = Options.timeout,
    allow_unsandboxed: Annotated[
        bool,
        typer.Option(
            "--allow-unsandboxed", help="Run model-written code even where there is no sandbox.", rich_help_panel=_TASKS
        ),
    ] = False,
    lengths: Annotated[
        str | None, _option("Such as 4K,32K (niah: 4K to 128K; lookups: from 32K; within the context).", _TASKS)
    ] = None,
    depths: Annotated[str | None, _option("niah: percentages (0,25,50,75,100).", _TASKS)] = None,
    needles: Annotated[str | None, _option("niah: of single,multikey,multivalue,multiquery (all).", _TASKS)] = None,
    kinds: Annotated[str | None, _option("lookups: of entries,json,code,tools (all).", _TASKS)] = None,
    lcb_version: Annotated[str | None, _option("livecodebench: v6 (the default), v4_v6, release_v6.", _TASKS)] = None,
    lcb_dates: Annotated[str | None, _option("livecodebench: contests FROM:TO, as 2025-02-01.", _TASKS)] = None,
    match: Annotated[
        str | None, _option(f"prompts: when a reply is right: {', '.join(RULES)} (the first).", _TASKS, "RULE")
    ] = None,
) -> None:
    """Run the paper's benchmarks or your prompts on a model, with each cache. The same command resumes a run."""
    given = {name: value for name, value in locals().items() if name in Options.__dataclass_fields__}
    from oscar_eval.tasks.folder import Run
    from oscar_eval.tasks.reports import text, write_reports
    from oscar_eval.tasks.reports.summary import summarize
    from oscar_eval.tasks.run import grade_saved, run_benchmarks
    from oscar_eval.tasks.suites import TASKS
    from oscar_eval.tasks.suites.base import DatasetTask

    summary: dict[str, Any] = {}

    def report(run: Run) -> None:
        summary.update(summarize(run))
        if as_json:
            print(json.dumps(summary, indent=1))
        else:
            text.show(summary)
        if show is None:
            say(f"Wrote {', '.join(map(str, write_reports(summary, run.path)))}")

    if show is not None:
        if tasks or model or grade:
            raise OscarError("--show runs nothing, so it takes no task, no --model and no --grade. Leave them out.")
        return report(Run.read(user_path(show)))
    given |= token_limits(max_tokens or []) | {
        "tasks": tuple(map(plain_name, tasks or ())),
        "methods": tuple(name.lower() for name in method or ()),
        "data": tuple(data or ()),
        "match": match and match.lower(),
    }
    if grade is not None:
        saved = Run.read(user_path(grade))
        ready = tuple(name for name in saved.tasks if name in TASKS and issubclass(TASKS[name], DatasetTask))
        if not ready or set(given["tasks"]) - set(ready):
            raise OscarError(f"The tasks to grade in {grade} are: {', '.join(ready) or 'none'}. Name no other.")
        given.update(tasks=given["tasks"] or ready, model=saved.settings["model"])
        options = Options(**given)
        options.refuse_unless(False, "runs that ask a model", *(name for name in given if name not in _GRADING))
        with interruptible():
            grade_saved(options, saved.path, report)
    elif not tasks or not model:
        raise OscarError("Name at least one task and a model, as in `oscar-kv eval math500 --model Qwen/Qwen3-8B`.")
    else:
        with interruptible():
            run_benchmarks(Options(**given), report)
    if any(row["replied"] < row["planned"] for row in summary["results"]):
        raise OscarError("The run is partial. Repeat its command for the missing replies; the rest is kept.")
