"""`oscar-kv check`: what the packed cache costs on a model and a text."""

import dataclasses
import importlib.util
import json
import math
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oscar_kv.cli import options
from oscar_kv.errors import OscarError
from oscar_kv.files import require_writable, write_atomically
from oscar_kv.printing import printable

if TYPE_CHECKING:
    from oscar_kv.evaluation.fidelity.measure import Report

_GATE_FAILED = 3  # 1 is an error and 2 a wrong command line


def register(app: typer.Typer) -> None:
    app.command()(check)


def check(
    model: options.ModelArgument,
    text: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Text to score; repeat for several. Default: built-in prose, code and maths."
        ),
    ] = None,
    profile: Annotated[
        list[str] | None,
        typer.Option(metavar="P", help="A profile's file, the original's folder, or 'zoo'; repeat to compare."),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(metavar="M", help="refined, paper, naive, quarot, saw-int4 or turboquant; repeat to compare."),
    ] = None,
    context: Annotated[int | None, typer.Option(min=1, metavar="N", help="Tokens of a sequence (2,048).")] = None,
    sequences: Annotated[
        int | None, typer.Option(min=1, max=1000, metavar="N", help="The most sequences of each text (3 in all).")
    ] = None,
    far: Annotated[bool, typer.Option(help="Also measure at positions past 100,000.")] = True,
    sink: options.SinkOption = 64,
    recent: options.RecentOption = 256,
    device: options.DeviceOption = "auto",
    dtype: options.DtypeOption = "auto",
    attention: options.AttentionOption = "auto",
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write one page with plots.")] = None,
    max_kl: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="Exit with status 3 if any mean KL is above X.")
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure how far the packed cache moves a model's predictions from those of its 16-bit cache."""
    if max_kl is not None and not math.isfinite(max_kl):
        raise OscarError("--max-kl must be finite. Give a number such as 0.05.")
    if report is not None:
        report = require_writable(report, inputs=[*(text or ()), *map(Path, profile or ())])
        if importlib.util.find_spec("matplotlib") is None:
            raise OscarError("The report's plots need matplotlib. Run `pip install matplotlib`.")

    from oscar_kv.attention import Windows
    from oscar_kv.engines.transformers.cache import require_path
    from oscar_kv.evaluation.fidelity.candidates import candidates, requests
    from oscar_kv.evaluation.fidelity.measure import measure
    from oscar_kv.evaluation.fidelity.passages import read_passages
    from oscar_kv.models import explained, load_config, load_model, load_tokenizer

    # Whatever can be refused without the weights is refused before they load.
    windows = Windows(sink, recent)
    require_path(attention)
    chosen, config = requests(model, profile or (), method or ()), load_config(model)
    passages = read_passages(text or (), load_tokenizer(model), config, windows, context=context, count=sequences)
    loaded = load_model(model, dtype=dtype, device=device)
    with explained(model):
        found = measure(loaded[0], passages, candidates(model, chosen, loaded), windows, far=far, attention=attention)

    passed, verdict = (None, None) if max_kl is None else _gate(found, max_kl)
    if as_json:
        print(json.dumps(dataclasses.asdict(found) | {"max_kl": max_kl, "passed": passed}, indent=2))
    else:
        _show(found)
    if report is not None:
        from oscar_kv.evaluation.fidelity.page import page

        write_atomically(report, page(found, verdict))
        print(f"Wrote {printable(str(report))}", file=sys.stderr)
    if verdict:
        print(verdict, file=sys.stderr)
    if passed is False:
        raise typer.Exit(_GATE_FAILED)


def _gate(found: "Report", limit: float) -> tuple[bool, str]:
    from oscar_kv.evaluation.fidelity.tables import labels

    worst, name = max(
        (figures.kl, f"{label}, {where}")
        for label, result in zip(labels(found), found.results, strict=True)
        for where, figures in result.distances.items()
    )
    outcome, relation = ("Passed", "within") if worst <= limit else ("Failed", "above")
    return worst <= limit, f"{outcome}: the highest mean KL is {worst:.4g} ({name}), {relation} the limit of {limit:g}."


def _show(found: "Report") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from oscar_kv.evaluation.fidelity import tables

    # A figure that was cut short to fit would mislead, so lines keep their length on a narrow terminal.
    console, labels = Console(markup=False, emoji=False, highlight=False, width=1000), tables.labels(found)
    print(printable(found.model), textwrap.fill(tables.conditions(found), 100), sep="\n")
    for header, *rows in (tables.summary(found), tables.by_text(found)):
        table = Table(*header, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*row)
        console.print(table)
    print("Layers with the largest error of attention's output (--json and --report have every layer):")
    for label, result in zip(labels, found.results, strict=True):
        worst = sorted(result.layers, key=lambda layer: -layer.attention_error)[:4]
        print(f"  {label}:", ", ".join(f"{layer.layer} ({layer.attention_error:.4f})" for layer in worst))
