"""Measure whether the original's rotations were made for a model. Their files hold no sample of its weights.

The paper's value rotation is U·H·P, where U holds the axes of the values' covariance in ascending order of variance. In
the model that it was made for, the gain of the value projection rises along those axes too. Any other model's values
have a basis of their own, so the two orders are unrelated. Keys would tell less, as RoPE shapes them alike everywhere.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from oscar_kv.codec.rotation import paper_mixing
from oscar_kv.errors import OscarError
from oscar_kv.methods import PAPER, traits
from oscar_kv.models import attention_layers, evaluating, input_device
from oscar_kv.models.state import is_folded
from oscar_kv.printing import say
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.profile.identity import attention_modules

# The mean over layers is about 0.5 for a trained model's own rotations, and within 0.04 of zero for another's.
_MIN_CORRELATION = 0.1
_OBJECTIVES = ("sst_r_h_pbr", "vtv_r_h_pbr")  # the original's names for value rotations of the form U·H·P
_accepted: weakref.WeakKeyDictionary[Profile, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def needs_check(profile: Profile) -> bool:
    """Whether the profile has no sample of weights, and value rotations of the form that can be measured."""
    if "original" in profile.origin:
        known_form = profile.origin["original"].get("value", {}).get("objective") in _OBJECTIVES
    else:
        known_form = profile.origin.get("text") == "dump" and traits(profile.method) is PAPER
    shared = all(layer.value.heads == 1 for layer in profile.layers.values())
    return profile.identity.fingerprint is None and known_form and shared


def require_own_rotations(profile: Profile, model: Any) -> None:
    """Refuse another model's rotations. Weights are read by calling the projections, so they may be quantized."""
    if not needs_check(profile) or (profile in _accepted and _accepted[profile]() is model) or is_folded(model):
        return
    profile.require_model(identity := ModelIdentity.from_config(model.config))
    profile.require_layers(attention_layers(model.config))
    hidden = model.config.get_text_config(decoder=True).hidden_size
    probes = torch.eye(hidden, dtype=model.dtype, device=input_device(model))[None]
    blocks, responses = attention_modules(model), {}
    for index in profile.layers.keys() & blocks.keys():
        if projection := getattr(blocks[index], "v_proj", None) or getattr(blocks[index], "qkv_proj", None):
            shape = identity.shape(index)
            with evaluating(projection):
                values = projection(probes)[0, :, -shape.kv_heads * shape.value_dim :].float()
            responses[index] = (values - values.mean(0)).T.cpu()  # without the bias
    require_matching_weights(profile, responses)
    _accepted[profile] = weakref.ref(model)


def require_matching_weights(
    profile: Profile, value_weights: Mapping[int, Tensor], gather: Callable[[Any], list[Any]] = lambda own: [own]
) -> None:
    """`value_weights` is this rank's [KV heads · D, inputs] by layer. `gather` collects a value from every rank."""
    own = {index: _gains(profile.layers[index].value.forward, weight) for index, weight in value_weights.items()}
    gains: dict[int, Tensor] = {}
    for part in gather(own):
        gains |= {index: gains.get(index, 0) + torch.tensor(gain) for index, gain in part.items()}
    if not gains:
        say("Warning: the model's value weights cannot be read, so nothing shows that these rotations are its own.")
        return
    orders = [torch.stack([gain.argsort().argsort(), torch.arange(len(gain))]) for gain in gains.values()]
    correlation = sum(float(torch.corrcoef(pair)[0, 1]) for pair in orders) / len(orders)
    if correlation < _MIN_CORRELATION:
        raise OscarError(
            f"These rotations are for another model: their correlation with its weights is {correlation:.2f}, and "
            "about 0.5 is usual. Use this model's own files, or leave the profile out to calibrate."
        )


def _gains(rotation: Tensor | None, weight: Tensor) -> list[float]:
    """The energy of `weight` [KV heads · D, inputs] along each axis U of `rotation` [1, D, D]."""
    assert rotation is not None
    size = rotation.shape[-1]
    axes = rotation[0].cpu() @ paper_mixing(torch.arange(size)).T.float()
    return (axes.T.to(weight.device) @ weight.detach().float().unflatten(0, (-1, size))).square().sum((0, 2)).tolist()
