"""A saved cache's file. docs/transformers.md describes the format; a new field or tensor needs a new version."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oscar_kv.attention import Windows
from oscar_kv.attention.batch import MAX_WINDOW
from oscar_kv.cache import spec
from oscar_kv.cache.ids import UNKNOWN
from oscar_kv.cache.layout import Sequence, page_count, real_tokens
from oscar_kv.cache.snapshot import Layer, Snapshot, sink_pages
from oscar_kv.errors import OscarError
from oscar_kv.profile import ModelIdentity
from oscar_kv.tensor_file import DTYPES, PathLike, TensorFile

CACHE_FILE = TensorFile("saved cache", "oscar_kv_cache", 1, 256 * 2**30, "oscar-kv generate --save-cache", "page_table")

_HEADER = {"version": int, "model": dict, "spec": dict, "sequences": list}
_MODEL: dict[str, Any] = {"name": str | None, "model_type": str | None, "rope": dict | None, "fingerprint": dict | None}
_MODEL |= dict.fromkeys(("layer_count", "query_heads", "kv_heads", "head_dim"), int | None)
_SPEC = {"version": int, "windows": dict, "folded": bool, "layers": dict}
_WINDOWS = {"sink": int, "recent": int, "spare": int}
_LAYER = {"kv_heads": int, "dtype": str, "key": dict, "value": dict}
_SIDE = {"head_dim": int, "bits": list, "group_size": int, "rounding": str, "basis": str}
_SEQUENCE = {"exact_from": int, "padding": list}
_STATE = re.compile(r"states\.(\d{1,4}\.(?:keys|values|(?:convolution|recurrence)\.\d{1,2}))", re.ASCII)
_FLOATS = [kind for kind in DTYPES.values() if kind.is_floating_point and kind.itemsize > 1]


class _Fault(Exception):
    """What is wrong with a file whose checksum is right."""


def write_snapshot(snapshot: Snapshot, path: PathLike) -> None:
    header = {
        "version": CACHE_FILE.version,
        "model": {name: getattr(snapshot.model, name) for name in _MODEL},
        "spec": snapshot.spec,
        "sequences": [{"exact_from": each.exact_from, "padding": each.gaps} for each in snapshot.sequences],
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
    except _Fault as fault:
        raise OscarError(f"{path} is corrupted: {fault}. Save the cache again.") from None


def _assemble(source: str, header: dict[str, Any], tensors: dict[str, Tensor]) -> Snapshot:
    _require_fields(header, _HEADER, "the header")
    _require(header["version"] == 1, f"there is no format version {header['version']}")
    model, windows = _model(header["model"]), _windows(header["spec"])
    ids, table = _take(tensors, "ids", torch.int32, 2), _take(tensors, "page_table", torch.int32, 1).long().numpy()
    _require(ids.numel() and len(ids) == len(header["sequences"]) and ids.min() >= UNKNOWN, "its ids are not valid")
    layers = {int(index): _layer(index, described, tensors) for index, described in header["spec"]["layers"].items()}
    counts = {len(layer.pages) for layer in layers.values()}
    _require(len(counts) == 1, "its layers do not have one number of pages")

    sequences, first, ranks = [], 0, np.full(counts.pop(), -1)  # of each page, its place in its sequences
    _require(np.array_equal(np.unique(table), np.arange(len(ranks))), "its page table does not list its pages")
    for row, described in enumerate(header["sequences"]):
        gaps = _gaps(described, ids.shape[1])
        length = real_tokens(gaps, ids.shape[1])
        _require(0 <= described["exact_from"] <= length, "a sequence's exact_from is out of range")
        own = np.arange(page_count(length) - sink_pages(windows, length))
        pages, first = table[first : first + len(own)], first + len(own)
        _require(len(pages) == len(own), "its page table is too short")
        ranks[pages] = np.where(ranks[pages] < 0, own, ranks[pages])
        _require(np.array_equal(ranks[pages], own), "a page stands at two positions")
        sequences.append(Sequence(row, pages, length, described["exact_from"], gaps))
    _require(first == len(table), "its page table is too long")

    states = {}
    for name, tensor in tensors.items():
        if not (state := _STATE.fullmatch(name)) or tensor.dtype not in _FLOATS:
            raise _Fault(f"it has the unknown tensor {name[:70]!r}")
        states[state[1]] = tensor
    return Snapshot(source, model, header["spec"], ids, sequences, layers, states)


def _model(described: dict[str, Any]) -> ModelIdentity:
    _require_fields(described, _MODEL, "the model's identity")
    for sample in (described["fingerprint"] or {}).values():
        numbers = isinstance(sample, list) and all(isinstance(number, float) for number in sample)
        _require(numbers and np.isfinite(sample).all(), "the model's fingerprint is not lists of numbers")
    return ModelIdentity(**described)


def _windows(described: dict[str, Any]) -> Windows:
    _require_fields(described, _SPEC, "the spec")
    _require(described["version"] == spec.VERSION, f"its pages have the unknown layout {described['version']}")
    _require_fields(windows := described["windows"], _WINDOWS, "the windows")
    _require(
        all(0 <= size <= MAX_WINDOW for size in windows.values()) and not windows["spare"], "its windows are not valid"
    )
    _require(
        all(re.fullmatch("0|[1-9][0-9]{0,3}", index) for index in described["layers"]), "a layer has no valid index"
    )
    return Windows(**windows)


def _layer(index: str, described: Any, tensors: dict[str, Tensor]) -> Layer:
    """Its sizes are checked later, against the profile's."""
    _require_fields(described, _LAYER, f"layer {index}")
    for side in ("key", "value"):
        _require_fields(described[side], _SIDE, f"layer {index}'s {side}")
    dtype = next((kind for kind in _FLOATS if str(kind) == f"torch.{described['dtype']}"), None)
    windows = (_take(tensors, f"layers.{index}.{side}", dtype, 4) for side in ("keys", "values"))
    return Layer(_take(tensors, f"layers.{index}.pages", torch.uint8, 2), *windows)


def _gaps(sequence: Any, columns: int) -> tuple[tuple[int, int], ...]:
    _require_fields(sequence, _SEQUENCE, "a sequence")
    pairs = sequence["padding"]
    _require(
        all(isinstance(pair, list) and list(map(type, pair)) == [int, int] for pair in pairs),
        "its padding is not valid",
    )
    edges = [-1, *(edge for pair in pairs for edge in pair), columns + 1]
    _require(edges == sorted(set(edges)), "its padding is out of order or range")
    return tuple((start, stop) for start, stop in pairs)


def _take(tensors: dict[str, Tensor], name: str, dtype: torch.dtype | None, axes: int) -> Tensor:
    tensor = tensors.pop(name, None)
    if tensor is None or (tensor.dtype, tensor.ndim) != (dtype, axes):
        raise _Fault(f"it has no valid tensor {name!r}")
    return tensor


def _require_fields(found: Any, kinds: dict[str, Any], where: str) -> None:
    _require(
        isinstance(found, dict) and found.keys() == kinds.keys(), f"{where} does not have the fields {', '.join(kinds)}"
    )
    for name, kind in kinds.items():
        valid = isinstance(found[name], kind) and isinstance(found[name], bool) == (kind is bool)
        _require(valid, f"{where} has no valid {name!r}")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise _Fault(fault)
