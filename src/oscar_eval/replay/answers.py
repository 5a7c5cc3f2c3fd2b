"""A cache's answer to one request, and what an engine must do to give it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from oscar_eval.replay.divergence import Top
from oscar_eval.replay.requests import Logged
from oscar_eval.tasks.runners.base import Failure

NOISE = "bf16-again"


@dataclass
class Answer:
    """A greedy reply. BF16's keeps its probabilities, and any other its KL from those."""

    text: str  # with its thinking
    tokens: list[int]
    cut_off: bool
    prompt_tokens: int
    prompt_digest: str  # of its tokens
    calls: list[tuple[str, str]] = field(default_factory=list)  # names and arguments, where a server parsed them
    top: list[Top] = field(default_factory=list)  # for each token
    kl: list[float] = field(default_factory=list)  # for the first tokens of BF16's reply


@dataclass(frozen=True)
class Pass:
    """Requests to answer with one cache."""

    requests: list[Logged]
    reference: Callable[[Logged], Answer] | None  # gives BF16's answer; None in BF16's own pass
    deliver: Callable[[Logged, Answer | Failure], None]
    is_noise: bool = False  # BF16 once more, in other batches


class Engine(Protocol):
    def admit(self, request: Logged) -> Any:
        """Raise if the request cannot be served."""

    def prepare(self, name: str, method: str, profile: Path, stored: dict[str, Any]) -> dict[str, Any]:
        """Check a cache before any work starts, and return the settings that decide its answers."""

    def serving(self, name: str) -> contextlib.AbstractContextManager[Callable[[Pass], None]]:
        """Bring up a prepared cache. The function runs a pass with it."""


def first_difference(ours: Sequence[Any], theirs: Sequence[Any]) -> int | None:
    """The index of the first item that differs, or None if none does."""
    shared = next((at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
    return shared if shared is not None or len(ours) == len(theirs) else min(len(ours), len(theirs))
