"""Which profile a server uses. The launcher or the first rank makes it, and then each worker reads it for itself."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from oscar_kv import resolve
from oscar_kv.calibration import rotation_check
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.calibration.run import calibrate_served
from oscar_kv.calibration.settings import Settings as CalibrationSettings
from oscar_kv.calibration.subject import Subject
from oscar_kv.errors import OscarError
from oscar_kv.files import require_writable, write_atomically
from oscar_kv.methods import BASELINES
from oscar_kv.models import load_config, load_tokenizer
from oscar_kv.profile import ModelIdentity, Profile, load_profile
from oscar_kv.profile.original import read_original
from oscar_kv.profile.zoo import zoo_profile
from oscar_kv.serving.latent import in_servers_order
from oscar_kv.serving.settings import PROFILE, Settings
from oscar_kv.serving.weights import Attention

TokenizerLoader = Callable[[str], Any]  # from the model's name, for a calibration inside the server


def find_profile(model: str, config: Any, settings: Settings) -> Profile | None:
    """The profile, or None if it has yet to be calibrated.

    It is checked against the config that the engine runs, which may be one that transformers alone could not load.
    """
    recipe = _recipe(settings)
    found: Profile | None
    if settings.rotations:
        found = read_original(*settings.rotations, key_clip=1.0, value_clip=1.0)  # the original clips only when told to
    elif settings.profile:
        found = zoo_profile(model) if settings.profile == "zoo" else load_profile(settings.profile)
    elif (found := resolve.find_profile(model, method=settings.method, **recipe)) is None:
        return None
    if found.identity.rope != ModelIdentity.from_config(config).rope and _has_checkpoints_rope(found, model):
        found = dataclasses.replace(found, identity=dataclasses.replace(found.identity, rope=None))
    found = found.with_settings(group_size=settings.group_size)  # first, as an upgrade is fitted to the group size
    return resolve.adapt_profile(found, config, method=settings.method).with_settings(**recipe)


def prepare_profile(
    model: str,
    config: Any,
    settings: Settings,
    *,
    revision: str | None,
    download_dir: str | None,
    on_cpu: bool,
    inside: bool = False,
    tokenizer: TokenizerLoader = load_tokenizer,
) -> Profile:
    """`inside` says that the workers can calibrate. Until they have, a baseline of the same shapes is returned."""
    if revision and not (settings.profile or settings.rotations or settings.method in BASELINES):
        raise OscarError(f"Calibration cannot choose a --revision. Download it, calibrate it, and set {PROFILE}.")
    if (profile := find_profile(model, config, settings)) is not None:
        return profile
    entry = _entry(model, settings)
    if inside and not entry.identity.differences(ModelIdentity.from_config(config)):  # the cache is the checkpoint's
        tokenizer(model)
        require_writable(entry.path, inputs=[], fix="Set OSCAR_KV_CACHE to a writable folder")
        return baseline_profile("naive", config, group_size=entry.settings["group_size"])
    fix = f"A profile made elsewhere can be named in {PROFILE}."
    resolve.calibrate_apart(
        model, download_dir=download_dir, on_cpu=on_cpu, fix=fix, method=settings.method, **_recipe(settings)
    )
    return require_profile(model, config, settings)


def make_profile(model: str, settings: Settings, subject: Subject, tokenizer: TokenizerLoader) -> None:
    """Unless it exists. Of several servers that start together, one calibrates and the others wait."""
    if find_profile(model, subject.config, settings) is None:
        entry = _entry(model, settings)
        entry.fill_with(lambda: calibrate_served(subject, tokenizer(model), CalibrationSettings(**entry.settings)))


def hand_round(model: str, settings: Settings, rank: int, gather: Callable[[Any], list[Any]]) -> None:
    """Copy the first rank's cached profile to the ranks on other machines that have none."""
    if settings.profile or settings.rotations or settings.method in BASELINES:
        return
    entry = _entry(model, settings)
    if any(gather(lacking := entry.read() is None)):
        content = gather(None if rank else entry.path.read_bytes())[0]
        if lacking:
            resolve.keep_if_custom(entry.path)
            write_atomically(entry.path, content, shared=True)


def require_profile(model: str, config: Any, settings: Settings) -> Profile:
    """For the keys as a server has them."""
    if (profile := find_profile(model, config, settings)) is None:
        raise OscarError("The model's cached profile has gone since it was made. Start again.")
    return in_servers_order(profile, config)


def require_own_rotations(
    profile: Profile, identity: ModelIdentity, layers: Mapping[int, Attention], gather: Callable[[Any], list[Any]]
) -> None:
    """Refuse another model's rotations. Every rank calls this, before values are folded into the weights."""
    # The first rank has no fingerprint while the weights are dummies.
    if rotation_check.needs_check(profile) and any(gather(identity.fingerprint is not None)):
        weights = {index: layer.value_weight for index, layer in layers.items() if layer.value_weight is not None}
        rotation_check.require_matching_weights(profile, weights, gather)


def _has_checkpoints_rope(profile: Profile, model: str) -> bool:
    """An engine's RoPE settings differ from the checkpoint's when a flag turns on YaRN, or remote code spells them."""
    try:
        return profile.identity.rope == ModelIdentity.from_config(load_config(model)).rope
    except OscarError:
        return False


def _entry(model: str, settings: Settings) -> resolve.CacheEntry:
    return resolve.cache_entry(model, method=settings.method, **_recipe(settings))


def _recipe(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in ("group_size", "key_clip", "value_clip")}
