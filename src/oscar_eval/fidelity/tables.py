"""A report's tables, as plain strings. A cell's second line is its 95% interval."""

from collections.abc import Iterator

from oscar_eval.fidelity.figures import Estimate
from oscar_eval.fidelity.lengths import AtLength, RecallChange
from oscar_eval.fidelity.measure import Report, Result
from oscar_kv.printing import printable

Table = list[list[str]]  # the first row is the header

_COLUMNS = ["Context", "Method", "Text KL", "Tool-call KL"]


def summary(report: Report) -> Table:
    """The interval of the perplexity is that of its change."""
    table = [["Method", "", "Mean KL", "99th percentile", "Same top token", "Perplexity"]]
    for label, result in report.labelled():
        for where, found in result.distances.items():
            low, high = found.perplexity_ratio_interval
            change = Estimate(found.perplexity_ratio - 1, (low - 1, high - 1))
            table.append(
                [
                    f"{label}\n{result.bits_per_element:.3f} bits" if where == "near" else "",
                    where,
                    _cell(Estimate(found.kl, found.kl_interval), ".4f"),
                    _cell(Estimate(found.kl_p99, found.kl_p99_interval), ".3f"),
                    _cell(Estimate(found.top_token_agreement, found.top_token_agreement_interval), ".1%"),
                    f"{found.perplexity:.2f}, {_cell(change, '+.1%')}",
                ]
            )
    return table


def by_text(report: Report) -> Table:
    texts = list(report.results[0].distances["near"].kl_by_text)
    table = [["KL near / far" if report.far_offset else "KL", *map(printable, texts)]]
    for label, result in report.labelled():
        cells = (" / ".join(f"{found.kl_by_text[text]:.4f}" for found in result.distances.values()) for text in texts)
        table.append([label, *cells])
    return table


def by_layer(result: Result) -> Table:
    def cell(error: float, calibrated: float | None) -> str:
        return f"{error:.4f}" + ("" if calibrated is None else f" ({calibrated:.4f})")

    return [["Layer", "Bits", "Keys (in calibration)", "Values (in calibration)", "Attention output"]] + [
        [
            str(layer.layer),
            f"{layer.key_bits:g}, {layer.value_bits:g}",
            cell(layer.key_error, layer.calibrated_key_error),
            cell(layer.value_error, layer.calibrated_value_error),
            f"{layer.attention_error:.4f}",
        ]
        for layer in result.layers
    ]


def by_length(report: Report) -> Table:
    """The intervals of recall and loss are those of the change from the exact cache."""
    table = [[*_COLUMNS, "Recall", "Change, points", "Loss an answer"]]
    for context, methods in _lengths(report):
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


def differences(report: Report) -> Table:
    return [[*_COLUMNS, "Answers", "Recall, points", "Loss an answer"]] + [
        [
            context,
            label,
            _cell(difference.text_kl, "+.4f"),
            _cell(difference.tool_call_kl, "+.4f"),
            _moves(difference.recall),
            _cell(difference.recall.points, "+.1f"),
            _cell(difference.answer_loss, "+.2f"),
        ]
        for context, methods in _lengths(report)
        for label, found in methods
        if (difference := found.against_first)
    ]


def examples(report: Report, *, brief: bool = False) -> Table:
    """`brief` keeps one of each probe at the longest length. `repr` shows white space and spells out control codes."""
    table = [["Context", "Method", "In", "After", "Exact", "Packed"]]
    for context, methods in list(_lengths(report))[-1 if brief else 0 :]:
        for label, found in methods:
            worst = {example.probe: example for example in reversed(found.examples)}
            table += [
                [context, label, example.probe, repr(example.before[-48:]), repr(example.exact), repr(example.packed)]
                for example in found.examples
                if not brief or example is worst[example.probe]
            ]
    return table


def _lengths(report: Report) -> Iterator[tuple[str, list[tuple[str, AtLength]]]]:
    for found in zip(*(result.lengths for result in report.results), strict=True):
        yield f"{found[0].context:,}", list(zip((label for label, _ in report.labelled()), found, strict=True))


def _cell(estimate: Estimate, form: str) -> str:
    interval = estimate.interval
    return f"{estimate.value:{form}}" + (f"\n[{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "")


def _moves(change: RecallChange) -> str:
    return f"{change.lost} lost, {change.gained} gained"
