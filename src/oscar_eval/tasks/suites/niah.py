"""Needles in a haystack, after RULER (Hsieh et al., 2024): numbers hidden in a long text, by length and depth."""

import functools
import itertools
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from oscar_eval.tasks.sandbox import Sandbox
from oscar_eval.tasks.suites.base import Layout, Task, Verdict, digest
from oscar_kv.errors import OscarError

# Of each kind: needles in the text, distinct keys among them, and keys asked for.
KINDS = {"single": (1, 1, 1), "multikey": (4, 4, 1), "multivalue": (4, 1, 1), "multiquery": (4, 4, 4)}
LENGTHS = tuple(1024 * size for size in (4, 8, 16, 32, 64, 128))
DEPTHS = (0, 25, 50, 75, 100)
MAX_LENGTH = 2**20

_COLOURS = "amber silver crimson golden violet scarlet ivory copper emerald indigo maroon turquoise"
_ANIMALS = "falcon otter badger heron walrus panther beetle dolphin raven bison lizard salmon"
_FILLER = (
    "The baker|A young sailor|The old gardener|Our neighbour|The teacher|A tired traveller|The painter|Her cousin",
    "walked slowly|waited quietly|stopped to rest|sang softly|worked alone|read a letter|told a story|looked around",
    "by the river|near the market|in the orchard|behind the mill|on the hill|beside the gate|under the bridge|at home",
    "before dawn|after the rain|all afternoon|until sunset|during the fair|in early spring|that evening|at noon",
)


@dataclass(frozen=True)
class _Needles:
    sentences: list[str]  # the first lies at the problem's depth, and is always asked for
    question: str
    answers: list[str]


class Niah(Task):
    """A problem's id is length/depth/kind, and each seed draws new needles and text.

    Depth runs over the part of the prompt that the question and the reply can only read as quantized history.
    """

    name = "niah"
    max_tokens = 128
    temperature = 0.0
    retrieval = True

    def __init__(
        self,
        layout: Layout,
        lengths: Sequence[int] = LENGTHS,
        depths: Sequence[int] = DEPTHS,
        kinds: Sequence[str] = tuple(KINDS),
        haystack: str | None = None,
        limit: int | None = None,
    ) -> None:
        self._layout, self._count = layout, lambda text: layout.count([text])[0]
        self._cost = functools.cache(lambda sentence: self._count(f" {sentence}"))
        shortest = layout.sink + layout.tail + self.max_tokens + layout.overhead + 256
        if wrong := [length for length in lengths if not shortest <= length <= MAX_LENGTH]:
            raise OscarError(
                f"A haystack of {wrong[0]} tokens is out of range. Use {shortest} to {MAX_LENGTH}, like 4K."
            )
        if not all(0 <= depth <= 100 for depth in depths):
            raise OscarError("A depth is out of range. Use percentages from 0 to 100.")
        if unknown := [kind for kind in kinds if kind not in KINDS]:
            raise OscarError(f"There are no {unknown[0]!r} needles. Use any of: {', '.join(KINDS)}.")
        self._text = _sentences(haystack) if haystack else None
        self.source = "generated, in your text" if haystack else "generated"
        grid = itertools.product(sorted(set(lengths)), sorted(set(depths)), [kind for kind in KINDS if kind in kinds])
        self.problems = {
            f"{length}/{depth}/{kind}": (length, depth, kind) for length, depth, kind in itertools.islice(grid, limit)
        }

    def fingerprint(self) -> str:
        # One prompt stands for the tokenizer and the wording: building all of them takes a minute at 128K.
        sample = self.prompt(next(iter(self.problems)), 0)
        return digest(1, self.problems, self._layout.sink, self._layout.tail, self._text, sample)

    def prompt(self, problem: str, seed: int) -> str:
        length, depth, _ = self.problems[problem]
        needles, budget = self._needles(problem, seed), length - self.max_tokens - self._layout.overhead
        room = budget - self._count(_frame(needles.sentences, needles.question))
        while True:
            draw = random.Random(digest("haystack", problem, seed))
            filler = self._filler(room, draw)
            ends = [0, *itertools.accumulate(map(self._cost, filler))]
            gaps = [at for at, end in enumerate(ends) if self._layout.sink <= end <= ends[-1] - self._layout.tail]
            if not gaps:
                raise OscarError(f"{length} tokens leave no place for a needle in this text. Use longer --lengths.")
            shares = [depth / 100] + [draw.random() for _ in needles.sentences[1:]]
            for share, sentence in sorted(zip(shares, needles.sentences, strict=True), reverse=True):
                filler.insert(gaps[round(share * (len(gaps) - 1))], sentence)
            prompt = _frame(filler, needles.question)
            if (excess := self._count(prompt) - budget) <= 0:  # tokens of joined sentences need not add up
                return prompt
            room -= excess

    def grade(self, problem: str, seed: int, answer: str, sandbox: Sandbox | None) -> Verdict:
        wanted = self._needles(problem, seed).answers
        return Verdict(sum(value in answer for value in wanted) / len(wanted))

    def _needles(self, problem: str, seed: int) -> _Needles:
        count, distinct, asked = KINDS[self.problems[problem][2]]
        draw = random.Random(digest("needles", problem, seed))
        # Only random() is promised to give the same numbers in every version of Python.
        colours, animals = (sorted(words.split(), key=lambda _: draw.random()) for words in (_COLOURS, _ANIMALS))
        keys = [f"{colours[i % distinct]} {animals[i % distinct]}" for i in range(count)]
        values = [str(int(1e6 + 9e6 * draw.random())) for _ in keys]
        answers = [value for key, value in zip(keys, values, strict=True) if key in keys[:asked]]
        named = " and the ".join(keys[:asked])
        ask = "What is the secret number" if len(answers) == 1 else "What are all the secret numbers"
        sentences = [f"The secret number of the {key} is {value}." for key, value in zip(keys, values, strict=True)]
        return _Needles(sentences, f"{ask} of the {named} in the text above?", answers)

    def _filler(self, room: int, draw: random.Random) -> list[str]:
        text, filler = self._text, []
        parts = [part.split("|") for part in _FILLER]
        for at in itertools.count(int(draw.random() * len(text or ()))):
            if text:
                sentence = text[at % len(text)]
            else:
                sentence = " ".join(part[int(draw.random() * len(part))] for part in parts) + "."
            if (room := room - max(1, self._cost(sentence))) < 0:
                break
            filler.append(sentence)
        return filler


def _frame(sentences: list[str], question: str) -> str:
    return f"The text below hides secret numbers. Remember them.\n\n{' '.join(sentences)}\n\n{question}"


def _sentences(text: str) -> list[str]:
    """Long ones are cut, so that a needle can lie near any depth."""
    pieces = re.findall(r".{1,200}?(?:[.!?](?= )|[。！？]|$)|.{1,200}(?= )|.{1,200}", " ".join(text.split()))
    return [piece.strip() for piece in pieces]
