"""The profile's file: safetensors, with the recipe as JSON in its metadata.

Version 1 holds one metadata entry, `oscar_kv`: `{version, method, identity, origin, layers, checksum}`, where `layers`
has each side's settings. Tensors are `layers.<index>.<key|value>.<field of Codec>` and `statistics.<name>`.
`origin` and the statistics may grow freely, since they never change how vectors are stored. Any other unknown field is
refused, because ignoring it could.

Version 2 adds 1-bit codes, and lets `bits` and `step` be lists with an entry for each KV head. Version 3 adds head
sizes above 256, and the identity's `shapes` and `latent`. A profile is written in the lowest version that holds it,
so that as many releases as possible read it.
"""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from oscar_kv.codec import SIDES, Codec, LayerCodec
from oscar_kv.errors import OscarError
from oscar_kv.profile.checks import MAX_BYTES, inverse_error, layer_index
from oscar_kv.profile.identity import ModelIdentity
from oscar_kv.tensor_file import TensorFile

if TYPE_CHECKING:
    from oscar_kv.profile.profile import Profile

FORMAT_VERSION = 3
PROFILE_FILE = TensorFile(
    name="profile",
    entry="oscar_kv",
    version=FORMAT_VERSION,
    max_bytes=MAX_BYTES,
    command="oscar-kv calibrate",
    telltale=".key.forward",
    for_archives="If it is one of the original's two files, give their folder.",
    shared=True,
)
_HEADER = {"version": int, "method": str, "identity": dict, "origin": dict, "layers": dict}
_SETTINGS = {"head_dim": int, "bits": int, "group_size": int, "rounding": str, "clip": float, "step": float}
_DEFAULTS = {"clip": 1.0, "step": 1.0}
_BY_HEAD = ("bits", "step")
_TENSORS = ("forward", "backward", "mean", "feedback")
_GAIN, _TOLERANCE = 1.5, 1e-2  # `backward` may carry a gain that undoes the rounding's shrinkage

_Fields = tuple[str, ModelIdentity, dict[int, LayerCodec], dict[str, Any], dict[str, Tensor]]  # of a `Profile`


def save_profile(profile: "Profile", path: str | os.PathLike[str]) -> None:
    """The same profile gives the same bytes. What could not be loaded again is not written."""
    tensors = {f"statistics.{name}": tensor for name, tensor in profile.statistics.items()}
    layers: dict[int, dict[str, Any]] = {}
    for index, side, codec in profile.codecs():
        layers.setdefault(index, {})[side] = {name: _setting(codec, name) for name in _SETTINGS}
        tensors |= {f"layers.{index}.{side}.{name}": tensor for name, tensor in codec.tensors().items()}
    tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    described = {
        "version": max((_version(codec, profile.identity) for *_, codec in profile.codecs()), default=1),
        "method": profile.method,
        "identity": profile.identity.describe(),
        "origin": dict(profile.origin),
        "layers": layers,
    }
    header = json.loads(json.dumps(described))  # as the reader will see it
    try:
        _assemble(header, tensors)
    except OscarError as error:
        raise OscarError(f"{path} was not written. {error}") from error
    PROFILE_FILE.write(path, header, tensors)


def _setting(codec: Codec, name: str) -> Any:
    value, kind = getattr(codec, name), _SETTINGS[name]
    return [kind(item) for item in value] if isinstance(value, tuple) else kind(value)


def _version(codec: Codec, identity: ModelIdentity) -> int:
    if identity.shapes or identity.latent or codec.head_dim > 256:
        return 3
    return 2 if codec.bits == 1 or any(isinstance(getattr(codec, name), tuple) for name in _BY_HEAD) else 1


def read_profile(path: Path) -> _Fields:
    header, tensors = PROFILE_FILE.read(path)
    try:
        return _assemble(header, tensors)
    except OscarError as error:
        raise OscarError(f"{path} cannot be used. {error}") from error


