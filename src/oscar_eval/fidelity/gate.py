"""Whether a report stays within the limits of `--max-kl` and `--max-recall-loss`."""

from oscar_eval.fidelity.measure import Report


def gate(report: Report, max_kl: float | None, max_recall_loss: float | None) -> tuple[bool | None, list[str]]:
    """The outcome, and a sentence for each limit. `max_kl` covers whole sequences, and the text at each length."""
    named = report.labelled()
    lengths = [(f"{label}, {found.context:,} tokens", found) for label, result in named for found in result.lengths]
    kls = [(found.kl, f"{label}, {where}") for label, result in named for where, found in result.distances.items()]
    kls += [(found.text_kl.value, name) for name, found in lengths]
    losses = [(0 - found.recall_change.points.value, name) for name, found in lengths]
    limits = (max_kl, kls, "highest mean KL", ""), (max_recall_loss, losses, "largest loss of recall", " points")
    outcomes, verdicts = [], []
    for limit, figures, what, unit in limits:
        if limit is not None:
            worst, name = max(figures)
            outcomes.append(worst <= limit)
            outcome, relation = ("Passed", "within") if outcomes[-1] else ("Failed", "above")
            verdicts.append(f"{outcome}: the {what} is {worst:.4g}{unit} ({name}), {relation} the limit of {limit:g}.")
    return all(outcomes) if outcomes else None, verdicts
