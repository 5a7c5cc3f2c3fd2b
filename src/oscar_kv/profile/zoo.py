"""The Rotation Zoo: rotations that OSCAR's authors calibrated, as `<model>/[<variant>/]{k,v}_rotation*.pt`."""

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
    files: tuple[str, str]  # the key file and the value file

    @property
    def model(self) -> str:
        return self.folder.partition("/")[0]

    @property
    def group_size(self) -> int:
        named = re.search(r"_group(\d+)", self.folder)
        return int(named[1]) if named and int(named[1]) in GROUP_SIZES else GROUP_SIZE

    @property
    def clips(self) -> tuple[float, float]:
        return KEY_CLIP, _VALUE_CLIPS.get(self.model.lower(), VALUE_CLIP)


def list_zoo(source: Source) -> list[Entry]:
    folders = defaultdict(list)
    for file in map(PurePosixPath, source.files):
        # Names from a server become paths here, and are printed.
        if len(file.parts) > 1 and all(re.fullmatch(r"\w[\w .+=@-]*", part) for part in file.parts):
            folders[str(file.parent)].append(file.name)
    entries = [Entry(folder, pair) for folder, names in sorted(folders.items()) if (pair := find_pair(names))]
    if not entries:
        raise OscarError(f"{source.name} holds no MODEL/k_rotation*.pt with its v_rotation*.pt. Choose another source.")
    return entries


def pull(model: str, source: Source) -> tuple[Profile, Path]:
    """Fetch and check a model's rotations, and keep them as the profile that `--profile zoo` means for it."""
    entry = _choose(model, source)
    with tempfile.TemporaryDirectory() as scratch:
        key, value = (source.fetch(f"{entry.folder}/{f}", Path(scratch)) for f in entry.files)
        key_clip, value_clip = entry.clips
        profile = read_original(key, value, key_clip=key_clip, value_clip=value_clip, group_size=entry.group_size)
    profile = dataclasses.replace(
        profile,
        identity=dataclasses.replace(profile.identity, name=entry.model),
        origin={**profile.origin, "source": "zoo", "folder": entry.folder, "files": list(entry.files)},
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
        # Without a record of its files it may be a shared rotation that ruins the model, so it is pulled again.
        if "files" in profile.origin or profile.identity.kv_heads:
            return profile
        model = profile.origin.get("folder", model)
    return pull(model, open_source("huggingface"))[0]


def pulled_path(model: str) -> Path:
    return cache_dir() / "zoo" / f"{short_name(model).lower()}.safetensors"


def short_name(model: str) -> str:
    """`Qwen3-8B`, from the model's id, its folder, or its snapshot in Hugging Face's cache."""
    path = os.path.abspath(os.path.expanduser(model))
    snapshot = re.search(r"models--[^/\\]+--([^/\\]+)[/\\]snapshots", path)
    return snapshot[1] if snapshot else os.path.basename(path)


def _choose(model: str, source: Source) -> Entry:
    name, entries = short_name(model), list_zoo(source)
    found = [entry for entry in entries if entry.folder.lower() == model.strip("/").lower() and "/" in entry.folder]
    found = found or [entry for entry in entries if entry.model.lower() == name.lower()]
    if not found:
        # Rotations do not carry over between models, so a near name is only ever a suggestion.
        near = ", ".join(difflib.get_close_matches(name, sorted({entry.model for entry in entries}), cutoff=0.5))
        raise OscarError(
            f"The Zoo at {source.name} has no {name}{f' (nearest: {near})' if near else ''}. "
            "See `oscar-kv zoo list`, or leave out `--profile` to calibrate."
        )
    # The authors' own layout names the calibration; other folders beside it are experiments.
    usual = [entry for entry in found if re.fullmatch(r"[^/]+/seq\d+_prompt\d+_group128", entry.folder)]
    per_head = [entry for entry in found if entry.files[0].lower() == PER_HEAD[0]]
    if len(found := per_head or usual or found) > 1:
        raise OscarError(
            f"The Zoo has several sets for {name}: {', '.join(entry.folder for entry in found)}. "
            "Choose one with `oscar-kv zoo pull FOLDER`."
        )
    return found[0]
