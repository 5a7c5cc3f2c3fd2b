"""What a run asks of a runner, and what comes back."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from oscar_eval.tasks.suites.base import Task, digest
from oscar_kv.texts.records import Document


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    top_k: int  # 0 for no limit
    max_tokens: int


@dataclass(frozen=True)
class Request:
    task: Task
    problem: str
    seed: int
    sampling: Sampling

    @property
    def prompt(self) -> Document:
        return self.task.prompt(self.problem, self.seed)

    @property
    def sampling_seed(self) -> int:
        """Its own for each problem and seed, whatever the method and whatever else is asked. It fits an int32."""
        return int(digest(self.task.name, self.problem, self.seed), 16) % 2**31


@dataclass(frozen=True)
class Reply:
    """The counts are None where a server does not give them."""

    text: str  # with its thinking
    cut_off: bool
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cached_tokens: int | None = None  # of the prompt: those that its last chunk read from the cache


@dataclass(frozen=True)
class Failure:
    """No reply came. This says nothing about the model, so it is never graded."""

    reason: str


Deliver = Callable[[Request, Reply | Failure], None]


class Runner(Protocol):
    def prepare(self, method: str, profile: Path) -> dict[str, Any]:
        """Check a method before any work starts, and return the settings that decide its replies, as JSON values.

        The method's profile, if it has one, is read from `profile`, and saved there first if it is missing.
        """

    def answer(self, method: str, requests: Sequence[Request], wanted: Collection[Request], deliver: Deliver) -> None:
        """Deliver a result for each of `wanted` as it arrives. `requests` also has those answered before."""
