"""Texts to token sequences, a piece at a time, so that memory does not grow with the number of tokens."""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oscar_kv.errors import OscarError
from oscar_kv.texts.chat import Chat, Document, render
from oscar_kv.texts.documents import read_texts

_PIECE = 8192  # characters
_CHAT_PIECE = 2**19  # a chat is read in order, and cut only to bound the tokenizer's memory


def default_texts() -> list[Document]:
    """The model-written calibration text of the package. Any prefix of the list is varied."""
    texts = read_texts(Path(__file__).with_name("data"))
    for text in texts:
        if isinstance(text, Chat):
            text.keeps_instructions = False  # it is only a sample of chats, as good without them
    return texts


def as_texts(texts: Iterable[Document]) -> list[Document]:
    """A caller's documents, checked. One string is one document, not its letters."""
    documents: list[Any] = [texts] if isinstance(texts, str | dict) or not isinstance(texts, Iterable) else list(texts)
    for text in documents:
        chat = isinstance(text, list) and all(
            isinstance(m, dict) and m.keys() & {"content", "tool_calls"} for m in text
        )
        if not isinstance(text, str) and not chat:
            raise OscarError(
                f"A {type(text).__name__} is no text. Pass a list of strings, or of lists of chat messages."
            )
    return [text for text in documents if text]


def sequences(tokenizer: Any, pieces: Iterable[str], length: int, limit: int) -> Iterator[Tensor]:
    """Join pieces into sequences of `length` tokens, `limit` tokens in all. Each starts as a prompt would."""
    bos = tokenizer.bos_token_id
    start = [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []
    held: list[int] = []
    for piece in pieces:
        ids = tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
        held += ids[len(start) :] if ids[: len(start)] == start else ids
        while len(start) + len(held) >= (wanted := min(length, limit)):
            yield torch.tensor(start + held[: wanted - len(start)])
            held, limit = held[wanted - len(start) :], limit - wanted
            if limit <= len(start):
                return
    if held:
        yield torch.tensor(start + held)


def pieces(tokenizer: Any, texts: Sequence[Document], seed: int | None = None) -> Iterator[str]:
    """The texts, long ones in pieces. A seed shuffles those, so that a token budget samples all of the texts."""
    places = [(index, part) for index, text in enumerate(texts) for part in _parts(text)]
    if seed is not None:
        random.Random(seed).shuffle(places)
    for index, part in places:
        text = texts[index]
        if isinstance(text, str):
            yield text[part] + ("\n\n" if part.stop == len(text) else "")
        else:
            chat = render(tokenizer, text, reply=False)
            yield from (chat[own] for own in _parts(chat, _CHAT_PIECE))


def _parts(text: Document, size: int = _PIECE) -> Iterator[slice]:
    """Cuts fall before a space where there is one, so that they split no token."""
    first = 0
    while isinstance(text, str) and first + size < len(text):
        space = text.rfind(" ", first + size // 2, first + size)
        stop = space if space > 0 else first + size
        yield slice(first, stop)
        first = stop
    yield slice(first, len(text))
