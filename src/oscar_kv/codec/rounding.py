"""Quantizers: how rotated vectors become codes and scales, and back. A new one is one registered class."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from oscar_kv.codec.codec import Codec

SCALE_DTYPE = torch.bfloat16  # float32's range, so no activation overflows it; its rounding is far below the codes'
TINY = 1e-30  # keeps a vector of zeros finite
_BLOCK = 16  # channels rounded one by one before their errors reach the rest of the vector in one product

# The 3-bit quantizer of least squared error for a unit Gaussian (Max, 1960).
LLOYD_LEVELS = (-2.152, -1.344, -0.756, -0.2451, 0.2451, 0.756, 1.344, 2.152)


class Quantizer(Protocol):
    """Values and codes are [heads, tokens, groups, group size]. Scales are [heads, tokens, groups, `scales`]."""

    widths: tuple[int, ...]  # the bits that a code may have
    scales: int = 1  # 16-bit numbers for each group
    clips: bool = False  # it uses `Codec.clip`
    has_feedback: bool = False  # it uses `Codec.feedback` and `Codec.step`, and each head may have its own bits

    def quantize(self, values: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
        """Float32 values to codes, which are whole numbers of any dtype, and scales."""

    def dequantize(self, codes: Tensor, scales: Tensor, codec: Codec) -> Tensor:
        """Uint8 codes and float32 scales to float32 values. By default the levels are evenly spaced around zero."""
        middle = _by_head([(2**bits - 1) / 2 for bits in codec.widths()], scales)
        return codes.float().sub_(middle).mul_(scales[..., :1])


QUANTIZERS: dict[str, Quantizer] = {}


def register(name: str) -> Callable[[type[Quantizer]], type[Quantizer]]:
    """Make a quantizer available as `Codec(rounding=name)`. Profiles store the name."""

    def add(quantizer: type[Quantizer]) -> type[Quantizer]:
        QUANTIZERS[name] = quantizer()
        return quantizer

    return add


@register("minmax")
class MinMax(Quantizer):
    """The paper's: clip each whole vector at a quantile of its magnitudes, then span each group's range."""

    widths, scales, clips = (2, 4), 2, True  # a scale, then a centre

    def quantize(self, values: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
        if (rank := clip_rank(codec.clip, codec.head_dim)) > 1:
            limit = values.abs().flatten(-2).topk(rank).values[..., -1, None, None]
            values = values.clamp(-limit, limit)
        low, high = values.aminmax(dim=-1, keepdim=True)
        scale = (high - low) / (2 ** codec.widths()[0] - 1)
        return ((values - low) / scale.clamp_min(TINY)).round(), torch.cat([scale, (low + high) / 2], -1)

    def dequantize(self, codes: Tensor, scales: Tensor, codec: Codec) -> Tensor:
        return super().dequantize(codes, scales, codec).add_(scales[..., 1:])


@register("absmax")
class AbsMax(Quantizer):
    """Symmetric levels that reach each group's largest magnitude."""

    widths = (2, 4)

    def quantize(self, values: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
        middle = (2 ** codec.widths()[0] - 1) / 2
        scale = values.abs().amax(-1, keepdim=True) / middle
        return (values / scale.clamp_min(TINY) + middle).round().clamp(0, 2 * middle), scale


@register("lloyd")
class Lloyd(Quantizer):
    """The nearest of `LLOYD_LEVELS`, in units of the group's root mean square."""

    widths = (3,)

    def quantize(self, values: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
        levels, scale = values.new_tensor(LLOYD_LEVELS), _rms(values)
        return torch.bucketize((values / scale).contiguous(), (levels[1:] + levels[:-1]) / 2), scale

    def dequantize(self, codes: Tensor, scales: Tensor, codec: Codec) -> Tensor:
        return scales.new_tensor(LLOYD_LEVELS)[codes.long()].mul_(scales)


@register("fp8")
class Fp8(Quantizer):
    """E4M3 floats with no scale, as servers store the cache of a checkpoint that brings none."""

    widths, scales = (8,), 0

    def quantize(self, values: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
        largest = torch.finfo(torch.float8_e4m3fn).max
        return values.clamp(-largest, largest).to(torch.float8_e4m3fn).view(torch.uint8), values[..., :0]

    def dequantize(self, codes: Tensor, scales: Tensor, codec: Codec) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float()


@register("feedback")
class ErrorFeedback(Quantizer):
    """Round channel after channel, as GPTQ does: channel i's error e takes feedback[i, j]·e off each j > i.

    The scale is `step` times the group's root mean square. It is not refitted afterwards, because that would disturb
    the directions that the feedback has made accurate.
    """

    widths, has_feedback = (1, 2, 4), True

    def quantize(self, values: Tensor, codec: Codec) -> tuple[Tensor, Tensor]:
        assert codec.feedback is not None
        top = _by_head([2**bits - 1 for bits in codec.widths()], values[..., 0])
        steps, zero = _by_head(codec.steps(), values) * _rms(values), torch.zeros_like(top)
        steps = torch.maximum(steps, 1e-6 * steps.amax(-2, keepdim=True))  # an empty group still receives errors
        steps = steps.to(SCALE_DTYPE).to(values.dtype)
        rest = values.flatten(-2).mT.clone(memory_format=torch.contiguous_format)  # [heads, channels, tokens]
        upper, done = codec.feedback.triu(1).expand(len(rest), -1, -1), []
        for start in range(0, rest.shape[1], _BLOCK):
            stop, unit = start + _BLOCK, steps[:, :, start // codec.group_size].mT
            block, spreads = rest[:, start:stop] / unit + top / 2, upper[:, start:stop, start:stop].mT.split(1, 2)
            for channel, spread in zip(block.split(1, 1), spreads, strict=True):
                block.addcmul_(spread, channel.round().clamp_(zero, top).sub_(channel))
            done.append(block.round().clamp_(zero, top))
            rest[:, stop:].baddbmm_(upper[:, start:stop, stop:].mT, (done[-1] - block) * unit)
        return torch.cat(done, 1).mT.reshape(values.shape), steps


def clip_rank(clip: float, size: int) -> int:
    """The n for which a vector is clipped at its n-th largest magnitude; 1 clips nothing."""
    return size - min(int(clip * size), size - 1)


def _by_head(values: Sequence[float], like: Tensor) -> Tensor:
    """One number, or one for each head, in a shape that broadcasts against `like` [heads, ...]."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True).view(-1, *[1] * (like.ndim - 1))


def _rms(values: Tensor) -> Tensor:
    """The root mean square [..., 1] of values [..., n], computed so that squares cannot overflow."""
    peak = values.abs().amax(-1, keepdim=True).clamp_min(TINY)
    return (peak * (values / peak).square().mean(-1, keepdim=True).sqrt()).clamp_min(TINY)
