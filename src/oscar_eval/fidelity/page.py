"""The report as one HTML page that loads nothing and runs nothing."""

import base64
from collections.abc import Sequence
from html import escape

from oscar_eval.fidelity import length_tables, plots, tables
from oscar_eval.fidelity.measure import Report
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
        f"<p>{escape(tables.conditions(report))}</p>",
        *(_sequences(report) if report.scored_tokens else ()),
        *(_lengths(report) if report.results[0].lengths else ()),
        f"<p>{escape(report.lengths_left_out)}</p>" if report.lengths_left_out else "",
        "</body></html>\n",
    ]
    return "\n".join(parts)


def _sequences(report: Report) -> list[str]:
    labels = tables.labels(report)
    sizes = ", ".join(
        f"{label} {result.bits_per_element_with_windows:.2f}"
        for label, result in zip(labels, report.results, strict=True)
    )
    return [
        _table(tables.summary(report)),
        "<p>KL measures how far the next token's probabilities move; 0 means not at all. Bits are those of packed "
        f"history, scales included. With the exact windows, at {report.context:,} tokens, the caches held: "
        f"{escape(sizes)}. The windows' share falls as the context grows.</p>",
        "<h2>KL against bits</h2>",
        _image(plots.kl_against_bits(report), "Mean KL against bits an element"),
        "<h2>KL of each text</h2>",
        _table(tables.by_text(report)),
        "<h2>Error of each layer</h2>",
        "<p>Each layer by itself, on the exact model's activations. The error of keys is no ranking of methods: "
        "<code>refined</code> gives up the directions that queries ignore. An error far above calibration's means that "
        "the profile does not suit this model or text.</p>",
        _image(plots.errors_by_layer(report), "Relative error of keys, values and attention output in each layer"),
        *(
            f"<details><summary>{escape(label)}</summary>{_table(tables.by_layer(result))}</details>"
            for label, result in zip(labels, report.results, strict=True)
        ),
    ]


def _lengths(report: Report) -> list[str]:
    parts = [
        "<h2>KL and recall by length</h2>",
        f"<p>{escape(length_tables.conditions(report))}</p>",
        _table(length_tables.summary(report)),
        f"<p>{escape(length_tables.MEANING)}</p>",
        _image(plots.against_length(report), "Text KL, tool-call KL and recall against the context's length"),
    ]
    titled = {
        length_tables.differences_title(report): length_tables.differences(report),
        "Top tokens that changed": length_tables.examples(report),
    }
    return parts + [f"<h2>{escape(title)}</h2>{_table(table)}" for title, table in titled.items() if len(table) > 1]


def _table(table: tables.Table) -> str:
    def cell(text: str) -> str:
        figure, _, interval = escape(text).partition("\n")
        return f"<td>{figure}<br><small>{interval}</small></td>" if interval else f"<td>{figure}</td>"

    header = "".join(f"<th>{escape(text)}</th>" for text in table[0])
    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in table[1:])
    return f'<div class="table"><table><tr>{header}</tr>{rows}</table></div>'


def _image(svg: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
