"""The one place that turns `--profile`, `--method` and `--bits` into a profile."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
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
from oscar_kv.files import WEIGHT_SUFFIXES, cache_dir, opened, user_path, write_atomically
from oscar_kv.methods import BASELINES, method_named, require_budget, traits
from oscar_kv.models import attention_layers, explained, load_config, load_model, load_tokenizer
from oscar_kv.printing import say
from oscar_kv.profile import ModelIdentity, Profile, load_profile
from oscar_kv.profile.checks import MAX_BYTES
from oscar_kv.profile.original import read_original
from oscar_kv.profile.zoo import zoo_profile

_DEFAULT_ORIGIN = {"text": "default", "tokens": defaults.TOKENS, "seed": 0}
# The recipes and tokens of release 0.1.0 stay in the names of cached files. A profile's origin tells its own.
_FIRST_RECIPES, _FIRST_TOKENS = {"refined": 3, "paper": 2}, 8192


@dataclasses.dataclass(frozen=True)
class ProfileRequest:
    """What a command's options or a server's variables ask for. None leaves a setting to the profile or the default."""

    model: str  # a Hub id or a folder
    profile: str | os.PathLike[str] | None = None  # a file, a folder with the original's two files, or "zoo"
    rotations: tuple[str, str] | None = None  # the original's key file and value file, in place of `profile`
    method: str | None = None
    group_size: int | None = None
    key_clip: float | None = None
    value_clip: float | None = None
    bits: float | None = None
    revision: str | None = None  # of a Hub id: a branch, a tag or a commit

    def __post_init__(self) -> None:
        if self.method is not None:
            object.__setattr__(self, "method", method_named(self.method).name)
        if self.profile == "":  # as from an unset shell variable
            raise OscarError("`--profile` is empty. Give a file, a folder or `zoo`, or leave it out.")
        require_budget(self.bits, self.method, has_profile=bool(self.profile or self.rotations))

    @property
    def is_cached(self) -> bool:
        """Whether the profile comes from the cache, into which it is calibrated on first use."""
        return not (self.profile or self.rotations or self.method in BASELINES)

    @property
    def calibration(self) -> Settings:
        size = defaults.GROUP_SIZE if self.group_size is None else self.group_size
        return Settings(
            self.method or defaults.METHOD, defaults.TOKENS, size, self.bits, self.key_clip, self.value_clip
        )

    def cache_entry(self, config: Any = None, identity: ModelIdentity | None = None) -> "CacheEntry":
        """Where the calibrated profile is kept. It needs no weights, so that a server need not load any.

        Each budget has its own entry. The default entry, which `oscar-kv calibrate` fills, serves its budget too.
        """
        config, settings = config or load_config(self.model, self.revision), self.calibration
        code_bits(config, settings)  # refuse now what calibration would refuse
        shapes = ModelIdentity.from_config(config)
        sizes = [size for index in attention_layers(config) for size in shapes.shape(index)[2:]]
        groups = dict.fromkeys(fit_group_size(settings.group_size, size) for size in sizes)
        clips = self.key_clip or defaults.KEY_CLIP, self.value_clip or defaults.VALUE_CLIP
        key = {  # any change here hides the profiles that users have cached
            "identity": dataclasses.replace(shapes, name=None).describe(),
            "revision": model_revision(self.model, self.revision),
            "settings": [settings.method, *groups, *map(float, clips)],
            "recipe": [_FIRST_RECIPES.get(settings.method), 1, _FIRST_TOKENS],
        }
        digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
        label = re.sub(r"[^A-Za-z0-9_.-]+", "-", os.path.basename(os.path.abspath(self.model)))[:80]
        path = cache_dir() / "profiles" / f"{label}-{settings.method}-{digest[:16]}.safetensors"
        entry = CacheEntry(path, self.model, identity or shapes)
        if self.bits is None or ((default := entry.read()) and default.budget == self.bits):
            return entry
        return dataclasses.replace(entry, path=path.with_stem(f"{path.stem}-{self.bits:g}-bits"))

    def kept(self, config: Any) -> Iterator[Profile]:
        """The cached profiles and their replaced copies, of the budget that is asked for or else of any."""
        default = dataclasses.replace(self, bits=None).cache_entry(config)
        for path in sorted(default.path.parent.glob(f"{default.path.stem}*.safetensors"), reverse=True):
            if (found := dataclasses.replace(default, path=path).read()) and self.bits in (None, found.budget):
                yield found.with_settings(key_clip=self.key_clip, value_clip=self.value_clip)

    def find(self, loaded: Any = None, *, served: Any = None, renew: bool = False) -> Profile | None:
        """The profile, or None if it has yet to be calibrated or, with `renew`, is due to be calibrated again.

        It is checked against the `loaded` transformers model, or the config that an engine has `served`, or else the
        checkpoint's config.
        """
        config = served or (load_config(self.model, self.revision) if loaded is None else loaded.config)
        attention_layers(config)  # refuse an unsupported model before anything is fetched for it
        identity = None if loaded is None else ModelIdentity.from_model(loaded)
        if self.rotations:  # these are named as in the original, which clips only when told to
            found: Profile | None = read_original(*self.rotations, key_clip=1.0, value_clip=1.0)
        elif self.profile:
            found = zoo_profile(self.model) if self.profile == "zoo" else load_profile(self.profile)
        elif self.method in BASELINES:
            size = defaults.GROUP_SIZE if self.group_size is None else self.group_size
            found = baseline_profile(self.method, config, group_size=size)
        else:
            found = self.cache_entry(None if served else config, identity).read(renew=renew)
        if served:
            found = self._for_served_rope(found, ModelIdentity.from_config(served).rope or {})
        if found is None:
            return None
        if identity is not None:
            found.require_model(identity)
        # The group size comes first, because an upgrade is fitted to it.
        found = adapt_profile(found.with_settings(group_size=self.group_size), config, method=self.method)
        found = found.with_settings(key_clip=self.key_clip, value_clip=self.value_clip)
        if loaded is not None:
            require_own_rotations(found, loaded)
        return found

    def _for_served_rope(self, profile: Profile | None, rope: dict[str, Any]) -> Profile | None:
        """The checkpoint's profile serves flags that slow RoPE down, as YaRN does: it is fitted to those angles too."""
        if profile is not None and profile.identity.rope in (None, rope):
            return profile
        try:
            own = ModelIdentity.from_config(load_config(self.model, self.revision)).rope or {}
        except OscarError:  # an engine may run a model whose config transformers alone cannot load
            return profile
        if profile is not None and profile.identity.rope != own:
            return profile
        for name, unset in (("rope_theta", math.inf), ("factor", 1)):
            if rope and name in own and rope.get(name, unset) < own[name]:  # an engine's own config may name no RoPE
                raise OscarError(
                    f"The server's flags lower RoPE's {name}, and the checkpoint's profile would not fit. "
                    "Set it in the config.json of a copy of the model, and serve that."
                )
        return profile and dataclasses.replace(profile, identity=dataclasses.replace(profile.identity, rope=None))


