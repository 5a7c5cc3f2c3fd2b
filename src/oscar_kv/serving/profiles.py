"""Which profile a server uses. The launcher makes sure that it exists; then each worker reads it for itself."""

import dataclasses
from typing import Any

from oscar_kv import resolve
from oscar_kv.errors import OscarError
from oscar_kv.models import load_config
from oscar_kv.profile import ModelIdentity, Profile, load_profile
from oscar_kv.profile.original import read_original
from oscar_kv.profile.zoo import zoo_profile
from oscar_kv.serving.settings import PROFILE, Settings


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
    model: str, config: Any, settings: Settings, *, revision: str | None, download_dir: str | None, on_cpu: bool
) -> Profile:
    if not (settings.profile or settings.rotations) and revision:
        raise OscarError(f"Calibration cannot choose a --revision. Download it, calibrate it, and set {PROFILE}.")
    if (profile := find_profile(model, config, settings)) is None:
        fix = f"A profile made elsewhere can be named in {PROFILE}."
        resolve.calibrate_apart(
            model, download_dir=download_dir, on_cpu=on_cpu, fix=fix, method=settings.method, **_recipe(settings)
        )
        profile = require_profile(model, config, settings)
    return profile


def require_profile(model: str, config: Any, settings: Settings) -> Profile:
    if (profile := find_profile(model, config, settings)) is None:
        raise OscarError("The model's cached profile has gone since it was made. Start again.")
    return profile


def _has_checkpoints_rope(profile: Profile, model: str) -> bool:
    """An engine's RoPE settings differ from the checkpoint's when a flag turns on YaRN, or remote code spells them."""
    try:
        return profile.identity.rope == ModelIdentity.from_config(load_config(model)).rope
    except OscarError:
        return False


def _recipe(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in ("group_size", "key_clip", "value_clip")}
