"""Hard look-ups: many questions on one long prefix of look-alike entries.

Entries come in families whose keys have the same stem, and differ in one other part. Questions take turns through
five levels of difficulty. The asked entries follow from the seed alone; the tokenizer decides how many surround them.
"""

import functools
import itertools
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from oscar_eval.tasks.sandbox import Sandbox
from oscar_eval.tasks.suites.base import QUESTION_TOKENS, Layout, Task, Verdict, digest
from oscar_kv.errors import OscarError

LENGTHS = tuple(1024 * size for size in (32, 64, 128, 256, 512, 1024))
SHORTEST = 1024
PREFIXES = 10  # of each kind and length, for each seed
QUESTIONS = 25  # on one prefix
_TOKENS_A_QUESTION = 320  # a short prefix has fewer questions
# From easy to hard: whether the stem is an ordinary word, which stands out, and the size of its family.
_LEVELS = ((True, 1), (True, 2), (False, 1), (False, 2), (False, 8))
_IGNORED = re.compile(r"(?<=\d),(?=\d{3})|(?<= )# .*|\\")  # commas between thousands, comments, Markdown's escapes

_WORDS = "walrus lantern meadow copper violin glacier pepper harbor falcon marble tulip anchor canyon velvet thunder"
_NAMES = "Anna Boris Clara Daniel Elena Felix Greta Hugo Irene Jonas Karen Leon Maria Nadia Oscar Paula Rosa Simon"
_NOTES = (
    "It was issued at the front desk|It replaced an older one|The night porter wrote it down|It was confirmed by phone",
    "in January|in early spring|last summer|in October|over the holidays|after the move",
    "and nobody has changed it since|and it is due for renewal|and the office holds a copy|and it was tested twice",
)
_VERBS = "count score rank weigh merge scale check blend"
_STEPS = (
    "total += len(items) * {}",
    "total = (total * {}) % limit",
    "total -= sum(items[:{}])",
    "total = abs(total - {})",
    "total ^= max(items, default={})",
    "total += limit // {}",
)
_ROLES = "api web cache queue search billing worker gateway"
_ZONES = "paris tokyo sydney dublin oregon mumbai"
_TOOLS = {"restart_server": "Restart", "stop_server": "Stop", "delete_server": "Delete", "backup_server": "Back up"}


@dataclass(frozen=True)
class Entry:
    text: str
    question: str
    # Pairs of a pattern and a text: the first match of each pattern in a right reply is that text.
    answer: tuple[tuple[str, str], ...]
    # One right reply, for `check`: a start that is given to the model, and the rest, which it must look up.
    lead: str
    value: str


class _Draw(random.Random):
    """Built on random(), the only method that gives the same numbers in every version of Python."""

    def pick(self, items: Sequence[str]) -> str:
        return items[int(self.random() * len(items))]

    def number(self, digits: int) -> int:
        return int(10 ** (digits - 1) * (1 + 9 * self.random()))

    def hex(self, digits: int) -> str:
        return f"{int(self.random() * 16**digits):0{digits}x}"

    def word(self) -> str:
        return "".join(self.pick("bdfgklmnprstvz") + self.pick("aeiou") for _ in range(3))

    def shuffled(self, items: Sequence[str]) -> list[str]:
        return sorted(items, key=lambda _: self.random())


def _entries(draw: _Draw, stem: str) -> Iterator[Entry]:
    for first in draw.shuffled(_NAMES.split()):
        name, code = f"{first} {stem.title()}", str(draw.number(6))
        note = " ".join(draw.pick(part.split("|")) for part in _NOTES)
        question = f"What is the locker code of {name}? Reply with the code only."
        yield Entry(
            f"The locker code of {name} is {code}. {note}.\n", question, ((r"\d{6,}", code),), "The code is ", code
        )


def _json(draw: _Draw, stem: str) -> Iterator[Entry]:
    start = stem if stem in _WORDS.split() else digest(stem)[:8]
    while True:
        key, value = f"{start}-{draw.hex(4)}-{draw.hex(4)}", draw.hex(12)
        question = f'What is the value of the key "{key}" in the JSON object above? Reply with the value only.'
        yield Entry(f'  "{key}": "{value}",\n', question, ((r"[0-9a-f]{12,}", value),), 'The value is "', value)


