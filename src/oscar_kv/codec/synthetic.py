"""Codecs with random matrices, for benchmarks and tests that have no model to calibrate."""

import torch

from oscar_kv.codec.codec import Codec, LayerCodec, fit_group_size
from oscar_kv.defaults import GROUP_SIZE, KEY_CLIP

Bits = int | tuple[int, ...]  # for all heads, or for each
_STEPS = {1: 2.0, 2: 1.1, 4: 0.36}


def random_codec(
    head_dim: int,
    heads: int,
    rounding: str = "feedback",
    *,
    bits: Bits = 2,
    group_size: int = GROUP_SIZE,
    seed: int = 0,
) -> Codec:
    """`feedback` has every optional part, as `refined` does; the others have one shared rotation, as `paper` does."""
    generator = torch.Generator().manual_seed(seed)
    group_size = fit_group_size(group_size, head_dim)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, generator=generator)

    if rounding != "feedback":
        rotation = torch.linalg.qr(normal(1, head_dim, head_dim)).Q
        return Codec(head_dim, bits, group_size, rounding, clip=KEY_CLIP, forward=rotation, backward=rotation.mT)
    rotation = torch.linalg.qr(normal(heads, head_dim, head_dim)).Q
    gains = (0.3 * normal(heads, head_dim, 1)).exp()
    return Codec(
        head_dim,
        bits,
        group_size,
        rounding,
        step=_STEPS[bits] if isinstance(bits, int) else tuple(_STEPS[width] for width in bits),
        forward=gains * rotation,
        backward=(rotation / gains).mT,
        mean=0.3 * normal(heads, head_dim),
        feedback=(normal(heads, head_dim, head_dim) * 0.6 / head_dim**0.5).triu(1),
    )


def random_layer_codec(
    head_dim: int,
    heads: int,
    rounding: str = "feedback",
    *,
    bits: tuple[Bits, Bits] = (2, 2),
    group_size: int = GROUP_SIZE,
) -> LayerCodec:
    key, value = (
        random_codec(head_dim, heads, rounding, bits=width, group_size=group_size, seed=seed)
        for seed, width in enumerate(bits)
    )
    return LayerCodec(key, value)
