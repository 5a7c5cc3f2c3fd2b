"""What a run asks of a runner, and what comes back."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from oscar_eval.tasks.suites.base import Task, digest
from oscar_kv.texts.chat import Document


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
        """An int32 that depends on the task, problem and seed alone, so every method draws the same numbers."""
        return int(digest(self.task.name, self.problem, self.seed), 16) % 2**31


@dataclass(frozen=True)
class Reply:
    """The counts are None where a server does not give them."""

    text: str  # with its thinking
    cut_off: bool
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    cached_tokens: int | None = None  # of the prompt: those that its last chunk read from the cache
    asked_at: float | None = None  # Unix time, from before its prefix was read
    answered_at: float | None = None


@dataclass(frozen=True)
class Failure:
    """No reply came. This says nothing about the model, so it is never graded."""

    reason: str


class Refusal(Failure):
    """The server does not take this request, and would not on another try."""


Deliver = Callable[[Request, Reply | Failure], None]


def by_prefix(requests: Iterable[Request]) -> list[list[Request]]:
    """Group the requests whose prompts share a prefix, in their order."""
    groups: dict[tuple[str, str, int], list[Request]] = {}
    for request in requests:
        key = request.task.name, request.task.shared_prefix(request.problem), request.seed
        groups.setdefault(key, []).append(request)
    return list(groups.values())


def timed(result: Reply | Failure, asked_at: float) -> Reply | Failure:
    return replace(result, asked_at=asked_at, answered_at=time.time()) if isinstance(result, Reply) else result


class Runner(Protocol):
    def opens_thinking(self, task: Task) -> bool:
        """Whether the task's prompts end inside a thinking block. Only a runner without a tokenizer is asked."""
        return False

    def verify(self, method: str, stored: dict[str, Any], has_work: bool) -> dict[str, Any]:
        """Refuse if what answers has changed behind the method's `stored` settings. Returns more settings to store."""
        return {}

    def prepare(self, method: str, profile: Path, stored: dict[str, Any]) -> dict[str, Any]:
        """Check a method before any work starts, and return the settings that decide its replies, as JSON values.

        The method's profile, if it has one, is read from `profile`, and saved there first if it is missing.
        `stored` are the settings that the run has for it so far.
        """
        return {}

    def answer(self, method: str, requests: Sequence[Request], wanted: Collection[Request], deliver: Deliver) -> None:
        """Deliver a result for each of `wanted` as it arrives. `requests` also has those answered before."""
