"""The state that we keep on a loaded model: an id that caches recognize it by, and its folded profile if any."""

import secrets
from dataclasses import dataclass, field

from torch import Tensor, nn

from oscar_kv.profile import ModelIdentity, Profile

_STATE = "_oscar_kv_state"


@dataclass(frozen=True, eq=False)
class Fold:
    identity: ModelIdentity  # from before, since folding changes the fingerprint
    profile: Profile | None  # None while the weights are half folded
    checksums: dict[Tensor, list[str]]  # of each folded parameter, from before
    token: str = field(default_factory=secrets.token_hex)  # the same in copies of the model


@dataclass(eq=False)
class ModelState:
    """A model's inner models share it, since each can be called or given to a cache."""

    token: str = field(default_factory=secrets.token_hex)  # the same in copies of the model
    fold: Fold | None = None


def state_of(model: nn.Module) -> ModelState:
    if _STATE not in model.__dict__:
        parts = [module.__dict__ for module in model.modules() if hasattr(module, "get_decoder")]
        state = next((part[_STATE] for part in parts if _STATE in part), ModelState())
        for part in (model.__dict__, *parts):
            part.setdefault(_STATE, state)
    return model.__dict__[_STATE]


def is_folded(model: nn.Module) -> bool:
    return any(_STATE in vars(module) and state_of(module).fold for module in model.modules())


def clear_state(model: nn.Module) -> None:
    """Remove the state. A folded model keeps it, as its weights stay changed."""
    if not is_folded(model):
        for module in model.modules():
            vars(module).pop(_STATE, None)
