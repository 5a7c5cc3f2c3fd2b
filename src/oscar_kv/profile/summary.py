"""What `oscar-kv profile show` says about a profile."""

import json
from collections import Counter, defaultdict
from typing import Any

from oscar_kv.codec import SIDES, Codec
from oscar_kv.profile.profile import Profile, spans


def summarize(profile: Profile) -> dict[str, Any]:
    """Everything but the matrices, as JSON values."""
    layers: dict[int, dict[str, Any]] = {index: {"layer": index} for index in sorted(profile.layers)}
    for index, side, codec in profile.codecs():
        error = profile.statistics.get(f"layers.{index}.{side}.error")
        layers[index][side] = {
            "bits": codec.mean_bits,
            "bits_by_head": list(codec.widths(profile.kv_heads(index))),
            "group_size": codec.group_size,
            "rounding": codec.rounding,
            "clip": codec.clip if codec.quantizer.clips else None,
            "error": None if error is None else error.item(),
        }
    return {
        "method": profile.method,
        "digest": profile.digest,
        "bits_per_element": profile.bits_per_element,
        "model": _model(profile),
        "origin": dict(profile.origin),
        "layers": list(layers.values()),
    }


def describe(profile: Profile) -> str:
    """A few lines for a terminal. Layers with the same settings share one."""
    identity = _model(profile)
    name, rope, weights = identity.pop("name"), identity.pop("rope"), identity.pop("fingerprint")
    rows = [
        ("Model", name or "not recorded"),
        ("Must match", _pairs(identity | (rope or {})) + ", a sample of the weights" * bool(weights)),
        ("Method", profile.method),
        ("Digest", profile.digest),
        ("Packed size", f"{profile.bits_per_element:.2f} bits an element"),
    ]
    if any(isinstance(codec.bits, tuple) for *_, codec in profile.codecs()):
        rows.append(("Widths", width_shares(profile)))
    for side in SIDES:
        alike = defaultdict(list)
        for index, layer in profile.layers.items():
            alike[_settings(getattr(layer, side))].append(index)
        rows += [(f"{side.title()}s", f"layers {spans(indices)}: {text}") for text, indices in alike.items()]
    if origin := _pairs(profile.origin):
        rows.append(("Origin", origin))
    # Names and origins come from the file, and must not steer the terminal.
    return "\n".join(f"{label:<12} " + "".join(c if c.isprintable() else "?" for c in str(t)) for label, t in rows)


def width_shares(profile: Profile) -> str:
    """How many of the heads' keys and values have each width."""
    counts = Counter(bits for index, _, codec in profile.codecs() for bits in codec.widths(profile.kv_heads(index)))
    return ", ".join(
        f"{count / counts.total():.0%} at {bits} bit{'s' * (bits > 1)}" for bits, count in sorted(counts.items())
    )


def _model(profile: Profile) -> dict[str, Any]:
    """The identity, with the names of the sampled weights in place of their values."""
    return profile.identity.describe() | {"fingerprint": sorted(profile.identity.fingerprint or ())}


def _settings(codec: Codec) -> str:
    parts = [
        "bits by head" if isinstance(codec.bits, tuple) else f"{codec.bits} bits",
        f"groups of {codec.group_size}",
        f"{codec.rounding} rounding",
    ]
    if codec.quantizer.clips:
        parts.append(f"clip {codec.clip:g}")
    if codec.forward is not None:
        parts.append("a rotation for each head" if len(codec.forward) > 1 else "one rotation")
    return ", ".join(parts + ["centred"] * (codec.mean is not None))


def _pairs(values: Any) -> str:
    """Plain values only; `--json` has the rest."""
    plain = {name: value for name, value in values.items() if isinstance(value, str | int | float)}
    return ", ".join(f"{name}={v if isinstance(v, str) else json.dumps(v)}" for name, v in plain.items())
