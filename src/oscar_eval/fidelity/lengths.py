"""One method's KL and recall at one context length, from its predictions on the probes."""

import collections
import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_eval.fidelity.figures import Estimate, mean
from oscar_eval.fidelity.haystack import Probe, Probes
from oscar_eval.fidelity.lookups import Entries
from oscar_eval.fidelity.probing import Predictions
from oscar_eval.statistics import clustered, difference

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
    """This method's figure less another cache's, on the same tokens and questions."""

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
    facts: int  # look-ups
    kinds: list[str]  # of look-ups, as far as they fit the context
    recalled: int  # answers whose every token is the top choice
    exact_recalled: int
    recall_change: RecallChange  # from the exact cache
    answer_loss: float  # nats an answer
    exact_answer_loss: float
    answer_loss_change: Estimate
    against_first: Difference | None  # None for the first method itself
    examples: list[Example]


def at_length(
    probes: Probes, lookups: Sequence[Entries], exact: ByProbe, own: ByProbe, first: ByProbe | None, tokenizer: Any
) -> AtLength:
    text, calls = probes.all
    questions = [probe for entries in lookups for probe in entries.questions]

    def right(predictions: ByProbe) -> Tensor:
        return torch.stack([_is_right(probe, predictions).all() for probe in questions])

    def losses(predictions: ByProbe) -> Tensor:
        return torch.stack([predictions[probe].loss.sum() for probe in questions])

    def loss_change(other: ByProbe) -> Estimate:
        return mean(_by_prefix(lookups, losses(own) - losses(other)))

    against_first = None
    if first is not None:
        against_first = Difference(
            mean((own[text].kl - first[text].kl).split(_BLOCK)),
            mean(_by_target(calls, own[calls].kl - first[calls].kl)),
            recall_change(lookups, right(first), right(own)),
            loss_change(first),
        )
    # An answer's token is shown only where the exact cache had it right.
    forgotten = {
        probe: (own[probe].loss - exact[probe].loss).masked_fill(~_is_right(probe, exact), -torch.inf)
        for probe in questions
    }
    harms = {"fact": forgotten, "tool call": {calls: own[calls].kl}, "text": {text: own[text].kl}}
    return AtLength(
        probes.context,
        len(text.scored),
        mean(own[text].kl.split(_BLOCK), 0),
        len(calls.targets),
        mean(_by_target(calls, own[calls].kl), 0),
        len(questions),
        list(dict.fromkeys(entries.kind for entries in lookups)),
        int(right(own).sum()),
        int(right(exact).sum()),
        recall_change(lookups, right(exact), right(own)),
        float(losses(own).mean()),
        float(losses(exact).mean()),
        loss_change(exact),
        against_first,
        [example for name, harm in harms.items() for example in _examples(name, harm, exact, own, tokenizer)],
    )


def recall_change(lookups: Sequence[Entries], before: Tensor, after: Tensor) -> RecallChange:
    """The paired difference of two caches' masks [questions] of right answers. As in `eval`, a prefix is a cluster."""
    changes, strata = after.int() - before.int(), collections.defaultdict(list)
    for entries, cluster in zip(lookups, _by_prefix(lookups, changes), strict=True):
        strata[entries.kind].append(cluster.tolist())
    found = clustered(difference, list(strata.values()))
    points = Estimate(100 * found.mean, (100 * found.low, 100 * found.high))
    return RecallChange(int((changes < 0).sum()), int((changes > 0).sum()), points)


def _is_right(probe: Probe, predictions: ByProbe) -> Tensor:
    return predictions[probe].top == torch.tensor(probe.ids)[probe.scored]


def _by_prefix(lookups: Sequence[Entries], values: Tensor) -> Sequence[Tensor]:
    return values.split([len(entries.questions) for entries in lookups])


def _by_target(probe: Probe, values: Tensor) -> Sequence[Tensor]:
    return values.split([len(target) for target in probe.targets])


def _examples(
    name: str, harms: Mapping[Probe, Tensor], exact: ByProbe, own: ByProbe, tokenizer: Any
) -> Iterator[Example]:
    """Of the probes' scored tokens where the top choices differ, those with the largest harm."""
    changed = [
        (float(harm[index]), probe, index)
        for probe, harm in harms.items()
        for index in ((exact[probe].top != own[probe].top) & harm.isfinite()).nonzero()[:, 0].tolist()
    ]
    for _, probe, index in heapq.nlargest(_EXAMPLES, changed, key=lambda found: found[0]):
        before = probe.ids[: probe.scored[index]][-_SHOWN:]
        parts = before, [int(exact[probe].top[index])], [int(own[probe].top[index])]
        yield Example(name, *(tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in parts))
