"""Means and 95% intervals. A sample is one problem's mean over its seeds, which are not independent."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float | None  # None for a single sample
    low: float
    high: float


def score(samples: Sequence[float]) -> Estimate:
    """With Wilson's interval, which stays honest at 0 and at 1. For scores in between it is on the wide side."""
    count, mean = len(samples), statistics.fmean(samples)
    centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
    return Estimate(mean, _standard_error(samples), max(0.0, centre - half), min(1.0, centre + half))


def difference(samples: Sequence[float]) -> Estimate:
    """Of paired differences. As in Bonett and Price's interval for paired proportions, one made-up sample of each
    sign joins them, so that a few ties cannot claim a difference of exactly zero.
    """
    padded = [*samples, -1, 1]
    centre, half = statistics.fmean(padded), _Z * statistics.pstdev(padded) / math.sqrt(len(padded))
    return Estimate(
        statistics.fmean(samples), _standard_error(samples), max(-1.0, centre - half), min(1.0, centre + half)
    )


def average(parts: Sequence[Estimate]) -> Estimate:
    """Of independent estimates with equal weights; the distances to the bounds add in squares."""
    mean, count = statistics.fmean(part.mean for part in parts), len(parts)
    errors = [part.standard_error for part in parts if part.standard_error is not None]
    return Estimate(
        mean,
        math.hypot(*errors) / count if len(errors) == count else None,
        mean - math.hypot(*(part.mean - part.low for part in parts)) / count,
        mean + math.hypot(*(part.high - part.mean for part in parts)) / count,
    )


def _standard_error(samples: Sequence[float]) -> float | None:
    return statistics.stdev(samples) / math.sqrt(len(samples)) if len(samples) > 1 else None
