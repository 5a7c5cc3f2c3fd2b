"""Everything that turns one layer's keys, or its values, into bytes and back."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from oscar_kv.codec import packing
from oscar_kv.codec.rounding import QUANTIZERS, SCALE_DTYPE, Quantizer
from oscar_kv.errors import OscarError

SIDES = ("key", "value")
GROUP_SIZES = (32, 64, 128)
MAX_HEAD_DIM = 512
TENSOR_FIELDS = ("forward", "backward", "mean", "feedback")


def fit_group_size(group_size: int, head_dim: int) -> int:
    """The group size in effect: at most a vector, and a whole vector where the head size is no power of two."""
    if group_size not in GROUP_SIZES:
        raise OscarError(f"The group size {group_size} is not supported. Use 32, 64 or 128.")
    return min(group_size, head_dim) if head_dim.bit_count() == 1 else head_dim


@dataclass(frozen=True, eq=False)
class Codec:
    """A vector x is stored as the rounded y = (x − mean)·forward, and stands for ŷ·backward + mean.

    Tensors are float32. Their first axis is the KV head, or 1 where all heads share them. The matrices need not be
    orthogonal, nor each other's inverse; without them the vector is rounded as it comes. With feedback rounding, `bits`
    and `step` may be tuples, with an entry for each head.
    """

    head_dim: int
    bits: int | tuple[int, ...]
    group_size: int
    rounding: str  # the name of a `Quantizer`
    clip: float = 1.0  # for minmax
    step: float | tuple[float, ...] = 1.0  # for feedback
    forward: Tensor | None = None  # [heads, D, D]
    backward: Tensor | None = None  # [heads, D, D]
    mean: Tensor | None = None  # [heads, D]
    feedback: Tensor | None = None  # [heads, D, D]; only the part above the diagonal counts

    def __post_init__(self) -> None:
        size = self.head_dim
        if size % 16 or not 16 <= size <= MAX_HEAD_DIM:
            raise OscarError(
                f"Head size {size} is not supported. Use a model with a multiple of 16, up to {MAX_HEAD_DIM}."
            )
        allowed = self.quantizer.widths if self.rounding in QUANTIZERS else ()
        for bits in self.widths():
            if bits not in allowed or (bits == 1 and size % 32):  # a vector's codes must fill whole 32-bit words
                raise OscarError(
                    f"There is no {bits}-bit {self.rounding!r} rounding at head size {size}. Calibrate again."
                )
        for setting in (self.bits, self.step):
            if isinstance(setting, tuple) and (not self.quantizer.has_feedback or len(setting) != self.heads):
                raise OscarError(f"The settings {list(setting)} do not match the matrices' heads. Calibrate again.")
        if self.group_size not in {fit_group_size(asked, size) for asked in GROUP_SIZES}:
            raise OscarError(f"Groups of {self.group_size} do not fit head size {size}. Calibrate again.")
        if not 0 < self.clip <= 1:
            raise OscarError(f"The clip ratio {self.clip} is out of range. Use a value above 0 and at most 1.")
        if not all(0 < step < math.inf for step in self.steps()):
            raise OscarError(f"The rounding step {self.step} is not a positive number. Calibrate again.")
        if (self.forward is None) != (self.backward is None) or (self.feedback is None) == self.quantizer.has_feedback:
            raise OscarError(f"The matrices do not match {self.rounding!r} rounding. Calibrate again.")
        for name, tensor in self.tensors().items():
            shape = (size,) if name == "mean" else (size, size)
            if tensor.dtype != torch.float32 or tensor.shape[1:] != shape or len(tensor) not in (1, self.heads):
                raise OscarError(
                    f"The {name} tensor {list(tensor.shape)} has the wrong shape or type. Calibrate again."
                )

    def __deepcopy__(self, memo: dict[int, Any]) -> Codec:
        return self  # never changed, so copies of a profile share it

    @property
    def quantizer(self) -> Quantizer:
        return QUANTIZERS[self.rounding]

    @property
    def heads(self) -> int:
        """The number of KV heads that this codec is for; 1 if it serves any number."""
        return max((len(tensor) for tensor in self.tensors().values()), default=1)

    def widths(self, heads: int = 1) -> tuple[int, ...]:
        """Each head's bits. One width that all share is repeated `heads` times."""
        return self.bits if isinstance(self.bits, tuple) else (self.bits,) * heads

    def steps(self, heads: int = 1) -> tuple[float, ...]:
        return self.step if isinstance(self.step, tuple) else (self.step,) * heads

    @property
    def mean_bits(self) -> float:
        return sum(self.bits) / len(self.bits) if isinstance(self.bits, tuple) else self.bits

    @property
    def has_centre(self) -> bool:
        return self.quantizer.scales == 2

    @property
    def scale_count(self) -> int:
        """The 16-bit numbers of a vector: each group's scale, followed by its centre where there is one."""
        return self.head_dim // self.group_size * self.quantizer.scales

    @property
    def vector_bytes(self) -> float:
        """The bytes of one vector's codes and scales, averaged over the heads."""
        return self.head_dim * self.mean_bits / 8 + self.scale_count * SCALE_DTYPE.itemsize

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in TENSOR_FIELDS if (tensor := getattr(self, name)) is not None}

    def to(self, device: torch.device | str) -> Codec:
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return dataclasses.replace(self, **moved)

    def for_heads(self, first: int, count: int) -> Codec:
        """The codec of a tensor-parallel rank's KV heads."""
        parts: dict[str, Any] = self.tensors() | {"bits": self.widths(), "step": self.steps()}
        cut = {name: part[first : first + count] for name, part in parts.items() if len(part) > 1}
        return dataclasses.replace(self, **cut)

    def folded(self) -> Codec:
        """The codec for vectors that arrive multiplied by `forward`, and whose reader applies `backward`."""
        if self.forward is None:
            return self
        mean = None if self.mean is None else (self.mean[:, None] @ self.forward)[:, 0]
        return dataclasses.replace(self, forward=None, backward=None, mean=mean)

    def encode(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors [heads, tokens, D] to uint8 [heads, tokens, D·bits/8] and scales [heads, tokens, scale_count]."""
        vectors = vectors.float()
        if self.mean is not None:
            vectors = vectors - self.mean[:, None]
        if self.forward is not None:
            vectors = vectors @ self.forward
        codes, scales = self.quantizer.quantize(vectors.unflatten(-1, (-1, self.group_size)), self)
        return packing.pack_heads(codes.flatten(-2).to(torch.uint8), self.widths()), scales.flatten(-2).to(SCALE_DTYPE)

    def dequantize(self, packed: Tensor, scales: Tensor) -> Tensor:
        """The results of `encode` to float32 vectors ŷ [heads, tokens, D] in the stored basis."""
        codes = packing.unpack_heads(packed, self.widths()).unflatten(-1, (-1, self.group_size))
        scales = scales.float().unflatten(-1, (codes.shape[-2], self.quantizer.scales))
        return self.quantizer.dequantize(codes, scales, self).flatten(-2)

    def restore(self, vectors: Tensor) -> Tensor:
        """Vectors [heads, n, D] from the stored basis back to the model's."""
        if self.backward is not None:
            vectors = vectors @ self.backward
        return vectors if self.mean is None else vectors + self.mean[:, None]

    def decode(self, packed: Tensor, scales: Tensor) -> Tensor:
        """The results of `encode` to float32 vectors [heads, tokens, D] in the model's basis."""
        return self.restore(self.dequantize(packed, scales))


def join_heads(choices: Sequence[Codec]) -> Codec:
    """The feedback codec whose head h is that of `choices[h]`."""
    heads = [codec.for_heads(head, 1) for head, codec in enumerate(choices)]
    tensors: dict[str, Any] = {name: torch.cat([one.tensors()[name] for one in heads]) for name in heads[0].tensors()}
    widths, steps = tuple(one.widths()[0] for one in heads), tuple(one.steps()[0] for one in heads)
    return dataclasses.replace(heads[0], bits=widths, step=steps, **tensors)


@dataclass(frozen=True, eq=False)
class LayerCodec:
    key: Codec
    value: Codec

    def widths(self, heads: int) -> list[tuple[int, int]]:
        """The bits of each KV head's keys and values."""
        return list(zip(self.key.widths(heads), self.value.widths(heads), strict=True))

    def token_bytes(self, heads: int) -> int:
        """Packed bytes of one token in all of the layer's KV heads."""
        return round(heads * (self.key.vector_bytes + self.value.vector_bytes))

    def to(self, device: torch.device | str) -> LayerCodec:
        return LayerCodec(self.key.to(device), self.value.to(device))

    def for_heads(self, first: int, count: int) -> LayerCodec:
        return LayerCodec(self.key.for_heads(first, count), self.value.for_heads(first, count))

    def with_folded_values(self) -> LayerCodec:
        """For a model whose `v_proj` applies `value.forward` and whose `o_proj` applies `value.backward`."""
        return self._folded

    @functools.cached_property
    def _folded(self) -> LayerCodec:
        """One object for every cache of a profile, so that they share one copy of its matrices on the GPU."""
        return LayerCodec(self.key, self.value.folded())
