"""Which tokens a cache holds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

UNKNOWN = -1  # the id of a token that came as an embedding


class CachedIds:
    """The ids [sequences, columns], padding included. Never changed, so forks share them; adding waits for no GPU."""

    def __init__(self, *parts: Tensor) -> None:
        self._parts = parts if len(parts) <= 64 else (torch.cat(parts, 1),)

    def whole(self) -> Tensor:
        return torch.cat(self._parts, 1)

    def plus(self, ids: Tensor) -> CachedIds:
        held = self if not self._parts or self._parts[0].device == ids.device else self.to(ids.device)
        return CachedIds(*held._parts, ids.to(torch.int32, copy=True))

    def to(self, device: torch.device) -> CachedIds:
        return CachedIds(self.whole().to(device)) if self._parts else self

    def only(self, sequences: Any = slice(None), columns: int | None = None) -> CachedIds:
        return CachedIds(self.whole()[sequences, :columns]) if self._parts and columns != 0 else CachedIds()

    def shared_with(self, prompts: Tensor) -> int | None:
        """How many columns all sequences have in common with `prompts`, of which beams and samples are repeats."""
        held = self.whole()
        if len(held) % len(prompts):
            return None
        prompts = prompts.to(held.device).repeat_interleave(len(held) // len(prompts), 0)[:, : held.shape[1]]
        held = held[:, : prompts.shape[1]]
        return int((held == prompts).all(0).cumprod(0).sum())
