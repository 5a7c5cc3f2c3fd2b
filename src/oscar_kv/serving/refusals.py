"""Refusing a server's flags and versions, and how a refusal leaves its launcher."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from oscar_kv.errors import OscarError

VLLM_VERSION = "0.35.0"
VLLM_RELEASE = f"vLLM {VLLM_VERSION}"
# By a server's argument: the feature that it turns on, and the value that leaves it off if that is not a false one.
Features = Mapping[str, tuple[str, Any]]
FOLDED = (
    "These weights hold the 2-bit cache's value rotation, so they are no longer the checkpoint's. "
    "To export them, start with SGLANG_OSCAR_ABSORB_V_ROTATION=0."
)


def turned_on(arguments: Any, features: Features) -> list[str]:
    return [name for name, (_, off) in features.items() if (value := getattr(arguments, name)) and value != off]


def refuse_features(arguments: Any, features: Features, beside: str | None = None) -> None:
    """Refuse the first of `features` that is on. `beside` names what it cannot be combined with, if it works alone."""
    for name in turned_on(arguments, features):
        raise OscarError(
            f"The 2-bit cache does not support {features[name][0]}{f' with {beside}' if beside else ''}. "
            f"Start without --{name.replace('_', '-')}, or with another --kv-cache-dtype."
        )


def require_version(server: str, supported: str, installed: str) -> None:
    if installed.split("+")[0].split(".post")[0] != supported:
        raise OscarError(
            f"The 2-bit cache hooks into the internals of {server} {supported}, and this is {installed}. "
            f"Run `pip install {server.lower()}=={supported}`."
        )


@contextlib.contextmanager
def in_one_line() -> Iterator[None]:
    """If nothing catches a refusal, it ends the process with one line and no traceback."""
    try:
        yield
    except OscarError as refusal:
        previous, line = sys.excepthook, " ".join(str(refusal).split())

        def show(kind: Any, error: BaseException, trace: Any, ours: BaseException = refusal) -> None:
            if error is ours:
                print("oscar-kv:", line, file=sys.stderr)
            else:
                previous(kind, error, trace)

        sys.excepthook = show
        raise
