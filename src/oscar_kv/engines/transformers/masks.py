"""Reading a forward pass's attention mask without building it."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from oscar_kv.cache.layout import Gaps
from oscar_kv.errors import OscarError

NOT_CAUSAL = (
    "This input needs a mask that is not causal, as images or a context past the model's window do. "
    "Use transformers' own cache for it."
)
_CHECKED_AT_ONCE = 2**24  # elements of a mask


def padding_of(mask: Tensor | None, size: int, length: int) -> list[Gaps]:
    """Each sequence's runs of padding, from a boolean `attention_mask` [size, length]."""
    if mask is None:
        return [()] * size
    if mask.ndim != 2 or len(mask) != size or mask.shape[1] < length:
        raise OscarError(
            f"attention_mask has shape {list(mask.shape)}. Pass [{size}, {length}], for the cached and the new tokens."
        )
    # Only the columns where padding starts or stops travel to the host.
    edges: list[list[int]] = [[] for _ in range(size)]
    for row, column in torch.nn.functional.pad(mask[:, :length], (1, 1), value=True).diff().nonzero().tolist():
        edges[row].append(column)
    return [tuple(zip(row[::2], row[1::2], strict=True)) for row in edges]


def require_causal(mask: dict[str, Any]) -> None:
    """`mask` holds the arguments of a transformers mask function."""
    function, length = mask["mask_function"], int(mask["kv_length"])
    wide_window = (mask.get("local_size") or 0) >= length and mask.get("allow_is_causal_skip")
    if function is causal_mask_function or wide_window:
        return
    # Multimodal models add overlays that change nothing for plain text, so compare the pattern itself.
    device, band = mask["device"], max(1, _CHECKED_AT_ONCE // (mask["batch_size"] * length))
    for first in range(length - mask["q_length"], length, band):
        queries = torch.arange(first, min(first + band, length), device=device)
        changes = {"q_length": len(queries), "q_offset": first, "kv_length": length, "attention_mask": None}
        pattern = sdpa_mask(**mask | changes | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        if (pattern != (torch.arange(length, device=device) <= queries[:, None])).any():
            raise OscarError(NOT_CAUSAL)
