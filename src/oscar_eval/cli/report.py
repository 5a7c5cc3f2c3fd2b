"""How every `bench` command prints: its result as JSON, or its rows as a table."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

Columns = Mapping[str, str]  # for each heading, a format string over a row's fields


def report(
    result: Any, as_json: bool, title: str, columns: Columns, rows: Iterable[Any], notes: Iterable[str] = ()
) -> None:
    """`result` and each of `rows` are JSON values or dataclasses. A cell whose field is None stays empty."""
    if as_json:
        return print(json.dumps(result, indent=2, default=dataclasses.asdict))
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, justify="right") for name in columns), title=title, box=None)
    for row in rows:
        fields = row if isinstance(row, dict) else vars(row)
        empty = [f"{{{name}:" for name, value in fields.items() if value is None]
        table.add_row(
            *("" if any(name in cell for name in empty) else cell.format(**fields) for cell in columns.values())
        )
    Console(markup=False, highlight=False, width=140).print(table, *notes, sep="\n")
