"""What is refused before the model or the cache changes: wrong arguments, files and forward passes."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from oscar_kv.attention import Windows
from oscar_kv.attention.cuda.variant import require_sizes
from oscar_kv.cache.snapshot import Snapshot
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.engines.transformers.placement import require_attention
from oscar_kv.errors import OscarError
from oscar_kv.models import attention_layers
from oscar_kv.models.marks import mark_of
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.resolve import default_profile

NOTHING_NEW = (
    "The input adds nothing to the {} tokens in the cache. Pass them with at least one more, "
    "or call cache.reset() for a new prompt."
)


def checked_profile(
    model: Any, profile: Profile | None, tokenizer: Any, attention: str, sink: int, recent: int
) -> Profile:
    """The given profile or the model's own. Wrong settings are refused before a calibration, not after it."""
    require_attention(attention)
    Windows(sink, recent)
    if attention != "torch" and model.device.type == "cuda":
        identity = ModelIdentity.from_config(model.config)
        for index in attention_layers(model.config):
            require_sizes(*identity.shape(index)[2:])
    if profile is None:
        fold = mark_of(model).fold
        return (fold and fold.profile) or default_profile(model, tokenizer)
    if not isinstance(profile, Profile):
        raise OscarError(f"Expected a profile, not a {type(profile).__name__}. Use oscar_kv.load_profile(path).")
    return profile


def identity_of(model: Any) -> ModelIdentity:
    return fold.identity if (fold := mark_of(model).fold) else ModelIdentity.from_model(model)


def unwrapped(model: Any) -> Any:
    """The transformers model, which PEFT or `torch.compile` may have wrapped."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise OscarError(f"Expected a transformers model, not a {type(model).__name__}. Pass the loaded model.")


def require_fit(saved: Snapshot, config: Any, identity: ModelIdentity, profile: Profile | None) -> None:
    """Whether the model can go on from a saved cache, as far as that can be told from what is known yet."""
    saved.require_model(identity)
    if saved.ids.max() >= config.get_text_config(decoder=True).vocab_size:
        raise OscarError(f"{saved.source} holds tokens that this model lacks. Read the text again with this model.")
    if profile is not None:
        layers = attention_layers(config)
        saved.require_spec(CacheSpec.of(profile, identity, layers, windows=saved.windows, dtype=torch.float32))


def require_pass(arguments: dict[str, Any], columns: int) -> None:
    """The arguments of a forward pass that follows this many cached tokens."""
    inputs, positions, mask = map(arguments.get, ("input_ids", "position_ids", "attention_mask"))
    if mask is not None and getattr(mask, "ndim", None) != 2:
        raise OscarError("OscarCache cannot apply a prepared mask. Pass a 2D attention_mask of ones and zeros.")
    if arguments.get("use_cache") is False:  # `generate` would feed the cached tokens again at every step
        raise OscarError("A cache was passed with use_cache=False. Pass use_cache=True.")
    if arguments.get("output_attentions"):
        raise OscarError("OscarCache never forms attention weights. Use the stock cache for output_attentions.")
    if not columns or inputs is None or positions is None:
        return
    # A `generate` that was not guarded, given no new tokens, passes on none or all of them again.
    count = inputs.shape[-1]
    # Only a length that is suspect already makes the host wait for the positions.
    again = count == columns and (mask is None or mask.shape[1] == count) and int(positions.max()) < columns
    if again or not count:
        raise OscarError(NOTHING_NEW.format(columns))
