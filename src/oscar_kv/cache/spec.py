"""What a cache holds in each layer. Whoever keeps or sends its bytes compares specs first."""

from __future__ import annotations

import dataclasses
import hashlib
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from oscar_kv.attention import LayerSpec, Windows
from oscar_kv.codec import Codec, LayerCodec
from oscar_kv.errors import OscarError
from oscar_kv.profile import ModelIdentity, Profile

VERSION = 1  # of the bytes of pages and windows; raise it when `LayerSpec` lays them out differently
_digests: weakref.WeakKeyDictionary[Codec, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class CacheSpec:
    """By the model's layer index. A layer that is not here keeps its native state."""

    layers: Mapping[int, LayerSpec]
    codecs: Mapping[int, LayerCodec]  # as in the profile, whatever is folded
    folded: bool = False  # values arrive multiplied by `forward`, and the windows hold them so; codes are the same
    shared: frozenset[int] = frozenset()  # layers whose keys and values later layers attend to as well

    @classmethod
    def of(
        cls,
        profile: Profile,
        model: ModelIdentity,
        layers: Iterable[int],
        *,
        windows: Windows,
        dtype: torch.dtype,
        rank: int = 0,
        ranks: int = 1,
        shared: Iterable[int] = (),
    ) -> CacheSpec:
        """Build one tensor-parallel rank's spec, after checking that the profile is this model's."""
        layers = sorted(layers)
        profile.require_model(model)
        profile.require_layers(layers)
        specs = {}
        for index in layers:
            first, heads = rank_heads(model.shape(index).kv_heads, ranks, rank)
            codec = profile.layers[index]
            specs[index] = LayerSpec(codec.for_heads(first, heads) if ranks > 1 else codec, heads, windows, dtype)
        return cls(specs, {index: spec.codec for index, spec in specs.items()}, shared=frozenset(shared))

    @property
    def windows(self) -> Windows:
        return next(iter(self.layers.values())).windows

    @property
    def page_bytes(self) -> int:
        """Of all layers, like `window_bytes` and `elements`."""
        return sum(layer.page_bytes for layer in self.layers.values())

    @property
    def window_bytes(self) -> int:
        return sum(layer.window_bytes for layer in self.layers.values())

    @property
    def elements(self) -> int:
        return sum(layer.elements for layer in self.layers.values())

    def only(self, layers: Iterable[int]) -> CacheSpec:
        """Keep only `layers`, for a stage of a pipeline."""
        kept = {index: self.layers[index] for index in sorted(layers)}
        return dataclasses.replace(self, layers=kept, codecs={index: self.codecs[index] for index in kept})

    def paged(self, page_bytes: int, most: int = 32) -> CacheSpec:
        """With windows in pages of the most positions whose bytes, in all layers together, fit `page_bytes`."""
        for size in (most >> shift for shift in range(most.bit_length())):
            windows = dataclasses.replace(self.windows, page_size=size)
            layers = {index: dataclasses.replace(layer, windows=windows) for index, layer in self.layers.items()}
            if (spec := dataclasses.replace(self, layers=layers)).window_bytes <= page_bytes:
                return spec
        raise ValueError(f"No position of the windows fits a page of {page_bytes} bytes")

    def with_folded_values(self) -> CacheSpec:
        layers = {
            index: dataclasses.replace(layer, codec=self.codecs[index].with_folded_values())
            for index, layer in self.layers.items()
        }
        return dataclasses.replace(self, layers=layers, folded=True)

    def with_dtype(self, index: int, dtype: torch.dtype) -> CacheSpec:
        """With one layer's windows in another dtype."""
        if self.layers[index].dtype == dtype:
            return self
        return dataclasses.replace(
            self, layers={**self.layers, index: dataclasses.replace(self.layers[index], dtype=dtype)}
        )

    def describe(self) -> dict[str, Any]:
        """JSON values that are equal for two caches exactly when each can read the other's packed pages."""
        layers = {
            str(index): {
                "kv_heads": layer.kv_heads,
                "dtype": str(layer.dtype).removeprefix("torch."),
                "key": _describe(self.codecs[index].key, layer.kv_heads),
                "value": _describe(self.codecs[index].value, layer.kv_heads),
            }
            for index, layer in self.layers.items()
        }
        windows = {"sink": self.windows.sink, "recent": self.windows.recent, "spare": self.windows.spare}
        return {"version": VERSION, "windows": windows, "folded": self.folded, "layers": layers}


def rank_heads(kv_heads: int, ranks: int, rank: int = 0) -> tuple[int, int]:
    """A tensor-parallel rank's first KV head, and how many it has. With fewer heads than ranks, neighbours share."""
    if max(kv_heads, ranks) % min(kv_heads, ranks):
        raise OscarError(f"{kv_heads} KV heads cannot be divided among {ranks} GPUs. Choose another parallel size.")
    return rank * kv_heads // ranks, max(1, kv_heads // ranks)


def _describe(codec: Codec, heads: int) -> dict[str, Any]:
    """Describe how codes are decoded. The clip, step and feedback only affect encoding, so they are left out."""
    if codec not in _digests:
        digest = hashlib.sha256()
        for name, tensor in (("backward", codec.backward), ("mean", codec.mean)):
            if tensor is not None:
                digest.update(f"{name} {list(tensor.shape)}".encode())
                digest.update(tensor.cpu().contiguous().numpy().astype("<f4", copy=False).data)
        _digests[codec] = digest.hexdigest()
    return {
        "head_dim": codec.head_dim,
        "bits": list(codec.widths(heads)),
        "group_size": codec.group_size,
        "rounding": codec.rounding,
        "basis": _digests[codec],
    }
