"""The two rotation files of the original implementation (FutureMLS-Lab/OSCAR), read and written.

Each is `{format_version, objective, source_grouping, layers: {id: {layer_id, rotation, eigenvalues}}}`. Later versions
have a rotation for each KV head, a `k_mean`, and `q_rotation` or `o_rotation`: the inverse transpose of a `rotation`
that is not orthogonal.
"""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oscar_kv.codec import SIDES, Codec, LayerCodec, fit_group_size
from oscar_kv.defaults import GROUP_SIZE, KEY_CLIP, VALUE_CLIP
from oscar_kv.errors import OscarError
from oscar_kv.files import atomic_path, user_path
from oscar_kv.methods import PAPER, traits
from oscar_kv.printing import say
from oscar_kv.profile.checks import inverse_error, is_finite_floats, layer_index, load_torch_file
from oscar_kv.profile.identity import ModelIdentity
from oscar_kv.profile.profile import Profile
from oscar_kv.tensor_file import PathLike

# Where the authors ship these beside a shared rotation, it is because the shared one ruins the model.
PER_HEAD = ("k_rotation_perhead.pt", "v_rotation_perhead.pt")

_NEWEST_VERSION = 3
_OBJECTIVES = {"key": "qqt_r_h_pbr", "value": "sst_r_h_pbr"}  # the paper's
_OTHER_SIDE = {"key": ("sst", "vtv"), "value": ("qqt", "ktk")}
_INVERSE = {"key": "q_rotation", "value": "o_rotation"}
_TENSORS = {"key": ("k_mean", "q_rotation"), "value": ("o_rotation",)}
_TOLERANCE = 5e-3  # admits a rotation that was saved in bfloat16


def read_original(
    key_path: PathLike,
    value_path: PathLike,
    *,
    key_clip: float = KEY_CLIP,
    value_clip: float = VALUE_CLIP,
    group_size: int = GROUP_SIZE,
) -> Profile:
    """The `paper` profile of two rotation files. They say nothing of their model but its geometry."""
    codecs: dict[str, dict[int, Codec]] = {}
    statistics: dict[str, Tensor] = {}
    headers = {}
    for side, path, clip in zip(SIDES, (key_path, value_path), (key_clip, value_clip), strict=True):
        file = user_path(path)
        headers[side], entries = _read_file(file, side)
        if file.name.lower() not in PER_HEAD and (better := file.with_name(PER_HEAD[SIDES.index(side)])).exists():
            say(f"Warning: using {file}, though {better.name} lies beside it. Its authors advise that one.")
        codecs[side] = {}
        for index, entry in entries.items():
            codecs[side][index] = _codec(entry, side, clip, group_size, f"{path}, layer {index}")
            if "eigenvalues" in entry:
                # Only the paper's objective lets the covariance be recovered from them, as an upgrade does.
                usable = headers[side].get("objective") == _OBJECTIVES[side] and entry["eigenvalues"].ndim == 1
                usable = usable and entry.keys() == {"rotation", "eigenvalues"} and entry["rotation"].ndim == 2
                statistics[f"layers.{index}.{side}.{'eigenvalues' if usable else 'spectrum'}"] = entry["eigenvalues"]
    if lone := sorted(codecs["key"].keys() ^ codecs["value"].keys()):
        raise OscarError(f"Only one of {key_path} and {value_path} has layer {lone[0]}. Use a pair made together.")
    every = [codec for side in SIDES for codec in codecs[side].values()]
    sizes, heads = {codec.head_dim for codec in every}, {codec.heads for codec in every} - {1}
    if len(sizes) > 1 or len(heads) > 1:
        raise OscarError(
            f"{key_path} and {value_path} mix head sizes or head counts. Use a pair for a model with one geometry."
        )
    calibration = headers["key"].get("calibration")  # later versions name their model here
    name = calibration.get("model_path") if isinstance(calibration, dict) else None
    return Profile(
        PAPER.name,
        ModelIdentity(name and str(name), head_dim=sizes.pop(), kv_heads=heads.pop() if heads else None),
        {index: LayerCodec(codecs["key"][index], codecs["value"][index]) for index in sorted(codecs["key"])},
        {"source": "original", "original": headers},
        statistics,
    )


