"""Positions after images.

In Qwen's vision models an image takes fewer positions than tokens. They keep the difference on the model, where any
other request overwrites it, so a cache keeps its own and puts it back.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from oscar_kv.cache.growing import GrowingCache
from oscar_kv.errors import OscarError


class Shift(NamedTuple):
    """M-RoPE's position offsets. A cache has None once it is loaded from a file, or cropped to before `end`."""

    deltas: Tensor | None = None
    end: int = 0  # the column after the last image that it accounts for


def noted(shift: Shift | None, model: Any, cache: GrowingCache) -> Shift | None:
    """The cache's offsets after a pass, which may have read an image."""
    deltas = getattr(model.base_model, "rope_deltas", None)
    if deltas is None or shift is None or deltas is shift.deltas:
        return shift
    end = media_end(model.config, cache) if deltas.any() else 0
    return Shift(deltas, end) if end > shift.end or not shift.end else shift


def restored(shift: Shift | None, model: Any, cache: GrowingCache) -> Shift | None:
    """Put the cache's offsets back on the model, before it goes on from that cache."""
    if not hasattr(model.base_model, "rope_deltas"):
        return shift
    if not cache.layout.columns:
        return Shift()
    if shift is None and media_end(model.config, cache):
        raise OscarError(
            "The positions after this cache's images are not known. Give generate the whole prompt with its images."
        )
    shift = shift or Shift()
    model.base_model.rope_deltas = shift.deltas if shift.end else None
    return shift


def media_end(config: Any, cache: GrowingCache) -> int:
    """The column after the last cached token of an image, a video or a sound, or 0."""
    columns = torch.isin(cache.ids, cache.ids.new_tensor(media_tokens(config))).any(0).nonzero()
    return int(columns[-1]) + 1 if len(columns) else 0


def media_tokens(config: Any) -> list[int]:
    """The ids whose embeddings an encoder replaces."""
    tokens = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [token for token in tokens if token is not None]
