"""The questions of `eval lookups` as tokens, each followed by its right answer."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from oscar_eval.fidelity.haystack import NoRoom, Probe
from oscar_eval.tasks.runners.chat import layout, render
from oscar_eval.tasks.suites.lookups import KINDS, SHORTEST, Lookups
from oscar_kv.attention import Windows
from oscar_kv.errors import OscarError


@dataclass(frozen=True, eq=False)
class Entries:
    """A prefix of look-alike entries. Each question goes on from it alone, and has one target: its answer."""

    kind: str
    ids: list[int]
    questions: list[Probe]


def draw_lookups(tokenizer: Any, context: int, windows: Windows, questions: int) -> list[Entries]:
    """At least so many questions, on at least four prefixes. The kinds that fit the context take turns."""
    if context < SHORTEST:
        raise NoRoom(
            f"A context of {context:,} tokens has no room for look-ups. Use a --context of {SHORTEST:,} or more."
        )
    found, asked = list[Entries](), 0
    for entries in _prefixes(tokenizer, context, windows):
        found.append(entries)
        if (asked := asked + len(entries.questions)) >= questions and len(found) >= len(KINDS):
            return found
    raise NoRoom.beside(context, windows.sink + windows.recent)


def _prefixes(tokenizer: Any, context: int, windows: Windows) -> Iterator[Entries]:
    """In the order of `eval lookups`, seed after seed. It ends at a seed of which none fits."""
    task = Lookups(layout(tokenizer, Lookups, windows.sink, windows.recent), [context])
    for seed in itertools.count():
        fitted = False
        for _, group in itertools.groupby(task.problems, task.shared_prefix):
            problems = list(group)
            try:
                task.prompt(problems[0], seed)
            except OscarError:  # the windows cover its entries
                continue
            fitted = True
            yield _encode(tokenizer, task, problems, seed)
        if not fitted:
            return


def _encode(tokenizer: Any, task: Lookups, problems: list[str], seed: int) -> Entries:
    def encode(text: str, special: bool = False) -> list[int]:
        return tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    asked = [task.entry(problem, seed) for problem in problems]
    head, _, ending = render(tokenizer, task, task.prompt(problems[0], seed)).rpartition(asked[0].question)
    ids, questions = encode(head, special=not tokenizer.chat_template), []
    for entry in asked:
        lead = entry.question + (ending or "\n") + entry.lead
        whole = encode(lead + entry.value)
        # A token may span the lead's end and the value's start.
        given = sum(itertools.takewhile(bool, map(operator.eq, encode(lead), whole)))
        questions.append(Probe(len(ids), whole, [range(given, len(whole))]))
    return Entries(task.problems[problems[0]][1], ids, questions)
