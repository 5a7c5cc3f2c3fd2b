"""`oscar-kv replay`: whether a cache is safe for the requests in a log."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from oscar_eval.cli import engines
from oscar_eval.cli.exits import GATE_FAILED, GATE_UNDECIDED, interruptible
from oscar_eval.tasks.options import Options
from oscar_kv import defaults
from oscar_kv.cli.options import (
    BitsOption,
    JsonOption,
    ModelArgument,
    ProfileOption,
    RecentOption,
    SinkOption,
    WindowBitsOption,
)
from oscar_kv.errors import OscarError
from oscar_kv.files import write_atomically
from oscar_kv.methods import ALL
from oscar_kv.printing import printable, say


def register(app: typer.Typer) -> None:
    app.command()(replay)


def replay(
    model: ModelArgument,
    requests: Annotated[
        Path, typer.Option(metavar="FILE", help="OpenAI chat or completion requests, a Batch API file, or ShareGPT.")
    ],
    method: Annotated[
        list[str] | None,
        typer.Option(metavar="M", help=f"The cache to judge ({defaults.METHOD}); repeat it: {', '.join(ALL)}."),
    ] = None,
    profile: ProfileOption = None,
    bits: BitsOption = None,
    no_worse_than: Annotated[
        str | None,
        typer.Option(
            metavar="M",
            help="The yardstick (fp8), or bf16 for its own noise. "
            "Exit with status 3 if a cache is worse, and with 4 if there are too few requests to tell.",
        ),
    ] = None,
    search: Annotated[
        bool, typer.Option("--search", help="If it is worse, calibrate on a share of the log with more and more bits.")
    ] = False,
    limit: Annotated[int | None, typer.Option(help="Only the first requests.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Of a reply, if its request allows more (1024).")] = None,
    skip_bad_lines: Annotated[
        bool, typer.Option("--skip-bad-lines", help="Name and leave out requests that cannot be read or served.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="The run's folder (one in ./oscar-replay).")
    ] = None,
    no_text: Annotated[bool, typer.Option("--no-text", help="Quote no prompt or reply in the reports.")] = False,
    as_json: JsonOption = False,
    sink: SinkOption = Options.sink,
    recent: RecentOption = Options.recent,
    window_bits: WindowBitsOption = None,
    engine: engines.Engine = "auto",
    sglang_args: engines.SglangArgs = "",
    vllm_args: engines.VllmArgs = "",
    dtype: engines.Dtype = None,
    device: engines.Device = None,
    base_url: Annotated[
        list[str] | None,
        engines.option("A running vLLM or SGLang that serves MODEL. Repeat it: bf16, fp8, and yours.", "NAME=URL"),
    ] = None,
    concurrency: Annotated[int | None, engines.option("Conversations at once, or the batch size (16).")] = None,
    retries: engines.Retries = Options.retries,
    timeout: engines.Timeout = Options.timeout,
) -> None:
    """Tell from a log of requests whether a cache changes replies more than FP8 does. The same command resumes."""
    given = {name: value for name, value in locals().items() if name in Options.__dataclass_fields__}
    from oscar_eval import blocks
    from oscar_eval.replay import run
    from oscar_eval.replay.outline import outline, verdicts
    from oscar_eval.replay.plan import make_plan
    from oscar_eval.replay.verdict import UNDECIDED, WORSE

    comparisons: list[dict[str, Any]] = []

    def report(summary: dict[str, Any], folder: Path) -> None:
        comparisons.extend(summary["comparisons"])
        page = blocks.html(f"Replay of {printable(model)}", [*verdicts(summary), *outline(summary, brief=False)])
        write_atomically(folder / "report.html", page)
        write_atomically(folder / "report.json", text := json.dumps(summary, indent=1) + "\n")
        if as_json:
            print(text, end="")
            for found in comparisons:
                say(found["verdict"])
        else:
            blocks.show([*outline(summary, brief=True), ("heading", "Verdict"), *verdicts(summary)])
        say(f"Wrote {folder / 'report.html'} and {folder / 'report.json'}")

    given.update(tasks=(), methods=tuple(name.lower() for name in method or ()), data=(str(requests),), base_url=None)
    options = Options(**given)
    with interruptible():
        run.replay(make_plan(options, base_url or [], no_worse_than, search, skip_bad_lines, not no_text), report)
    if not comparisons or any(found["missing"] for found in comparisons):
        raise OscarError(
            "Some requests failed, as named above. Repeat the command for them; the rest is kept. "
            "--skip-bad-lines leaves out those that BF16's server refuses."
        )
    for outcome, status in ((WORSE, GATE_FAILED), (UNDECIDED, GATE_UNDECIDED)):
        if no_worse_than and any(found["outcome"] == outcome for found in comparisons):
            raise typer.Exit(status)
