"""Means and paired differences with 95% intervals, for samples too small to bootstrap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from oscar_eval.fidelity.figures import Interval

_Z = 1.96
_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # by degrees of freedom; beyond these a series is within 1%


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # None for a sample of one


@dataclass(frozen=True)
class RecallChange:
    lost: int
    gained: int
    points: Estimate  # percentage points, negative for a loss


def mean(groups: Sequence[Tensor], least: float = -math.inf) -> Estimate:
    """The mean of all values, with Student's interval. Only the groups are taken to be independent."""
    sums, sizes = torch.stack([group.sum() for group in groups]), torch.tensor([len(group) for group in groups])
    value, freedom = float(sums.sum() / sizes.sum()), len(groups) - 1
    if not freedom:
        return Estimate(value, None)
    error = float((sums - value * sizes.double()).norm() / sizes.sum()) * math.sqrt(len(groups) / freedom)
    reach = error * _T.get(freedom, _Z + 2.372 / freedom + 2.823 / freedom**2)
    return Estimate(value, (max(least, value - reach), value + reach))


def recall_change(before: Tensor, after: Tensor) -> RecallChange:
    """From whether each fact is right. One more fact lost and one more gained keep the interval from closing at 0."""
    lost, gained, count = int((before & ~after).sum()), int((after & ~before).sum()), len(before)
    centre, changed = (gained - lost) / (count + 2), (gained + lost + 2) / (count + 2)
    reach = _Z * math.sqrt((changed - centre**2) / (count + 2))
    interval = 100 * max(-1, centre - reach), 100 * min(1, centre + reach)
    return RecallChange(lost, gained, Estimate(100 * (gained - lost) / count, interval))
