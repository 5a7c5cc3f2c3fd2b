"""What every task provides."""

import hashlib
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from oscar_kv.errors import OscarError
from oscar_kv.evaluation.benchmarks.datasets import Row, download, read_rows
from oscar_kv.evaluation.benchmarks.sandbox import Sandbox


@dataclass(frozen=True)
class Verdict:
    score: float  # from 0 to 1
    detail: str = ""


def digest(*values: Any) -> str:
    """Of JSON values; the same in every process and release."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


class Task(ABC):
    """A set of problems. A prompt and its right answer follow from the problem's id and the seed alone."""

    name: ClassVar[str]
    max_tokens: ClassVar[int] = 32768
    temperature: ClassVar[float] = 1.0
    runs_code: ClassVar[bool] = False
    retrieval: ClassVar[bool] = False  # the answer is in the prompt: no thinking, and it must come from the cache
    # Raise it when grading changes, so that old and new grades never meet in one run.
    grader_version: ClassVar[int] = 1

    problems: dict[str, Any]  # by id
    source: str  # for reports

    @abstractmethod
    def prompt(self, problem: str, seed: int) -> str: ...

    @abstractmethod
    def grade(self, problem: str, seed: int, answer: str, sandbox: Sandbox | None) -> Verdict:
        """`answer` is the reply without its thinking. Tasks that run code get a sandbox, and run on any thread."""

    def fingerprint(self) -> str:
        """Changes with whatever changes a prompt or a grade."""
        each = [digest(name, problem, self.prompt(name, 0)) for name, problem in self.problems.items()]
        return digest(self.grader_version, each)


class DatasetTask(Task):
    """A task whose problems are the rows of a data set."""

    repository: ClassVar[str]
    files: Sequence[str]
    id_columns: ClassVar[tuple[str, ...]] = ("id",)

    def __init__(self, data: Sequence[Path] = (), limit: int | None = None) -> None:
        self.source = ", ".join(path.name for path in data) or f"{self.repository} ({', '.join(self.files)})"
        self.problems = {}
        for number, row in enumerate(itertools.islice(self.select(self._rows(data)), limit), 1):
            name = row.text(*self.id_columns, default=str(number)).strip()
            if name in self.problems:
                raise OscarError(f"{row.where} repeats the id {name!r}. Give each problem its own, or drop the column.")
            self.problems[name] = self.read(row)
        if not self.problems:
            raise OscarError(f"No problem of {self.source} is left for {self.name}. Widen the selection.")

    @abstractmethod
    def read(self, row: Row) -> dict[str, Any]:
        """What `prompt` and `grade` need of a row, as JSON values."""

    def select(self, rows: Iterable[Row]) -> Iterable[Row]:
        return rows

    def _rows(self, data: Sequence[Path]) -> Iterator[Row]:
        for path in data or (download(self.repository, name) for name in self.files):  # lazily, for --limit
            yield from read_rows(path)
