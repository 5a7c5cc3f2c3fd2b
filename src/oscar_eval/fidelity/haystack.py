"""One long text with records of files planted in it, and the probes that read it at each length."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from oscar_kv.errors import OscarError

TEXT_TOKENS = 384  # scored at the end of each length
MOST_LENGTHS = 8
_MOST_CALLS = 8  # asked for at one length
_SPACING = 1024  # tokens of context for each call, so a short one gets fewer
_THINNINGS = (1, 2, 4, 8)  # of the calls, in turn until they fit; byte-sized tokens need it
_OPENING = "\n\nRestore each backup that was listed above, with one tool call each."

_ADJECTIVES = "red green silver quiet broken ancient narrow frozen"
_NOUNS = (
    "door ship clock garden bridge tower lamp river castle mirror wagon forest harbor ladder basket candle "
    "island valley window engine kettle meadow pillow saddle anchor barrel chapel feather hammer orchard tunnel violin"
)

Encode = Callable[[str], list[int]]


class NoRoom(OscarError):
    """The probes do not fit the text, the contexts or the windows."""

    @classmethod
    def beside(cls, context: int, exact: int) -> "NoRoom":
        return cls(
            f"A context of {context:,} tokens has no room for questions outside the {exact:,} exact tokens. "
            "Use a longer --context, or smaller windows."
        )


@dataclass(frozen=True, eq=False)
class Probe:
    """Tokens that stand at `start`, in place of the haystack's own. Each target is predicted from those before it."""

    start: int
    ids: list[int]
    targets: list[range]  # indices into `ids`: one range for each answer or call, or one for all of a text

    @property
    def scored(self) -> list[int]:
        return [index for target in self.targets for index in target]


@dataclass(frozen=True)
class Probes:
    """The two probes of one length. Each ends at `context` tokens."""

    context: int
    text: Probe
    calls: Probe

    @property
    def all(self) -> tuple[Probe, Probe]:
        return self.text, self.calls


@dataclass(frozen=True)
class _Item:
    """`line` is planted. `question` and `answer` ask for it again."""

    line: list[int]
    question: list[int]
    answer: list[int]

    @property
    def asking(self) -> int:
        return len(self.question) + len(self.answer)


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
    ids, probes, opening, planted = list(text[: contexts[-1]]), [], encode(_OPENING), dict[int, _Item]()
    for before, context in zip([0, *contexts], contexts, strict=False):
        first = max(before, sink, 1)  # the first token may be the model's start mark
        for thinning in _THINNINGS:
            count = max(1, min(_MOST_CALLS, context // _SPACING) // thinning)
            fresh = [_call(name, draw, encode) for name in names[: -(-count * (context - before) // context)]]
            longest = sorted(item.asking for item in (*fresh, *planted.values()))[-count:]
            stop = context - max(TEXT_TOKENS, len(opening) + sum(longest)) - recent
            if (spare := stop - first - sum(len(item.line) for item in fresh)) >= 0:
                break
        else:
            if not before:
                raise NoRoom.beside(context, sink + recent)
            raise NoRoom(
                f"The contexts {before:,} and {context:,} are too close to plant records between them. "
                "Give lengths that are further apart, or use a smaller --recent."
            )
        del names[: len(fresh)]
        gaps, used = sorted(draw.randrange(spare + 1) for _ in fresh), 0
        for gap, item in zip(gaps, fresh, strict=True):
            position, used = first + gap + used, used + len(item.line)
            ids[position : position + len(item.line)] = item.line
            planted[position] = item
        start, calls = context - TEXT_TOKENS, _ask(_spread(planted, count, stop), opening, context, draw)
        probes.append(Probes(context, Probe(start, ids[start:context], [range(1, TEXT_TOKENS)]), calls))
    return ids, probes


def _call(name: str, draw: random.Random, encode: Encode) -> _Item:
    folders = "/".join(draw.sample(_NOUNS.split(), 2))
    path, digest = f"/srv/{folders}_{draw.randrange(100)}.tar", f"{draw.getrandbits(32):08x}"
    line = encode(f"\nThe backup of the {name} is the file {path}, with the checksum {digest}.\n")
    question = encode(f"\nThe {name}:\n<tool_call>")
    call = {"name": "restore", "arguments": {"file": path, "checksum": digest}}
    return _Item(line, question, encode(f"{json.dumps(call)}</tool_call>"))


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
