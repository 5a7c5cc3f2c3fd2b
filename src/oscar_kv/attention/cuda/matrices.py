"""A layer's codec matrices, converted to the layouts that the kernels read (`Side` in layout.cuh)."""

import itertools
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention.cuda import arguments
from oscar_kv.attention.cuda.variant import MAX_MIXED_HEADS, is_mla
from oscar_kv.codec import Codec, LayerCodec
from oscar_kv.codec.rounding import clip_rank

_GAIN = 256  # MATRIX_GAIN in vectors.cuh
_arranged: weakref.WeakKeyDictionary[LayerCodec, dict[Any, "Matrices"]] = weakref.WeakKeyDictionary()


class Matrices:
    """Owns the device tensors that the argument structures in `sides` point to."""

    def __init__(self, codec: LayerCodec, heads: int, device: torch.device) -> None:
        self._heads, self._device = heads, device
        self._tensors: list[Tensor] = []
        sizes = codec.key.head_dim, codec.value.head_dim
        self.sides = (self._side(codec.key, True, False), self._side(codec.value, is_mla(*sizes), True))
        parts = [size // math.gcd(*sizes) for size in sizes]
        bits = (width * part for both in codec.widths(heads) for width, part in zip(both, parts, strict=True))
        self.bits_before = arguments.RunningBits(0, *itertools.islice(itertools.accumulate(bits), 2 * MAX_MIXED_HEADS))

    @classmethod
    def of(cls, codec: LayerCodec, heads: int, device: torch.device) -> "Matrices":
        """Return the shared instance, so that all caches of one profile use one copy."""
        known = _arranged.setdefault(codec, {})
        if (heads, device) not in known:
            known[heads, device] = cls(codec, heads, device)
        return known[heads, device]

    def _keep(self, tensor: Tensor) -> int:
        self._tensors.append(tensor.to(self._device).expand(self._heads, *tensor.shape[1:]).contiguous())
        return self._tensors[-1].data_ptr()

    def _matrix(self, matrix: Tensor | None, unit: float | None = None) -> Any:
        if matrix is None:
            return arguments.Matrix(None, 1.0)
        unit = unit or _unit(matrix)
        return arguments.Matrix(self._keep(_fragments(matrix / unit)), unit)

    def _side(self, codec: Codec, scored: bool, summed: bool) -> Any:
        """A side is `scored` against the queries, or `summed` into the output. MLA's latent is both."""
        side, backward = arguments.Side(self._matrix(codec.forward), self._matrix(None)), codec.backward
        if scored:
            backward = torch.eye(codec.head_dim)[None] if backward is None else backward
            # A stored vector is about the model's times the matrix's gain. Divided by `units`, it fits fp16 up to a
            # root mean square of 100,000, and keeps full precision down to 0.001.
            gains = torch.ones(1) if codec.forward is None else codec.forward.square().sum(-2).mean(-1).sqrt()
            side.units = self._keep((8 * gains).log2().round().exp2())
        if backward is not None:
            unit = max(_unit(backward.mT) * scored, _unit(backward) * summed)
            side.query = self._matrix(backward.mT if scored else None, unit)
            side.backward = self._matrix(backward if summed else None, unit)
            side.backward_rows = self._keep((backward / unit).half())
        side.steps, side.clip_rank = (
            self._keep(torch.tensor(codec.steps(), dtype=torch.float32)),
            clip_rank(codec.clip, codec.head_dim),
        )
        if codec.mean is not None:
            side.mean = self._keep(codec.mean)
        if codec.feedback is not None:
            weights = -codec.feedback.triu(1)
            columns, rows = torch.tril_indices(codec.head_dim // 16, codec.head_dim // 16)
            side.feedback = self._keep(_fragments(weights)[:, columns, rows])  # the tiles that are not all zero
            side.blocks = self._keep(_diagonal_blocks(weights))
        return side


def _unit(matrix: Tensor) -> float:
    return matrix.abs().sum(-2).max().item() / _GAIN


def _fragments(matrix: Tensor) -> Tensor:
    """Rearrange [heads, D, D] as fp16 mma fragments [heads, D / 16 columns, D / 16 rows, 32 lanes, 8].

    Row 16k + 8b + 2t + e of column 16p + 8n + g goes to [p, k, 4g + t, 4n + 2b + e], so one load feeds two mmas.
    """
    pairs = matrix.shape[-1] // 16
    return matrix.half().reshape(-1, pairs, 2, 4, 2, pairs, 2, 8).permute(0, 5, 1, 7, 3, 6, 2, 4)


def _diagonal_blocks(matrix: Tensor) -> Tensor:
    """The 8 × 8 diagonal blocks of [heads, D, D]. Row 2j + e of column 2t + c goes to [block, j, t, c, e]."""
    blocks = matrix.shape[-1] // 8
    return matrix.reshape(-1, blocks, 4, 2, blocks, 4, 2).diagonal(dim1=1, dim2=4).permute(0, 5, 1, 3, 4, 2)
