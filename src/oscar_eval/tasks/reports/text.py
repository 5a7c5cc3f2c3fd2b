"""The summary as text. Names and messages that came from users or servers stay text in each form."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from oscar_kv.printing import printable

_LEGEND = (
    "Score: percent, with its standard error over problems. vs bf16: the difference on the same problems and seeds, "
    "with its 95% interval. Exact: replies that never left the exact windows."
)
_SPEED = (
    "Seconds: from a task's first request to its last reply, without start-up, grading and pauses. "
    "Tasks of one command share a server, so their times overlap."
)
_NONE = "–"


def length_label(tokens: int) -> str:
    return str(tokens) if tokens % 1024 else f"{tokens // 1024}K"


def show(summary: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a file has no edge at which to fold a table
    console.print(Text(printable(_title(summary)), "bold"))
    for header, *rows in _tables(summary):
        # A task is a heading above its methods, and not a column, so that the table fits 80 characters.
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(header[1:]):
            table.add_column(Text(name), justify="right" if index else "left", overflow="fold")
        for task, group in itertools.groupby(rows, lambda row: row[0]):
            table.add_row(Text(printable(task), "bold"))
            for _, method, *figures in group:
                table.add_row(Text(f"  {printable(method)}"), *map(Text, figures))
        console.print(Padding(table, (1, 0, 0, 0), expand=False))
    console.print()
    for line in (_legend(summary), *summary["notes"]):
        console.print(Text(printable(line)), soft_wrap=True)


def markdown(summary: dict[str, Any], has_heat_map: bool) -> str:
    blocks = [f"# {_escaped(_title(summary))}"]
    for header, *rows in _tables(summary):
        rule = ["---"] * 2 + ["---:"] * (len(header) - 2)
        lines = [map(_escaped, header), rule, *(map(_escaped, row) for row in rows)]
        blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    if has_heat_map:
        blocks.append("![Needles found, by length and depth](niah.png)")
    blocks += [_legend(summary), "\n".join(f"- {_escaped(note)}" for note in summary["notes"]), "## Settings"]
    parts = [("run", summary["settings"]), *summary["tasks"].items(), *summary["methods"].items()]
    blocks.append("\n".join(f"- {_escaped(f'{name}: {_listed(values)}')}" for name, values in parts if values))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _legend(summary: dict[str, Any]) -> str:
    return f"{_LEGEND} {_SPEED}" if summary["speed"] else _LEGEND


def _listed(settings: dict[str, Any]) -> str:
    given = {
        name: " ".join(value) if isinstance(value, list) else value
        for name, value in settings.items()
        if name != "server"
    }
    return "; ".join(f"{name.replace('_', ' ')} {value}" for name, value in given.items() if value not in (None, ""))


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~$!])", r"\\\1", printable(text))


def _title(summary: dict[str, Any]) -> str:
    settings = summary["settings"]
    return f"{settings['model']} ({settings['engine']}){'' if summary['complete'] else ': PARTIAL RUN'}"


def _tables(summary: dict[str, Any]) -> Iterator[list[list[str]]]:
    """Each is its header, then its rows."""
    rows = summary["results"] + summary["means"]
    table = [["Task", "Method", "Score", "vs bf16", "Graded", "Cut off", "Exact", "Paper"], *map(_cells, rows)]
    yield table if any(row["paper"] is not None for row in rows) else [line[:-1] for line in table]
    if cells := summary["needles"]:
        lengths, methods = sorted({cell["length"] for cell in cells}), dict.fromkeys(cell["method"] for cell in cells)
        table = [["Task", "Method", *map(length_label, lengths)]]
        for method in methods:
            groups = [[cell for cell in cells if (cell["method"], cell["length"]) == (method, n)] for n in lengths]
            table.append(["niah", method, *map(_pooled, groups)])
        yield table
    if rows := summary["lookups"]:
        table = [["Task", "Method", "Score", "vs bf16", "Graded", "Lost, gained"]]
        for row in rows:
            changes = f"{row['lost']}, {row['gained']}" if row["difference"] else _NONE
            part = f"lookups {length_label(row['length'])} {row['kind']}"
            table.append([part, row["method"], *_estimates(row), str(row["graded"]), changes])
        yield table
    if rows := summary["speed"]:
        forms = {"replies": ",", "tokens": ",", "seconds": ",.1f", "tokens_per_second": ",.0f"}
        yield [["Task", "Method", "Replies", "Tokens", "Seconds", "Tokens a second"]] + [
            [row["task"], row["method"], *(format(row[name], form) for name, form in forms.items())]
            for row in rows
            if row["task"] in summary["tasks"] or len(summary["tasks"]) > 1
        ]


def _pooled(cells: list[dict[str, Any]]) -> str:
    count = sum(cell["samples"] for cell in cells)
    return f"{sum(cell['score'] * cell['samples'] for cell in cells) / count:.1f} (n={count})" if count else _NONE


def _shown(value: Any, form: str) -> str:
    return _NONE if value is None else form.format(value)


def _estimates(row: dict[str, Any]) -> list[str]:
    score = row["score"] or {}
    error = "" if score.get("standard_error") is None else f" ± {score['standard_error']:.1f}"
    difference = _shown(row["difference"], "{0[mean]:+.1f} [{0[low]:+.1f}, {0[high]:+.1f}]")
    return [_shown(score.get("mean"), "{:.1f}") + error, difference]


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["task"],
        row["method"],
        *_estimates(row),
        f"{row['graded']}/{row['planned']}",
        _shown(row.get("cut_off"), "{:.0f}%"),
        _shown(row.get("inside_windows"), "{:.0f}%"),
        _shown(row["paper"], "{:.2f}"),
    ]
