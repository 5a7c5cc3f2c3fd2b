"""The report as one HTML page that loads nothing and runs nothing."""

import base64
from collections.abc import Sequence
from html import escape
from typing import Any

from oscar_eval.fidelity import plots, tables
from oscar_eval.fidelity.measure import Report
from oscar_eval.fidelity.outline import outline
from oscar_kv.printing import printable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 68rem; margin: 2rem auto;
  padding: 0 1rem }
h1 { font-size: 1.6rem; overflow-wrap: anywhere } h2 { font-size: 1.2rem; margin-top: 2.2rem }
img { width: 100%; max-width: 56rem } .table { overflow-x: auto } summary { cursor: pointer; padding: .2rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: .3rem .7rem; text-align: right; border-bottom: 1px solid #d8dee4; vertical-align: top }
td { white-space: nowrap } th:first-child, td:first-child { text-align: left; padding-left: 0 }
small { color: #59636e } .gate { padding: .6rem 1rem; background: #f3f5f7; font-weight: 600 }
"""


def page(report: Report, verdicts: Sequence[str] = ()) -> str:
    title = escape(f"Fidelity of {printable(report.model)}")
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>",
        *(f'<p class="gate">{escape(verdict)}</p>' for verdict in verdicts),
        *(_block(report, *block) for block in outline(report, brief=False)),
        f"<p>{escape(report.lengths_left_out)}</p>" if report.lengths_left_out else "",
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _block(report: Report, kind: str, content: Any) -> str:
    if kind == "plot":
        source = f"data:image/svg+xml;base64,{base64.b64encode(plots.svg(content, report)).decode()}"
        return f'<img alt="{content}" src="{source}">'
    if kind == "folded":
        return f"<details><summary>{escape(content[0])}</summary>{_table(content[1])}</details>"
    if kind == "table":
        return _table(content)
    return f"<h2>{escape(content)}</h2>" if kind == "heading" else f"<p>{escape(content)}</p>"


def _table(table: tables.Table) -> str:
    def cell(text: str) -> str:
        figure, _, interval = escape(text).partition("\n")
        return f"<td>{figure}<br><small>{interval}</small></td>" if interval else f"<td>{figure}</td>"

    header = "".join(f"<th>{escape(text)}</th>" for text in table[0])
    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in table[1:])
    return f'<div class="table"><table><tr>{header}</tr>{rows}</table></div>'
