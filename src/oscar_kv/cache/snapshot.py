"""A cache's content apart from its memory: only what its sequences can read, on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import PAGE, Windows
from oscar_kv.cache.growing import GrowingCache
from oscar_kv.cache.layout import Sequence, page_count
from oscar_kv.cache.pool import Pool
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.codec import Codec
from oscar_kv.errors import OscarError
from oscar_kv.profile import ModelIdentity

# Relative distance between samples of weights. Rounding to bfloat16 stays well within it; a fine-tune is another model.
_TOLERANCE = 0.01


class Layer(NamedTuple):
    pages: Tensor  # uint8 [pages, page_bytes]
    keys: Tensor  # the exact windows [sequences, KV heads, window positions, D]
    values: Tensor


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What a saved cache holds. It leaves out the pages that lie wholly inside the sink, as they are never read."""

    source: str  # for messages
    model: ModelIdentity
    spec: dict[str, Any]  # from `CacheSpec.describe`
    ids: Tensor  # int32 [sequences, columns]
    sequences: list[Sequence]
    layers: dict[int, Layer]
    states: dict[str, Tensor]  # the engine's, of the layers that are not packed
    digests: dict[str, list[str]] | None = None  # of the model's weights, adapters and config; version 1 has none

    @property
    def windows(self) -> Windows:
        return Windows(self.spec["windows"]["sink"], self.spec["windows"]["recent"])

    def require_model(self, model: ModelIdentity, digests: Mapping[str, list[str]] | None = None) -> None:
        """Only the parts that both sides have are compared."""
        ours, theirs = self.digests or {}, digests or {}
        changed = [part for part in ours if part in theirs and not set(ours[part]) & set(theirs[part])]
        differences = self.model.differences(model, "cache", _TOLERANCE)
        if differences := differences or (changed and [f"this model differs in its {', '.join(changed)}"]):
            raise OscarError(
                f"{self.source} was saved with {self.model.name or 'another model'}: {'; '.join(differences)}. "
                "Load it with that model, or read the text again with this one."
            )

    def require_spec(self, spec: CacheSpec) -> None:
        """Only the windows' dtype and whether their values are folded may differ."""
        ours, theirs = (
            {index: layer | {"dtype": None} for index, layer in described["layers"].items()}
            for described in (self.spec, spec.describe())
        )
        if ours != theirs:
            raise OscarError(
                f"{self.source} was saved with another profile, whose codes this one cannot read. "
                "Load it with that profile, or read the text again."
            )
        for index, layer in spec.layers.items():
            windows = [(len(self.ids), layer.kv_heads, layer.windows.size, side.head_dim) for side in layer.sides]
            pages, *found = self.layers[index]
            if pages.shape[1] != layer.page_bytes or [side.shape for side in found] != windows:
                raise OscarError(f"{self.source} is corrupted: layer {index} has the wrong shapes. Save it again.")


def sink_pages(windows: Windows, length: int) -> int:
    return min(windows.sink // PAGE, page_count(length))


@torch.inference_mode()
def export(cache: GrowingCache, model: ModelIdentity, states: Mapping[str, Tensor]) -> Snapshot:
    """Copy a cache to the CPU. Unused slots are zeroed, as they may hold cropped tokens or those of other forks."""
    windows, sequences = cache.spec.windows, cache.layout.sequences
    lists = [sequence.pages[sink_pages(windows, sequence.length) :] for sequence in sequences]
    live = np.unique(np.concatenate(lists))
    used = np.zeros(len(live), np.int64)  # slots of each page
    unused = torch.ones(len(sequences), 1, windows.size, 1, dtype=torch.bool)  # window positions
    listed = []
    for slot, (old, pages) in enumerate(zip(sequences, lists, strict=True)):
        listed.append(Sequence(slot, np.searchsorted(live, pages), old.length, old.exact_from, old.gaps))
        starts = PAGE * np.arange(len(old.pages) - len(pages), len(old.pages))
        np.maximum.at(used, listed[-1].pages, old.length - starts)
        ring = torch.arange(min(old.length, max(old.exact_from, old.length - windows.ring)), old.length)
        unused[slot, 0, windows.place(torch.cat([torch.arange(min(windows.sink, old.length)), ring]))] = False

    layers, every = {}, (torch.arange(len(sequences))[:, None], torch.arange(windows.size))
    for index, spec in cache.spec.layers.items():
        with cache.pool.lock:
            pool = cache.pool.buffers[index][torch.from_numpy(live)].cpu()
        for section in (section for side in spec.sections(pool) for section in side):
            for page in np.flatnonzero(used < PAGE):
                section.codes[:, page, used[page] :] = 0
                section.scales[:, page, used[page] :] = 0
        window_buffers = cache.window_buffers[index][[sequence.request_slot for sequence in sequences]].cpu()
        held = (side.read(*every).transpose(1, 2).to(spec.dtype) for side in spec.window_sides(window_buffers))
        layers[index] = Layer(pool, *(side.masked_fill(unused, 0).contiguous() for side in held))
    return Snapshot("The cache", model, cache.spec.describe(), cache.ids.cpu(), listed, layers, dict(states))


def restore(
    snapshot: Snapshot, cache: GrowingCache, devices: Mapping[int, torch.device], dtype: torch.dtype | None
) -> None:
    """Make `cache` hold the snapshot, with windows in `dtype` or as they were. This uses up the snapshot's layers."""
    snapshot.require_spec(cache.spec)
    windows, stored = cache.spec.windows, len(next(iter(snapshot.layers.values())).pages)
    blank = max(sink_pages(windows, sequence.length) for sequence in snapshot.sequences)  # all sequences share them
    pool, window_buffers = Pool(stored + blank), {}
    with torch.inference_mode(False):
        for index, device in devices.items():
            pages, keys, values = snapshot.layers.pop(index)
            cache.spec = cache.spec.with_dtype(index, dtype or keys.dtype)
            spec = cache.spec.layers[index]
            pool.buffers[index], window_buffers[index] = spec.allocate(pool.pages, len(keys), device)
            pool.buffers[index][:stored] = pages
            if snapshot.spec["folded"] != cache.spec.folded:
                values = refolded(values, cache.spec.codecs[index].value, cache.spec.folded)
            for target, source in zip(spec.exact(window_buffers[index]), (keys, values), strict=True):
                target.copy_(source)
    sequences = []
    for old in snapshot.sequences:
        own = np.concatenate([stored + np.arange(sink_pages(windows, old.length)), old.pages])
        sequences.append(Sequence(old.request_slot, own, old.length, old.exact_from, old.gaps))
    cache.adopt(pool, window_buffers, sequences, snapshot.ids)


def refolded(values: Tensor, codec: Codec, fold: bool) -> Tensor:
    if codec.forward is None:
        return values
    forward = codec.forward.cpu()
    return values.float() @ (forward if fold else torch.linalg.inv(forward.double()).float())
