"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

import rich.progress
from rich.console import Console

from oscar_kv.printing import printable

_LOG_SECONDS = 30


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def say(self, message: str) -> None:
        self._console.print(printable(message))

    @contextlib.contextmanager
    def step(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
        """Yields the function that counts one more as done."""
        if self._console.is_terminal:
            columns = (*rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn())
            with rich.progress.Progress(*columns, console=self._console, speed_estimate_period=3600) as bar:
                yield functools.partial(bar.advance, bar.add_task(title, total=total, completed=done))
            return
        logged = time.monotonic()

        def advance() -> None:
            nonlocal done, logged
            done += 1
            if done == total or time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                self.say(f"{title} {done}/{total}")

        yield advance
