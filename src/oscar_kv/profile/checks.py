"""What must hold of anything read from a file, and the safe way to read a `torch.save` file."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oscar_kv.errors import OscarError
from oscar_kv.files import opened, require_size

MAX_BYTES = 4 * 2**30  # over twice a profile with matrices for each of 64 KV heads in 80 layers
MAX_LAYER = 4095


def load_torch_file(path: Path) -> Any:
    """Read tensors and plain containers. `weights_only` runs no code from the file."""
    again = "Copy or download it again."
    with opened(path, MAX_BYTES) as (stream, _):
        try:
            with zipfile.ZipFile(stream) as archive:
                require_size(path, sum(entry.file_size for entry in archive.infolist()), MAX_BYTES)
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
    """The largest entry of forward·backward − g·I, for [heads, D, D] and each head's best g in [1/gain, gain]."""
    product = forward @ backward
    diagonal = product.diagonal(dim1=-2, dim2=-1)
    diagonal -= diagonal.mean(-1, keepdim=True).clamp(1 / gain, gain)
    return product.abs().nan_to_num(torch.inf).max().item()
