"""What every task provides."""

import hashlib
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from oscar_eval.arguments import require_packages
from oscar_eval.tasks.datasets import Columns, Row, download, read_rows
from oscar_eval.tasks.matching import RULES
from oscar_eval.tasks.sandbox import Sandbox
from oscar_kv import defaults
from oscar_kv.errors import OscarError
from oscar_kv.texts.chat import Document

MAX_PROMPT = 4 * 2**20  # characters; a tokenizer takes over a hundred bytes of memory for each
MAX_PROMPTS = 128 * 2**20
QUESTION_TOKENS = 128  # runners prefill at least this many last tokens apart, so that the question reads the cache


@dataclass(frozen=True)
class Verdict:
    score: float  # from 0 to 1
    detail: str = ""


@dataclass(frozen=True)
class Layout:
    """What a generated task needs to give a prompt its length, and to keep the answers out of the exact windows."""

    count: Callable[[list[str]], list[int]]  # the tokens of each text
    overhead: int = 0  # the tokens of the chat template
    sink: int = defaults.SINK
    recent: int = defaults.RECENT

    @property
    def tail(self) -> int:
        """The last tokens of a prompt, which hold no answer: the question's chunk, and the window that it sees."""
        return QUESTION_TOKENS + self.recent


def digest(*values: Any) -> str:
    """A hash of JSON values that is the same in every process and release."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


class Task(ABC):
    """A set of problems. A prompt and its right answer follow from the problem's id and the seed alone."""

    name: ClassVar[str]
    max_tokens: ClassVar[int] = 32768
    temperature: ClassVar[float] = 1.0
    runs_code: ClassVar[bool] = False
    retrieval: ClassVar[bool] = False  # the answer is in the prompt: no thinking, and it must come from the cache
    prefixes_in_flight: ClassVar[int] = 32  # of a retrieval task: a server must keep each until it is asked about
    # The version of the grading. When it changes, a resumed run grades its saved replies again.
    grader: int | str = 2

    problems: dict[str, Any]  # by id
    source: str  # for reports

    @abstractmethod
    def prompt(self, problem: str, seed: int) -> Document: ...

    @abstractmethod
    def grade(self, problem: str, seed: int, answer: str, sandbox: Sandbox | None) -> Verdict:
        """`answer` is the reply without its thinking. Tasks that run code get a sandbox, and run on any thread."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the problems. Stored runs hold it, so the same data must give the same in every release."""

    def shared_prefix(self, problem: str) -> str:
        """Problems with the same value, and the same seed, have prompts that differ only at the end."""
        return problem

    def require_packages(self) -> None:  # noqa: B027
        """Refuse if an optional package that grading needs is missing."""

    def settings(self) -> dict[str, Any]:
        """What else a report should state about the grading."""
        return {}


class DatasetTask(Task):
    """A task whose problems are the rows of a data set."""

    repository: ClassVar[str]
    files: Sequence[str]
    columns: ClassVar[Columns]
    id_columns: ClassVar[tuple[str, ...]] = ("id",)

    def __init__(self, data: Sequence[Path] = (), limit: int | None = None) -> None:
        self.source = ", ".join(path.name for path in data) or f"{self.repository} ({', '.join(self.files)})"
        self.problems, room = {}, MAX_PROMPTS
        for number, row in enumerate(itertools.islice(self.select(self._rows(data)), limit), 1):
            name = row.text(*self.id_columns, default=str(number)).strip()
            if name in self.problems:
                raise OscarError(f"{row.where} repeats the id {name!r}. Give each problem its own, or drop the column.")
            self.problems[name] = self.read(row)
            self.read_answers(name, row)
            if (size := len(str(self.prompt(name, 0)))) > MAX_PROMPT:
                raise OscarError(f"{row.where} has a prompt of over {MAX_PROMPT:,} characters. Shorten it.")
            if (room := room - size) < 0:
                raise OscarError(f"{self.source} has over {MAX_PROMPTS:,} characters of prompts. Use --limit.")
        if not self.problems:
            raise OscarError(f"No problem of {self.source} is left for {self.name}. Widen the selection.")

    @abstractmethod
    def read(self, row: Row) -> dict[str, Any]:
        """What `prompt` and `grade` need of a row, as JSON values."""

    def read_answers(self, problem: str, row: Row) -> None:
        """Keep the expected answers. They are outside the fingerprint, so correcting one needs no new replies."""

    def fingerprint(self) -> str:
        return digest(1, [digest(name, problem, self.prompt(name, 0)) for name, problem in self.problems.items()])

    def select(self, rows: Iterable[Row]) -> Iterable[Row]:
        return rows

    def _rows(self, data: Sequence[Path]) -> Iterator[Row]:
        for path in data or (download(self.repository, name) for name in self.files):  # lazily, for --limit
            yield from read_rows(path, self.columns)


class MatchedTask(DatasetTask):
    """A task whose replies are compared with expected answers by one of `RULES`."""

    def __init__(self, data: Sequence[Path] = (), limit: int | None = None) -> None:
        self.expected: dict[str, tuple[str, list[str]]] = {}  # by id: the rule and the answers
        super().__init__(data, limit)

    def require_packages(self) -> None:
        if any(rule == "math" for rule, _ in self.expected.values()):
            require_packages(f"Grading {self.name}", "math_verify", otherwise="pass --no-grade and grade elsewhere")

    def grade(self, problem: str, seed: int, answer: str, sandbox: Sandbox | None) -> Verdict:
        rule, answers = self.expected[problem]
        is_right = RULES[rule].match(answer, answers)
        return Verdict(0, "no answer found") if is_right is None else Verdict(float(is_right))
