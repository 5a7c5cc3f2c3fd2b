"""The default method's codecs, from what vectors look like and what an error in them costs.

Both sides start in the basis where the vectors' covariance S is the identity and the cost G is diagonal. Its entries
λ = eig(S·G) say how much each direction matters. Everything is float64 and for each KV head.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from oscar_kv.calibration.mixing import shaping
from oscar_kv.codec import Codec

WIDTHS = (1, 2, 4)
# By bits, in standard deviations of what is rounded. Values' steps are wider than those of least error, so that
# rounding does not shrink them: attention averages noise away over many tokens, but not a bias.
_KEY_STEPS = {1: 1.6, 2: 1.1, 4: 0.34}
_VALUE_STEPS = {1: 2.4, 2: 1.35, 4: 0.37}
_HEADROOM = 1.1  # softmax punishes a rare large error more than its square, so keys get wider steps than planned
_MOST_NOISE = 0.95  # no direction is given up entirely


@dataclass(frozen=True, eq=False)
class VectorStats:
    """The distribution of one layer's keys or values, and the cost e·cost·eᵀ of an error e in one."""

    mean: Tensor  # [heads, D]
    covariance: Tensor  # [heads, D, D]
    cost: Tensor  # [heads, D, D]


def key_codec(
    stats: VectorStats, *, bits: int, group_size: int, shrink: float = 0.58, damping: tuple[float, float] = (0.6, 0.3)
) -> Codec:
    """Reverse water-filling: the error is the same in all directions that matter, and the rest get almost no bits.

    Rounding acts like a channel with a fixed ratio of signal to noise. A filter before it, noise feedback around it
    and a Wiener filter after it make the best of such a channel (Zamir, Kochman and Erez, 2008), so `backward` is
    not the inverse of `forward`. `shrink` is the Wiener filter's exponent. At 1 the error is least, but shrunken
    old keys lose against the exact recent ones; near a half, their scores keep their spread.
    `damping`, of the covariance and of the cost, hedges against text that differs from calibration's.
    """
    covariance = _damped(stats.covariance, damping[0], floor=1e-5)
    whiten, importance = _joint_basis(covariance, _damped(stats.cost, damping[1], floor=1e-5), group_size)
    gain, noise_ratio = _rounding_channel(torch.full_like(importance[:, 0, :1], _KEY_STEPS[bits]), bits)
    grouped = _water_filling(importance, (noise_ratio / (1 + noise_ratio))[:, None])
    noise, (mixing, spread) = grouped.flatten(1), shaping(grouped)
    signal = ((1 - noise) * (1 + noise_ratio)).sqrt()
    # The rounder feeds back its whole error. `loop` cancels the part of it that is only a loss of gain.
    loop = (torch.eye(noise.shape[1]) - (1 / gain - 1)[..., None] * spread).inverse()
    forward = whiten * signal[:, None] @ mixing @ loop
    backward = mixing.mT * ((1 - noise) ** shrink / signal / gain)[:, None] @ whiten.inverse()
    steps = (_HEADROOM * _KEY_STEPS[bits] / (covariance @ forward * forward).sum(1).mean(1).sqrt()).tolist()
    step = tuple(steps) if len(steps) > 1 else steps[0]
    return _codec(stats, bits, group_size, step, forward, backward, spread @ loop / gain[..., None])


def value_codec(stats: VectorStats, *, bits: int, group_size: int) -> Codec:
    """Partial whitening and noise feedback. The matrices are inverses, so that they can be folded into the weights."""
    covariance, cost = _damped(stats.covariance, 0.2, floor=1e-3), _damped(stats.cost, 0.05, floor=1e-3)
    whiten, importance = _joint_basis(covariance, cost, group_size)
    mixing, spread = shaping(importance**-0.75)
    forward = whiten * importance.flatten(1)[:, None] ** 0.125 @ mixing
    return _codec(stats, bits, group_size, _VALUE_STEPS[bits], forward, forward.inverse(), spread)


def _codec(
    stats: VectorStats,
    bits: int,
    group_size: int,
    step: float | tuple[float, ...],
    forward: Tensor,
    backward: Tensor,
    feedback: Tensor,
) -> Codec:
    # Rounding ignores a vector's size. Equal norms keep both matrices well inside the range of float16.
    balance = (torch.linalg.matrix_norm(backward) / torch.linalg.matrix_norm(forward)).sqrt()[:, None, None]
    tensors = (t.float().contiguous() for t in (forward * balance, backward / balance, stats.mean, feedback))
    return Codec(forward.shape[-1], bits, group_size, "feedback", 1.0, step, *tensors)


def _damped(matrix: Tensor, share: float, floor: float) -> Tensor:
    """Regularize [heads, D, D]: raise eigenvalues to `floor` of the largest, divide by their mean, and add `share`.

    The mean is geometric. The usual one would let a few huge channels, such as a key bias, flatten all the others.
    """
    values, basis = torch.linalg.eigh(matrix)
    values = values.clamp_min(1e-30)
    values = values.maximum(floor * values[:, -1:])
    return basis * (values / _geometric_mean(values) + share)[:, None] @ basis.mT


def _joint_basis(covariance: Tensor, cost: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """T for which x·T is white and its cost is diagonal, and that diagonal as [heads, groups, channels].

    The directions are dealt to the groups back and forth, so that each gets a like share, in ascending order.
    """
    root = torch.linalg.cholesky(covariance)
    importance, basis = torch.linalg.eigh(root.mT @ cost @ root)
    deal = torch.arange(importance.shape[1]).view(group_size, -1)
    deal[1::2] = deal[1::2].flip(1)
    return root.inverse().mT @ basis[..., deal.T.flatten()], (importance / _geometric_mean(importance))[:, deal.T]


def _rounding_channel(steps: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Rounding a unit Gaussian u gives gain·(u + w), with w uncorrelated to u. Returns the gain and w's variance."""
    counts = torch.arange(1, 2 ** (bits - 1))
    edges = steps * counts  # the positive thresholds; there is one more at zero
    gain = steps * (1 + 2 * (-edges.square() / 2).exp().sum(-1, keepdim=True)) / math.sqrt(2 * math.pi)
    power = steps.square() * (0.25 + 4 * (counts * torch.special.ndtr(-edges)).sum(-1, keepdim=True))
    return gain, power / gain.square() - 1


def _water_filling(importance: Tensor, mean_noise: Tensor) -> Tensor:
    """Each direction's share of noise, min(θ/λ, most), with the θ that gives the geometric mean `mean_noise`."""
    level = mean_noise
    for _ in range(40):  # each turn closes the gap by the fraction of directions under the cap
        level = level * mean_noise / _geometric_mean((level / importance).clamp_max(_MOST_NOISE))
    return (level / importance).clamp_max(_MOST_NOISE)


def _geometric_mean(values: Tensor) -> Tensor:
    return values.log().mean(-1, keepdim=True).exp()
