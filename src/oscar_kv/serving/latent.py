"""MLA in a server. Every rank keeps the whole latent, and attends to it with its own query heads.

Both servers leave the two channels of a rotary pair side by side, as the weights have them. For most of these models
transformers moves them half a key apart, and a profile is always in transformers' order.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from oscar_kv.codec import Codec, LayerCodec
from oscar_kv.errors import OscarError
from oscar_kv.models import is_latent, is_sparse
from oscar_kv.profile import ModelIdentity, Profile

# Each has been compared with transformers in the servers that take it.
_KNOWN = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa")


def require_known_order(config: Any) -> None:
    if is_latent(config) and (kind := ModelIdentity.from_config(config).model_type) not in _KNOWN:
        raise OscarError(
            f"In a server the 2-bit cache takes latent attention only as in DeepSeek-V2 to V3.2, Kimi-K2, "
            f"GLM-4.7-Flash and GLM-5, and not that of a {kind} model. Use another --kv-cache-dtype."
        )


def in_servers_order(profile: Profile, config: Any) -> Profile:
    """The same codes from a server's rotary keys, so that no step has to move a channel."""
    if not _is_moved(config):
        return profile
    moved = functools.cache(lambda codec: LayerCodec(_paired(codec.key), codec.value))  # layers may share a codec
    return dataclasses.replace(profile, layers={index: moved(codec) for index, codec in profile.layers.items()})


def in_profiles_order(rotary: Tensor, config: Any) -> Tensor:
    """A server's rotary keys, or that part of its queries, as transformers has them."""
    return rotary.unflatten(-1, (-1, 2)).mT.flatten(-2) if _is_moved(config) else rotary


def _is_moved(config: Any) -> bool:
    text = config.get_text_config(decoder=True)
    moves = is_sparse(config) or getattr(text, "rope_interleave", True)
    return is_latent(config) and text.model_type != "deepseek_v2" and moves


def _paired(codec: Codec) -> Codec:
    order, same = torch.arange(codec.head_dim).view(2, -1).T.flatten(), torch.eye(codec.head_dim)[None]
    forward, backward = (same if matrix is None else matrix for matrix in (codec.forward, codec.backward))
    mean = None if codec.mean is None else codec.mean[:, order]
    return dataclasses.replace(codec, forward=forward[:, order], backward=backward[..., order], mean=mean)
