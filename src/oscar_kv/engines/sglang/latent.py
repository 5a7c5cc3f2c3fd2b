"""SGLang's multi-head latent attention (MLA), always absorbed: its one key is the latent, then the RoPE key."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from oscar_kv.engines.sglang.support import BACKEND
from oscar_kv.engines.sglang.upstream import MLA_HANDLERS, resolve
from oscar_kv.errors import OscarError
from oscar_kv.models.latent import Expansion
from oscar_kv.serving.calibration import Heads
from oscar_kv.serving.expanded import Expanded
from oscar_kv.serving.latent import in_profiles_order


def is_latent(block: Any) -> bool:
    return hasattr(block, "w_kc")


def children(block: Any) -> Iterable[Any]:
    """List a block's modules. Of MLA's two attention layers, only the absorbed one runs."""
    return [block.attn_mqa] if hasattr(block, "attn_mqa") else block.children()


def always_absorb(model: Any) -> None:
    """Force absorbed MLA. SGLang would expand a first chunk's keys, and write its latents into the pool itself."""
    if not any(map(is_latent, model.modules())):
        raise OscarError(
            "The 2-bit cache packs a latent only in SGLang's own latent attention. "
            "Start without --model-impl transformers."
        )
    handlers = resolve(MLA_HANDLERS)
    handlers.AttentionBackendRegistry.register(BACKEND, lambda *_: handlers.AttnForwardMethod.MLA)


def expanded_of(block: Any, dtype: torch.dtype) -> Expanded | None:
    """None for GGUF's matrices, and for DeepGEMM's, which have a scale for each block. One for all does not matter."""
    if block.w_kc is None or getattr(block, "use_deep_gemm_bmm", False):
        return None
    return Expanded(Expansion(block.w_kc, block.w_vc.mT), dtype)


class Unabsorbed:
    """Recovers each head's queries and outputs for calibration, as absorbed MLA passes neither through attention."""

    def __init__(self, config: Any, project: Callable[[Any, Tensor], Tensor]) -> None:
        self._config, self._project = config, project

    def hook(self, block: Any, hooks: contextlib.ExitStack) -> None:
        if not hasattr(block, "_split_q_nope_pe"):  # MiniCPM3
            hooks.enter_context(block.q_b_proj.register_forward_hook(functools.partial(self._keep_projected, block)))
            return
        block._split_q_nope_pe = functools.partial(self._keep, block._split_q_nope_pe)
        hooks.callback(delattr, block, "_split_q_nope_pe")

    def _keep(self, split: Callable[..., tuple[Tensor, ...]], *arguments: Any) -> tuple[Tensor, ...]:
        self._q_nope, *_ = parts = split(*arguments)  # the queries' channels without RoPE
        return parts

    def _keep_projected(self, block: Any, _: Any, __: Any, output: tuple[Tensor, ...]) -> None:
        self._q_nope = output[0].unflatten(1, (-1, block.qk_head_dim))[..., : block.qk_nope_head_dim]

    def heads(self, block: Any, absorbed: Heads) -> Heads:
        """Expand the call that `block` is making. `absorbed` has queries [tokens, heads, latent + RoPE channels]."""
        queries, keys, latent, mixed, scoring, _ = absorbed
        rank = latent.shape[2]
        if hasattr(block, "kv_b_proj"):
            weight = self._project(block.kv_b_proj, torch.eye(rank).to(latent)).T
            expansion = Expansion.from_weight(weight, queries.shape[1], block.v_head_dim)
        else:  # MiniCPM3 keeps only its two halves
            scale = 1 if block.w_scale is None else block.w_scale
            expansion = Expansion(block.w_kc.to(latent) * scale, block.w_vc.mT.to(latent) * scale)
        q_rope, k_rope = (in_profiles_order(each[..., rank:], self._config) for each in (queries, keys))
        output = expansion.restore(mixed[None])[0]
        return Heads(torch.cat([self._q_nope, q_rope], 2), k_rope, latent, output, scoring, expansion)
