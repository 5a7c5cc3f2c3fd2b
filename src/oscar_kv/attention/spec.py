"""The byte layout of one layer's pool and windows. docs/design.md draws it."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from oscar_kv.attention.batch import Windows
from oscar_kv.attention.windows import WindowSide, channel_gains
from oscar_kv.codec import Codec, LayerCodec
from oscar_kv.codec.rounding import SCALE_DTYPE
from oscar_kv.errors import OscarError

PAGE = 64  # token slots in a page; slot s is in page s // PAGE
KERNEL_ROUNDINGS = ("feedback", "minmax", "absmax")  # the quantizers that the kernels have, in their enums' order


@dataclass(frozen=True, eq=False)
class Section:
    """Keys or values of adjacent KV heads with equal bit widths, as views [heads, pages, PAGE, n] of a pool."""

    heads: slice
    bits: int
    codes: Tensor
    scales: Tensor


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """Describes a layer's two uint8 buffers, each with any stride between its entries.

    The pool [pages, page_bytes] has every token as codes. The window buffer [entries, window_bytes] has the sinks
    and rings: an entry is a request slot's, or with paged windows a page of one. The two may view the same memory.
    """

    codec: LayerCodec
    kv_heads: int
    windows: Windows
    dtype: torch.dtype  # the model's, and that of 16-bit windows

    def __post_init__(self) -> None:
        for side in self.sides:
            if side.heads not in (1, self.kv_heads):
                raise OscarError(
                    f"The profile has {side.heads} KV heads and the model {self.kv_heads}. Calibrate again."
                )

    @property
    def sides(self) -> tuple[Codec, Codec]:
        return self.codec.key, self.codec.value

    @property
    def elements(self) -> int:
        """The number of elements in one token's keys and values."""
        return self.kv_heads * sum(side.head_dim for side in self.sides)

    @cached_property
    def page_bytes(self) -> int:
        return PAGE * self.codec.token_bytes(self.kv_heads)

    @cached_property
    def window_bytes(self) -> int:
        """Of one entry: keys, values, and at 8 bits the scales of both, padded to 16 bytes."""
        token = self.elements * self._window_dtype.itemsize + (self.windows.bits == 8) * self.kv_heads * 8
        return -(-self.windows.entry_size * token // 16) * 16

    @property
    def _window_dtype(self) -> torch.dtype:
        return torch.uint8 if self.windows.bits == 8 else self.dtype

    @cached_property
    def key_gains(self) -> Tensor:
        """Float32 [KV heads, D] on the CPU, for 8-bit windows."""
        return channel_gains(self.codec.key).expand(self.kv_heads, -1).contiguous()

    def allocate(self, pages: int, requests: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
        """Allocate a pool and a window buffer, both zeroed."""
        pool = torch.zeros(pages, self.page_bytes, dtype=torch.uint8, device=device)
        return pool, pool.new_zeros(requests, self.window_bytes)

    def window_sides(self, window_buffer: Tensor) -> tuple[WindowSide, WindowSide]:
        """View a window buffer's keys and values."""
        shape, device = (self.kv_heads, self.windows.entry_size), window_buffer.device
        sizes = [math.prod(shape) * side.head_dim for side in self.sides]
        elements = window_buffer.view(self._window_dtype)
        keys, values = (part.unflatten(1, (*shape, -1)) for part in elements[:, : sum(sizes)].split(sizes, 1))
        if self.windows.bits == 16:
            return WindowSide(keys), WindowSide(values)
        scales = elements.narrow(1, sum(sizes), 8 * math.prod(shape)).view(torch.float32).unflatten(1, (*shape, 2))
        mean = 0.0 if self.codec.key.mean is None else self.codec.key.mean.to(device)
        return WindowSide(keys, scales[..., 0], mean, self.key_gains.to(device)), WindowSide(values, scales[..., 1])

    def exact(self, window_buffer: Tensor) -> tuple[Tensor, Tensor]:
        """The `vectors` of `window_sides`."""
        keys, values = self.window_sides(window_buffer)
        return keys.vectors, values.vectors

    def sections(self, pool: Tensor) -> tuple[list[Section], list[Section]]:
        """View a pool's keys and values. In a page, each head has key codes, value codes, then each token's scales."""
        found: tuple[list[Section], list[Section]] = [], []
        counts, first, at = [side.scale_count for side in self.sides], 0, 0
        for widths, alike in itertools.groupby(self.codec.widths(self.kv_heads)):
            heads = len(list(alike))
            sizes = [PAGE * side.head_dim * bits // 8 for side, bits in zip(self.sides, widths, strict=True)]
            sizes.append(PAGE * sum(counts) * SCALE_DTYPE.itemsize)
            run = pool[:, at : at + heads * sum(sizes)].unflatten(1, (heads, -1)).transpose(0, 1)
            *codes, both = run.split(sizes, -1)
            scales = both.view(SCALE_DTYPE).unflatten(-1, (PAGE, sum(counts))).split(counts, -1)
            for side, bits, own_codes, own_scales in zip(found, widths, codes, scales, strict=True):
                side.append(Section(slice(first, first + heads), bits, own_codes.unflatten(-1, (PAGE, -1)), own_scales))
            first, at = first + heads, at + heads * sum(sizes)
        return found


def scatter(side: list[Section], slots: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Write `Codec.encode`'s codes, uint8 [heads, n, bytes], and scales [heads, n, scale count] to slots [n]."""
    pages, offsets = slots // PAGE, slots % PAGE
    for section in side:
        section.codes[:, pages, offsets] = codes[section.heads, :, : section.codes.shape[-1]]
        section.scales[:, pages, offsets] = scales[section.heads]


def gather(side: list[Section], slots: Tensor) -> tuple[Tensor, Tensor]:
    """Read the codes and scales at slots [n], in the shapes that `scatter` takes."""
    pages, offsets = slots // PAGE, slots % PAGE
    codes = side[0].codes.new_zeros(side[-1].heads.stop, len(slots), max(part.codes.shape[-1] for part in side))
    for section in side:
        codes[section.heads, :, : section.codes.shape[-1]] = section.codes[:, pages, offsets]
    return codes, torch.cat([section.scales[:, pages, offsets] for section in side])
