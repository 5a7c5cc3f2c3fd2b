"""The one place that turns `--profile` and `--method` into a profile."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub

from oscar_kv import defaults
from oscar_kv.calibration.baselines import baseline_profile
from oscar_kv.calibration.rotation_check import require_own_rotations
from oscar_kv.calibration.run import calibrate, code_bits
from oscar_kv.calibration.settings import Settings
from oscar_kv.calibration.upgrade import upgrade
from oscar_kv.codec import fit_group_size
from oscar_kv.errors import OscarError
from oscar_kv.files import cache_dir, opened, user_path, write_atomically
from oscar_kv.methods import BASELINES, CALIBRATED, method_named, require_clips, traits
from oscar_kv.models import attention_layers, explained, load_config, load_model, load_tokenizer
from oscar_kv.printing import say
from oscar_kv.profile import ModelIdentity, Profile, load_profile
from oscar_kv.profile.checks import MAX_BYTES
from oscar_kv.profile.zoo import short_name, zoo_profile

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_DEFAULT_ORIGIN = {"text": "default", "tokens": defaults.TOKENS, "seed": 0}


def resolve_profile(
    model_name: str,
    *,
    profile: str | os.PathLike[str] | None = None,
    method: str | None = None,
    group_size: int | None = None,
    key_clip: float | None = None,
    value_clip: float | None = None,
    loaded: tuple[Any, Any] | None = None,
    download_dir: str | None = None,
) -> Profile:
    """The profile that a command's options ask for, checked against the model.

    `profile` is a file, a folder with the original's two files, or "zoo". Without one, a calibrated method comes from
    the cache or is calibrated into it. `loaded` is (model, tokenizer); only calibration loads them otherwise,
    with the weights in `download_dir` if that is given.
    """
    found = _look_up(model_name, profile, method, group_size, key_clip, value_clip, loaded)
    return found if isinstance(found, Profile) else found.read() or found.fill(download_dir)


def find_profile(
    model_name: str,
    *,
    profile: str | os.PathLike[str] | None = None,
    method: str | None = None,
    group_size: int | None = None,
    key_clip: float | None = None,
    value_clip: float | None = None,
) -> Profile | None:
    """As `resolve_profile`, but None where that would calibrate."""
    found = _look_up(model_name, profile, method, group_size, key_clip, value_clip, None)
    return found if isinstance(found, Profile) else found.read()


def default_profile(model: Any, tokenizer: Any = None) -> Profile:
    """The cached profile of a loaded model. Only calibration needs the tokenizer, which the model's name may find."""
    name = model.config.name_or_path
    entry = cache_entry(name or f"unnamed-{model.config.model_type}", loaded=(model, tokenizer))
    if found := entry.read():
        return found
    if tokenizer is None and not name:
        raise OscarError("This model has no name to find its tokenizer by, and calibration needs it. Pass tokenizer=.")
    try:
        loaded = model, load_tokenizer(name) if tokenizer is None else tokenizer
    except OscarError as error:
        raise OscarError(f"{error} Or pass tokenizer=.") from error
    return dataclasses.replace(entry, loaded=loaded).fill(None)


def cache_entry(model_name: str, *, loaded: tuple[Any, Any] | None = None, **settings: Any) -> "CacheEntry":
    """Where the profile of a calibrated method is kept, for these settings of `find_profile`."""
    asked = dict.fromkeys(("method", "group_size", "key_clip", "value_clip")) | settings
    entry = _look_up(model_name, None, **asked, loaded=loaded)
    assert isinstance(entry, CacheEntry)
    return entry


def calibrate_apart(
    model_name: str,
    *,
    method: str | None = None,
    group_size: int | None = None,
    key_clip: float | None = None,
    value_clip: float | None = None,
    download_dir: str | None = None,
    on_cpu: bool = False,
    fix: str = "A profile made elsewhere can be named with --profile.",
) -> Profile:
    """The cached profile, calibrated if need be in a process of its own, which gives back all of the GPU's memory.

    `on_cpu` hides the GPUs from that process. `fix` ends the message if it fails.
    """
    asked: dict[str, Any] = {"method": method, "group_size": group_size, "key_clip": key_clip, "value_clip": value_clip}
    if found := find_profile(model_name, **asked):
        return found
    command = [sys.executable, "-m", __name__, model_name, json.dumps(asked | {"download_dir": download_dir})]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
    child = subprocess.run(command, env=os.environ | hidden, stdout=subprocess.PIPE)
    if child.returncode or (found := find_profile(model_name, **asked)) is None:
        lines = child.stdout.decode(errors="replace").splitlines() or [f"It ended with status {child.returncode}."]
        raise OscarError(f"Calibration failed. {lines[-1]} {fix}")
    return found


