"""The words and tables of a report's figures by length, as plain strings."""

from collections.abc import Iterator

from oscar_eval.fidelity.lengths import AtLength
from oscar_eval.fidelity.measure import Report
from oscar_eval.fidelity.paired import Estimate, RecallChange
from oscar_eval.fidelity.tables import Table, labels

MEANING = (
    "KL is how far the next token's probabilities move from the exact cache's; 0 means not at all. Recall counts "
    "planted nine-digit numbers whose every token is the top choice, so a lost fact is a wrong answer that the exact "
    "cache gave right. The loss of an answer is minus the log of its probability, and moves before recall does. A "
    "difference whose interval holds 0 may be chance."
)
_COLUMNS = ["Context", "Method", "Text KL", "Tool-call KL"]


def conditions(report: Report) -> str:
    filler = " The built-in text repeats as filler; the scored text is no repeat." if report.filler_repeats else ""
    return (
        "By length: each cache holds a long text with facts planted outside the exact windows. It then continues the "
        "text, repeats the facts and copies them into tool calls. The prefix's hidden states are exact, so errors do "
        f"not pile up along it as they can in a server.{filler}"
    )


def summary(report: Report) -> Table:
    """Each cell's second line is its interval; those of recall and loss are for the change from the exact cache."""
    table = [[*_COLUMNS, "Recall", "Change, points", "Loss an answer"]]
    for context, methods in _by_length(report):
        any_one = methods[0][1]
        recall, loss = f"{any_one.exact_recalled} of {any_one.facts}", f"{any_one.exact_answer_loss:.2f}"
        table.append([context, "exact", "", "", recall, "", loss])
        for (label, found), result in zip(methods, report.results, strict=True):
            table.append(
                [
                    "",
                    f"{label}\n{result.bits_per_element:.3f} bits",
                    _cell(found.text_kl, ".4f"),
                    _cell(found.tool_call_kl, ".4f"),
                    f"{found.recalled} of {found.facts}\n{_moves(found.recall_change)}",
                    _cell(found.recall_change.points, "+.1f"),
                    f"{found.answer_loss:.2f}, {_cell(found.answer_loss_change, '+.2f')}",
                ]
            )
    return table


def differences_title(report: Report) -> str:
    return f"Each method less {labels(report)[0]}, on the same tokens and facts"


def differences(report: Report) -> Table:
    return [[*_COLUMNS, "Facts", "Recall, points", "Loss an answer"]] + [
        [
            context,
            label,
            _cell(difference.text_kl, "+.4f"),
            _cell(difference.tool_call_kl, "+.4f"),
            _moves(difference.recall),
            _cell(difference.recall.points, "+.1f"),
            _cell(difference.answer_loss, "+.2f"),
        ]
        for context, methods in _by_length(report)
        for label, found in methods
        if (difference := found.against_first)
    ]


def examples(report: Report, *, brief: bool = False) -> Table:
    """`brief` keeps one of each probe at the longest length. `repr` shows white space and spells out control codes."""
    table = [["Context", "Method", "In", "After", "Exact", "Packed"]]
    for context, methods in list(_by_length(report))[-1 if brief else 0 :]:
        for label, found in methods:
            worst = {example.probe: example for example in reversed(found.examples)}
            table += [
                [context, label, example.probe, repr(example.before[-48:]), repr(example.exact), repr(example.packed)]
                for example in found.examples
                if not brief or example is worst[example.probe]
            ]
    return table


def _by_length(report: Report) -> Iterator[tuple[str, list[tuple[str, AtLength]]]]:
    for found in zip(*(result.lengths for result in report.results), strict=True):
        yield f"{found[0].context:,}", list(zip(labels(report), found, strict=True))


def _cell(estimate: Estimate, form: str) -> str:
    interval = estimate.interval
    return f"{estimate.value:{form}}" + (f"\n[{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "")


def _moves(change: RecallChange) -> str:
    return f"{change.lost} lost, {change.gained} gained"
