"""The paged store and its operations, shared by every engine."""

import torch

from oscar_kv.attention.batch import DecodeBatch, PageTable, PrefillBatch, Scoring, Span, Windows
from oscar_kv.attention.pool import PAGE
from oscar_kv.attention.store import Store
from oscar_kv.codec import LayerCodec
from oscar_kv.errors import OscarError

__all__ = ["PAGE", "DecodeBatch", "PageTable", "PrefillBatch", "Scoring", "Span", "Store", "Windows", "create_store"]

PATHS = ("auto", "fused", "torch")


def create_store(
    codec: LayerCodec,
    *,
    kv_heads: int,
    windows: Windows,
    dtype: torch.dtype,
    device: torch.device | str,
    slots: int = 0,
    rows: int = 0,
    path: str = "auto",
) -> Store:
    """One layer's store. "auto" is the fused path on an NVIDIA GPU, or an error there, and PyTorch elsewhere."""
    if path not in PATHS:
        raise OscarError(f"There is no attention path {path!r}. Use one of: {', '.join(PATHS)}.")
    device, kind = torch.device(device), Store
    if path == "fused" or (path == "auto" and device.type == "cuda"):
        from oscar_kv.attention.fused.store import FusedStore

        kind = FusedStore
    return kind(codec, kv_heads=kv_heads, windows=windows, dtype=dtype, device=device, slots=slots, rows=rows)
