"""The token sequences that are scored."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from oscar_kv.attention import Windows
from oscar_kv.calibration.sequences import pieces, sequences
from oscar_kv.calibration.texts import read_texts
from oscar_kv.errors import OscarError

CONTEXT = 2048
MOST_SCORED = 1024
LEAST_SCORED = 128
_SEQUENCES = 3  # in all, unless asked otherwise
_BUILT_IN = [Path(__file__).with_name("texts") / f"{name}.txt" for name in ("prose", "code", "mathematics")]


@dataclass(frozen=True, eq=False)
class Passage:
    """The predictions made at the last `scored` of `ids` are compared. Each of them reads packed tokens."""

    text: str  # the name of the file that it comes from
    ids: Tensor
    scored: int


def read_passages(
    paths: Sequence[Path], tokenizer: Any, config: Any, windows: Windows, *, context: int | None, count: int | None
) -> list[Passage]:
    """Up to `count` sequences of `context` tokens from the start of each file. A shorter file gives one shorter one."""
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    length, least = context or min(CONTEXT, limit or CONTEXT), windows.size + LEAST_SCORED
    if limit and length > limit:
        raise OscarError(f"The model takes {limit:,} tokens, not {length:,}. Use a smaller --context.")
    if length < least:
        raise OscarError(
            f"The exact windows hold {windows.size:,} of {length:,} tokens, which leaves too little to measure. "
            f"Use smaller windows, or a --context of at least {least:,}."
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
        if context and tokens < context:
            raise OscarError(f"{path} has {tokens:,} tokens. Give a longer --text, or a smaller --context.")
        scored = min(MOST_SCORED, max(LEAST_SCORED, tokens // 2), tokens - windows.size)
        passages += [Passage(name, ids, scored) for ids in found if len(ids) == tokens]
    return passages
