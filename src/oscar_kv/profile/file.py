"""The profile's file: safetensors, with the recipe as JSON in its metadata."""

import dataclasses
import json
import os
from typing import Any

import safetensors
import safetensors.torch

from oscar_kv.codec import Codec, LayerCodec
from oscar_kv.codec.codec import TENSOR_FIELDS
from oscar_kv.files import write_atomically
from oscar_kv.profile.identity import ModelIdentity
from oscar_kv.profile.profile import Profile

FORMAT_VERSION = 1
_SIDES = ("key", "value")
_SETTINGS = [field.name for field in dataclasses.fields(Codec) if field.name not in TENSOR_FIELDS]


def save_profile(profile: Profile, path: str | os.PathLike[str]) -> None:
    tensors = {f"statistics.{name}": tensor for name, tensor in profile.statistics.items()}
    layers: dict[int, dict[str, Any]] = {}
    for index, layer in profile.layers.items():
        for side in _SIDES:
            codec = getattr(layer, side)
            layers.setdefault(index, {})[side] = {name: getattr(codec, name) for name in _SETTINGS}
            tensors |= {f"layers.{index}.{side}.{name}": tensor for name, tensor in codec.tensors().items()}
    header = {
        "version": FORMAT_VERSION,
        "method": profile.method,
        "identity": dataclasses.asdict(profile.identity),
        "origin": dict(profile.origin),
        "layers": layers,
    }
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(tensors, {"oscar_kv": json.dumps(header)}))


def load_profile(path: str | os.PathLike[str]) -> Profile:
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["oscar_kv"])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118

    def under(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    layers = {
        int(index): LayerCodec(*(Codec(**layer[side], **under(f"layers.{index}.{side}.")) for side in _SIDES))
        for index, layer in header["layers"].items()
    }
    return Profile(
        header["method"], ModelIdentity(**header["identity"]), layers, header["origin"], under("statistics.")
    )
