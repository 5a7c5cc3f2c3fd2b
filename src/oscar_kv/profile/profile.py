"""The value that calibration produces."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from oscar_kv.codec import SIDES, Codec, LayerCodec, fit_group_size
from oscar_kv.errors import OscarError
from oscar_kv.profile.file import Content, write_profile
from oscar_kv.profile.identity import ModelIdentity


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """A model's whole recipe. Get one from `calibrate` or `load_profile`; `method` and `save` are public."""

    method: str
    identity: ModelIdentity
    layers: Mapping[int, LayerCodec]  # by the model's layer index; full-attention layers only
    origin: Mapping[str, Any] = field(default_factory=dict)  # JSON values: how the profile was made
    statistics: Mapping[str, Tensor] = field(default_factory=dict)  # kept for reports and export; never encodes

    def __repr__(self) -> str:
        return f"Profile(method={self.method!r}, model={self.identity.name!r}, layers={len(self.layers)})"

    @property
    def bits_per_element(self) -> float:
        """The average size of an element of packed history, scales included."""
        size = elements = 0
        for index, layer in self.layers.items():
            heads = self.kv_heads(index)
            size += layer.token_bytes(heads)
            elements += heads * (layer.key.head_dim + layer.value.head_dim)
        return 8 * size / elements

    @property
    def budget(self) -> float:
        """The bits that it was calibrated with. Whole heads get a width, so it may take a little less."""
        return self.origin.get("bits", self.bits_per_element)

    @property
    def digest(self) -> str:
        """A hash of all that decides how vectors are stored, and not of how the profile was made."""
        sha = hashlib.sha256()
        for index, side, codec in self.codecs():
            numbers = [index, *codec.widths(), codec.group_size, codec.clip, *codec.steps()]
            sha.update(f"{side} {codec.rounding} {list(map(float, numbers))}".encode())
            for name, tensor in codec.tensors().items():
                sha.update(name.encode() + tensor.numpy(force=True).tobytes())
        return sha.hexdigest()[:16]

    def kv_heads(self, index: int) -> int:
        """A layer's number of KV heads; 1 where the profile serves any number."""
        return self.identity.shape(index).kv_heads or max(codec.heads for *_, codec in self.codecs())

    def require_model(self, model: ModelIdentity) -> None:
        if differences := self.identity.differences(model) or self._misfits(model):
            raise OscarError(
                f"This profile is for {self.identity.name or 'another model'}: {'; '.join(differences)}. "
                "Run `oscar-kv calibrate` on this model."
            )

    def _misfits(self, model: ModelIdentity) -> list[str]:
        """Describe the first codec that does not fit its layer in the model. Layers may differ in shape."""
        for index, side, codec in self.codecs():
            shape = model.shape(index)
            size = shape.key_dim if side == "key" else shape.value_dim
            if size and (size != codec.head_dim or codec.heads not in (1, shape.kv_heads or codec.heads)):
                return [f"layer {index} has {shape.kv_heads} {side} heads of size {size} only in the model"]
        return []

    def require_layers(self, needed: Iterable[int]) -> None:
        """Refuse a profile whose layers are not exactly the model's full-attention layers."""
        needed = sorted(needed)
        if needed != sorted(self.layers):
            raise OscarError(
                f"This profile is for {self.identity.name or 'another model'}: it has layers {spans(self.layers)}, "
                f"and the model's full-attention layers are {spans(needed)}. Run `oscar-kv calibrate` on this model."
            )

    def codecs(self) -> Iterator[tuple[int, str, Codec]]:
        """Each layer's index, side and codec, in order."""
        return ((index, side, getattr(self.layers[index], side)) for index in sorted(self.layers) for side in SIDES)

    def with_settings(
        self, *, group_size: int | None = None, key_clip: float | None = None, value_clip: float | None = None
    ) -> "Profile":
        """The same matrices with another group size or other clips. None leaves a setting as it is."""
        codecs, statistics = {}, dict(self.statistics)
        for index, side, codec in self.codecs():
            clip = key_clip if side == "key" else value_clip
            if clip is not None and not codec.quantizer.clips:
                raise OscarError(f"The method {self.method!r} does not clip. Leave out the clips, or use `paper`.")
            size = codec.group_size if group_size is None else fit_group_size(group_size, codec.head_dim)
            if size < codec.group_size and codec.quantizer.has_feedback:  # it would cost more bits and round worse
                raise OscarError(
                    f"This profile is fitted to groups of {codec.group_size}. "
                    f"Leave out the group size, or run `oscar-kv calibrate --group-size {group_size}`."
                )
            clip = codec.clip if clip is None else clip
            if (size, clip) != (codec.group_size, codec.clip):
                codec = dataclasses.replace(codec, group_size=size, clip=clip)
                statistics.pop(f"layers.{index}.{side}.error", None)  # it was measured with the old settings
            codecs[index, side] = codec
        layers = {index: LayerCodec(codecs[index, "key"], codecs[index, "value"]) for index in self.layers}
        return dataclasses.replace(self, layers=layers, statistics=statistics)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically."""
        write_profile(Content(**vars(self)), path)


def spans(indices: Iterable[int]) -> str:
    """Indices for a message, as in `0-3, 7`."""
    runs: list[list[int]] = []
    for index in sorted(indices):
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return ", ".join("-".join(map(str, run)) for run in runs)
