"""One long text with facts planted in it, and the probes that read it at each length."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oscar_kv.errors import OscarError

TEXT_TOKENS = 384  # scored at the end of each length
MOST_LENGTHS = 8  # each takes up to 108 of the 1,056 names
_OPENING = 32  # tokens that are set aside for a probe's first sentence
_THINNINGS = (1, 2, 4, 8)  # of the facts and calls, in turn until they fit; byte-sized tokens need it

_ADJECTIVES = (
    "red green silver quiet broken ancient narrow frozen golden heavy hidden wooden purple distant empty gentle "
    "hollow bright crooked little northern rusty simple yellow bitter cloudy dusty famous lonely marble painted royal"
)
_NOUNS = (
    "door ship clock garden bridge tower lamp river castle mirror wagon forest harbor ladder basket candle "
    "island valley window engine kettle meadow pillow saddle anchor barrel chapel feather hammer orchard tunnel violin"
)

Encode = Callable[[str], list[int]]


class NoRoom(OscarError):
    """The probes do not fit the text, the contexts or the windows."""


@dataclass(frozen=True, eq=False)
class Probe:
    """Tokens that stand at `start`, in place of the haystack's own. Each target is predicted from those before it."""

    start: int
    ids: list[int]
    targets: list[range]  # indices into `ids`: one range for each fact or call, or one for all of a text

    @property
    def scored(self) -> list[int]:
        return [index for target in self.targets for index in target]


@dataclass(frozen=True)
class Probes:
    """The three probes of one length. Each ends at `context` tokens."""

    context: int
    text: Probe
    facts: Probe
    calls: Probe

    @property
    def all(self) -> tuple[Probe, Probe, Probe]:
        return self.text, self.facts, self.calls


@dataclass(frozen=True)
class _Item:
    """`line` is planted. `question` and `answer` ask for it again."""

    line: list[int]
    question: list[int]
    answer: list[int]

    @property
    def asking(self) -> int:
        return len(self.question) + len(self.answer)


@dataclass(frozen=True)
class _Kind:
    make: Callable[[str, random.Random, Encode], _Item]
    most: int  # asked for at one length
    spacing: int  # tokens of context for each, so a short one gets fewer
    opening: str


def plant(
    text: Sequence[int], contexts: Sequence[int], encode: Encode, sink: int, recent: int
) -> tuple[list[int], list[Probes]]:
    """The haystack of `contexts[-1]` tokens, and its probes. Each context extends the last, so one pass serves all.

    Whatever is asked for lies outside the exact windows, at evenly spread depths.
    """
    if len(contexts) > MOST_LENGTHS:
        raise OscarError(f"--context has {len(contexts)} lengths. Give at most {MOST_LENGTHS}.")
    draw = random.Random(0)
    names = [f"{adjective} {noun}" for adjective in _ADJECTIVES.split() for noun in _NOUNS.split()]
    draw.shuffle(names)
    ids, probes, openings = list(text[: contexts[-1]]), [], [encode(kind.opening) for kind in _KINDS]
    planted: list[dict[int, _Item]] = [{} for _ in _KINDS]
    for before, context in zip([0, *contexts], contexts, strict=False):
        first = max(before, sink, 1)  # the first token may be the model's start mark
        for thinning in _THINNINGS:
            counts = [max(1, min(kind.most, context // kind.spacing) // thinning) for kind in _KINDS]
            owners = [own for own, count in enumerate(counts) for _ in range(-(-count * (context - before) // context))]
            fresh = [
                (own, _KINDS[own].make(name, draw, encode)) for own, name in zip(owners, names[::-1], strict=False)
            ]
            draw.shuffle(fresh)
            asking = TEXT_TOKENS
            for index, (items, count, opening) in enumerate(zip(planted, counts, openings, strict=True)):
                sizes = [item.asking for own, item in fresh if own == index]
                longest = sorted([*sizes, *(item.asking for item in items.values())])[-count:]
                asking = max(asking, _OPENING + count * max(sizes), len(opening) + sum(longest))
            stop = context - asking - recent
            if (spare := stop - first - sum(len(item.line) for _, item in fresh)) >= 0:
                break
        else:
            raise _no_room(before, context, sink + recent)
        del names[-len(fresh) :]
        gaps, used = sorted(draw.randrange(spare + 1) for _ in fresh), 0
        for gap, (own, item) in zip(gaps, fresh, strict=True):
            position, used = first + gap + used, used + len(item.line)
            ids[position : position + len(item.line)] = item.line
            planted[own][position] = item
        asked = [
            _ask(_spread(items, count, stop), opening, context, draw)
            for items, count, opening in zip(planted, counts, openings, strict=True)
        ]
        start = context - TEXT_TOKENS
        probes.append(Probes(context, Probe(start, ids[start:context], [range(1, TEXT_TOKENS)]), *asked))
    return ids, probes


def _no_room(before: int, context: int, exact: int) -> NoRoom:
    if before:
        return NoRoom(
            f"The contexts {before:,} and {context:,} are too close to plant facts between them. "
            "Give lengths that are further apart, or use a smaller --recent."
        )
    return NoRoom(
        f"A context of {context:,} tokens has no room for facts and questions outside the {exact:,} exact tokens. "
        "Use a longer --context, or smaller windows."
    )


def _fact(name: str, draw: random.Random, encode: Encode) -> _Item:
    question, answer = encode(f"\nThe secret number of the {name} is "), encode(str(draw.randrange(10**8, 10**9)))
    return _Item(question + answer + encode(".\n"), question, answer)


def _call(name: str, draw: random.Random, encode: Encode) -> _Item:
    folders = "/".join(draw.sample(_NOUNS.split(), 2))
    path, digest = f"/srv/{folders}_{draw.randrange(100)}.tar", f"{draw.getrandbits(32):08x}"
    line = encode(f"\nThe backup of the {name} is the file {path}, with the checksum {digest}.\n")
    question = encode(f"\nThe {name}:\n<tool_call>")
    call = {"name": "restore", "arguments": {"file": path, "checksum": digest}}
    return _Item(line, question, encode(f"{json.dumps(call)}</tool_call>"))


_KINDS = (
    _Kind(_fact, 100, 128, "\n\nHere again are the secret numbers that were given above."),
    _Kind(_call, 8, 1024, "\n\nRestore each backup that was listed above, with one tool call each."),
)


def _spread(planted: dict[int, _Item], count: int, stop: int) -> list[_Item]:
    """The items nearest to `count` evenly spaced depths."""
    left = dict(planted)
    depths = ((index + 0.5) * stop / count for index in range(min(count, len(left))))
    return [left.pop(min(left, key=lambda position: abs(position - depth))) for depth in depths]


def _ask(items: list[_Item], opening: list[int], context: int, draw: random.Random) -> Probe:
    ids, targets = list(opening), []
    for item in draw.sample(items, len(items)):
        ids += item.question
        targets.append(range(len(ids), len(ids) + len(item.answer)))
        ids += item.answer
    return Probe(context - len(ids), ids, targets)
