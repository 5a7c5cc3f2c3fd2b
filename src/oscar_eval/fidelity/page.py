"""The report as one HTML page."""

from collections.abc import Sequence

from oscar_eval.blocks import Block, html
from oscar_eval.fidelity import plots
from oscar_eval.fidelity.measure import Report
from oscar_eval.fidelity.outline import outline
from oscar_kv.printing import printable


def page(report: Report, verdicts: Sequence[str] = ()) -> str:
    blocks: list[Block] = [("verdict", verdict) for verdict in verdicts]
    for kind, content in outline(report, brief=False):
        blocks.append((kind, (content, plots.svg(content, report)) if kind == "plot" else content))
    if report.lengths_left_out:
        blocks.append(("text", report.lengths_left_out))
    return html(f"Fidelity of {printable(report.model)}", blocks)
