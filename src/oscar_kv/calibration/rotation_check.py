"""Measure whether the original's rotations were made for a model. Their files hold no sample of its weights.

A fitted value rotation is U·M: the axes of the values' covariance, and a mixing that all layers share. So the model's
own value projections look alike in every layer once they are rotated, whatever M is. Any other model's values have a
basis of their own in each layer, and stay unrelated. Keys would tell less, as RoPE shapes them alike everywhere.
"""

import itertools
import statistics
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from oscar_kv.codec import Codec, LayerCodec
from oscar_kv.errors import OscarError
from oscar_kv.methods import PAPER, traits
from oscar_kv.models import attention_layers, evaluating, input_device
from oscar_kv.models.state import is_folded
from oscar_kv.printing import say
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.profile.identity import attention_modules
from oscar_kv.profile.zoo import short_name

# The mean cosine between n layers is 0.03 to 0.1 for a trained model's own rotations, and 0 ± 2 / (n·D) for others.
_DEVIATIONS, _ENOUGH = 3, 0.01  # either one shows a fit; a model with few layers cannot reach the first
_OBJECTIVES = ("sst_r_h_pbr", "vtv_r_h_pbr", "cov_eig_hadamard_perhead")  # the original's that are known to be U·M
_accepted: weakref.WeakKeyDictionary[Profile, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def needs_check(profile: Profile) -> bool:
    """Whether the profile was fitted to a model of which it has no sample. A fixed rotation is every layer's."""
    if profile.identity.fingerprint or not ("original" in profile.origin or profile.origin.get("text") == "dump"):
        return False
    first = profile.layers[min(profile.layers)]
    pairs = ((codec.forward, getattr(first, side).forward) for _, side, codec in profile.codecs())
    return not all(ours is not None and theirs is not None and torch.equal(ours, theirs) for ours, theirs in pairs)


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
    require_matching_weights(profile, identity.name, profile.layers, responses)
    _accepted[profile] = weakref.ref(model)


def require_matching_weights(
    profile: Profile,
    name: str | None,
    codecs: Mapping[int, LayerCodec],
    value_weights: Mapping[int, Tensor],
    gather: Callable[[Any], list[Any]] = lambda own: [own],
) -> None:
    """`codecs` and `value_weights` [KV heads · D, inputs] are this rank's. `gather` collects from every rank.

    Where the measurement proves nothing either way, the profile must have the model's `name`.
    """
    grams: dict[int, Tensor] = {}
    for part in gather({index: _rotated_gram(codecs[index].value, weight) for index, weight in value_weights.items()}):
        grams |= {index: grams.get(index, 0) + gram for index, gram in part.items()}
    units = [gram / gram.norm() for gram in grams.values()]
    cosines = [float((a * b).sum()) for a, b in itertools.combinations(units, 2) if a.shape == b.shape]
    if cosines and statistics.mean(cosines) >= min(_ENOUGH, _DEVIATIONS * 2 / sum(map(len, units))):
        return
    fix = "Use this model's own files, or leave the profile out to calibrate."
    if cosines and _has_known_form(profile):
        raise OscarError(f"These rotations are for another model: they do not fit its value weights. {fix}")
    if not (cosines or profile.identity.name):
        say("Warning: the model's value weights cannot be read, so nothing shows that these rotations are its own.")
    elif short_name(profile.identity.name or "?").lower() != short_name(name or "").lower():
        raise OscarError(
            f"These rotations are for {profile.identity.name or 'an unnamed model'}, and nothing shows that they fit "
            f"this one. {fix} If they are its own, say so with `oscar-kv profile import PROFILE --model MODEL -o NEW`."
        )


def _has_known_form(profile: Profile) -> bool:
    if "original" in profile.origin:
        return profile.origin["original"].get("value", {}).get("objective") in _OBJECTIVES
    return traits(profile.method) is PAPER


def _rotated_gram(codec: Codec, weight: Tensor) -> Tensor:
    """The rotated heads' sum of W·Wᵀ [D, D], less the multiple of the identity that any rotation keeps."""
    heads = weight.detach().float().unflatten(0, (-1, codec.head_dim))
    left, _, right = torch.linalg.svd(torch.eye(codec.head_dim) if codec.forward is None else codec.forward.cpu())
    rotation = left @ right  # without any stretch, which would look alike on every model
    gram = (rotation.mT @ (heads @ heads.mT).cpu() @ rotation).sum(0)
    return gram - gram.diagonal().mean() * torch.eye(codec.head_dim)
