"""What must hold of anything read from a file, and the safe way to read a `torch.save` file."""

import contextlib
import os
import pickle
import stat
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from oscar_kv.errors import OscarError

MAX_BYTES = 4 * 2**30  # over twice a profile with matrices for each of 64 KV heads in 80 layers
MAX_LAYER = 4095


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """A regular file within the limit, and its size. Read through this one handle: the path may be replaced."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait
            raise OscarError(f"{path} is not a regular file. Check the path.")
        with path.open("rb") as stream:
            _require_size(size := os.fstat(stream.fileno()).st_size, path)
            if stream.peek().startswith(b"version https://git-lfs."):
                raise OscarError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
            yield stream, size
    except OSError as error:
        raise OscarError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _require_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise OscarError(f"{path} holds more than the limit of {MAX_BYTES // 2**30} GiB. Check the path.")


def load_torch_file(path: Path) -> Any:
    """Tensors and plain containers only: `weights_only` runs no code from the file."""
    again = "Copy or download it again."
    with opened(path) as (stream, _):
        try:
            with zipfile.ZipFile(stream) as archive:
                _require_size(sum(entry.file_size for entry in archive.infolist()), path)
                # torch.load does not compare the archive's checksums. Zero means that torch.save wrote none.
                if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                    raise OscarError(f"{path} is corrupted: a checksum does not match. {again}")
            stream.seek(0)
            with warnings.catch_warnings(action="ignore"):
                return torch.load(stream, map_location="cpu", weights_only=True)
        except OscarError:
            raise
        except pickle.UnpicklingError as error:
            raise OscarError(
                f"{path} holds objects other than tensors and plain values, which are unsafe. Save it without them."
            ) from error
        except Exception as error:  # a damaged archive fails with almost any type
            raise OscarError(f"{path} is cut short, or was not written by torch.save. {again}") from error


def layer_index(value: Any) -> int | None:
    """A layer's index from an int or its decimal spelling; None for anything else."""
    if isinstance(value, str) and value.isascii() and value.isdecimal() and len(value) < 10:
        value = int(value)
    return value if type(value) is int and 0 <= value <= MAX_LAYER else None


def is_finite_floats(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not value.is_meta
        and value.is_floating_point()
        # A view with zero strides can stand for far more numbers than the file holds.
        and value.numel() * value.element_size() <= MAX_BYTES
        and bool(value.float().isfinite().all())
    )


def inverse_error(forward: Tensor, backward: Tensor, *, gain: float = 1.0) -> float:
    """The largest entry of forward·backward − g·I, where each head may choose g between 1/gain and gain."""
    product = forward @ backward
    diagonal = product.diagonal(dim1=-2, dim2=-1)
    diagonal -= diagonal.mean(-1, keepdim=True).clamp(1 / gain, gain)
    return product.abs().nan_to_num(torch.inf).max().item()
