"""The bytes of one layer's packed history."""

import torch
from torch import Tensor

from oscar_kv.codec import LayerCodec
from oscar_kv.codec.rounding import SCALE_DTYPE

PAGE = 64  # slots; slot s is in page s // PAGE


def allocate(codec: LayerCodec, slots: int, kv_heads: int, device: torch.device) -> Tensor:
    """uint8 [pages, KV heads, bytes]. A head's page is one run of memory, which the GPU reads whole."""
    return torch.zeros(-(-slots // PAGE), kv_heads, PAGE * codec.token_bytes, dtype=torch.uint8, device=device)


def sections(pool: Tensor, codec: LayerCodec) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Views [KV heads, pages, PAGE, n] of the keys' codes and scales, and of the values'.

    A page holds all its key codes, then all its value codes, then each token's key scales and value scales.
    """
    key, value = codec.key, codec.value
    widths = [key.code_bytes, value.code_bytes, (key.scale_count + value.scale_count) * SCALE_DTYPE.itemsize]
    parts = pool.transpose(0, 1).split([PAGE * width for width in widths], -1)
    key_codes, value_codes, scales = (part.unflatten(-1, (PAGE, n)) for part, n in zip(parts, widths, strict=True))
    scales = scales.view(SCALE_DTYPE)
    return (key_codes, scales[..., : key.scale_count]), (value_codes, scales[..., key.scale_count :])
