"""The report on a terminal."""

import textwrap

from rich import box
from rich.console import Console
from rich.table import Table

from oscar_eval.fidelity.measure import Report
from oscar_eval.fidelity.outline import outline
from oscar_kv.printing import printable


def show(report: Report) -> None:
    print(printable(report.model))
    for kind, content in outline(report, brief=True):
        if kind == "table":
            table = Table(*content[0], box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for row in content[1:]:
                table.add_row(*row)
            # A figure that was cut short to fit would mislead, so lines keep their length on a narrow terminal.
            Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
        elif kind != "plot":
            print(f"\n{content}:" if kind == "heading" else textwrap.fill(content, 100))
