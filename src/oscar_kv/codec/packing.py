"""Bit packing.

In a row of n bytes, byte j holds channels j, j + n, j + 2n, … from its lowest bits up. One mask therefore frees a
run of neighbouring channels, which share a scale and go to one matrix instruction. A 3-bit row is the 2-bit row of
its low bits followed by the 1-bit row of its high bits.
"""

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
