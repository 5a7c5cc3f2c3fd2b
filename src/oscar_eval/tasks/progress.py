"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from oscar_kv.printing import say

_LOG_SECONDS = 30


@contextlib.contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yields the function that counts one more as done."""
    if (console := Console(stderr=True)).is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, speed_estimate_period=3600) as bar:
            yield functools.partial(bar.advance, bar.add_task(title, total=total, completed=done))
        return
    logged = time.monotonic()

    def advance() -> None:
        nonlocal done, logged
        done += 1
        if done == total or time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            say(f"{title} {done}/{total}")

    yield advance