def read_original_folder(folder: Path) -> Profile:
    try:
        names = [path.name for path in folder.iterdir()]
    except OSError as error:
        raise OscarError(f"Cannot read {folder}: {error.strerror}. Check the path.") from error
    if pair := find_pair(names):
        if sum(bool(_side_of(name)) for name in names) > 2:
            say(f"Of the rotations in {folder}, using {pair[0]} and {pair[1]}.")
        return read_original(folder / pair[0], folder / pair[1])
    if found := sorted(name for name in names if _side_of(name)):
        raise OscarError(
            f"{folder} holds {', '.join(found[:6])}. Keep exactly one k_rotation*.pt and one v_rotation*.pt in it."
        )
    inner = sorted({str(path.parent) for up in ("*/", "*/*/") for path in folder.glob(f"{up}[kK]_[rR]otation*")})
    fix = f"Use {' or '.join(inner[:3])}" if inner else "Give a profile's file, or a folder with those two"
    raise OscarError(f"The folder {folder} has no k_rotation*.pt and v_rotation*.pt. {fix}.")


def find_pair(names: Iterable[str]) -> tuple[str, str] | None:
    """The key and the value file among a folder's names: those for each head, the paper's, or else the only ones."""
    names, pair = list(names), []
    spelt = {name.lower(): name for name in names}
    if all(name in spelt for name in PER_HEAD):
        return spelt[PER_HEAD[0]], spelt[PER_HEAD[1]]
    for side in SIDES:
        found = [name for name in names if _side_of(name) == side[0]]
        found = [name for name in found if name.lower() == _file_name(side, _OBJECTIVES[side])] or found
        if len(found) != 1:
            return None
        pair += found
    return pair[0], pair[1]


def _side_of(name: str) -> str | None:
    match = re.fullmatch(r"([kv])_rotation.*\.pt", name.lower())
    return match[1] if match else None


def _file_name(side: str, objective: Any) -> str:
    return f"{side[0]}_rotation_{objective}.pt" if objective == _OBJECTIVES[side] else f"{side[0]}_rotation.pt"


def _read_file(path: Path, side: str) -> tuple[dict[str, Any], dict[int, dict[str, Tensor]]]:
    """The file's description of itself, and each layer's tensors."""
    state = load_torch_file(path)
    if not isinstance(state, dict) or not isinstance(state.get("layers"), dict) or not state["layers"]:
        raise OscarError(f"{path} is not a rotation file: it has no `layers`. Use the original's {side} rotations.")
    header: dict[str, Any] = {}
    for name in (name for name in state if name != "layers"):
        try:
            header |= json.loads(json.dumps({name: state[name]}, allow_nan=False))
        except (TypeError, ValueError, RecursionError):
            raise OscarError(f"{path} has the unknown field {name!r}. Use files without it.") from None
    if header.get("format_version", 1) not in range(1, _NEWEST_VERSION + 1):
        raise OscarError(
            f"{path} has format_version {header['format_version']!r}, and this release reads 1 to {_NEWEST_VERSION}. "
            "Upgrade oscar-kv."
        )
    if str(header.get("objective")).startswith(_OTHER_SIDE[side]):
        raise OscarError(f"{path} has the objective {header['objective']!r}, which is not for {side}s. Swap the files.")
    entries: dict[int, dict[str, Tensor]] = {}
    for name, entry in state["layers"].items():
        index = layer_index(name)
        if index is None or index in entries:
            raise OscarError(f"{path} has the bad or repeated layer id {name!r}. Use the model's layer indices.")
        entries[index] = _read_entry(entry, index, side, f"{path}, layer {index}")
    return header, entries


def _read_entry(entry: Any, index: int, side: str, where: str) -> dict[str, Tensor]:
    if not isinstance(entry, dict) or entry.get("rotation") is None:
        raise OscarError(f"{where} has no `rotation`. Use the original's {side} rotations.")
    if layer_index(entry.get("layer_id", index)) != index:
        raise OscarError(f"{where} calls itself layer {entry['layer_id']!r}. Compute the rotations again.")
    tensors = {name: value for name, value in entry.items() if name != "layer_id" and value is not None}
    for name, value in tensors.items():
        if name not in ("rotation", "eigenvalues", *_TENSORS[side]):
            raise OscarError(f"{where} has the field {name!r}, which is unknown for {side}s. Use files without it.")
        if not is_finite_floats(value):
            raise OscarError(f"{where}: `{name}` is not a tensor of finite numbers. Compute the rotations again.")
    size = tensors["rotation"].shape[-1] if tensors["rotation"].ndim else 0
    for name, value in tensors.items():
        row = (size, size) if name.endswith("rotation") else (size,)
        if row not in (value.shape, value.shape[1:]) or not value.numel():
            raise OscarError(
                f"{where}: `{name}` has the shape {list(value.shape)}, not {list(row)} or one of those for each "
                "KV head. Compute the rotations again."
            )
    return {name: value.detach().float().contiguous() for name, value in tensors.items()}