def _code(draw: _Draw, stem: str) -> Iterator[Entry]:
    for verb in draw.shuffled(_VERBS.split()):
        steps = [step.format(draw.number(3)) for step in draw.shuffled(_STEPS)[: int(draw.pick("123"))]]
        body = "".join(f"    {line}\n" for line in (f"total = {draw.number(3)}", *steps))
        body += f"    return min(total, {draw.number(3)})\n"
        question = f"Copy the function `{verb}_{stem}` from the module above, exactly. Reply with its code only."
        answer = (r"(?s)total *=.*?return.*?\)", body)
        head = f"def {verb}_{stem}(items, limit):\n"
        given, _, rest = body.rstrip(")\n").partition("= ")
        yield Entry(f"{head}{body}\n", question, (answer,), f"```python\n{head}{given}= ", rest)


def _tools(draw: _Draw, stem: str) -> Iterator[Entry]:
    for role in draw.shuffled(_ROLES.split()):
        name, server, zone = f"{stem}-{role}", f"srv-{draw.hex(8)}", f"{draw.pick(_ZONES.split())}-{draw.number(1)}"
        text = (
            f"User: Create a server named {name}.\n"
            f"Call: {json.dumps({'name': 'create_server', 'arguments': {'server_name': name}})}\n"
            f"Result: {json.dumps({'server_name': name, 'server_id': server, 'zone': zone})}\n\n"
        )
        tool = draw.pick(list(_TOOLS))
        question = (
            f"The user now says: {_TOOLS[tool]} the server named {name}.\n"
            "Take its server_id and its zone from the history above, and reply with the one call only, as JSON."
        )
        zones = _ZONES.replace(" ", "|")
        answer = ("|".join(_TOOLS), tool), (r"srv-\w+", server), (rf"(?:{zones})-\d+", zone)
        lead = f'{{"name": "{tool}", "arguments": {{"server_id": "'
        yield Entry(text, question, answer, lead, f'{server}", "zone": "{zone}')


# Of each kind: the text before the entries, one family of entries, and the text after them.
KINDS: dict[str, tuple[str, Callable[[_Draw, str], Iterator[Entry]], str]] = {
    "entries": ("Here is a register of locker codes. You will be asked for one of them.\n\n", _entries, "\n"),
    "json": ("Here is a JSON object. You will be asked for the value of one key.\n\n{\n", _json, '  "end": ""\n}\n\n'),
    "code": ("Here is a Python module. You will be asked to copy one function.\n\n```python\n", _code, "```\n\n"),
    "tools": (
        "You are an agent that manages servers by calling tools. Here is the history of your work.\n\n",
        _tools,
        "The history ends here. These are the tools that you can call now:\n"
        + "".join(f"- {tool}(server_id, zone)\n" for tool in _TOOLS)
        + 'Write a call as {"name": ..., "arguments": {"server_id": ..., "zone": ...}}\n\n',
    ),
}