def _look_up(
    model_name: str,
    profile: str | os.PathLike[str] | None,
    method: str | None,
    group_size: int | None,
    key_clip: float | None,
    value_clip: float | None,
    loaded: tuple[Any, Any] | None,
) -> "Profile | CacheEntry":
    method = _known(method)
    if profile == "":  # as from an unset shell variable
        raise OscarError("`--profile` is empty. Give a file, a folder or `zoo`, or leave it out.")
    config = load_config(model_name) if loaded is None else loaded[0].config
    attention_layers(config)  # refuse an unsupported model before anything is fetched for it
    identity = ModelIdentity.from_config(config) if loaded is None else ModelIdentity.from_model(loaded[0])
    clips: dict[str, Any] = {"key_clip": key_clip, "value_clip": value_clip}
    if profile is not None:
        found = zoo_profile(model_name) if profile == "zoo" else load_profile(profile)
        found.require_model(identity)
        found = adapt_profile(found.with_settings(group_size=group_size), config, method=method).with_settings(**clips)
        if loaded is not None:
            require_own_rotations(found, loaded[0])
        return found
    size = defaults.GROUP_SIZE if group_size is None else group_size
    if method in BASELINES:
        return baseline_profile(method, config, group_size=size).with_settings(**clips)
    settings = {"method": method or defaults.METHOD, "group_size": size, **clips}
    code_bits(config, Settings(**settings))  # what calibration would refuse, before any weights load
    recipes = range(traits(settings["method"]).recipe, 1, -1)
    path, *older = (cached_profile_path(model_name, config, **settings, recipe=recipe) for recipe in recipes)
    return CacheEntry(path, older, model_name, identity, settings, loaded)


def adapt_profile(profile: Profile, config: Any, *, method: str | None = None) -> Profile:
    """A profile from a file, checked against a model's config and upgraded if `method` asks for that."""
    identity = ModelIdentity.from_config(config)
    profile.require_model(identity)
    profile.require_layers(attention_layers(config))
    # Qwen3-4B and Qwen3-8B have one geometry. Names are only a hint, though: a model's folder may be called anything.
    ours, theirs = profile.identity.name, identity.name
    unproven = profile.identity.fingerprint is None and profile.method in CALIBRATED
    if unproven and ours and theirs and short_name(ours).lower() != short_name(theirs).lower():
        say(f"Warning: this profile is for {ours!r}, and holds no weights to compare with those of {theirs!r}.")
    if (method := _known(method)) is None or method == profile.method:
        return profile
    if traits(profile.method).upgrade is not traits(method):
        raise OscarError(
            f"A {profile.method!r} profile cannot serve the method {method!r}. Leave out `--profile` or `--method`."
        )
    return upgrade(profile, config)


def cached_profile_path(
    model_name: str,
    config: Any,
    *,
    method: str = defaults.METHOD,
    group_size: int = defaults.GROUP_SIZE,
    key_clip: float | None = None,
    value_clip: float | None = None,
    recipe: int | None = None,
) -> Path:
    """Where `resolve_profile` looks for a model's profile. It needs no weights, so that a server need not load any."""
    identity = ModelIdentity.from_config(config)
    clips = [
        defaults.KEY_CLIP if key_clip is None else key_clip,
        defaults.VALUE_CLIP if value_clip is None else value_clip,
    ]
    if (key_clip, value_clip) != (None, None):
        require_clips(method)
    if wrong := [clip for clip in clips if not 0 < clip <= 1]:  # before any weights are loaded
        raise OscarError(f"The clip ratio {wrong[0]} is out of range. Use a value above 0 and at most 1.")
    sizes = [size for index in attention_layers(config) for size in identity.shape(index)[2:]]
    groups = dict.fromkeys(fit_group_size(group_size, size) for size in sizes)
    key = {
        "identity": dataclasses.replace(identity, name=None).describe(),
        "revision": model_revision(model_name),
        "settings": [method, *groups, *map(float, clips)],
        "recipe": [recipe or traits(method).recipe, 1, defaults.TOKENS],  # any change hides cached profiles
    }
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    label = re.sub(r"[^A-Za-z0-9_.-]+", "-", os.path.basename(os.path.abspath(model_name)))[:80]
    return cache_dir() / "profiles" / f"{label}-{method}-{digest[:16]}.safetensors"


