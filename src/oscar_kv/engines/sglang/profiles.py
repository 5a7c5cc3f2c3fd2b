"""Which profile a server uses. The launcher makes sure that it exists; then each worker reads it for itself."""

import dataclasses
import json
import logging
import os
import subprocess
import sys
from typing import Any

from oscar_kv import resolve
from oscar_kv.engines.sglang.settings import PROFILE, Settings, read_settings
from oscar_kv.errors import OscarError
from oscar_kv.models import load_config
from oscar_kv.profile import ModelIdentity, Profile, load_profile
from oscar_kv.profile.original import read_original
from oscar_kv.profile.zoo import zoo_profile

log = logging.getLogger("sglang.oscar_kv")


def find_profile(arguments: Any, config: Any, settings: Settings) -> Profile | None:
    """The profile, or None if it has yet to be calibrated.

    It is checked against the config that SGLang runs, which may be one that transformers alone could not load.
    """
    model, recipe = arguments.model_path, _recipe(settings)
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


def prepare_profile(arguments: Any, config: Any, settings: Settings) -> Profile:
    if not (settings.profile or settings.rotations) and arguments.revision:
        raise OscarError(f"Calibration cannot choose a --revision. Download it, calibrate it, and set {PROFILE}.")
    if (profile := find_profile(arguments, config, settings)) is None:
        # In a process of its own, so that SGLang gets the whole GPU afterwards.
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if arguments.device == "cpu" else {}
        command = [sys.executable, "-m", __name__, arguments.model_path, arguments.download_dir or ""]
        child = subprocess.run(command, env=os.environ | hidden, stdout=subprocess.PIPE)
        if child.returncode or (profile := find_profile(arguments, config, settings)) is None:
            lines = child.stdout.decode(errors="replace").splitlines() or [f"It ended with status {child.returncode}."]
            raise OscarError(f"Calibration failed. {lines[-1]} A profile made elsewhere can be named in {PROFILE}.")
    if any(name.startswith("rope_") for name in json.loads(arguments.json_model_override_args)):
        log.warning("oscar-kv: RoPE is overridden. A profile that was calibrated without that may fit less well.")
    return profile


def _has_checkpoints_rope(profile: Profile, model: str) -> bool:
    """SGLang's RoPE settings differ from the checkpoint's when a flag turns on YaRN, or remote code spells them."""
    try:
        return profile.identity.rope == ModelIdentity.from_config(load_config(model)).rope
    except OscarError:
        return False


def _recipe(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in ("group_size", "key_clip", "value_clip")}


def calibrate(model: str, download_dir: str) -> None:
    settings = read_settings()
    resolve.resolve_profile(model, method=settings.method, download_dir=download_dir or None, **_recipe(settings))


if __name__ == "__main__":
    try:
        calibrate(*sys.argv[1:])
    except OscarError as error:
        print(*str(error).split())
        sys.exit(1)
