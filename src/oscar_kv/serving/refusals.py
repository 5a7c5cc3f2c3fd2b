"""How a refusal leaves an engine's launcher."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from oscar_kv.errors import OscarError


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
