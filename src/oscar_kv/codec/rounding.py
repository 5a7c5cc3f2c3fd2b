"""Ways to round rotated vectors [heads, tokens, groups, channels of a group] to codes.

Each returns the codes, as floats in the input's shape, and the groups' parameters [heads, tokens, groups, 1 or 2]:
a scale, and for `minmax` a centre. A code stands for scale·(code − middle) + centre, with middle = (2^bits − 1)/2.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

SCALE_DTYPE = torch.bfloat16  # float32's range, so no activation overflows it; its rounding is far below the codes'
TINY = 1e-30  # keeps a vector of zeros finite
_BLOCK = 16  # channels rounded one by one before their errors reach the rest of the vector in one product

# The 3-bit quantizer of least squared error for a unit Gaussian (Max, 1960).
LLOYD_LEVELS = (-2.152, -1.344, -0.756, -0.2451, 0.2451, 0.756, 1.344, 2.152)


def minmax(vectors: Tensor, bits: int, clip: float) -> tuple[Tensor, Tensor]:
    """The paper's: clip each whole vector at a quantile of its magnitudes, then span each group's range."""
    size = vectors.shape[-2] * vectors.shape[-1]
    rank = clip_rank(clip, size)
    if rank > 1:
        limit = vectors.abs().flatten(-2).topk(rank).values[..., -1, None, None]
        vectors = vectors.clamp(-limit, limit)
    low, high = vectors.aminmax(dim=-1, keepdim=True)
    scale = (high - low) / (2**bits - 1)
    return ((vectors - low) / scale.clamp_min(TINY)).round(), torch.cat([scale, (low + high) / 2], -1)


def clip_rank(clip: float, size: int) -> int:
    """The clip is at the n-th largest magnitude of a vector; 1 clips nothing."""
    return size - min(int(clip * size), size - 1)


def absmax(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Symmetric levels that reach each group's largest magnitude."""
    middle = (2**bits - 1) / 2
    scale = vectors.abs().amax(-1, keepdim=True) / middle
    return (vectors / scale.clamp_min(TINY) + middle).round().clamp(0, 2 * middle), scale


def lloyd(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest of `LLOYD_LEVELS`, in units of the group's root mean square. A code stands for scale·level."""
    levels, scale = vectors.new_tensor(LLOYD_LEVELS), _rms(vectors)
    return torch.bucketize((vectors / scale).contiguous(), (levels[1:] + levels[:-1]) / 2).to(vectors.dtype), scale


def fp8(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of E4M3 floats with no scale, as servers store a checkpoint that brings none."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    return vectors.clamp(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8), vectors[..., :0]


def feedback(vectors: Tensor, widths: Sequence[int], sizes: Sequence[float], matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Round channel after channel, and let the later ones make up for each error.

    `widths` and `sizes` have one entry, or one for each head: its bits, and its scale in root mean squares of a group.
    Channel i's error e takes matrix[i, j]·e off each j > i.
    Nothing refits the scale afterwards: that would move the very directions which feedback has made accurate.
    """
    top, group_size = by_head([2**bits - 1 for bits in widths], vectors[..., 0]), vectors.shape[-1]
    steps, zero = by_head(sizes, vectors) * _rms(vectors), torch.zeros_like(top)
    steps = torch.maximum(steps, 1e-6 * steps.amax(-2, keepdim=True))  # an empty group still receives errors
    steps = steps.to(SCALE_DTYPE).to(vectors.dtype)
    rest = vectors.flatten(-2).mT.clone(memory_format=torch.contiguous_format)  # [heads, channels, tokens]
    upper, done = matrix.triu(1).expand(len(rest), -1, -1), []
    for start in range(0, rest.shape[1], _BLOCK):
        stop, unit = start + _BLOCK, steps[:, :, start // group_size].mT
        block = rest[:, start:stop] / unit + top / 2
        for channel, spread in zip(block.split(1, 1), upper[:, start:stop, start:stop].mT.split(1, 2), strict=True):
            block.addcmul_(spread, channel.round().clamp_(zero, top).sub_(channel))
        done.append(block.round().clamp_(zero, top))
        rest[:, stop:].baddbmm_(upper[:, start:stop, stop:].mT, (done[-1] - block) * unit)
    return torch.cat(done, 1).mT.reshape(vectors.shape), steps


def by_head(values: Sequence[float], like: Tensor) -> Tensor:
    """One number, or one for each head, in a shape that broadcasts against `like` [heads, ...]."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True).view(-1, *[1] * (like.ndim - 1))


def _rms(vectors: Tensor) -> Tensor:
    peak = vectors.abs().amax(-1, keepdim=True).clamp_min(TINY)
    return (peak * (vectors / peak).square().mean(-1, keepdim=True).sqrt()).clamp_min(TINY)
