"""A saved cache's file. docs/design.md describes the format; a new field or tensor needs a new version."""

import re
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct, ValidationError
from torch import Tensor

from oscar_kv.attention import Windows
from oscar_kv.attention.batch import MAX_WINDOW
from oscar_kv.cache import spec
from oscar_kv.cache.growing import UNKNOWN
from oscar_kv.cache.layout import Sequence, page_count, real_tokens
from oscar_kv.cache.snapshot import Layer, Snapshot, sink_pages
from oscar_kv.errors import OscarError
from oscar_kv.profile import ModelIdentity
from oscar_kv.tensor_file import PathLike, TensorFile

CACHE_FILE = TensorFile("saved cache", "oscar_kv_cache", 2, 256 * 2**30, "oscar-kv generate --save-cache")

_STATE = re.compile(r"states\.(\d{1,4}\.(?:keys|values|index_keys|(?:convolution|recurrence)\.\d{1,2}))", re.ASCII)
_MODEL_FIELDS = ("name", "model_type", "layer_count", "query_heads", "kv_heads", "head_dim", "rope", "fingerprint")


class _Windows(Struct, forbid_unknown_fields=True):
    sink: Annotated[int, Meta(ge=0, le=MAX_WINDOW)]
    recent: Annotated[int, Meta(ge=0, le=MAX_WINDOW)]
    spare: Literal[0]


class _Layer(Struct, forbid_unknown_fields=True):
    kv_heads: int
    dtype: Literal["float64", "float32", "bfloat16", "float16"]
    key: dict[str, Any]  # `Snapshot.require_spec` compares these with the profile's, and the tensors' sizes too
    value: dict[str, Any]


class _Spec(Struct, forbid_unknown_fields=True):
    version: Annotated[int, Meta(ge=spec.VERSION, le=spec.VERSION)]
    windows: _Windows
    folded: bool
    layers: dict[int, _Layer]


class _Sequence(Struct, forbid_unknown_fields=True):
    exact_from: int
    padding: tuple[tuple[int, int], ...]  # runs of columns, as [start, stop)


class _Header(Struct, forbid_unknown_fields=True):
    version: Literal[1, 2]
    model: ModelIdentity
    spec: _Spec
    sequences: list[_Sequence]
    digests: dict[str, list[str]] | None = None  # since version 2


def write_snapshot(snapshot: Snapshot, path: PathLike) -> None:
    header = {
        "version": CACHE_FILE.version,
        "model": {name: getattr(snapshot.model, name) for name in _MODEL_FIELDS},
        "spec": snapshot.spec,
        "sequences": [{"exact_from": each.exact_from, "padding": each.gaps} for each in snapshot.sequences],
        "digests": snapshot.digests,
    }
    table = torch.from_numpy(np.concatenate([sequence.pages for sequence in snapshot.sequences])).int()
    tensors = {"ids": snapshot.ids, "page_table": table} | {f"states.{name}": t for name, t in snapshot.states.items()}
    for index, layer in snapshot.layers.items():
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer._asdict().items()}
    CACHE_FILE.write(path, header, tensors)


def read_snapshot(path: PathLike) -> Snapshot:
    """Every count and index agrees with the tensors that the file holds, so none can ask for much more memory."""
    header, tensors = CACHE_FILE.read(path)
    try:
        return _assemble(str(path), header, tensors)
    except ValidationError as fault:
        raise OscarError(f"{path} is corrupted: {fault}. Save the cache again.") from None


def _assemble(source: str, described: dict[str, Any], tensors: dict[str, Tensor]) -> Snapshot:
    header = msgspec.convert(described, _Header, str_keys=True)
    _require(described["model"].keys() == set(_MODEL_FIELDS), "its model has missing or unknown fields")
    windows = Windows(header.spec.windows.sink, header.spec.windows.recent)
    ids, table = _take(tensors, "ids", "int32", 2), _take(tensors, "page_table", "int32", 1).long().numpy()
    _require(ids.numel() and len(ids) == len(header.sequences) and ids.min() >= UNKNOWN, "its ids are not valid")
    layers = {}
    for index, layer in header.spec.layers.items():
        exact = (_take(tensors, f"layers.{index}.{side}", layer.dtype, 4) for side in ("keys", "values"))
        layers[index] = Layer(_take(tensors, f"layers.{index}.pages", "uint8", 2), *exact)
    counts = {len(layer.pages) for layer in layers.values()}
    _require(len(counts) == 1, "its layers do not have one number of pages")

    sequences, first, ranks = [], 0, np.full(counts.pop(), -1)  # each page's position in the sequences that hold it
    _require(np.array_equal(np.unique(table), np.arange(len(ranks))), "its block table does not list its pages")
    for slot, sequence in enumerate(header.sequences):
        edges = [-1, *(edge for gap in sequence.padding for edge in gap), ids.shape[1] + 1]
        _require(edges == sorted(set(edges)), "its padding is out of order or range")
        length = real_tokens(sequence.padding, ids.shape[1])
        _require(0 <= sequence.exact_from <= length, "a sequence's exact_from is out of range")
        own = np.arange(page_count(length) - sink_pages(windows, length))
        pages, first = table[first : first + len(own)], first + len(own)
        _require(len(pages) == len(own), "its block table is too short")
        ranks[pages] = np.where(ranks[pages] < 0, own, ranks[pages])
        _require(np.array_equal(ranks[pages], own), "a page stands at two positions")
        sequences.append(Sequence(slot, pages, length, sequence.exact_from, sequence.padding))
    _require(first == len(table), "its block table is too long")

    for name, tensor in tensors.items():
        valid = _STATE.fullmatch(name) and tensor.is_floating_point() and tensor.itemsize > 1
        _require(valid, f"it has the unknown tensor {name[:70]!r}")
    states = {name.removeprefix("states."): tensor for name, tensor in tensors.items()}
    return Snapshot(source, header.model, described["spec"], ids, sequences, layers, states, header.digests)


def _take(tensors: dict[str, Tensor], name: str, dtype: str, axes: int) -> Tensor:
    found = name in tensors and (tensors[name].dtype, tensors[name].ndim) == (getattr(torch, dtype), axes)
    _require(found, f"it has no valid tensor {name!r}")
    return tensors.pop(name)


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValidationError(fault)
