"""Refusing a server's flags and versions, and how a refusal leaves its launcher."""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from oscar_kv.errors import OscarError

OLDEST_VLLM, VLLM_VERSION = "0.35.0", "0.36.0"  # .ci/run tests both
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


def require_version(server: str, oldest: str, installed: str) -> None:
    """A later release may start, if its signatures are as expected and, where `is_newer`, it passes the self-test."""
    if _release(installed) < _release(oldest):
        raise OscarError(
            f"The 2-bit cache needs {server} {oldest} or later, and this is {installed}. "
            f"Run `pip install '{server.lower()}>={oldest}'`."
        )


def is_newer(installed: str, tested: str) -> bool:
    """Patch releases count as tested."""
    return _release(installed)[:2] > _release(tested)[:2]


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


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
