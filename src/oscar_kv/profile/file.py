"""The profile's file: safetensors, with the settings as JSON in the metadata entry `oscar_kv`.

Tensors are `layers.<index>.<key|value>.<field of Codec>` and `statistics.<name>`. `origin` and the statistics may grow
freely, since they never change how vectors are stored. Any other unknown field is refused, because ignoring it could.

Each version includes the one before. Version 2 adds 1-bit codes, and `bits` and `step` for each KV head. Version 3 adds
head sizes above 256, and the identity's `shapes` and `latent`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct
from torch import Tensor

from oscar_kv.codec import SIDES, Codec, LayerCodec
from oscar_kv.codec.codec import TENSOR_FIELDS
from oscar_kv.errors import OscarError
from oscar_kv.profile.checks import MAX_BYTES, MAX_LAYER, inverse_error
from oscar_kv.profile.identity import ModelIdentity
from oscar_kv.tensor_file import PathLike, TensorFile

FORMAT_VERSION = 3
PROFILE_FILE = TensorFile(
    name="profile",
    entry="oscar_kv",
    version=FORMAT_VERSION,
    max_bytes=MAX_BYTES,
    command="oscar-kv calibrate",
    for_archives="If it is one of the original's two files, give their folder.",
    shared=True,
)
_GAIN, _TOLERANCE = 1.5, 1e-2  # `backward` may carry a gain that undoes the rounding's shrinkage


class _Side(Struct, forbid_unknown_fields=True):
    head_dim: int
    bits: int | tuple[int, ...]
    group_size: int
    rounding: str
    clip: float = 1.0
    step: float | tuple[float, ...] = 1.0


class _Layer(Struct, forbid_unknown_fields=True):
    key: _Side
    value: _Side


class _Header(Struct, forbid_unknown_fields=True):
    version: Annotated[int, Meta(ge=1)]
    method: Annotated[str, Meta(pattern=r"^[\w.+-]{1,64}\Z")]
    identity: ModelIdentity
    origin: dict[str, Any]
    layers: Annotated[dict[Annotated[int, Meta(ge=0, le=MAX_LAYER)], _Layer], Meta(min_length=1)]


class Content(NamedTuple):
    """The fields of a `Profile`."""

    method: str
    identity: ModelIdentity
    layers: Mapping[int, LayerCodec]
    origin: Mapping[str, Any]
    statistics: Mapping[str, Tensor]


def write_profile(content: Content, path: PathLike) -> None:
    """The same profile gives the same bytes. What could not be loaded again is not written."""
    tensors = {f"statistics.{name}": tensor for name, tensor in content.statistics.items()}
    layers: dict[str, dict[str, Any]] = {}
    for index, layer in content.layers.items():
        for side, codec in zip(SIDES, (layer.key, layer.value), strict=True):
            settings = {name: getattr(codec, name) for name in _Side.__struct_fields__}
            layers.setdefault(str(index), {})[side] = msgspec.to_builtins(settings, enc_hook=lambda numpy: numpy.item())
            tensors |= {f"layers.{index}.{side}.{name}": tensor for name, tensor in codec.tensors().items()}
    header = {
        "version": FORMAT_VERSION,
        "method": content.method,
        "identity": content.identity.describe(),
        "origin": dict(content.origin),
        "layers": layers,
    }
    try:
        _assemble(header, tensors)
    except (OscarError, msgspec.ValidationError) as error:
        raise OscarError(f"{path} was not written. {error}") from error
    PROFILE_FILE.write(path, header, tensors)


def read_profile(path: PathLike) -> Content:
    header, tensors = PROFILE_FILE.read(path)
    try:
        return _assemble(header, tensors)
    except msgspec.ValidationError as error:
        raise OscarError(f"{path} cannot be used. {error}. Upgrade oscar-kv, or calibrate again.") from error
    except OscarError as error:
        raise OscarError(f"{path} cannot be used. {error}") from error


def _assemble(described: dict[str, Any], tensors: dict[str, Tensor]) -> Content:
    header = msgspec.convert(described, _Header, str_keys=True)
    identity, unused, layers = header.identity, dict(tensors), {}
    for name, tensor in tensors.items():
        _require(tensor.double().isfinite().all(), f"{name!r} is not all finite numbers")
    for name, shape in (identity.shapes or {}).items():
        _require(len(shape) == 4 and min(shape) > 0, f"The model has no valid shape for layer {name[:70]!r}")
    for index, layer in sorted(header.layers.items()):
        _require(index < (identity.layer_count or index + 1), f"The model has no layer {index}")
        _, heads, key_dim, value_dim = identity.shape(index)
        key = _codec(layer.key, f"layers.{index}.key", unused, heads, key_dim, scored=True)
        value = _codec(layer.value, f"layers.{index}.value", unused, heads, value_dim, scored=identity.latent)
        layers[index] = LayerCodec(key, value)
    unknown = [name for name in unused if not name.startswith("statistics.")]
    if unknown := unknown or list(described["identity"].keys() - {each.name for each in dataclasses.fields(identity)}):
        raise OscarError(f"It has the field {min(unknown)!r}, which this release does not know. Upgrade oscar-kv.")
    statistics = {name.removeprefix("statistics."): tensor for name, tensor in unused.items()}
    return Content(header.method, identity, layers, header.origin, statistics)


def _codec(settings: _Side, prefix: str, unused: dict[str, Tensor], heads: int, size: int, *, scored: bool) -> Codec:
    """Take one codec's tensors out of `unused`.

    `heads` and `size` are the model's, or 0 where the file does not say. `scored` vectors are multiplied by queries.
    """
    present = [name for name in TENSOR_FIELDS if f"{prefix}.{name}" in unused]
    tensors: dict[str, Any] = {name: unused.pop(f"{prefix}.{name}") for name in present}
    for name, tensor in tensors.items():
        _require(tensor.ndim > 1 and tensor.numel(), f"{prefix}.{name} has the wrong shape {list(tensor.shape)}")
    for name, shape in (("eigenvalues", (settings.head_dim,)), ("error", ())):
        found = unused.get(f"statistics.{prefix}.{name}")
        _require(found is None or found.shape == shape, f"The statistic {prefix}.{name} has the wrong shape")
    try:
        codec = Codec(**msgspec.structs.asdict(settings) | tensors)
    except OscarError as error:
        raise OscarError(f"In {prefix}: {error}") from error
    _require(size in (0, codec.head_dim), f"{prefix} is for another head size")
    _require(codec.heads in (1, heads or codec.heads), f"{prefix} is for another number of KV heads")
    # The `backward` of keys rounded with feedback is fitted to the rounded vectors, as a filter, and is no inverse.
    if codec.forward is not None and codec.backward is not None and not (scored and codec.feedback is not None):
        error_size = inverse_error(codec.forward, codec.backward, gain=_GAIN)
        _require(error_size <= _TOLERANCE, f"In {prefix}, backward does not undo forward (off by {error_size:.2g})")
    return codec


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise OscarError(f"{fault}. Calibrate again.")
