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
    deltas: Tensor | None = None
    media: int = 0  # the tokens of images and videos that it accounts for


def noted(shift: Shift, model: Any, cache: GrowingCache) -> Shift:
    """After a pass."""
    deltas = getattr(model.base_model, "rope_deltas", None)
    if deltas is None or deltas is shift.deltas:
        return shift
    media = _media(model.config, cache)
    return shift if media and media == shift.media else Shift(deltas, media)


def restore(shift: Shift, model: Any, cache: GrowingCache) -> None:
    """Before the model goes on from the cache."""
    if not (cache.layout.columns and hasattr(model.base_model, "rope_deltas")):
        return
    media = _media(model.config, cache)
    if media and media != shift.media:
        raise OscarError(
            "The positions after this cache's images are not known. Give generate the whole prompt with its images."
        )
    model.base_model.rope_deltas = shift.deltas if media else None


def _media(config: Any, cache: GrowingCache) -> int:
    """In the sequence that has the most, so that beams and repeats change nothing."""
    ids = cache.ids.whole()
    marks = [mark for name in ("image_token_id", "video_token_id") if (mark := getattr(config, name, None)) is not None]
    return int(torch.isin(ids, ids.new_tensor(marks)).sum(1).max())
