"""One side of a layer's window buffer, and the 8-bit format of its vectors.

An 8-bit vector x is stored as the codes round(y / scale) + 128, with y = (x − mean)·gains and scale = max|y| / 127.
Only keys have a mean and gains, as a few of their channels can dwarf the rest. Nothing is rotated, so a new token is
in its window before its own query attends.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from oscar_kv.codec import Codec

OFFSET, TOP = 128, 127
_MOST_GAIN = 8  # bits, either way


def channel_gains(codec: Codec) -> Tensor:
    """Float32 [heads, D], about 1 / sqrt(each channel's spread). As powers of two, they divide 16-bit queries exactly.

    Queries are large in the same channels as keys, so evening the keys out fully would more than double the error.
    """
    if codec.forward is None:
        return torch.ones(1, codec.head_dim, dtype=torch.float32, device="cpu")
    bits = codec.forward.cpu().norm(dim=2).log2().nan_to_num(0, 0, 0) / 2
    return (bits - bits.median(1, keepdim=True).values).round().clamp(-_MOST_GAIN, _MOST_GAIN).exp2()


@dataclass(frozen=True, eq=False)
class WindowSide:
    """The keys or the values of a window buffer. A vector is named by its entry and its offset in that entry."""

    vectors: Tensor  # [entries, KV heads, positions, D], in the model's dtype or as uint8 codes
    scales: Tensor | None = None  # float32 [entries, KV heads, positions], with codes
    mean: Tensor | float = 0.0  # [KV heads, D]
    gains: Tensor | float = 1.0

    def write(self, entries: Tensor, offsets: Tensor, vectors: Tensor) -> None:
        """Store `vectors` [n, KV heads, D]."""
        if self.scales is not None:
            vectors, self.scales[entries, :, offsets] = self._encode(vectors)
        self.vectors[entries, :, offsets] = vectors.to(self.vectors.dtype)

    def read(self, entries: Tensor, offsets: Tensor) -> Tensor:
        """Vectors [n, KV heads, D]. Codes become float32."""
        vectors = self.vectors[entries, :, offsets]
        return vectors if self.scales is None else self._decode(vectors, self.scales[entries, :, offsets])

    def rounded(self, vectors: Tensor) -> Tensor:
        """What `read` would give after a `write` of `vectors` [n, KV heads, D]."""
        return vectors if self.scales is None else self._decode(*self._encode(vectors))

    def _encode(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        vectors = (vectors.float() - self.mean) * self.gains
        scales = vectors.abs().amax(-1) / TOP
        return (vectors / scales[..., None]).nan_to_num(0, 0, 0).round().clamp(-TOP, TOP) + OFFSET, scales

    def _decode(self, codes: Tensor, scales: Tensor) -> Tensor:
        return (codes.float() - OFFSET) * scales[..., None] / self.gains + self.mean
