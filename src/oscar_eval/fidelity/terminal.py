"""The report on a terminal."""

import textwrap

from rich import box
from rich.console import Console
from rich.table import Table

from oscar_eval.fidelity import length_tables, tables
from oscar_eval.fidelity.measure import Report
from oscar_kv.printing import printable


def show(report: Report) -> None:
    print(printable(report.model))
    _say(tables.conditions(report))
    if report.scored_tokens:
        _table(tables.summary(report))
        _table(tables.by_text(report))
        print("Layers with the largest error of attention's output (--json and --report have every layer):")
        for label, result in zip(tables.labels(report), report.results, strict=True):
            worst = sorted(result.layers, key=lambda layer: -layer.attention_error)[:4]
            print(f"  {label}:", ", ".join(f"{layer.layer} ({layer.attention_error:.4f})" for layer in worst))
    if report.results[0].lengths:
        print()
        _say(length_tables.conditions(report))
        _table(length_tables.summary(report))
        if len(report.results) > 1:
            _say(f"{length_tables.differences_title(report)}:")
            _table(length_tables.differences(report))
        if len(examples := length_tables.examples(report, brief=True)) > 1:
            _say("Top tokens that changed (--json and --report have more):")
            _table(examples)
        _say(length_tables.MEANING)


def _say(words: str) -> None:
    print(textwrap.fill(words, 100))


def _table(cells: tables.Table) -> None:
    table = Table(*cells[0], box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in cells[1:]:
        table.add_row(*row)
    # A figure that was cut short to fit would mislead, so lines keep their length on a narrow terminal.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
