"""The one place that turns `--profile` and `--method` into a profile."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub

from oscar_kv.calibration.methods import baseline_profile, upgrade
from oscar_kv.calibration.names import BASELINES, DEFAULT_METHOD, DEFAULT_TOKENS, METHODS, RECIPE_VERSION
from oscar_kv.calibration.run import calibrate
from oscar_kv.codec import fit_group_size
from oscar_kv.errors import OscarError
from oscar_kv.files import cache_dir
from oscar_kv.models import attention_layers, explained, load_config, load_model
from oscar_kv.profile import ModelIdentity, Profile, load_profile
from oscar_kv.profile.file import FORMAT_VERSION
from oscar_kv.profile.zoo import zoo_profile

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def resolve_profile(
    model_name: str,
    *,
    profile: str | os.PathLike[str] | None = None,
    method: str | None = None,
    group_size: int | None = None,
    key_clip: float | None = None,
    value_clip: float | None = None,
    loaded: tuple[Any, Any] | None = None,
) -> Profile:
    """The profile that a command's options ask for, checked against the model.

    `profile` is a file, a folder with the original's two files, or "zoo". Without one, a calibrated method comes from
    the cache or is calibrated into it. `loaded` is (model, tokenizer); only calibration loads them otherwise.
    """
    method = None if method is None else method.lower()
    if method is not None and method not in (*METHODS, *BASELINES):
        raise OscarError(f"There is no method {method!r}. Use one of: {', '.join((*METHODS, *BASELINES))}.")
    config = load_config(model_name) if loaded is None else loaded[0].config
    clips = {"key_clip": key_clip, "value_clip": value_clip}
    if profile is not None:
        found = zoo_profile(model_name) if profile == "zoo" else load_profile(profile)
        found.require_model(_identity(config, loaded))
        return adapt_profile(found, config, method=method).with_settings(group_size=group_size, **clips)
    size = 128 if group_size is None else group_size
    if method in BASELINES:
        return baseline_profile(method, config, group_size=size).with_settings(**clips)
    return _cached(model_name, config, loaded, {"method": method or DEFAULT_METHOD, "group_size": size, **clips})


def adapt_profile(profile: Profile, config: Any, *, method: str | None = None) -> Profile:
    """A profile from a file, checked against a model's config and upgraded if `method` asks for that."""
    identity = ModelIdentity.from_config(config)
    profile.require_model(identity)
    profile.require_layers(attention_layers(config))
    if method in (None, profile.method):
        return profile
    if (profile.method, method) != ("paper", "refined"):
        raise OscarError(
            f"A {profile.method!r} profile cannot serve the method {method!r}. Leave out `--profile` or `--method`."
        )
    return upgrade(profile, config)


def cached_profile_path(
    model_name: str,
    config: Any,
    *,
    method: str = DEFAULT_METHOD,
    group_size: int = 128,
    key_clip: float | None = None,
    value_clip: float | None = None,
) -> Path:
    """Where `resolve_profile` looks for a model's profile. It needs no weights, so that a server need not load any."""
    identity = ModelIdentity.from_config(config)
    key = {
        "identity": dataclasses.asdict(dataclasses.replace(identity, name=None)),
        "revision": _revision(model_name),
        "settings": [method, fit_group_size(group_size, identity.head_dim or 0), key_clip, value_clip],
        "recipe": [RECIPE_VERSION, FORMAT_VERSION, DEFAULT_TOKENS],
    }
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    label = re.sub(r"[^A-Za-z0-9_.-]+", "-", os.path.basename(os.path.abspath(model_name)))[:80]
    return cache_dir() / "profiles" / f"{label}-{method}-{digest[:16]}.safetensors"


def _revision(model_name: str) -> Any:
    """What changes when the weights do: the files of a folder, or the commit that the Hub's client last fetched."""
    if os.path.isdir(folder := Path(model_name).expanduser()):
        weights = [file for file in sorted(folder.iterdir()) if file.suffix in _WEIGHT_SUFFIXES and file.exists()]
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights]
    with contextlib.suppress(ValueError):  # a model built in memory may have any name
        if isinstance(config := huggingface_hub.try_to_load_from_cache(model_name, "config.json"), str):
            return [model_name, Path(config).parent.name]
    return [model_name]


def _identity(config: Any, loaded: tuple[Any, Any] | None) -> ModelIdentity:
    return ModelIdentity.from_config(config) if loaded is None else ModelIdentity.from_model(loaded[0])


def _cached(model_name: str, config: Any, loaded: tuple[Any, Any] | None, settings: dict[str, Any]) -> Profile:
    attention_layers(config)  # refuse an unsupported model before its weights are fetched
    path, identity = cached_profile_path(model_name, config, **settings), _identity(config, loaded)

    def read() -> Profile:
        found = load_profile(path)
        found.require_model(identity)
        return found

    with contextlib.suppress(OscarError):  # without the lock, so that a read-only cache serves
        return read()
    with _locked(path):
        if path.exists():
            try:
                return read()
            except OscarError as error:
                _say(f"Replacing the cached profile. {error}")
        _say(f"Calibrating {model_name} once; the profile is kept in {path}")
        with explained(model_name):
            profile = calibrate(*(loaded or load_model(model_name)), **settings)
        profile.save(path)
        return profile


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system frees this lock when its holder dies, so a killed calibration blocks nobody."""
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            _say("Waiting for another process that is calibrating this model.")
            lock.acquire()
    except OSError as error:
        raise OscarError(
            f"Cannot write to {path.parent}: {error.strerror}. Set OSCAR_KV_CACHE to a writable folder."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
