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
_IN_BOTH = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_linear", "longcat_flash", "minicpm3")
_NOT_IN_SGLANG = {  # with the reason
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], "its indexer works only with its own pool and attention backend"),
    "mistral4": "it reads the model only in Mistral's own layout, and a profile fits transformers'",
}


def require_known_order(config: Any) -> None:
    if is_latent(config) and (kind := ModelIdentity.from_config(config).model_type) not in (*_IN_BOTH, *_NOT_IN_SGLANG):
        raise OscarError(
            "In a server the 2-bit cache takes latent attention only as in DeepSeek-V2 to V3.2, Kimi-K2, Kimi-Linear, "
            f"GLM-4.7-Flash, GLM-5, LongCat, MiniCPM3 and Mistral 4, and not that of a {kind} model. "
            "Use another --kv-cache-dtype."
        )


def require_server(config: Any, server: str) -> None:
    if server == "SGLang" and (kind := config.get_text_config(decoder=True).model_type) in _NOT_IN_SGLANG:
        raise OscarError(
            f"In SGLang the 2-bit cache cannot serve a {kind} model: {_NOT_IN_SGLANG[kind]}. "
            "Use vLLM, with --engine vllm."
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
    alike = "deepseek_v2", "kimi_linear", "minicpm3", "mistral4"  # vLLM runs transformers' own code for the last
    return is_latent(config) and text.model_type not in alike and moves


def _paired(codec: Codec) -> Codec:
    order, same = torch.arange(codec.head_dim).view(2, -1).T.flatten(), torch.eye(codec.head_dim)[None]
    forward, backward = (same if matrix is None else matrix for matrix in (codec.forward, codec.backward))
    mean = None if codec.mean is None else codec.mean[:, order]
    return dataclasses.replace(codec, forward=forward[:, order], backward=backward[..., order], mean=mean)
