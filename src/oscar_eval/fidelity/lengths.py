"""One method's KL and recall at one context length, from its predictions on the probes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_eval.fidelity.figures import Estimate, mean
from oscar_eval.fidelity.haystack import Probe, Probes
from oscar_eval.fidelity.probing import Predictions
from oscar_eval.statistics import difference

_BLOCK = 32  # neighbouring tokens of a text err together
_EXAMPLES = 2  # of each probe
_SHOWN = 12  # tokens before an example

ByProbe = Mapping[Probe, Predictions]


@dataclass(frozen=True)
class RecallChange:
    lost: int
    gained: int
    points: Estimate  # percentage points, negative for a loss


@dataclass(frozen=True)
class Difference:
    """This method's figure less another cache's, on the same tokens and facts."""

    text_kl: Estimate
    tool_call_kl: Estimate
    recall: RecallChange
    answer_loss: Estimate


@dataclass(frozen=True)
class Example:
    """After `before`, the two caches' top tokens differ."""

    probe: str  # "fact", "tool call" or "text"
    before: str
    exact: str
    packed: str


@dataclass(frozen=True)
class AtLength:
    context: int
    text_tokens: int
    text_kl: Estimate
    tool_calls: int
    tool_call_kl: Estimate
    facts: int
    recalled: int  # facts whose every token is the top choice
    exact_recalled: int
    recall_change: RecallChange  # from the exact cache
    answer_loss: float  # nats an answer
    exact_answer_loss: float
    answer_loss_change: Estimate
    against_first: Difference | None  # None for the first method itself
    examples: list[Example]


def at_length(probes: Probes, exact: ByProbe, own: ByProbe, first: ByProbe | None, tokenizer: Any) -> AtLength:
    text, facts, calls = probes.all
    answers = torch.tensor(facts.ids)[facts.scored]

    def right(predictions: ByProbe) -> Tensor:
        return torch.stack([answer.all() for answer in _by_target(facts, predictions[facts].top == answers)])

    def losses(predictions: ByProbe) -> Tensor:
        return torch.stack([answer.sum() for answer in _by_target(facts, predictions[facts].loss)])

    def loss_change(other: ByProbe) -> Estimate:
        return mean((losses(own) - losses(other)).split(1))

    against_first = None
    if first is not None:
        against_first = Difference(
            mean((own[text].kl - first[text].kl).split(_BLOCK)),
            mean(_by_target(calls, own[calls].kl - first[calls].kl)),
            recall_change(right(first), right(own)),
            loss_change(first),
        )
    # A fact's token is shown only where the exact cache had it right.
    forgotten = (own[facts].loss - exact[facts].loss).masked_fill(exact[facts].top != answers, -torch.inf)
    harms = ("fact", facts, forgotten), ("tool call", calls, own[calls].kl), ("text", text, own[text].kl)
    return AtLength(
        probes.context,
        len(text.scored),
        mean(own[text].kl.split(_BLOCK), 0),
        len(calls.targets),
        mean(_by_target(calls, own[calls].kl), 0),
        len(facts.targets),
        int(right(own).sum()),
        int(right(exact).sum()),
        recall_change(right(exact), right(own)),
        float(losses(own).mean()),
        float(losses(exact).mean()),
        loss_change(exact),
        against_first,
        [
            example
            for name, probe, harm in harms
            for example in _examples(name, probe, harm, exact[probe].top, own[probe].top, tokenizer)
        ],
    )


def recall_change(before: Tensor, after: Tensor) -> RecallChange:
    """The paired difference of two caches' masks [facts] of right answers."""
    changes = (after.int() - before.int()).tolist()
    found = difference(changes)
    points = Estimate(100 * sum(changes) / len(changes), (100 * found.low, 100 * found.high))
    return RecallChange(changes.count(-1), changes.count(1), points)


def _by_target(probe: Probe, values: Tensor) -> Sequence[Tensor]:
    return values.split([len(target) for target in probe.targets])


def _examples(
    name: str, probe: Probe, harm: Tensor, exact: Tensor, packed: Tensor, tokenizer: Any
) -> Iterator[Example]:
    """Of the scored tokens [n] where the top choices differ, those with the largest `harm` [n]."""
    harm, scored = harm.masked_fill(exact == packed, -torch.inf), probe.scored
    for index in harm.argsort(descending=True, stable=True)[:_EXAMPLES].tolist():
        if harm[index].isfinite():
            before = probe.ids[max(0, scored[index] - _SHOWN) : scored[index]]
            parts = before, [int(exact[index])], [int(packed[index])]
            yield Example(name, *(tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in parts))
