"""The kernels' descriptions of a layer, made once, and of a step's tasks, made once for all layers."""

import ctypes
import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention.batch import QueryRange, Windows
from oscar_kv.attention.cpu.arguments import BLOCK, STRIP, Chunk, QueryBlock, Side, Split, Write
from oscar_kv.attention.cpu.language import LANES
from oscar_kv.attention.spec import KERNEL_ROUNDINGS, LayerSpec
from oscar_kv.attention.windows import channel_gains
from oscar_kv.codec import Codec
from oscar_kv.codec.rounding import clip_rank

SPLIT = 2048  # packed tokens in one task; fixed, so that results depend on neither the threads nor the batch

# Kept apart from the stores, so that a copied store holds no addresses. Caches of one profile share its matrices.
_sides: weakref.WeakKeyDictionary[LayerSpec, Any] = weakref.WeakKeyDictionary()
_matrices = weakref.WeakKeyDictionary[Codec, dict[str, Tensor]](), weakref.WeakKeyDictionary[Codec, dict[str, Tensor]]()


def sides_of(spec: LayerSpec) -> Any:
    """A `Side` for the keys and the values of each KV head. It lives as long as the spec."""
    return _sides.get(spec) or _sides.setdefault(spec, _describe(spec))


def _describe(spec: LayerSpec) -> Any:
    sides = (Side * (2 * spec.kv_heads))()
    pool, entry = spec.allocate(1, 1, "cpu")  # only to read offsets from the spec's views
    for index, (codec, sections, window) in enumerate(
        zip(spec.sides, spec.sections(pool), spec.window_sides(entry), strict=True)
    ):
        matrices = _matrices[index].get(codec) or _matrices[index].setdefault(codec, _lay_out(codec, index == 0))
        heads = [(part.bits, *views) for part in sections for views in zip(part.codes, part.scales, strict=True)]
        for head, (bits, codes, scales) in enumerate(heads):
            chunks, groups = _chunks(codec.head_dim, bits), codec.head_dim // codec.group_size
            sides[2 * head + index] = Side(
                size=codec.head_dim,
                bits=bits,
                rounding=KERNEL_ROUNDINGS.index(codec.rounding),
                clip_rank=clip_rank(codec.clip, codec.head_dim) if codec.rounding == "minmax" else 1,
                groups=groups,
                group_size=codec.group_size,
                group_chunks=len(chunks) // groups,
                scale_count=codec.scale_count,
                codes=codes.data_ptr() - pool.data_ptr(),
                code_stride=codes.stride(1),
                scales=scales.data_ptr() - pool.data_ptr(),
                scale_stride=scales.stride(1) * scales.itemsize,
                window=window.vectors[0, head].data_ptr() - entry.data_ptr(),
                vector_bytes=window.vectors[0, head, 0].nbytes,
                window_scales=0 if window.scales is None else window.scales[0, head].data_ptr() - entry.data_ptr(),
                step=codec.steps(spec.kv_heads)[head],
                chunks=ctypes.addressof(chunks),
                **{name: tensor[head % len(tensor)].data_ptr() for name, tensor in matrices.items()},
            )
    return sides


def _lay_out(codec: Codec, for_keys: bool) -> dict[str, Tensor]:
    """Rearrange a codec's matrices [heads, D, D] into strips [heads, D / width, D, width], for sequential reads."""
    mean = torch.zeros(1, codec.head_dim, dtype=torch.float32, device="cpu") if codec.mean is None else codec.mean
    laid_out = {"mean": (mean := mean.cpu().contiguous())}
    laid_out["window_mean"] = mean if for_keys else torch.zeros_like(mean)
    laid_out["window_gains"] = channel_gains(codec).contiguous() if for_keys else torch.ones_like(mean)
    for name, width in (("forward", STRIP), ("backward", STRIP), ("feedback", LANES)):
        if (matrix := getattr(codec, name)) is not None:
            matrix = matrix.mT if for_keys and name == "backward" else matrix
            laid_out[name] = matrix.cpu().unflatten(2, (-1, width)).transpose(1, 2).contiguous()
    return laid_out


@functools.cache
def _chunks(size: int, bits: int) -> Any:
    """A vector's `Chunk`s, in the order of the channels. `codec/packing.py` describes the bytes."""
    length = size * bits // 8
    chunks = [
        (offset, shift // bits * length + offset, 2**bits - 1 << shift, length - offset, 2.0**-shift)
        for shift in range(0, 8, bits)
        for offset in range(0, length, LANES)
    ]
    return _array(Chunk, chunks)


def _array(structure: Any, entries: list[Any]) -> Any:
    return (structure * len(entries))(*entries)


class Plan:
    """A step's tasks in one KV head. With a `gqa_group` of 0 there are only writes."""

    def __init__(self, ranges: tuple[QueryRange, ...], windows: Windows, gqa_group: int) -> None:
        writes: list[tuple[int, ...]] = []
        blocks: list[tuple[int, ...]] = []
        splits: list[tuple[int, ...]] = []
        self.tokens = self.requests = self.length = 0  # the sizes that the tensors and the block table must have
        for seq in (seq for seq in ranges if seq.query_len):
            slot, start, count = seq.request_slot, seq.start, seq.query_len
            if min(slot, start, count) < 0:
                raise ValueError(f"There are no {count} tokens from position {start} in request slot {slot}")
            token, stop = self.tokens, start + count
            writes += [(slot, start + at, token + at, min(count - at, LANES), stop) for at in range(0, count, LANES)]
            packed, firsts = windows.packed_range(start, seq.exact_from), range(0, count * gqa_group, BLOCK)
            length = SPLIT * max(len(firsts), 1)  # many query blocks make enough tasks without short splits
            bounds = [(0, 0), *((at, min(at + length, packed.stop)) for at in packed[::length])]
            for first in firsts:
                queries = min(count * gqa_group - first, BLOCK)
                blocks.append((slot, start, token, first, queries, packed.start, packed.stop, len(splits), len(bounds)))
                splits += [(len(blocks) - 1, *positions) for positions in bounds]
            self.tokens += count
            self.requests, self.length = max(self.requests, slot + 1), max(self.length, stop)
        self.writes, self.blocks, self.splits = _array(Write, writes), _array(QueryBlock, blocks), _array(Split, splits)


plan = functools.lru_cache(maxsize=8)(Plan)  # every layer of a step asks for the same plan
