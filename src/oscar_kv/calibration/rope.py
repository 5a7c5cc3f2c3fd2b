"""How a layer's keys and queries turn with position, and what their moments become over a long context.

Short prompts leave the slow RoPE channels almost still. A codec fitted to that collapses at far positions, so moments
are averaged over all the positions that the model may serve.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_kv.models import is_latent
from oscar_kv.profile import ModelIdentity
from oscar_kv.profile.identity import layer_config

MIN_CONTEXT = 131_072

# Used only where there is no model to ask: with one, `Rope.matching` reads the layout off its keys.
_INTERLEAVED = ("cohere", "cohere2", "ernie4_5", "ernie4_5_moe", "glm", "glm4", "helium", "llama4_text")
_NONE_IN_FULL_LAYERS = ("afmoe", "cohere2", "exaone4")


@dataclass(frozen=True, eq=False)
class Rope:
    """Pair i of the leading channels turns by frequencies[i] a position. Tensors are float64, on the CPU."""

    head_dim: int
    frequencies: Tensor  # [pairs]; none in a layer without RoPE
    interleaved: bool = False  # pairs are neighbours, not half the rotary width apart
    context: int = MIN_CONTEXT

    def turn(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """Vectors [..., n, D] as they would be `positions` [n] later."""
        first, second = self._pairs()
        angles = positions.double().cpu()[:, None] * self.frequencies
        cos, sin, turned = angles.cos().to(vectors), angles.sin().to(vectors), vectors.clone()
        turned[..., first] = vectors[..., first] * cos - vectors[..., second] * sin
        turned[..., second] = vectors[..., second] * cos + vectors[..., first] * sin
        return turned

    def spread_mean(self, mean: Tensor) -> Tensor:
        """E[x] [heads, D] once each vector has moved on by a uniformly random part of the context."""
        basis, rates = self._eigenbasis()
        return (mean.to(basis) @ basis * self._mean_phase(rates) @ basis.mH).real

    def spread_moment(self, moment: Tensor) -> Tensor:
        """E[xᵀx] [heads, D, D] after the same move. In RoPE's eigenbasis that only damps each entry."""
        basis, rates = self._eigenbasis()
        inner = basis.mH @ moment.to(basis) @ basis * self._mean_phase(rates - rates[:, None])
        return (basis @ inner @ basis.mH).real

    def matching(self, keys: Sequence[Tensor], shift: int) -> Rope:
        """The layout that best explains keys [heads, n, D] seen twice, `shift` positions apart."""
        layouts = [dataclasses.replace(self, frequencies=self.frequencies[:0])] + [
            dataclasses.replace(self, frequencies=sign * self.frequencies, interleaved=interleaved)
            for sign in (1, -1)
            for interleaved in (False, True)
        ]
        before, after = keys
        shifts = torch.full((before.shape[1],), shift)
        return min(layouts, key=lambda layout: float((layout.turn(before, shifts) - after).norm()))

    def _pairs(self) -> tuple[slice, slice]:
        count = len(self.frequencies)
        if self.interleaved:
            return slice(0, 2 * count, 2), slice(1, 2 * count, 2)
        return slice(0, count), slice(count, 2 * count)

    def _eigenbasis(self) -> tuple[Tensor, Tensor]:
        """A unitary B and rates ω such that moving on by p multiplies x·B by exp(iωp)."""
        first, second = (torch.arange(self.head_dim)[part] for part in self._pairs())
        basis, rates = torch.eye(self.head_dim, dtype=torch.complex128), torch.zeros(self.head_dim).double()
        basis[first, first] = basis[first, second] = 0.5**0.5
        basis[second, first], basis[second, second] = 0.5**0.5 * 1j, 0.5**0.5 * -1j
        rates[first], rates[second] = self.frequencies, -self.frequencies
        return basis, rates

    def _mean_phase(self, rates: Tensor) -> Tensor:
        half = rates * self.context / 2
        return torch.exp(1j * half) * torch.sinc(half / torch.pi)


def model_rope(config: Any, layer: int) -> Rope:
    """The RoPE that the config describes for a full-attention layer, even if that layer skips it."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    text = layer_config(config.get_text_config(decoder=True), layer)
    size = ModelIdentity.from_config(config).shape(layer).key_dim
    context = max(MIN_CONTEXT, getattr(text, "max_position_embeddings", None) or 0)
    parameters, extra = getattr(text, "rope_parameters", None) or {}, {}
    if "full_attention" in parameters:
        parameters, extra = parameters["full_attention"] or {}, {"layer_type": "full_attention"}
    if parameters.get("rope_type") in ROPE_INIT_FUNCTIONS:
        frequencies = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](text, **extra)[0].double().cpu()
    elif parameters.get("rope_theta"):
        share = 1.0 if is_latent(config) else parameters.get("partial_rotary_factor") or 1.0  # a rotary key all turns
        width = int(size * share) // 2 * 2
        frequencies = parameters["rope_theta"] ** -(torch.arange(0, width, 2).double() / width)
    else:
        frequencies = torch.zeros(0).double()
    return Rope(size, frequencies[: size // 2], text.model_type in _INTERLEAVED, context)


def layer_rope(config: Any, layer: int) -> Rope:
    """One full-attention layer's RoPE, from the config alone."""
    text, rope = config.get_text_config(decoder=True), model_rope(config, layer)
    applies = getattr(text, "no_rope_layers", None)  # despite its name, 1 marks a layer that has RoPE
    if (applies and not applies[layer]) or (text.model_type in _NONE_IN_FULL_LAYERS and text.sliding_window):
        return dataclasses.replace(rope, frequencies=rope.frequencies[:0])
    return rope
