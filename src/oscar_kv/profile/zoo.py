"""The Rotation Zoo: rotations that OSCAR's authors calibrated, as `<model>/[<variant>/]{k,v}_rotation*.pt`."""

import contextlib
import dataclasses
import difflib
import os
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from oscar_kv.codec.codec import GROUP_SIZES
from oscar_kv.defaults import GROUP_SIZE, KEY_CLIP, VALUE_CLIP
from oscar_kv.errors import OscarError
from oscar_kv.files import cache_dir
from oscar_kv.printing import say
from oscar_kv.profile.loading import load_profile
from oscar_kv.profile.original import PER_HEAD, find_pair, read_original
from oscar_kv.profile.profile import Profile
from oscar_kv.profile.zoo_sources import Source, open_source

_VALUE_CLIPS = {"qwen3-32b": 0.96}  # where the authors' scripts depart from the paper's clips


@dataclass(frozen=True)
class Entry:
    folder: str
    key_file: str
    value_file: str

    @property
    def model(self) -> str:
        return self.folder.partition("/")[0]

    @property
    def files(self) -> list[str]:
        return [self.key_file, self.value_file]

    @property
    def per_head(self) -> bool:
        return self.key_file.lower() == PER_HEAD[0]

    @property
    def group_size(self) -> int:
        named = re.search(r"_group(\d+)", self.folder)
        return int(named[1]) if named and int(named[1]) in GROUP_SIZES else GROUP_SIZE

    @property
    def clips(self) -> tuple[float, float]:
        return KEY_CLIP, _VALUE_CLIPS.get(self.model.lower(), VALUE_CLIP)


def list_zoo(source: Source) -> list[Entry]:
    folders = defaultdict(list)
    for file in map(PurePosixPath, source.files()):
        # Names from a server become paths here, and are printed.
        if len(file.parts) > 1 and all(re.fullmatch(r"\w[\w .+=@-]*", part) for part in file.parts):
            folders[str(file.parent)].append(file.name)
    entries = [Entry(folder, *pair) for folder, names in sorted(folders.items()) if (pair := find_pair(names))]
    if not entries:
        raise OscarError(f"{source} holds no MODEL/k_rotation*.pt with its v_rotation*.pt. Choose another source.")
    return entries


def pull(model: str, source: Source) -> tuple[Profile, Path]:
    """Fetch and check a model's rotations, and keep them as the profile that `--profile zoo` means for it."""
    return _fetch(_choose(model, list_zoo(source), source), source)


def _fetch(entry: Entry, source: Source) -> tuple[Profile, Path]:
    with tempfile.TemporaryDirectory() as scratch:
        key, value = (source.fetch(f"{entry.folder}/{f}", Path(scratch)) for f in entry.files)
        key_clip, value_clip = entry.clips
        profile = read_original(key, value, key_clip=key_clip, value_clip=value_clip, group_size=entry.group_size)
    profile = dataclasses.replace(
        profile,
        identity=dataclasses.replace(profile.identity, name=entry.model),
        origin={**profile.origin, "source": "zoo", "folder": entry.folder, "files": entry.files},
    )
    profile.save(path := pulled_path(entry.model))
    say(f"Pulled {' and '.join(entry.files)} of {entry.folder}.")
    return profile, path


def zoo_profile(model: str) -> Profile:
    """The profile pulled for a model, without touching the network; the first time, it is pulled from Hugging Face."""
    if os.path.exists(path := pulled_path(model)):
        try:
            profile = load_profile(path)
        except OscarError as error:
            raise OscarError(f"{error} `oscar-kv zoo pull {short_name(model)}` replaces it.") from error
        return profile if "files" in profile.origin or profile.identity.kv_heads else _rechecked(profile, path)
    return pull(model, open_source("huggingface"))[0]


def _rechecked(profile: Profile, path: Path) -> Profile:
    """Migrate a cached profile that does not record its files: replace it if the Zoo has a pair for each head."""
    source, folder = open_source("huggingface"), profile.origin.get("folder")
    try:
        entry = next((entry for entry in list_zoo(source) if entry.folder == folder), None)
        if entry is not None and entry.per_head:
            say(f"Replacing the cached shared rotation of {folder}: its authors advise the pair for each head.")
            return _fetch(entry, source)[0]
        profile = dataclasses.replace(profile, origin={**profile.origin, "files": entry.files if entry else []})
        with contextlib.suppress(OscarError):  # a read-only cache serves, and is asked about again
            profile.save(path)
    except OscarError as error:
        say(
            f"Warning: the cached {folder} has one rotation for all heads, which ruins a model that the Zoo has "
            f"{PER_HEAD[0]} for, such as Qwen3-30B-A3B. It could not be checked: {error}"
        )
    return profile


def pulled_path(model: str) -> Path:
    return cache_dir() / "zoo" / f"{short_name(model).lower()}.safetensors"


def short_name(model: str) -> str:
    """`Qwen3-8B`, from the model's id, its folder, or its snapshot in Hugging Face's cache."""
    path = os.path.abspath(os.path.expanduser(model))
    snapshot = re.search(r"models--[^/\\]+--([^/\\]+)[/\\]snapshots", path)
    return snapshot[1] if snapshot else os.path.basename(path)


def _choose(model: str, entries: list[Entry], source: Source) -> Entry:
    name = short_name(model)
    found = [entry for entry in entries if entry.folder.lower() == model.strip("/").lower() and "/" in entry.folder]
    found = found or [entry for entry in entries if entry.model.lower() == name.lower()]
    if not found:
        # Rotations do not carry over between models, so a near name is only ever a suggestion.
        near = ", ".join(difflib.get_close_matches(name, sorted({entry.model for entry in entries}), cutoff=0.5))
        raise OscarError(
            f"The Zoo at {source} has no {name}{f' (nearest: {near})' if near else ''}. "
            "See `oscar-kv zoo list`, or leave out `--profile` to calibrate."
        )
    # The authors' own layout names the calibration; other folders beside it are experiments.
    usual = [entry for entry in found if re.fullmatch(r"[^/]+/seq\d+_prompt\d+_group128", entry.folder)]
    if len(found := [entry for entry in found if entry.per_head] or usual or found) > 1:
        raise OscarError(
            f"The Zoo has several sets for {name}: {', '.join(entry.folder for entry in found)}. "
            "Choose one with `oscar-kv zoo pull FOLDER`."
        )
    return found[0]
