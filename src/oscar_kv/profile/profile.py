"""The value that calibration produces."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from oscar_kv.codec import LayerCodec
from oscar_kv.errors import OscarError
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
        """Of packed history, scales included."""
        layers = self.layers.values()
        return 8 * sum(layer.token_bytes for layer in layers) / sum(2 * layer.key.head_dim for layer in layers)

    def require_model(self, model: ModelIdentity) -> None:
        if differences := self.identity.differences(model):
            raise OscarError(
                f"This profile is for {self.identity.name or 'another model'}: {'; '.join(differences)}. "
                "Run `oscar-kv calibrate` on this model."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically."""
        from oscar_kv.profile.file import save_profile

        save_profile(self, path)