class Lookups(Task):
    """A problem's id is length/kind/prefix/question, and each seed draws new prefixes."""

    name = "lookups"
    source = "generated"
    max_tokens = 192
    temperature = 0.0
    retrieval = True
    prefixes_in_flight = 8

    def __init__(
        self, layout: Layout, lengths: Sequence[int], kinds: Sequence[str] = tuple(KINDS), limit: int | None = None
    ) -> None:
        if wrong := [length for length in lengths if not SHORTEST <= length <= LENGTHS[-1]]:
            raise OscarError(f"A prefix of {wrong[0]} tokens is out of range. Use --lengths from 1K to 1024K.")
        if unknown := [kind for kind in kinds if kind not in KINDS]:
            raise OscarError(f"There are no look-ups of the kind {unknown[0]!r}. Use any of: {', '.join(KINDS)}.")
        self._layout = layout
        self._text = functools.lru_cache(2 * self.prefixes_in_flight)(self._build)
        cells = list(itertools.product(sorted(set(lengths)), [kind for kind in KINDS if kind in kinds]))
        # In this order a limit takes evenly from all kinds and lengths, and fills one prefix of each before the next.
        grid = itertools.product(range(PREFIXES), range(QUESTIONS), cells)
        chosen = [(length, kind, prefix, n) for prefix, n, (length, kind) in grid if n < _questions(length)][:limit]
        chosen.sort(key=lambda parts: (parts[0], parts[2], parts[1]))
        self.problems = {"/".join(map(str, parts)): parts for parts in chosen}

    def shared_prefix(self, problem: str) -> str:
        return problem.rpartition("/")[0]

    def fingerprint(self) -> str:
        return digest(1, list(self.problems), [self.prompt(name, 0) for name in self.problems if name.endswith("/0/0")])

    def entry(self, problem: str, seed: int) -> Entry:
        """The one that is asked for."""
        length, kind, prefix, number = self.problems[problem]
        return _asked(length, kind, prefix, seed)[number]

    def prompt(self, problem: str, seed: int) -> str:
        return self._text(*self.problems[problem][:3], seed) + self.entry(problem, seed).question

    def grade(self, problem: str, seed: int, answer: str, sandbox: Sandbox | None) -> Verdict:
        """Wording, markup, comments and spacing do not count. Of several guesses, only the first does."""
        answer = _IGNORED.sub("", answer.lower())
        for pattern, wanted in self.entry(problem, seed).answer:
            if not (found := re.search(pattern, answer)):
                return Verdict(0, "no answer found")
            if "".join(found[0].split()) != "".join(wanted.split()):
                return Verdict(0)
        return Verdict(1)

    def _build(self, length: int, kind: str, prefix: int, seed: int) -> str:
        room = most = length - self.max_tokens - self._layout.overhead - QUESTION_TOKENS
        while (excess := self._layout.count([text := self._fill(room, length, kind, prefix, seed)])[0] - most) > 0:
            room -= excess  # joined entries may have more tokens than they have apart
        return text

    def _fill(self, room: int, length: int, kind: str, prefix: int, seed: int) -> str:
        opening, _, closing = KINDS[kind]
        families = _families(length, kind, prefix, seed)
        asked, twins = [], []
        for first, *rest in itertools.islice(families, _questions(length)):
            asked.append(first.text)
            twins += rest
        room -= sum(self._layout.count([opening, closing, *asked]))
        others = (entry.text for entry in itertools.chain(twins, itertools.chain.from_iterable(families)))
        costs: dict[str, int] = {}
        while room >= 0:
            batch = list(itertools.islice(others, 64))
            for text, cost in zip(batch, self._layout.count(batch), strict=True):
                if (room := room - cost) >= 0:
                    costs[text] = cost
        # Other entries fill both exact windows, so that the asked ones can only be read from the quantized history.
        draw = _Draw(digest("order", length, kind, prefix, seed))
        middle, ends = draw.shuffled(list(costs)), ["", ""]
        for side, margin in enumerate((self._layout.sink, self._layout.tail)):
            while margin > 0:
                if not middle:
                    raise OscarError(f"{length:,} tokens leave no room outside the exact windows. Raise --lengths.")
                margin -= costs[middle[-1]]
                ends[side] += middle.pop()
        return "".join([opening, ends[0], *draw.shuffled(middle + asked), ends[1], closing])


def _questions(length: int) -> int:
    return min(QUESTIONS, length // _TOKENS_A_QUESTION)


def _families(length: int, kind: str, prefix: int, seed: int) -> Iterator[list[Entry]]:
    draw = _Draw(digest("entries", length, kind, prefix, seed))
    words, used = draw.shuffled(_WORDS.split()), set(_WORDS.split())
    for number, (is_word, size) in enumerate(itertools.cycle(_LEVELS)):
        while (stem := draw.word()) in used:
            pass
        used.add(stem)
        yield list(
            itertools.islice(KINDS[kind][1](draw, words.pop() if is_word and number < QUESTIONS else stem), size)
        )


@functools.lru_cache(64)
def _asked(length: int, kind: str, prefix: int, seed: int) -> list[Entry]:
    return [family[0] for family in itertools.islice(_families(length, kind, prefix, seed), QUESTIONS)]
