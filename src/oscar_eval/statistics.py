"""Means of samples, and their 95% intervals."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_Z = statistics.NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    mean: float
    standard_error: float | None  # None for a single sample
    low: float
    high: float


def score(samples: Sequence[float]) -> Estimate:
    """The mean, with Wilson's interval, which holds at 0 and 1 too. For fractional samples it is conservative."""
    count, mean = len(samples), statistics.fmean(samples)
    centre = (count * mean + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4) / (count + _Z**2)
    return Estimate(mean, _standard_error(samples), max(0.0, centre - half), min(1.0, centre + half))


def difference(samples: Sequence[float]) -> Estimate:
    """The mean of paired differences, with Bonett and Price's interval.

    It adds one pseudo-sample of each sign, so that a few ties cannot claim a difference of exactly zero.
    """
    padded = [*samples, -1, 1]
    centre, half = statistics.fmean(padded), _Z * statistics.pstdev(padded) / math.sqrt(len(padded))
    return Estimate(
        statistics.fmean(samples), _standard_error(samples), max(-1.0, centre - half), min(1.0, centre + half)
    )


def clustered(
    estimator: Callable[[Sequence[float]], Estimate], strata: Sequence[Sequence[Sequence[float]]]
) -> Estimate:
    """`score` or `difference` of samples that are alike within a cluster. `strata` is [stratum][cluster][sample].

    The interval widens by the root of the design effect, which is the variance between clusters over that of
    independent samples, and by Student's t for the number of clusters. It never narrows.
    """
    clusters = [cluster for stratum in strata for cluster in stratum]
    samples = [sample for cluster in clusters for sample in cluster]
    plain, lowest = estimator(samples), 0.0 if estimator is score else -1.0
    if len(clusters) == 1:
        return Estimate(plain.mean, None, lowest, 1.0)
    if min(map(len, strata)) < 5:  # too few to show the variance within a stratum; pooling errs on the wide side
        strata = [clusters]
    variance = 0.0
    for stratum in strata:
        mean = sum(map(sum, stratum)) / sum(map(len, stratum))
        variance += len(stratum) * statistics.variance([sum(cluster) - mean * len(cluster) for cluster in stratum])
    independent = plain.standard_error or 0.0
    error = max(math.sqrt(variance) / len(samples), independent)
    wider = (error / independent if independent else 1) * student(len(clusters) - len(strata)) / _Z
    low, high = (plain.mean + wider * (bound - plain.mean) for bound in (plain.low, plain.high))
    return Estimate(plain.mean, error, max(lowest, low), min(1.0, high))


def pooled(sums: Sequence[float], sizes: Sequence[int]) -> Estimate:
    """The mean of any samples, from the sum and the size of each independent cluster, with Student's interval."""
    mean, freedom = sum(sums) / sum(sizes), len(sums) - 1
    if not freedom:
        return Estimate(mean, None, -math.inf, math.inf)
    residuals = (total - mean * size for total, size in zip(sums, sizes, strict=True))
    error = math.hypot(*residuals) / sum(sizes) * math.sqrt(len(sums) / freedom)
    return Estimate(mean, error, mean - error * student(freedom), mean + error * student(freedom))


def student(degrees: int) -> float:
    """The 97.5% quantile of Student's t: a table, then Fisher's expansion, which is within 0.4% from there on."""
    if degrees <= 4:
        return (12.706, 4.303, 3.182, 2.776)[degrees - 1]
    return _Z + (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)


def average(parts: Sequence[Estimate]) -> Estimate:
    """The mean of independent estimates. Their distances to the bounds add in squares."""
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