def _known(method: str | None) -> str | None:
    return None if method is None else method_named(method).name


def model_revision(model_name: str) -> Any:
    """What changes when the weights do: the files of a folder, or the commit that the Hub's client last fetched."""
    if os.path.isdir(folder := user_path(model_name)):
        weights = [file for file in sorted(folder.iterdir()) if file.suffix in _WEIGHT_SUFFIXES and file.exists()]
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights]
    with contextlib.suppress(ValueError):  # a model built in memory may have any name
        if isinstance(config := huggingface_hub.try_to_load_from_cache(model_name, "config.json"), str):
            return [model_name, Path(config).parent.name]
    return [model_name]


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    path: Path
    older: list[Path]  # where earlier recipes kept theirs
    model_name: str
    identity: ModelIdentity
    settings: dict[str, Any]
    loaded: tuple[Any, Any] | None

    def read(self, *, complain: bool = False) -> Profile | None:
        """It takes no lock, so that a read-only cache serves."""
        path, old = self.path, self._old
        if old is not None and not path.exists() and not os.access(path.parent, os.W_OK):
            say(f"Warning: {path.parent} is read-only, so its profile of an older recipe serves, which loses more.")
            path = old
        try:
            found = load_profile(path)
            found.require_model(self.identity)
        except OscarError as error:
            if complain and self.path.exists():
                say(f"Replacing the cached profile: {str(error).rpartition('. ')[0]}.")  # the cause without the fix
            return None
        return found

    @property
    def _old(self) -> Path | None:
        return next((path for path in self.older if path.exists()), None)

    def fill(self, download_dir: str | None) -> Profile:
        def make() -> Profile:
            model, tokenizer = self.loaded or load_model(self.model_name, download_dir=download_dir)
            return calibrate(model, tokenizer, **self.settings)

        return self.fill_with(make)

    def fill_with(self, make: Callable[[], Profile]) -> Profile:
        with _locked(self.path):
            if found := self.read(complain=True):  # another process was first
                return found
            if self._old is not None:
                say(
                    f"Renewing the cached profile, whose older recipe loses more. It stays in {self._old}, for "
                    "--profile; if it had your own text or budget, run `oscar-kv calibrate` with them again."
                )
            say(f"Calibrating {self.model_name} once; the profile is kept in {self.path}")
            with explained(self.model_name):
                profile = make()
            keep_if_custom(self.path)
            profile.save(self.path)
            return profile


def keep_if_custom(path: Path) -> None:
    """Before a cached profile is replaced, copy it aside, unless the default calibration would make it again."""
    if not os.path.isfile(path):
        return
    with contextlib.suppress(OscarError):  # one that this release cannot read is kept too
        if dict(load_profile(path).origin, recipe=0) == {"recipe": 0, **_DEFAULT_ORIGIN}:
            return
    with opened(path, MAX_BYTES) as (stream, _):
        content = stream.read()
    copy = path.with_name(f"{path.stem}-replaced-{hashlib.sha256(content).hexdigest()[:8]}{path.suffix}")
    write_atomically(copy, content, shared=bool(path.stat().st_mode & stat.S_IROTH))
    say(f"The cached profile that this replaces is kept as {copy}, which --profile opens.")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system frees this lock when its holder dies, so a killed calibration blocks nobody."""
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            say("Waiting for another process that is calibrating this model.")
            lock.acquire()
    except OSError as error:
        raise OscarError(
            f"Cannot write to {path.parent}: {error.strerror}. Set OSCAR_KV_CACHE to a writable folder."
        ) from error
    try:
        yield
    finally:
        lock.release()


if __name__ == "__main__":  # for `calibrate_apart`, which reads an error from the last line of the output
    try:
        resolve_profile(sys.argv[1], **json.loads(sys.argv[2]))
    except OscarError as failure:
        print(*str(failure).split())
        sys.exit(1)
