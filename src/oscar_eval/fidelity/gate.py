"""Whether a report stays within the limits of `--max-kl` and `--max-recall-loss`."""

import enum
import math

from oscar_eval.fidelity.lengths import AtLength
from oscar_eval.fidelity.measure import Report

_MOST_QUESTIONS = 4000


class Outcome(enum.IntEnum):
    """From best to worst."""

    PASSED = enum.auto()
    UNDECIDED = enum.auto()
    FAILED = enum.auto()


def questions_for(limit: float) -> int:
    """So many that the interval reaches about 0.6 of the limit each way, if two caches differ on 8% of the answers."""
    return math.ceil(min(_MOST_QUESTIONS, 8000 / min(max(limit, 1), 100) ** 2))


def gate(report: Report, max_kl: float | None, max_recall_loss: float | None) -> tuple[Outcome | None, list[str]]:
    """The outcome, and a sentence for each limit. `max_kl` covers whole sequences, and the text at each length."""
    named = report.labelled()
    lengths = [(f"{label}, {found.context:,} tokens", found) for label, result in named for found in result.lengths]
    verdicts = []
    if max_kl is not None:
        kls = [(found.kl, f"{label}, {where}") for label, result in named for where, found in result.distances.items()]
        worst, name = max(kls + [(found.text_kl.value, name) for name, found in lengths])
        outcome, relation = (Outcome.PASSED, "within") if worst <= max_kl else (Outcome.FAILED, "above")
        verdicts.append((outcome, f"the highest mean KL is {worst:.4g} ({name}), {relation} the limit of {max_kl:g}."))
    if max_recall_loss is not None:
        outcome, _, words = max(_recall(name, found, max_recall_loss) for name, found in lengths)
        verdicts.append((outcome, words))
    sentences = [f"{outcome.name.title()}: {words}" for outcome, words in verdicts]
    return max((outcome for outcome, _ in verdicts), default=None), sentences


def _recall(name: str, found: AtLength, limit: float) -> tuple[Outcome, float, str]:
    """The outcome, the loss and the reason. Only a loss whose whole interval lies on one side of the limit decides."""
    change = found.recall_change.points
    assert change.interval is not None
    loss, most, least = (0 - points for points in (change.value, *change.interval))
    words = f"the loss of recall is {loss:.1f} points [{least:.1f}, {most:.1f}] ({name})"
    if least > limit:
        return Outcome.FAILED, loss, f"{words}, above the limit of {limit:g}."
    if 100 * found.exact_recalled / found.facts <= limit < 100:
        right = f"the exact cache answers only {found.exact_recalled:,} of {found.facts:,} questions ({name})"
        return Outcome.UNDECIDED, loss, f"{right}, so no cache could fail. Use a shorter --context."
    if most > limit:
        few = f"{found.facts:,} questions are too few to tell that from the limit of {limit:g}"
        return Outcome.UNDECIDED, loss, f"{words}, and {few}. Raise --questions."
    return Outcome.PASSED, loss, f"{words} at worst, within the limit of {limit:g}."
