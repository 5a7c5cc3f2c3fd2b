"""What caches and calibration know a loaded model by, and whether a profile's values are folded into it."""

import secrets
from dataclasses import dataclass, field

from torch import Tensor, nn

from oscar_kv.profile import ModelIdentity, Profile

_MARK = "_oscar_kv_mark"


@dataclass(frozen=True, eq=False)
class Fold:
    identity: ModelIdentity  # from before, since folding changes the fingerprint
    profile: Profile | None  # None while the weights are half folded
    checksums: dict[Tensor, list[str]]  # of each folded parameter, from before
    token: str = field(default_factory=secrets.token_hex)  # the same in copies of the model


@dataclass(eq=False)
class Mark:
    """A model's inner models share it, since each can be called or given to a cache."""

    token: str = field(default_factory=secrets.token_hex)  # the same in copies of the model
    fold: Fold | None = None


def mark_of(model: nn.Module) -> Mark:
    if _MARK not in model.__dict__:
        parts = [module.__dict__ for module in model.modules() if hasattr(module, "get_decoder")]
        mark = next((part[_MARK] for part in parts if _MARK in part), Mark())
        for part in (model.__dict__, *parts):
            part.setdefault(_MARK, mark)
    return model.__dict__[_MARK]


def is_folded(model: nn.Module) -> bool:
    return any(_MARK in vars(module) and mark_of(module).fold for module in model.modules())


def unmark(model: nn.Module) -> None:
    """A folded model keeps its mark, as its weights stay changed."""
    if not is_folded(model):
        for module in model.modules():
            vars(module).pop(_MARK, None)
