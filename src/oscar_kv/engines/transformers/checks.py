"""What is refused before the model or the cache changes: wrong arguments, files and forward passes."""

import contextlib
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedModel

from oscar_kv.attention import Windows
from oscar_kv.attention.cuda.variant import require_sizes
from oscar_kv.cache.growing import UNKNOWN
from oscar_kv.cache.snapshot import Snapshot, refolded
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.calibration.rotation_check import require_own_rotations
from oscar_kv.engines.transformers.generation import rope_switch
from oscar_kv.engines.transformers.placement import require_attention
from oscar_kv.engines.transformers.positions import media_tokens
from oscar_kv.errors import OscarError
from oscar_kv.methods import require_budget
from oscar_kv.models import attention_layers, cache_argument, decoder_of, evaluating, input_device, is_latent
from oscar_kv.models.attention_check import require_plain_attention
from oscar_kv.models.state import state_of
from oscar_kv.models.weights import digests
from oscar_kv.profile import ModelIdentity, Profile
from oscar_kv.resolve import ProfileRequest, default_profile


def checked_profile(
    model: Any, profile: Profile | None, tokenizer: Any, attention: str, sink: int, recent: int, bits: float | None
) -> Profile:
    """The given profile or the model's own. Wrong settings are refused before a calibration, not after it."""
    require_attention(attention)
    Windows(sink, recent)
    require_budget(bits, has_profile=profile is not None)
    if attention != "torch" and model.device.type == "cuda":
        identity = ModelIdentity.from_config(model.config)
        for index in attention_layers(model.config):
            require_sizes(*identity.shape(index)[2:])
    if profile is None:
        if not ((fold := state_of(model).fold) and fold.profile):
            return default_profile(model, tokenizer, bits)
        if bits not in (None, fold.profile.budget):
            raise OscarError(f"A profile of {fold.profile.budget:g} bits is folded into this model. Load it again.")
        return fold.profile
    if not isinstance(profile, Profile):
        raise OscarError(f"Expected a profile, not a {type(profile).__name__}. Use oscar_kv.load_profile(path).")
    require_own_rotations(profile, model)
    return profile


def identity_of(model: Any) -> ModelIdentity:
    return fold.identity if (fold := state_of(model).fold) else ModelIdentity.from_model(model)


def digests_of(model: Any) -> dict[str, list[str]]:
    """Folding leaves them as they were. The model runs first, as bitsandbytes repacks its weights in its first pass."""
    require_plain_attention(model)
    return digests(model, fold.checksums if (fold := state_of(model).fold) else {})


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


def cached_fit(saved: Snapshot, config: Any, identity: ModelIdentity, request: ProfileRequest) -> Profile | None:
    """The cached profile that filled a saved cache, even if it is outdated or has been replaced since."""
    for profile in request.kept(config) if request.is_cached else ():
        with contextlib.suppress(OscarError):
            require_fit(saved, config, identity, profile)
            return profile
    return None


def require_same_values(saved: Snapshot, model: Any, profile: Profile) -> None:
    """For a file without digests: the model must compute the values that the first sequence's sink holds."""
    real = torch.ones_like(saved.ids[0], dtype=torch.bool)
    for start, stop in saved.sequences[0].gaps:
        real[start:stop] = False
    media, (rope, limit) = media_tokens(model.config), rope_switch(model.config) or (None, len(real))
    # The ids alone do not repeat a pass that had embeddings, media or the dynamic RoPE of a longer text.
    ids = saved.ids[0, real][: min(saved.windows.sink, 64)].long()
    ids = ids[torch.isin(ids, ids.new_tensor([UNKNOWN, *media])).cumsum(0) == 0][None]
    if not ids.numel() or (model.config.sub_configs and not media) or (rope == "dynamic" and len(real) > limit):
        return
    # LongRoPE read the sink with either set of frequencies, and the last position of a pass chooses the set.
    lasts = [ids.shape[1], limit] if len(real) > limit else [ids.shape[1]]
    if not any(_has_same_values(saved, model, profile, ids, last) for last in lasts):
        raise OscarError(
            f"{saved.source} was saved with other weights or adapters: its values differ from this model's. "
            "Load it with that model, or read the text again with this one."
        )


def _has_same_values(saved: Snapshot, model: Any, profile: Profile, ids: torch.Tensor, last: int) -> bool:
    """Run `ids` [1, n], and one more token at the position `last`."""
    probe, decoder, folded = DynamicCache(config=model.config), decoder_of(model), bool(state_of(model).fold)
    count, device = ids.shape[1], input_device(model)
    inputs = {"position_ids": torch.tensor([[*range(count), last]], device=device), **cache_argument(decoder, probe)}
    with evaluating(model):
        decoder(torch.cat([ids, ids[:, -1:]], 1).to(device), use_cache=True, **inputs)
    for index, layer in saved.layers.items():
        found = probe.layers[index].keys if is_latent(model.config) else probe.layers[index].values
        held = layer.values[0, :, :count].float()
        if saved.spec["folded"] != folded:
            held = refolded(held, profile.layers[index].value, folded)
        errors = (found[0, :, :count].float().cpu() - held).norm(dim=(0, 2)) / held.norm(dim=(0, 2))
        if errors.median() > (0.01 if model.dtype == layer.values.dtype == torch.float32 else 0.1):
            return False
    return True


def require_pass(arguments: dict[str, Any]) -> None:
    """Refuses the arguments of a forward pass that the cache cannot serve."""
    mask = arguments.get("attention_mask")
    if mask is not None and getattr(mask, "ndim", None) != 2:
        raise OscarError("OscarCache cannot apply a prepared mask. Pass a 2D attention_mask of ones and zeros.")
    if arguments.get("use_cache") is False:  # `generate` would feed the cached tokens again at every step
        raise OscarError("A cache was passed with use_cache=False. Pass use_cache=True.")
    if arguments.get("output_attentions"):
        raise OscarError("OscarCache never forms attention weights. Use transformers' own cache for output_attentions.")
