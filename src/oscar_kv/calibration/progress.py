"""The progress bar of calibration and of the fidelity check."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

_Item = TypeVar("_Item")


def track(items: Iterable[_Item], task: str, total: int | None = None) -> Iterator[_Item]:
    """Yield the items under a bar on stderr. Where that is no terminal, the bar is one line at the end."""
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=2) as bar:
        yield from bar.track(items, total, description=escape(task))