def _assemble(header: dict[str, Any], tensors: dict[str, Tensor]) -> _Fields:
    _require_fields(header, _HEADER, "The header")
    _require(header["version"] >= 1, f"There is no format version {header['version']}")
    _require(re.fullmatch(r"[\w.+-]{1,64}", header["method"]), f"{header['method'][:70]!r} is not a method's name")
    _require(header["layers"], "It has no layers")
    identity = _identity(header["identity"])
    for name, tensor in tensors.items():
        _require(tensor.double().isfinite().all(), f"{name!r} is not all finite numbers")
    unused, layers = dict(tensors), {}
    for name, sides in header["layers"].items():
        index = layer_index(name)
        if index is None or str(index) != name or index >= (identity.layer_count or index + 1):
            raise OscarError(f"The model has no layer {name!r}. Calibrate again.")
        _require_fields(sides, dict.fromkeys(SIDES, dict), f"Layer {index}")
        _, heads, *sizes = identity.shape(index)
        key, value = (
            _codec(sides[side], f"layers.{index}.{side}", unused, heads, size, side == "key" or identity.latent)
            for side, size in zip(SIDES, sizes, strict=True)
        )
        layers[index] = LayerCodec(key, value)
    statistics = {name.removeprefix("statistics."): t for name, t in unused.items() if name.startswith("statistics.")}
    _refuse_unknown(unused, [f"statistics.{name}" for name in statistics], "The file")
    for index, side in itertools.product(sorted(layers), SIDES):
        codec, version = getattr(layers[index], side), header["version"]
        _require(_version(codec, identity) <= version, f"Layer {index} does not fit format version {version}")
        for kind, shape in (("eigenvalues", (codec.head_dim,)), ("error", ())):
            found = statistics.get(name := f"layers.{index}.{side}.{kind}")
            _require(found is None or found.shape == shape, f"The statistic {name!r} has the wrong shape")
    return header["method"], identity, dict(sorted(layers.items())), header["origin"], statistics


def _identity(described: dict[str, Any]) -> ModelIdentity:
    _refuse_unknown(described, [field.name for field in dataclasses.fields(ModelIdentity)], "The model's identity")
    for name in ("layer_count", "query_heads", "kv_heads", "head_dim"):
        count = described.get(name)
        _require(count is None or (type(count) is int and count > 0), f"The model's {name} is not a positive integer")
    for name, kind in (("name", str), ("model_type", str), ("rope", dict), ("shapes", dict), ("latent", bool)):
        _require(isinstance(described.get(name), kind | None), f"The model's {name} has the wrong type")
    for index, shape in (described.get("shapes") or {}).items():
        sizes = isinstance(shape, list) and [type(size) for size in shape] == [int] * 4 and min(shape) > 0
        _require(sizes and str(layer_index(index)) == index, f"The model has no valid shape for layer {index[:70]!r}")
    parts = described.get("fingerprint") or {}
    numeric = isinstance(parts, dict) and all(
        isinstance(part, list) and all(isinstance(number, float) for number in part) for part in parts.values()
    )
    _require(numeric, "The model's fingerprint is not lists of numbers")
    return ModelIdentity(**described)


def _codec(
    settings: dict[str, Any], prefix: str, unused: dict[str, Tensor], heads: int, size: int, scored: bool
) -> Codec:
    """The model's KV heads and their size are 0 where the file does not say. Queries meet `scored` vectors."""
    lists: dict[str, Any] = {name: tuple(settings[name]) for name in _BY_HEAD if isinstance(settings.get(name), list)}
    _require_fields(_DEFAULTS | settings, _SETTINGS | dict.fromkeys(lists, list), prefix)
    for name, items in lists.items():
        _require({type(item) for item in items} == {_SETTINGS[name]}, f"{prefix} has no valid {name!r}")
    present = [name for name in _TENSORS if f"{prefix}.{name}" in unused]
    tensors: dict[str, Any] = {name: unused.pop(f"{prefix}.{name}") for name in present}
    for name, tensor in tensors.items():
        _require(tensor.ndim > 1 and tensor.numel(), f"{prefix}.{name} has the wrong shape {list(tensor.shape)}")
    try:
        codec = Codec(**settings | lists, **tensors)
    except OscarError as error:
        raise OscarError(f"In {prefix}: {error}") from error
    _require(size in (0, codec.head_dim), f"{prefix} is for another head size")
    _require(codec.heads in (1, heads or codec.heads), f"{prefix} is for another number of KV heads")
    # The `backward` of keys rounded with feedback is fitted to the rounded vectors, as a filter, and is no inverse.
    fitted = codec.rounding == "feedback" and scored
    if codec.forward is not None and codec.backward is not None and not fitted:
        error_size = inverse_error(codec.forward, codec.backward, gain=_GAIN)
        _require(error_size <= _TOLERANCE, f"In {prefix}, backward does not undo forward (off by {error_size:.2g})")
    return codec


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise OscarError(f"{fault}. Calibrate again.")


def _require_fields(found: Any, kinds: dict[str, Any], where: str) -> None:
    _require(isinstance(found, dict), f"{where} is not a record")
    _refuse_unknown(found, kinds, where)
    for name, kind in kinds.items():
        _require(type(found.get(name)) is kind, f"{where} has no valid {name!r}")


def _refuse_unknown(names: Collection[str], known: Collection[str], where: str) -> None:
    if unknown := sorted(set(names).difference(known)):
        raise OscarError(f"{where} has the field {unknown[0]!r}, which this release does not know. Upgrade oscar-kv.")