def _codec(entry: dict[str, Tensor], side: str, clip: float, group_size: int, where: str) -> Codec:
    size = entry["rotation"].shape[-1]
    forward = entry["rotation"].reshape(-1, size, size)
    backward = entry.get(_INVERSE[side], forward).reshape(-1, size, size).mT.contiguous()
    mean = entry["k_mean"].reshape(-1, size) if "k_mean" in entry else None
    if len({len(tensor) for tensor in (forward, backward, mean) if tensor is not None} - {1}) > 1:
        raise OscarError(f"{where} has tensors for different numbers of KV heads. Compute the rotations again.")
    group_size = fit_group_size(group_size, size)
    codec = Codec(size, 2, group_size, "minmax", clip=clip, forward=forward, backward=backward, mean=mean)
    if (error := inverse_error(forward, backward)) > _TOLERANCE:
        fault = f"is not undone by `{_INVERSE[side]}`" if _INVERSE[side] in entry else "is not orthogonal"
        raise OscarError(f"{where}: `rotation` {fault} (off by {error:.2g}). Compute the rotations again.")
    return codec


def launch_settings(profile: Profile) -> tuple[dict[str, float], int]:
    """The clips, as the original's variables, and the group size. It refuses a profile that cannot be exported."""
    again = "Export a profile from `oscar-kv calibrate --method paper`, with 2 bits and fixed clips."
    if traits(profile.method) is not PAPER:
        raise OscarError(f"The original cannot apply the rounding of a {profile.method!r} profile. {again}")
    if len(sizes := {codec.head_dim for *_, codec in profile.codecs()}) > 1:
        raise OscarError(f"The original's files have one head size, not {sorted(sizes)}. Use this profile as it is.")
    first = profile.layers[min(profile.layers)]
    for index, side, codec in profile.codecs():
        if (codec.bits, codec.rounding) != (2, "minmax") or (side == "value" and codec.mean is not None):
            raise OscarError(
                f"The original cannot store layer {index}'s {codec.mean_bits:g}-bit {side}s this way. {again}"
            )
        if (codec.clip, codec.group_size) != (getattr(first, side).clip, first.key.group_size):
            raise OscarError(
                f"Layer {index} has a clip or group size of its own, which the original's files cannot hold. "
                "Set them for all layers with `oscar-kv profile import PROFILE --key-clip K --value-clip V -o NEW`."
            )
    clips = {"SGLANG_OSCAR_K_CLIP_RATIO": first.key.clip, "SGLANG_OSCAR_V_CLIP_RATIO": first.value.clip}
    return clips, first.key.group_size


def write_original(profile: Profile, folder: PathLike) -> tuple[Path, Path]:
    """Write the key and the value file. Neither appears until both are complete."""
    launch_settings(profile)
    folder = user_path(folder)
    # Two files cannot be replaced as one, and half of a new pair would load without complaint.
    if taken := [path.name for path in folder.glob("*") if _side_of(path.name)]:
        raise OscarError(f"{folder} already holds {min(taken)}. Choose another folder, or remove its rotation files.")
    states = [_state(profile, side) for side in SIDES]
    key, value = (folder / _file_name(side, state.get("objective")) for side, state in zip(SIDES, states, strict=True))
    with contextlib.ExitStack() as stack:
        for path, state in zip((key, value), states, strict=True):
            with stack.enter_context(atomic_path(path, shared=True)).open("wb") as stream:
                torch.save(state, stream)
    return key, value


def _state(profile: Profile, side: str) -> dict[str, Any]:
    layers: dict[int, dict[str, Any]] = {}
    for index, layer in sorted(profile.layers.items()):
        codec: Codec = getattr(layer, side)
        identity = torch.eye(codec.head_dim)[None]
        forward = identity if codec.forward is None else codec.forward
        inverse = identity if codec.backward is None else codec.backward.mT
        stored = [profile.statistics.get(f"layers.{index}.{side}.{name}") for name in ("eigenvalues", "spectrum")]
        tensors = {
            "rotation": forward.squeeze(0),
            "eigenvalues": stored[1] if stored[0] is None else stored[0],
            _INVERSE[side]: None if torch.equal(inverse, forward) else inverse.squeeze(0),
            "k_mean": None if codec.mean is None else codec.mean.squeeze(0),
        }
        layers[index] = {"layer_id": index} | {
            # A copy, or torch.save would write the whole storage of a view.
            name: tensor.float().cpu().clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
            if tensor is not None
        }
    per_head = any(entry["rotation"].ndim > 2 for entry in layers.values())
    later = per_head or any(name in entry for entry in layers.values() for name in _TENSORS[side])
    header = profile.origin.get("original", {}).get(side) or {
        "format_version": _NEWEST_VERSION if later else 1,
        "objective": _OBJECTIVES[side],
        "source_grouping": "head" if per_head else "layer",
    }
    return {**header, "layers": layers}
