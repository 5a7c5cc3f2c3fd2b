"""Look-ups among look-alike entries, planted in the calibration text.

Ordinary text seldom needs a token from far back exactly, so the heads that fetch one would seem idle and get few bits.
Nor does it show the directions in which they tell similar entries apart.
"""

import random
import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oscar_kv.attention import Windows

_LISTS = 3  # in a sequence, each of one kind
_FAMILIES, _ALIKE = 4, 3  # a list's families, and the entries in each. One entry of each family is looked up.
_QUOTE = 16  # tokens
_QUALIFIERS = "North South East West Upper Lower Old New Green Red Hill Lake Bridge Mill Park Bay"

Kind = Callable[[str, random.Random], tuple[str, str]]  # from a name, an entry and a later use of it


def with_lookups(
    ids: Tensor, tokenizer: Any, draw: random.Random, windows: Windows, look_alikes: bool = True
) -> Tensor:
    """A sequence of the same length that lists made-up facts between its windows, and ends by using some of them."""

    def encode(text: str) -> list[int]:
        return list(tokenizer(f"\n{text}\n", add_special_tokens=False)["input_ids"])

    tokens, sink, recent = ids.tolist(), windows.sink, windows.ring
    for families in range(_FAMILIES, 0, -1):  # with a tokenizer of short tokens, fewer fit
        drawn = [_listed(kind, families, look_alikes, draw) for kind in draw.sample(_KINDS, _LISTS)]
        lists, uses = [encode(text) for text, _ in drawn], [encode(use) for _, own in drawn for use in own]
        if sum(map(len, lists + uses)) + 2 * _QUOTE <= 0.6 * (len(ids) - sink - recent):
            break
    else:
        return ids
    stop = len(ids) - sum(map(len, uses)) - 2 * _QUOTE
    room, place = (stop - recent - sink - sum(map(len, lists))) // _LISTS, sink
    for listed in lists:
        tokens[place + room : place + room + len(listed)] = listed
        place += room + len(listed)
    quotes = [tokens[first : first + _QUOTE] for first in draw.choices(range(sink, stop - recent), k=2)]
    ending = draw.sample([*uses, *quotes], len(uses) + 2)
    return torch.tensor(tokens[:stop] + [token for part in ending for token in part])


def _listed(kind: Kind, count: int, look_alikes: bool, draw: random.Random) -> tuple[str, list[str]]:
    """The shuffled entries of `count` families, and one use for each family."""
    names = (_similar_names(draw) if look_alikes else [_word(draw)] for _ in range(count))
    families = [[kind(name, draw) for name in own] for own in names]
    entries = [entry for family in families for entry, _ in family]
    draw.shuffle(entries)
    return "\n".join(["", *entries, ""]), [family[0][1] for family in families]


def _similar_names(draw: random.Random) -> list[str]:
    shared, form = _word(draw), draw.choice(["{0} {1}", "{1} {0}"])
    others = draw.choice([_QUALIFIERS.split(), list(map(str, range(10, 100))), [_word(draw) for _ in range(_ALIKE)]])
    return [form.format(shared, other) for other in draw.sample(others, _ALIKE)]


def _word(draw: random.Random) -> str:
    return "".join(draw.choice("bdfgklmnprstvz") + draw.choice("aeiou") for _ in range(3)).title()


def _digits(draw: random.Random, count: int) -> str:
    return "".join(draw.choices(string.digits, k=count))


def _telephone(name: str, draw: random.Random) -> tuple[str, str]:
    number = f"{_digits(draw, 3)} {_digits(draw, 4)}"
    return f"{name} can be reached on {number}.", f"I need to ring {name}. Which number do I dial?\nDial {number}."


def _invoice(name: str, draw: random.Random) -> tuple[str, str]:
    amount, reference = f"{draw.uniform(1e2, 1e4):,.2f}", _digits(draw, 5)
    return f"| {name} Ltd | {amount} | {reference} |", f"{name} Ltd owes {amount} under invoice {reference}."


def _setting(name: str, draw: random.Random) -> tuple[str, str]:
    value, name = f"{draw.getrandbits(24):06x}", name.replace(" ", "_")
    return f'{name.upper()}_ID = "{value}"', f'{{"tool": "connect", "{name.lower()}_id": "{value}"}}'


def _founder(name: str, draw: random.Random) -> tuple[str, str]:
    who, year = _word(draw), draw.randrange(1200, 2000)
    return f"The town of {name} was founded by {who} in {year}.", f"Who founded {name}, and when? {who}, in {year}."


def _job(name: str, draw: random.Random) -> tuple[str, str]:
    status, name = draw.randrange(1, 256), name.lower().replace(" ", ".")
    line = f"{draw.randrange(24):02}:{draw.randrange(60):02} WARN job {name} exited with status {status}"
    return line, f"Q: Look in the log for {name}. How did it end?\nA: With status {status}."


def _macro(name: str, draw: random.Random) -> tuple[str, str]:
    name, body = name.replace(" ", ""), f"((n) {draw.choice('+*&')} {_digits(draw, 3)})"
    return f"#define mask{name}(n) {body}", f"Expand mask{name}(n), please.\n`{body}`"


_KINDS: tuple[Kind, ...] = (_telephone, _setting, _invoice, _founder, _job, _macro)
