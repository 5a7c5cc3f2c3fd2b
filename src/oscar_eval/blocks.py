"""A report is a list of blocks. This prints them, or makes one HTML page that loads nothing and runs nothing."""

import base64
import textwrap
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any, Literal

from rich import box, console, table

Table = Sequence[Sequence[str]]  # the header comes first; a cell's second line is its interval
# A folded table and a plot's SVG come with a label. Each of some columns is a label, a text, and a marked end of it.
Block = tuple[Literal["heading", "subheading", "verdict", "advice", "text", "table", "folded", "plot", "columns"], Any]

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 68rem; margin: 2rem auto;
  padding: 0 1rem }
h1 { font-size: 1.6rem; overflow-wrap: anywhere } h2 { font-size: 1.2rem; margin-top: 2.2rem }
h3 { font-size: 1rem; margin: 2rem 0 0; overflow-wrap: anywhere } h3 + p { margin-top: 0 } .table { margin: 1rem 0 }
img { width: 100%; max-width: 56rem } .table { overflow-x: auto } summary { cursor: pointer; padding: .2rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: .3rem .7rem; text-align: right; border-bottom: 1px solid #d8dee4; vertical-align: top }
td { white-space: nowrap } th:first-child, td:first-child { text-align: left; padding-left: 0 }
.columns { display: flex; flex-wrap: wrap; gap: 1rem; margin-bottom: 1rem } .columns div { flex: 1 1 16rem }
pre { font-size: 13px; white-space: pre-wrap; overflow-wrap: anywhere; max-height: 22rem; overflow-y: auto;
  margin: .2rem 0; padding: .6rem; background: #f3f5f7 } mark { background: #ffe9a8 } p { overflow-wrap: anywhere }
small { color: #59636e } .gate { padding: .6rem 1rem; background: #f3f5f7; font-weight: 600 }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def show(blocks: Iterable[Block]) -> None:
    """What is folded, drawn or set in columns is for the page alone."""
    for kind, content in blocks:
        if kind == "table":
            shown = table.Table(*content[0], box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            for row in content[1:]:
                shown.add_row(*row)
            # A figure that was cut short to fit would mislead, so lines keep their length on a narrow terminal.
            console.Console(markup=False, emoji=False, highlight=False, width=1000).print(shown)
        elif kind in ("verdict", "advice"):  # one line each, for grep
            print(content)
        elif kind in ("heading", "text"):
            print(f"\n{content}:" if kind == "heading" else textwrap.fill(content, 100))


def html(title: str, blocks: Iterable[Block]) -> str:
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head><body><h1>{escape(title)}</h1>",
        *(_block(*block) for block in blocks),
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _block(kind: str, content: Any) -> str:
    if kind == "plot":
        source = f"data:image/svg+xml;base64,{base64.b64encode(content[1]).decode()}"
        return f'<img alt="{escape(content[0])}" src="{source}">'
    if kind == "folded":
        return f"<details><summary>{escape(content[0])}</summary>{_table(content[1])}</details>"
    if kind == "table":
        return _table(content)
    if kind == "columns":
        column = "<div><small>{}</small><pre>\n{}<mark>{}</mark></pre></div>"  # a browser drops that first line break
        return f'<div class="columns">{"".join(column.format(*map(escape, parts)) for parts in content)}</div>'
    forms = {"heading": "<h2>{}</h2>", "subheading": "<h3>{}</h3>", "verdict": '<p class="gate">{}</p>'}
    return forms.get(kind, "<p>{}</p>").format(escape(content))


def _table(table: Table) -> str:
    def cell(text: str, tag: str = "td") -> str:
        figure, _, interval = escape(text).partition("\n")
        return f"<{tag}>{figure}{f'<br><small>{interval}</small>' * bool(interval)}</{tag}>"

    header = "".join(cell(text, "th") for text in table[0])
    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in table[1:])
    return f'<div class="table"><table><tr>{header}</tr>{rows}</table></div>'
