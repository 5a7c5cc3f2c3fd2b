"""Every method, and what sets it apart. Other code asks a method for its traits. Importing this loads no torch."""

from dataclasses import dataclass
from typing import Literal

from oscar_kv import defaults
from oscar_kv.errors import OscarError


@dataclass(frozen=True)
class Method:
    name: str
    rounding: str = "minmax"  # the name of its `Quantizer`
    fused: bool = True  # the fused kernels have this rounding
    windows: bool = True  # `check` and `eval` give it the exact sink and recent windows
    window_bits: int = 16  # in a server; 8 needs a calibrated key basis, which tells the large channels

    # Of a baseline, which needs only a model's config:
    bits: int = 2
    rotation: Literal["none", "hadamard", "hadamard by group", "random"] = "none"

    # Of a method that is calibrated:
    recipe: int = 0  # raise it when the same inputs give another profile, to renew the cached ones
    sequence: int = 0  # tokens read at once: so many that most of them leave the exact windows
    clips: bool = False  # it takes `key_clip` and `value_clip`
    by_head: bool = False  # each KV head gets its own matrices and width, not each layer
    budget: float | None = None  # bits an element, where none are asked for; None is the least possible
    lookups: bool = False  # facts to look up are planted in its calibration text
    upgrade: "Method | None" = None  # what its profiles can become without calibrating again


REFINED = Method(
    "refined", "feedback", window_bits=8, recipe=4, sequence=2048, by_head=True, budget=defaults.BITS, lookups=True
)
PAPER = Method("paper", "minmax", recipe=2, sequence=1024, clips=True, upgrade=REFINED)

ALL = {
    method.name: method
    for method in (
        REFINED,
        PAPER,
        Method("fp8", "fp8", bits=8, fused=False, windows=False),  # servers that run it keep no token exact
        Method("naive", "absmax"),
        Method("quarot", "minmax", rotation="hadamard"),
        Method("saw-int4", "minmax", bits=4, rotation="hadamard by group"),
        Method("turboquant", "lloyd", bits=3, rotation="random", fused=False),
    )
}
CALIBRATED = tuple(name for name, method in ALL.items() if method.recipe)
BASELINES = tuple(name for name in ALL if name not in CALIBRATED)


def method_named(name: str) -> Method:
    """The method that a user asks for, in any letter case."""
    if name.lower() not in ALL:
        raise OscarError(f"There is no method {name!r}. Use one of: {', '.join(ALL)}.")
    return ALL[name.lower()]


def traits(name: str) -> Method:
    """The method that a profile's file names. One that this release lacks gets the default traits."""
    return ALL.get(name) or Method(name)


def require_budget(bits: float | None, method: str | None = None, *, has_profile: bool = False) -> None:
    """Refuse `bits` for a calibration on first use, if they are out of range or contradict the method or a profile."""
    if bits is None:
        return
    if has_profile:
        raise OscarError("A given profile has its own bits. Leave out the profile or the bits.")
    if not traits(method or defaults.METHOD).budget:
        raise OscarError(f"Only {defaults.METHOD} takes bits on first use, not {method}. Leave out one of the two.")
    if not (isinstance(bits, int | float) and defaults.LEAST_BITS <= bits <= defaults.MOST_BITS):
        raise OscarError(f"{bits!r} bits are out of range. Ask for {defaults.LEAST_BITS} to {defaults.MOST_BITS}.")
