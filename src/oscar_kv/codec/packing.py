"""Bit packing.

In a vector of n bytes, byte j holds channels j, j + n, j + 2n, … from its lowest bits up. One mask therefore frees a
run of neighbouring channels, which share a scale and go to one matrix instruction. A 3-bit vector is the 2-bit vector
of its low bits followed by the 1-bit vector of its high bits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [..., D] to bytes [..., D·bits/8]."""
    if bits == 3:
        return torch.cat([pack(codes & 3, 2), pack(codes >> 2, 1)], -1)
    packed, *higher = codes.chunk(8 // bits, -1)
    for index, field in enumerate(higher, 1):
        packed = packed | field << index * bits
    return packed


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Bytes [..., D·bits/8] to uint8 codes [..., D]."""
    if bits == 3:
        split = packed.shape[-1] // 3 * 2
        return unpack(packed[..., :split], 2) | unpack(packed[..., split:], 1) << 2
    return torch.cat([packed >> shift for shift in range(0, 8, bits)], -1) & (2**bits - 1)


def pack_heads(codes: Tensor, widths: Sequence[int]) -> Tensor:
    """Codes [heads, tokens, D] with one width for all heads or one for each. Zeros pad the shorter vectors."""
    if len(set(widths)) == 1:
        return pack(codes, widths[0])
    packed = codes.new_zeros(*codes.shape[:2], codes.shape[2] * max(widths) // 8)
    for own, head, bits in zip(packed, codes, widths, strict=True):
        own[:, : head.shape[1] * bits // 8] = pack(head, bits)
    return packed


def unpack_heads(packed: Tensor, widths: Sequence[int]) -> Tensor:
    """Bytes [heads, tokens, D·most bits/8] to uint8 codes [heads, tokens, D]."""
    if len(set(widths)) == 1:
        return unpack(packed, widths[0])
    plane = packed.shape[2] // max(widths)
    return torch.stack([unpack(head[:, : plane * bits], bits) for head, bits in zip(packed, widths, strict=True)])