def find_profile(model: str, **options: Any) -> Profile | None:
    """The profile that `options`, the fields of a `ProfileRequest`, ask for. None if it has yet to be calibrated."""
    return ProfileRequest(model, **options).find()


def resolve_profile(
    model: str, *, loaded: tuple[Any, Any] | None = None, download_dir: str | None = None, **options: Any
) -> Profile:
    """As `find_profile`, but a missing or outdated profile is calibrated into the cache.

    `loaded` is (model, tokenizer). Without it, only a calibration loads them, with the weights in `download_dir`.
    """
    request = ProfileRequest(model, **options)
    if found := request.find(loaded[0] if loaded else None, renew=True):
        return found
    config, identity = (loaded[0].config, ModelIdentity.from_model(loaded[0])) if loaded else (None, None)
    entry = request.cache_entry(config, identity)
    load = functools.partial(load_model, model, download_dir=download_dir, revision=request.revision)
    return entry.fill(request.calibration, lambda settings: calibrate(*(loaded or load()), **vars(settings)))


def cached_name(model: Any) -> str:
    """The name under which a loaded model's profiles are cached."""
    return str(model.config.name_or_path or f"unnamed-{model.config.model_type}")


def default_profile(model: Any, tokenizer: Any = None, bits: float | None = None) -> Profile:
    """The cached profile of a loaded model. Only calibration needs the tokenizer, which the model's name may find."""
    request = ProfileRequest(name := cached_name(model), bits=bits)
    if found := request.find(model, renew=True):
        return found
    if tokenizer is None and not model.config.name_or_path:
        failure = "This model has no name to find its tokenizer by, and calibration needs it. Pass tokenizer=."
        return _unrenewed(request.find(model), failure)
    try:
        tokenizer = load_tokenizer(name) if tokenizer is None else tokenizer
    except OscarError as error:
        return _unrenewed(request.find(model), f"{error} Or pass tokenizer=.")
    return resolve_profile(name, bits=bits, loaded=(model, tokenizer))


def calibrate_apart(
    model: str,
    *,
    download_dir: str | None = None,
    on_cpu: bool = False,
    fix: str = "A profile made elsewhere can be named with --profile.",
    **options: Any,
) -> Profile:
    """As `resolve_profile`, but it calibrates in a child process, whose exit frees all of the GPU's memory.

    `on_cpu` hides the GPUs from that process. `fix` ends the message if it fails.
    """
    request = ProfileRequest(model, **options)
    if found := request.find(renew=True):
        return found
    command = [sys.executable, "-m", __name__, model, json.dumps(options | {"download_dir": download_dir})]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
    child = subprocess.run(command, env=os.environ | hidden, stdout=subprocess.PIPE)
    if child.returncode or (found := request.find()) is None:
        lines = child.stdout.decode(errors="replace").splitlines() or [f"It ended with status {child.returncode}."]
        return _unrenewed(request.find(), f"Calibration failed. {lines[-1]} {fix}")
    return found


