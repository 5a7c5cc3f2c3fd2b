"""Better rounding for a `paper` profile, such as the original's files, without calibrating again."""

import dataclasses
from typing import Any

import torch

from oscar_kv.calibration.refined import VectorStats, key_codec, value_codec
from oscar_kv.calibration.rope import layer_rope
from oscar_kv.codec import LayerCodec
from oscar_kv.codec.rotation import paper_mixing
from oscar_kv.errors import OscarError
from oscar_kv.methods import PAPER, REFINED
from oscar_kv.profile import Profile

_UPGRADE_STEPS = {2: 1.12, 4: 0.36}  # the values' steps by bits; fixed, so that an upgrade never changes


def upgrade(profile: Profile, config: Any) -> Profile:
    """`refined` rounding for a `paper` profile of this model, from its eigenvalues and the model's RoPE alone."""
    names = [f"layers.{index}.key.eigenvalues" for index in profile.layers]
    if not all(name in profile.statistics for name in names):
        raise OscarError(
            "Only a `paper` profile with its eigenvalues can be upgraded. Run `oscar-kv calibrate` on this model."
        )
    layers = {}
    for (index, layer), name in zip(profile.layers.items(), names, strict=True):
        key, value, eigenvalues = layer.key, layer.value, profile.statistics[name].double()
        assert key.forward is not None
        basis = key.forward.double() @ paper_mixing(eigenvalues).T
        cost = layer_rope(config, index).spread_moment(basis * eigenvalues @ basis.mT)
        # The file says nothing of the keys themselves, but they tend to be large where the queries are.
        values, axes = torch.linalg.eigh(cost)
        guess = axes * values.clamp_min(0).sqrt()[:, None] @ axes.mT
        zero, eye = torch.zeros_like(values), torch.eye(value.head_dim, dtype=torch.float64)[None]
        plain = value_codec(VectorStats(0 * eye[:, 0], eye, eye), bits=value.widths()[0], group_size=value.group_size)
        keys = VectorStats(zero, guess, cost)
        layers[index] = LayerCodec(
            key_codec(keys, bits=key.widths()[0], group_size=key.group_size, shrink=0.5, damping=(0.1, 0.05)),
            dataclasses.replace(
                plain, step=_UPGRADE_STEPS[plain.widths()[0]], forward=value.forward, backward=value.backward
            ),
        )
    return Profile(REFINED.name, profile.identity, layers, {**profile.origin, "upgraded_from": PAPER.name})
