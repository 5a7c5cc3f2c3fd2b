"""Making the packed cache a model's default, and taking that back."""

import functools
from typing import Any

from oscar_kv import defaults
from oscar_kv.engines.transformers import patches
from oscar_kv.engines.transformers.cache import OscarCache, StepwiseCache
from oscar_kv.engines.transformers.checks import checked_profile, unwrapped
from oscar_kv.errors import OscarError
from oscar_kv.models.state import clear_state
from oscar_kv.profile import Profile


def enable(
    model: Any,
    profile: Profile | None = None,
    *,
    tokenizer: Any = None,
    bits: float | None = None,
    sink: int = defaults.SINK,
    recent: int = defaults.RECENT,
    attention: str = "auto",
    fold_values: bool = False,
) -> None:
    """From now on, each `generate`, pipeline call or inference pass without a cache gets a new `OscarCache`.

    In a plain pass each token sees the cache as it would while decoding. A model in training mode stays as it is.
    """
    model = unwrapped(model)
    if not model.can_generate():
        raise OscarError(f"A {type(model).__name__} cannot generate. Pass the model with its language-model head.")
    profile = checked_profile(model, profile, tokenizer, attention, sink, recent, bits)
    settings: dict[str, Any] = {"profile": profile, "sink": sink, "recent": recent, "attention": attention}
    OscarCache(model, **settings, fold_values=fold_values)  # so that any refusal comes now
    patches.set_default(model, functools.partial(_new_cache, **settings))


def _new_cache(model: Any, stepwise: bool, **settings: Any) -> OscarCache:
    return (StepwiseCache if stepwise else OscarCache)(model, **settings)


def disable(model: Any) -> None:
    """Remove every hook and patch that `enable` or an `OscarCache` gave the model. Folded values stay folded."""
    model = unwrapped(model)
    patches.detach(model)
    clear_state(model)
