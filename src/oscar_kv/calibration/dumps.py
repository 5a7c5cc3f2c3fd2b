"""The original's activation dumps: `layer_<id>/{q,k,v}/<chunk>.pt`, each [tokens, heads, D], taken after RoPE."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from oscar_kv.errors import OscarError
from oscar_kv.files import user_path
from oscar_kv.profile.checks import is_finite_floats, load_torch_file

_PARTS = ("q", "k", "v")


def read_dumps(folder: str | os.PathLike[str]) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """Each chunk's layer id, queries, keys and values, one in memory at a time. Missing files are refused at once."""
    root = user_path(folder)
    try:
        chunks = {index: _chunks(layer) for index, layer in _numbered(root, r"layer_(\d+)").items()}
    except OSError as error:
        raise OscarError(f"Cannot read {error.filename}: {error.strerror}. Check the dump's folder.") from error
    if not chunks:
        inner = sorted({path.parent for pattern in ("*/", "*/*/") for path in root.glob(f"{pattern}layer_*")})
        fix = f"Use {inner[0]}" if inner else "Give the folder that the original's dump script wrote"
        raise OscarError(f"{root} has no layer_<id> folders. {fix}.")
    return _loaded(chunks)


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for path in folder.iterdir():
        if (match := re.fullmatch(pattern, path.name)) and found.setdefault(int(match[1]), path) != path:
            raise OscarError(f"{path} and {found[int(match[1])].name} have the same number. Remove one.")
    return dict(sorted(found.items()))


def _chunks(layer: Path) -> list[list[Path]]:
    parts = [_numbered(layer / part, r"(\d+)\.pt") for part in _PARTS]
    numbers = sorted({number for files in parts for number in files} - {0})  # chunk 0 is the server's warm-up
    if not numbers:
        raise OscarError(f"{layer} has no chunk but the warm-up, 0.pt. Dump again, with prompts.")
    for part, files in zip(_PARTS, parts, strict=True):
        if missing := [number for number in numbers if number not in files]:
            raise OscarError(f"{layer / part} lacks chunk {missing[0]}. Dump again, or remove that chunk's others.")
    return [[files[number] for files in parts] for number in numbers]


def _loaded(chunks: dict[int, list[list[Path]]]) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    geometry = None
    for index, layer in chunks.items():
        for paths in layer:
            q, k, v = map(_activations, paths)
            geometry = geometry or (q.shape[1:], k.shape[1:])
            fits = k.shape == v.shape and q.shape[::2] == k.shape[::2] and q.shape[1] % k.shape[1] == 0
            if not fits or geometry != (q.shape[1:], k.shape[1:]):
                raise OscarError(
                    f"Chunk {paths[0].name} of {paths[0].parents[1]} has q {list(q.shape)}, k {list(k.shape)} and "
                    f"v {list(v.shape)}, which do not fit each other or the chunks before. Dump one model again."
                )
            if len(q):
                yield index, q, k, v


def _activations(path: Path) -> Tensor:
    tensor = load_torch_file(path)
    if not is_finite_floats(tensor) or tensor.ndim != 3 or 0 in tensor.shape[1:]:
        raise OscarError(f"{path} is not a tensor [tokens, heads, head size] of finite numbers. Dump again.")
    return tensor.detach().float()