def _unrenewed(old: Profile | None, failure: str) -> Profile:
    """Where calibration is not possible, an outdated profile goes on serving."""
    if old is None:
        raise OscarError(failure)
    say(f"Warning: the cached profile of an older recipe serves, as it cannot be renewed. {failure}")
    return old


def is_outdated(profile: Profile) -> bool:
    """Whether an older recipe made it from the built-in text. One from a user's own data is never renewed."""
    older = range(traits(profile.method).recipe)
    return profile.origin.get("text") == "default" and profile.origin.get("recipe") in older


def adapt_profile(profile: Profile, config: Any, *, method: str | None = None) -> Profile:
    """A profile from a file, checked against a model's config and upgraded if `method` asks for that."""
    profile.require_model(ModelIdentity.from_config(config))
    profile.require_layers(attention_layers(config))
    if method is None or method_named(method).name == profile.method:
        return profile
    if traits(profile.method).upgrade is not method_named(method):
        raise OscarError(
            f"A {profile.method!r} profile cannot serve the method {method!r}. Leave out `--profile` or `--method`."
        )
    return upgrade(profile, config)


def model_revision(model_name: str, revision: str | None = None) -> Any:
    """What changes when the weights do: the files of a folder, or the commit that the Hub's client last fetched."""
    if os.path.isdir(folder := user_path(model_name)):
        weights = [file for file in sorted(folder.iterdir()) if file.suffix in WEIGHT_SUFFIXES and file.exists()]
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in weights]
    with contextlib.suppress(ValueError):  # a model built in memory may have any name
        config = huggingface_hub.try_to_load_from_cache(model_name, "config.json", revision=revision)
        if isinstance(config, str):
            return [model_name, Path(config).parent.name]
    return [model_name]


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    """One model's calibrated profile in the cache."""

    path: Path
    model: str
    identity: ModelIdentity

    def read(self, *, complain: bool = False, renew: bool = False) -> Profile | None:
        """None if it is missing, damaged or for other weights, or with `renew` if it is outdated and can be replaced.

        It takes no lock, so that a read-only cache serves.
        """
        try:
            found = load_profile(self.path)
            found.require_model(self.identity)
        except OscarError as error:
            if complain and self.path.exists():
                say(f"Replacing the cached profile: {str(error).rpartition('. ')[0]}.")  # the cause without the fix
            return None
        due = renew and is_outdated(found) and all(os.access(path, os.W_OK) for path in (self.path, self.path.parent))
        return None if due else found

    def fill(self, settings: Settings, make: Callable[[Settings], Profile]) -> Profile:
        """Make and save the profile. Of several processes that need it at once, one does so and the others wait."""
        with _locked(self.path):
            if found := self.read(complain=True, renew=True):
                return found
            if old := self.read():  # it is renewed with what the user chose for it
                chosen = {name: old.origin[name] for name in ("bits", "seed", "fit_clips") if name in old.origin}
                if (tokens := old.origin.get("tokens", _FIRST_TOKENS)) != _FIRST_TOKENS:
                    chosen["tokens"] = tokens
                settings = dataclasses.replace(settings, **chosen)
            when = "again, as an older recipe made its profile" if old else "once"
            say(f"Calibrating {self.model} {when}; the profile is kept in {self.path}")
            with explained(self.model):
                profile = make(settings)
            keep_if_custom(self.path)
            profile.save(self.path)
            return profile


def keep_if_custom(path: Path) -> None:
    """Before a cached profile is replaced, copy it aside, unless the default calibration would make it again."""
    if not os.path.isfile(path):
        return
    with contextlib.suppress(OscarError):  # one that this release cannot read is kept too
        old = load_profile(path)
        if old.origin == {"recipe": traits(old.method).recipe, **_DEFAULT_ORIGIN}:
            return
    with opened(path, MAX_BYTES) as (stream, _):
        content = stream.read()
    copy = path.with_name(f"{path.stem}-replaced-{hashlib.sha256(content).hexdigest()[:8]}{path.suffix}")
    write_atomically(copy, content, shared=bool(path.stat().st_mode & stat.S_IROTH))
    say(f"The cached profile that this replaces is kept as {copy}, which --profile opens.")


def _locked(path: Path) -> filelock.AcquireReturnProxy:
    """Take a cached profile's lock. The system frees it when its holder dies, so a killed one blocks nobody."""
    lock = filelock.FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(filelock.Timeout):
            return lock.acquire(timeout=0)
        say("Waiting for another process that is calibrating this model.")
        return lock.acquire()
    except OSError as error:
        raise OscarError(
            f"Cannot write to {path.parent}: {error.strerror}. Set OSCAR_KV_CACHE to a writable folder."
        ) from error


if __name__ == "__main__":  # for `calibrate_apart`, which reads an error from the last line of the output
    try:
        resolve_profile(sys.argv[1], **json.loads(sys.argv[2]))
    except OscarError as failure:
        print(*str(failure).split())
        sys.exit(1)
