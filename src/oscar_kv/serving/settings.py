"""What the environment says about the cache. A server's workers inherit it, so they all read the same."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from oscar_kv import defaults
from oscar_kv.errors import OscarError
from oscar_kv.methods import require_budget

DTYPE = "int2"  # the value of --kv-cache-dtype

PROFILE = "OSCAR_KV_PROFILE"
METHOD = "OSCAR_KV_METHOD"
BITS = "OSCAR_KV_BITS"
SINK = "OSCAR_KV_SINK"
RECENT = "OSCAR_KV_RECENT"
WINDOW_BITS = "OSCAR_KV_WINDOW_BITS"
SINK_ENTRIES = "OSCAR_KV_SINK_ENTRIES"
GROUP_SIZE = "_OSCAR_KV_GROUP_SIZE"  # private: it carries --kv-cache-quant-group-size to the workers
# The variables of the original OSCAR's launch line.
ORIGINAL_NAMES = {SINK: "SGLANG_MIXED_KV_PREFIX_TOKENS", RECENT: "SGLANG_MIXED_KV_RECENT_TOKENS"}
WINDOWS = "SGLANG_ENABLE_MIXED_KV_WINDOWS"
KEY_ROTATION = "SGLANG_OSCAR_K_ROTATION_PATH"
VALUE_ROTATION = "SGLANG_OSCAR_V_ROTATION_PATH"
KEY_CLIP = "SGLANG_OSCAR_K_CLIP_RATIO"
VALUE_CLIP = "SGLANG_OSCAR_V_CLIP_RATIO"
FOLD = "SGLANG_OSCAR_ABSORB_V_ROTATION"

_ORIGINAL_PREFIXES = ("SGLANG_OSCAR_", "SGLANG_MIXED_KV_")
_HONOURED = (*ORIGINAL_NAMES.values(), KEY_ROTATION, VALUE_ROTATION, KEY_CLIP, VALUE_CLIP, FOLD)
_OTHER_ROUNDING = (
    "SGLANG_LLOYD_MAX",
    "SGLANG_OSCAR_K_QUANTIZER",
    "SGLANG_OSCAR_V_QUANTIZER",
    "SGLANG_OSCAR_K_CLIP_PER_LAYER",
    "SGLANG_OSCAR_K_CLIP_PER_HEAD",
)
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    profile: str | None
    method: str | None
    bits: float | None
    rotations: tuple[str, str] | None  # the original's key file and value file
    group_size: int | None
    key_clip: float | None
    value_clip: float | None
    sink: int
    recent: int
    window_bits: int | None  # None leaves it to the profile's method
    fold_values: bool
    sink_entries: int | None
    without_effect: tuple[str, ...]  # the original's variables that are set and mean nothing here


def read_settings(environment: Mapping[str, str] = os.environ) -> Settings:
    def read(name: str, parse: Callable[[str], T], default: T, wanted: str) -> T:
        if not (text := environment.get(name, "").strip()):
            return default
        try:
            return parse(text)
        except (KeyError, ValueError):
            raise OscarError(f"{name}={text!r} cannot be read. Set it to {wanted}.") from None

    def switch(name: str) -> bool:
        return read(name, lambda text: _SWITCH[text.lower()], True, "0 or 1")

    def window(name: str, default: int) -> int:
        original = ORIGINAL_NAMES[name]
        if not switch(WINDOWS):
            original, default = WINDOWS, 0
        else:
            default = read(original, _count, default, "a number of tokens")
        if (tokens := read(name, _count, default, "a number of tokens")) != default and original in environment:
            raise OscarError(f"{name}={tokens}, or its flag, contradicts {original}={default}. Keep one.")
        return tokens

    names = (PROFILE, METHOD, KEY_ROTATION, VALUE_ROTATION)
    profile, method, keys, values = map(environment.get, names)
    # A template that left one blank would otherwise get the default cache without a word.
    for name in (*names, *_HONOURED, BITS, WINDOWS, SINK, RECENT, WINDOW_BITS, SINK_ENTRIES):
        if name in environment and not environment[name].strip():
            raise OscarError(f"{name}, or the flag that sets it, is empty. Give it a value, or leave it out.")
    if (keys is None) != (values is None):
        raise OscarError(f"Only one of {KEY_ROTATION} and {VALUE_ROTATION} is set. Set both or neither.")
    if keys and profile:
        raise OscarError(f"Both a profile ({PROFILE} or --profile) and {KEY_ROTATION} are given. Keep one.")
    bits = read(BITS, float, None, "a number such as 3")
    try:
        require_budget(bits, method and method.lower(), has_profile=bool(profile or keys))
    except OscarError as error:
        raise OscarError(f"{BITS}, or --bits: {error}") from error
    for name in _OTHER_ROUNDING:
        if _SWITCH.get(environment.get(name, "").strip().lower() or "0", True):
            raise OscarError(f"{name} asks for a rounding of the original's that oscar-kv does not have. Unset it.")
    unused = [name for name in environment if name.startswith(_ORIGINAL_PREFIXES) and name not in _HONOURED]
    unused += [name for name in ORIGINAL_NAMES.values() if name in environment and not switch(WINDOWS)]
    return Settings(
        profile=profile,
        method=method and method.lower(),
        bits=bits,
        rotations=(keys, values) if keys and values else None,
        group_size=read(GROUP_SIZE, int, None, "32, 64 or 128"),
        key_clip=read(KEY_CLIP, _ratio, None, "a ratio such as 0.96"),
        value_clip=read(VALUE_CLIP, _ratio, None, "a ratio such as 0.92"),
        sink=window(SINK, defaults.SINK),
        recent=window(RECENT, defaults.RECENT),
        window_bits=read(WINDOW_BITS, {"8": 8, "16": 16}.__getitem__, None, "8 or 16"),
        fold_values=switch(FOLD),
        sink_entries=read(SINK_ENTRIES, lambda text: _count(text, 1), None, "a whole number from 1 up"),
        without_effect=tuple(sorted(unused)),
    )


def _ratio(text: str) -> float:
    return float(text) or 1.0  # the original writes "no clipping" as 0


def _count(text: str, least: int = 0) -> int:
    if int(text) < least:
        raise ValueError(text)
    return int(text)
