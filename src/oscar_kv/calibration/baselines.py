"""The paper's baselines, whose profiles need no calibration."""

import functools
from typing import Any

import torch
from torch import Tensor

from oscar_kv.codec import Codec, LayerCodec, fit_group_size
from oscar_kv.codec.rotation import hadamard
from oscar_kv.defaults import GROUP_SIZE
from oscar_kv.methods import ALL
from oscar_kv.models import attention_layers
from oscar_kv.profile import ModelIdentity, Profile


def baseline_profile(method: str, config: Any, *, group_size: int = GROUP_SIZE) -> Profile:
    """One of `BASELINES`, with the same codec for all keys and values of one size."""
    layers, identity, baseline = attention_layers(config), ModelIdentity.from_config(config), ALL[method]

    @functools.cache
    def codec(size: int) -> Codec:
        group = fit_group_size(group_size, size)
        if baseline.rotation == "none":
            return Codec(size, baseline.bits, group, baseline.rounding)
        return rotated_codec(_rotation(baseline.rotation, size, group), baseline.bits, group, baseline.rounding)

    pair = functools.cache(lambda key, value: LayerCodec(codec(key), codec(value)))  # layers share its matrices
    return Profile(method, identity, {index: pair(*identity.shape(index)[2:]) for index in layers})


def _rotation(kind: str, size: int, group: int) -> Tensor:
    if kind == "hadamard":
        return hadamard(size)
    if kind == "hadamard by group":
        return torch.block_diag(*[hadamard(group)] * (size // group))
    normal = torch.randn(size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    basis, triangle = torch.linalg.qr(normal)
    return basis * triangle.diagonal().sign()


def rotated_codec(rotation: Tensor, bits: int, group_size: int, rounding: str, clip: float = 1.0) -> Codec:
    """A codec whose heads share one orthogonal matrix [D, D]."""
    forward = rotation[None].float()
    return Codec(len(rotation), bits, group_size, rounding, clip, forward=forward, backward=forward.mT.contiguous())
