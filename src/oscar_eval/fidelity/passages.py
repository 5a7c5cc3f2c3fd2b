"""The token sequences that are scored."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from oscar_eval.fidelity.haystack import TEXT_TOKENS, NoRoom, Probes, plant
from oscar_eval.fidelity.lookups import Entries, draw_lookups
from oscar_kv.attention import Windows
from oscar_kv.calibration.sequences import pieces, sequences
from oscar_kv.errors import OscarError
from oscar_kv.texts.documents import read_texts

CONTEXT = 2048
MOST_SCORED = 1024
LEAST_SCORED = 128
_SEQUENCES = 3  # in all, unless asked otherwise
_TAIL = TEXT_TOKENS + 128  # new built-in text at the end of each length: what is scored, and a lead-in
_BUILT_IN = [Path(__file__).with_name("texts") / f"{name}.txt" for name in ("prose", "code", "mathematics")]


@dataclass(frozen=True, eq=False)
class Passage:
    """The predictions made at the last `scored` of `ids` are compared. Each of them reads packed tokens."""

    text: str  # the name of the file that it comes from
    ids: Tensor
    scored: int


@dataclass(frozen=True, eq=False)
class Haystack:
    ids: list[int]
    lengths: list[Probes]
    repeats: bool  # whether its filler does; the scored text never does
    lookups: list[list[Entries]]  # for each of the lengths; they have prefixes of their own


def read_passages(
    paths: Sequence[Path], tokenizer: Any, config: Any, windows: Windows, *, context: int | None, count: int | None
) -> list[Passage]:
    """Up to `count` sequences of `context` tokens from the start of each file. A shorter file gives one shorter one."""
    length, least = _length(config, context), windows.size + LEAST_SCORED
    if length < least:
        raise OscarError(
            f"The exact windows hold {windows.size:,} of {length:,} tokens, which leaves too little to measure. "
            f"Use smaller windows, one --context of at least {least:,}, or --sequences 0."
        )
    files, passages = list(dict.fromkeys(paths)) or _BUILT_IN, []
    count = count or -(-_SEQUENCES // len(files))
    for path in files:
        name = path.stem if not paths else path.name
        if not name or sum(other.name == path.name for other in files) > 1:
            name = str(path)
        found = list(sequences(tokenizer, pieces(tokenizer, read_texts(path)), length, count * length))
        if (tokens := len(found[0]) if found else 0) < least:
            raise OscarError(
                f"{path} has {tokens:,} tokens, and the exact windows hold {windows.size:,}. "
                f"Give a text of at least {least:,} tokens, or use smaller windows."
            )
        if paths and context and tokens < context:
            raise OscarError(f"{path} has {tokens:,} tokens. Give a longer --text, or a smaller --context.")
        scored = min(MOST_SCORED, max(LEAST_SCORED, tokens // 2), tokens - windows.size)
        passages += [Passage(name, ids, scored) for ids in found if len(ids) == tokens]
    return passages


def read_haystack(
    paths: Sequence[Path], tokenizer: Any, config: Any, windows: Windows, contexts: Sequence[int], questions: int = 0
) -> Haystack:
    """The files joined in order, or the built-in texts, and `questions` look-ups at each ascending context."""
    longest = _length(config, max(contexts, default=None))
    contexts, files = contexts or [longest], list(dict.fromkeys(paths)) or _BUILT_IN
    parts = (piece for path in files for piece in pieces(tokenizer, read_texts(path)))
    wanted = longest if paths else 2**20
    text = [token for ids in sequences(tokenizer, parts, wanted, wanted) for token in ids.tolist()]
    repeats = False
    if not paths:
        text, repeats = _stretched(text, contexts)
    elif len(text) < longest:
        raise NoRoom(
            f"The text has {len(text):,} tokens in all, and the context is {longest:,}. "
            "Give more --text or none, or a smaller --context."
        )

    def encode(words: str) -> list[int]:
        return tokenizer(words, add_special_tokens=False)["input_ids"]

    ids, lengths = plant(text, contexts, encode, windows.sink, windows.recent)
    return Haystack(ids, lengths, repeats, [draw_lookups(tokenizer, each, windows, questions) for each in contexts])


def _stretched(text: list[int], contexts: Sequence[int]) -> tuple[list[int], bool]:
    """Each context ends in text that comes nowhere else, as a repeat would only be copied. The rest goes round."""
    ids, tails, filler = text[:1], iter(text[1:]), text[1 + _TAIL * len(contexts) :]
    rounds, filled = itertools.cycle(filler), 0
    for context in contexts:
        gap = max(0, context - len(ids) - _TAIL)
        ids += itertools.islice(rounds, gap)
        ids += itertools.islice(tails, context - len(ids))
        filled += gap
    return ids, filled > len(filler)


def _length(config: Any, context: int | None) -> int:
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit and context and context > limit:
        raise OscarError(f"The model takes {limit:,} tokens, not {context:,}. Use a smaller --context.")
    return context or min(CONTEXT, limit or CONTEXT)
